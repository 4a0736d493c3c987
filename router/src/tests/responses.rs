//! `/v1/responses`.

use tonic::Status;

use super::{
    scripted::Cue,
    tools::{ARGUMENTS, REASONING_TOKENS, THOUGHT_AND_CALLS, weather},
    *,
};

const RESPONSES: &str = "/v1/responses";

fn asking(fields: Value) -> Value {
    merged(json!({"input": "q", "tools": [merged(json!({"type": "function"}), weather())]}), fields)
}

/// Checks that each event is named and numbered.
async fn events(stage: &Stage, body: Value) -> Vec<Value> {
    let text = stage.send(RESPONSES, merged(body, json!({"stream": true})).to_string()).await.text().await.unwrap();
    let read = |(number, event): (usize, &str)| {
        let (name, data) = event.strip_prefix("event: ").and_then(|event| event.split_once("\ndata: ")).unwrap();
        let data: Value = data.parse().unwrap();
        assert_eq!((&data["type"], &data["sequence_number"]), (&json!(name), &json!(number)));
        data
    };
    text.split_terminator("\n\n").filter(|event| !event.starts_with(':')).enumerate().map(read).collect()
}

fn without_ids(output: &Value) -> Vec<Value> {
    output.as_array().unwrap().iter().map(|item| merged(item.clone(), json!({"id": 0, "call_id": 0}))).collect()
}

#[tokio::test]
async fn the_events_build_the_unstreamed_response_whose_items_can_be_sent_back() {
    let stage = Stage::thinker().await;
    (0..2).for_each(|_| stage.will_say(&ids(THOUGHT_AND_CALLS)));
    let whole = stage.post(RESPONSES, asking(json!({"temperature": 0.7}))).await;
    assert!(stage.last_prompt().starts_with(r#"{"type": "function", "function": {"name": "weather", "#));
    assert!(whole["id"].as_str().unwrap().starts_with("resp"));
    assert_eq!((&whole["status"], &whole["temperature"]), (&json!("completed"), &json!(0.7)));
    assert_eq!(whole["usage"]["output_tokens_details"]["reasoning_tokens"], REASONING_TOKENS);
    let output = whole["output"].as_array().unwrap();
    let texts = output.iter().map(|item| item["arguments"].as_str().or(item["content"][0]["text"].as_str()).unwrap());
    let texts: Vec<_> = texts.collect();
    assert_eq!(texts, ["Hm é", "On it.", ARGUMENTS[0], ARGUMENTS[1]]);

    let events = events(&stage, asking(json!({}))).await;
    let mut kinds: Vec<_> = events.iter().map(|event| &event["type"].as_str().unwrap()["response.".len()..]).collect();
    kinds.dedup();
    let prose = |kind| {
        format!("output_item.added content_part.added {kind}.delta {kind}.done content_part.done output_item.done")
    };
    let call = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done";
    assert_eq!(
        kinds.join(" "),
        format!("created in_progress {} {} {call} {call} completed", prose("reasoning_text"), prose("output_text"))
    );
    let last = &events.last().unwrap()["response"];
    assert_eq!((without_ids(&last["output"]), &last["usage"]), (without_ids(&whole["output"]), &whole["usage"]));
    for (index, text) in texts.iter().enumerate() {
        let own = events
            .iter()
            .filter(|event| event["output_index"] == index && event["item_id"] == last["output"][index]["id"]);
        assert_eq!(own.filter_map(|event| event["delta"].as_str()).collect::<String>(), *text);
    }

    let result = json!({"type": "function_call_output", "call_id": "1", "output": "cold"});
    let input =
        [&[json!({"role": "user", "content": [{"type": "input_text", "text": "q"}]})], &output[..], &[result]].concat();
    stage.post(RESPONSES, json!({"instructions": "i", "input": input, "max_output_tokens": 1})).await;
    let turn = "assistant:Hm é|On it.<tool_call>weather(Tromsø)<tool_call>weather(Oslo);";
    assert_eq!(stage.last_prompt(), format!("system:|i;user:|q;{turn}tool:|cold1;"));
}

#[tokio::test]
async fn an_answer_that_is_cut_off_or_fails_says_so() {
    let stage = Stage::thinker().await;
    let body =
        json!({"input": "q", "max_output_tokens": 2, "top_logprobs": 1, "text": {"format": {"type": "json_object"}}});
    let last = events(&stage, body.clone()).await.pop().unwrap();
    assert!(stage.coordinator.calls()[0].grammar.contains("%json"));
    let (response, message) = (&last["response"], &last["response"]["output"][0]);
    assert_eq!(
        [&last["type"], &response["incomplete_details"]["reason"]],
        ["response.incomplete", "max_output_tokens"]
    );
    assert_eq!([&message["status"], &message["content"][0]["text"]], ["incomplete", "xx"]);
    assert_eq!(message["content"][0]["logprobs"][1]["token"], "x");

    stage.coordinator.cue(Cue::Break(2, Status::internal("it broke")));
    let last = events(&stage, body).await.pop().unwrap();
    assert_eq!(
        [&last["type"], &last["response"]["error"]["message"]],
        ["response.failed", "generation failed: it broke"]
    );
}

#[tokio::test]
async fn what_needs_state_or_is_malformed_is_refused_under_its_own_name() {
    let stage = Stage::thinker().await;
    for (fields, param) in [
        (json!({"previous_response_id": "resp_1"}), "previous_response_id"),
        (json!({"store": true}), "store"),
        (json!({"input": null}), "input"),
        (json!({"input": []}), "input"),
        (json!({"input": [{"type": "item_reference", "id": "a"}]}), "input[0].type"),
        (json!({"input": [{"role": "tool", "content": "a"}]}), "input[0].role"),
        (json!({"input": [{"type": "function_call_output", "output": "a"}]}), "input[0].call_id"),
        (
            json!({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "a"}]}]}),
            "input[0].content[0]",
        ),
        (json!({"tools": [{"type": "web_search"}]}), "tools[0].type"),
        (json!({"max_output_tokens": 0}), "max_output_tokens"),
        (json!({"text": {"format": {"type": "json_schema"}}}), "text.format.json_schema.schema"),
        (json!({"n": 2}), "n"),
    ] {
        assert_eq!(error_of(stage.send(RESPONSES, asking(fields).to_string()).await, 400).await["param"], param);
    }
}
