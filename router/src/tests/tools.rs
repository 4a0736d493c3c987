//! Tool calls and reasoning in a chat, over both protocols.

use flotilla_models::Checkpoint;
use flotilla_proto::{
    internal::Finish,
    v1::{self, inference_client::InferenceClient, tool_choice::Mode},
};
use futures::TryStreamExt;
use tonic::Status;

use super::{
    scripted::{Cue, update},
    *,
};
use crate::catalog::Model;

/// It shows what it is given, and opens the think block if told to.
const THINKER: &str = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}\
    {% for m in messages %}{{ m.role }}:{{ m.reasoning_content }}|{{ m.content }}{{ m.tool_call_id }}\
    {% for call in m.tool_calls %}<tool_call>{{ call.function.name }}({{ call.function.arguments.city }})\
    {% endfor %};{% endfor %}\
    {% if enable_thinking is true %}<think>\n{% elif enable_thinking is false %}<think></think>\n{% endif %}";
pub const THOUGHT_AND_CALLS: &str = "<think>\nHm é\n</think>\n\nOn it.\n\
    <tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Tromsø\"}}\n</tool_call>\n\
    <tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\"}}\n</tool_call>";
pub const ARGUMENTS: [&str; 2] = [r#"{"city": "Tromsø"}"#, r#"{"city": "Oslo"}"#];
/// The bytes of `<think>`, the reasoning and `</think>`.
pub const REASONING_TOKENS: usize = 22;
const FIRST_ADDED: u32 = samples::WORD + 5;

fn checkpoint_with(template: &str, special_tokens: &[&str]) -> TempDir {
    let folder = checkpoint();
    let added = (FIRST_ADDED..)
        .zip(special_tokens)
        .map(|(id, text)| (id.to_string(), json!({"content": text, "special": true})));
    let config =
        json!({"eos_token": "</s>", "chat_template": template, "added_tokens_decoder": added.collect::<Value>()});
    fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    folder
}

pub fn model_with(special_tokens: &[&str]) -> Model {
    let folder = checkpoint_with(THINKER, special_tokens);
    Model::read(MODEL, &Checkpoint::open(folder.path().to_str().unwrap(), "").unwrap()).unwrap()
}

impl Stage {
    pub async fn thinker() -> Self {
        Self::roomy(checkpoint_with(THINKER, &[])).await
    }

    async fn roomy(checkpoint: TempDir) -> Self {
        let mut stage = Self::with(checkpoint, Limits::default()).await;
        stage.replica.context_length = 4096;
        stage.coordinator.report([stage.replica.clone()]);
        eventually(async || stage.get("/v1/models").await.text().await.unwrap().contains("4096")).await;
        stage
    }

    /// The next answer is these tokens, one at a time, and then the end token.
    pub fn will_say(&self, tokens: &[u32]) {
        let mut updates: Vec<_> =
            tokens.iter().chain([&samples::EOS]).map(|&token| update(&[token], Some(1))).collect();
        updates.last_mut().unwrap().set_finish(Finish::StopToken);
        self.coordinator.cue(Cue::Send(updates.into_iter().map(Ok).collect()));
    }

    pub fn last_prompt(&self) -> String {
        String::from_utf8(self.coordinator.calls().pop().unwrap().prompt.iter().map(|&id| id as u8).collect()).unwrap()
    }

    async fn message(&self, answer: &[u32], fields: Value) -> Value {
        self.will_say(answer);
        self.post(CHAT, asking(fields)).await["choices"][0]["message"].take()
    }
}

pub fn weather() -> Value {
    json!({"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}})
}

fn asking(fields: Value) -> Value {
    merged(json!({"messages": user("q"), "tools": [{"type": "function", "function": weather()}]}), fields)
}

#[tokio::test]
async fn two_calls_split_at_every_byte_stream_as_they_come_whole_and_are_replayed_as_objects() {
    let stage = Stage::thinker().await;
    stage.will_say(&ids(THOUGHT_AND_CALLS));
    let whole = stage.post(CHAT, asking(json!({}))).await;
    let message = &whole["choices"][0]["message"];
    assert_eq!([&message["reasoning_content"], &message["reasoning"], &message["content"]], ["Hm é", "Hm é", "On it."]);
    assert_eq!(whole["choices"][0]["finish_reason"], "tool_calls");
    assert_eq!(whole["usage"]["completion_tokens_details"]["reasoning_tokens"], REASONING_TOKENS);
    assert!(stage.coordinator.calls()[0].grammar.is_empty());

    stage.will_say(&ids(THOUGHT_AND_CALLS));
    let chunks = stage.stream(CHAT, asking(json!({}))).await;
    let all = |name: &'static str| chunks.iter().filter_map(move |chunk| chunk["choices"][0]["delta"].get(name));
    for name in ["reasoning_content", "reasoning", "content"] {
        assert_eq!(all(name).map(|text| text.as_str().unwrap()).collect::<String>(), message[name]);
    }
    let calls: Vec<_> = all("tool_calls").flat_map(|calls| calls.as_array().unwrap()).collect();
    assert_eq!(calls.len(), 2);
    for (index, call) in calls.iter().enumerate() {
        let function = json!({"name": "weather", "arguments": ARGUMENTS[index]});
        assert_eq!(
            **call,
            json!({"index": index, "id": call["id"].as_str().unwrap(), "type": "function", "function": function})
        );
        assert_eq!(message["tool_calls"][index]["function"], function);
    }
    assert_ne!(calls[0]["id"], calls[1]["id"]);
    let finishes = chunks.iter().filter_map(|chunk| chunk["choices"][0]["finish_reason"].as_str());
    assert_eq!(finishes.collect::<Vec<_>>(), ["tool_calls"]);

    let replayed = merged(message.clone(), json!({"reasoning_content": null}));
    let messages = json!([replayed, {"role": "tool", "tool_call_id": "1", "content": "cold"}]);
    stage.post(CHAT, json!({"messages": messages, "max_tokens": 1})).await;
    assert_eq!(
        stage.last_prompt(),
        "assistant:Hm é|On it.<tool_call>weather(Tromsø)<tool_call>weather(Oslo);tool:|cold1;"
    );
}

#[tokio::test]
async fn the_request_says_what_is_taken_out_of_the_text() {
    let (stage, answer) = (Stage::thinker().await, ids(THOUGHT_AND_CALLS));
    let (thought, rest) = THOUGHT_AND_CALLS.split_at(THOUGHT_AND_CALLS.find("On it").unwrap());
    let message = stage.message(&answer, json!({"tool_choice": "none", "include_reasoning": false})).await;
    assert_eq!(message, json!({"role": "assistant", "content": rest}));
    let message = stage.message(&answer, json!({"parallel_tool_calls": false, "separate_reasoning": false})).await;
    assert_eq!(
        (&message["content"], message["tool_calls"].as_array().unwrap().len()),
        (&json!(format!("{thought}On it.")), 1)
    );

    let open = json!([{"role": "assistant", "content": "<think>so"}]);
    let closed = json!([{"role": "assistant", "content": "<think>so</think>"}]);
    for (fields, reasoning, content) in [
        (json!({}), None, Some("a</think>b")),
        (json!({"reasoning_effort": "low"}), Some("a"), Some("b")),
        (json!({"reasoning_effort": "none"}), None, Some("a</think>b")),
        (json!({"reasoning_effort": "low", "stop": "/"}), Some("a<"), None),
        (json!({"messages": open, "continue_final_message": true}), Some("a"), Some("b")),
        (json!({"messages": closed, "continue_final_message": true}), None, Some("a</think>b")),
    ] {
        let message = stage.message(&ids("a</think>b"), fields.clone()).await;
        assert_eq!((message["reasoning"].as_str(), message["content"].as_str()), (reasoning, content), "{fields}");
    }
}

#[tokio::test]
async fn a_call_outlives_its_replica_and_one_that_is_cut_off_is_content() {
    let stage = Stage::thinker().await;
    let (start, forced) =
        (THOUGHT_AND_CALLS.rfind("<tool_call>").unwrap(), [ids(THOUGHT_AND_CALLS), vec![samples::EOS]].concat());
    stage.coordinator.cue(Cue::Break(start - 30, Status::unavailable("a rank was lost")));
    let (resumed, ()) = tokio::join!(stage.post(CHAT, asking(json!({"forced_token_ids": forced}))), async {
        eventually(async || stage.coordinator.calls().len() == 1).await;
        stage.coordinator.report([stage.formed_again(1)]);
    });
    let calls = resumed["choices"][0]["message"]["tool_calls"].as_array().unwrap();
    assert_eq!(calls.iter().map(|call| &call["function"]["arguments"]).collect::<Vec<_>>(), ARGUMENTS);
    assert!(stage.coordinator.calls()[1].resumed);

    let cut = stage.post(CHAT, asking(json!({"forced_token_ids": forced, "max_tokens": start + 15}))).await;
    let (choice, message) = (&cut["choices"][0], &cut["choices"][0]["message"]);
    assert_eq!([&choice["finish_reason"], &message["content"]], ["length", "On it.\n<tool_call>\n{\"n"]);
    assert_eq!(message["tool_calls"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn markers_that_are_special_tokens_are_seen_and_the_operator_may_choose_the_parsers() {
    let stage = Stage::roomy(checkpoint_with(THINKER, &["[THINK]", "[/THINK]", "[TOOL_CALLS]", "<other>"])).await;
    let [open, close, calls, other] = [0, 1, 2, 3].map(|place| vec![FIRST_ADDED + place]);
    let answer = [open, ids("a"), close, other, calls, ids("weather{}")].concat();
    assert_eq!(stage.message(&answer, json!({})).await["content"], "aweather{}");

    let mistral = || Some("mistral".to_owned());
    stage
        .cluster
        .put(&ModelSpec { tool_call_parser: mistral(), reasoning_parser: mistral(), ..stage.spec.clone() })
        .await
        .unwrap();
    eventually(async || stage.message(&answer, json!({})).await["reasoning"] == "a").await;
    let message = stage.message(&answer, json!({})).await;
    assert_eq!((&message["content"], message["tool_calls"][0]["id"].as_str().unwrap().len()), (&Value::Null, 9));
}

#[tokio::test]
async fn bad_tools_are_refused_with_their_place() {
    let stage = Stage::thinker().await;
    let tool = |function: Value| json!({"tools": [{"type": "function", "function": function}]});
    let unique = json!({"properties": {"a": {"type": "array", "uniqueItems": true}}});
    for (fields, param, cause) in [
        (json!({"tools": [{"type": "web_search"}]}), "tools[0].type", "web_search"),
        (json!({"tools": [{"function": weather()}, {"function": weather()}]}), "tools[1].function.name", "tools[0]"),
        (tool(json!({"name": "a\nb"})), "tools[0].function.name", "control"),
        (tool(json!({"name": "a", "parameters": {"type": "string"}})), "tools[0].function.parameters", "object"),
        (tool(json!({"name": "a", "parameters": unique, "strict": true})), "tools", "uniqueItems"),
        (json!({"tool_choice": "any"}), "tool_choice", "required"),
        (json!({"tool_choice": {"type": "function", "function": {"name": "other"}}}), "tool_choice", "other"),
        (json!({"tool_choice": "required", "tools": []}), "tool_choice", "needs `tools`"),
    ] {
        let error = error_of(stage.send(CHAT, asking(fields).to_string()).await, 400).await;
        assert!(error["param"] == param && error["message"].as_str().unwrap().contains(cause), "{error}");
    }
    let lenient =
        merged(tool(json!({"name": "a", "parameters": unique})), json!({"tool_choice": "required", "max_tokens": 1}));
    assert!(!stage.call_for(CHAT, asking(lenient)).await.grammar.is_empty());
    assert_eq!(
        error_of(stage.send(COMPLETE, asking(json!({"prompt": "a"})).to_string()).await, 400).await["param"],
        "tools"
    );
}

#[tokio::test]
async fn grpc_asks_and_answers_as_http_does() {
    let stage = Stage::thinker().await;
    let mut client = InferenceClient::connect(format!("http://{}", stage.grpc)).await.unwrap();
    let named = json!({"type": "function", "function": {"name": "weather"}});
    let among = json!({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}});
    let request = |mode: Mode, names: &[&str]| v1::ChatRequest {
        messages: vec![v1::Message { role: "user".into(), content: Some("q".into()), ..Default::default() }],
        tools: vec![v1::Tool {
            name: "weather".into(),
            parameters: weather()["parameters"].to_string(),
            ..Default::default()
        }],
        tool_choice: Some(v1::ToolChoice { mode: mode.into(), names: names.iter().map(|&name| name.into()).collect() }),
        template: Some(v1::TemplateOptions { reasoning_effort: Some("high".into()), ..Default::default() }),
        ..Default::default()
    };
    for (tool_choice, mode, names) in [
        (json!("required"), Mode::Required, &[][..]),
        (named.clone(), Mode::Named, &["weather"]),
        (among, Mode::Auto, &["weather"]),
    ] {
        (0..2).for_each(|_| stage.will_say(&[]));
        let over_http =
            stage.call_for(CHAT, asking(json!({"tool_choice": tool_choice, "reasoning_effort": "high"}))).await;
        client.chat(request(mode, names)).await.unwrap();
        let over_grpc = stage.coordinator.calls().pop().unwrap();
        assert!(over_http.grammar.contains("weather"));
        assert_eq!((over_grpc.prompt, over_grpc.grammar), (over_http.prompt, over_http.grammar));
    }

    (0..2).for_each(|_| stage.will_say(&ids(THOUGHT_AND_CALLS)));
    let whole = client.chat(request(Mode::Auto, &[])).await.unwrap().into_inner();
    let pieces: Vec<_> =
        client.chat_stream(request(Mode::Auto, &[])).await.unwrap().into_inner().try_collect().await.unwrap();
    for replies in [vec![whole], pieces] {
        let choices = || replies.iter().flat_map(|reply| &reply.choices);
        assert_eq!(choices().map(|choice| &*choice.reasoning_content).collect::<String>(), "Hm é");
        assert_eq!(choices().map(|choice| &*choice.text).collect::<String>(), "On it.");
        assert_eq!(
            choices().flat_map(|choice| &choice.tool_calls).map(|call| &call.arguments).collect::<Vec<_>>(),
            ARGUMENTS
        );
        assert_eq!(choices().next_back().unwrap().finish_reason(), v1::FinishReason::ToolCalls);
        assert_eq!(replies.last().unwrap().usage.unwrap().reasoning_tokens as usize, REASONING_TOKENS);
    }
}
