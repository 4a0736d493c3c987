//! Structured output.

mod schemas;

use std::time::Instant;

use flotilla_proto::v1::{self, structured_output::Kind};
use flotilla_tests::{COMPLETIONS, Checkpoint, MODEL, Server, merged};
use futures::future::join_all;
use serde_json::{Value, json};

const ANSWERS: [&str; 2] = ["\"oui ✓\"", "\"no\""];
const REGEX: &str = "\"(oui ✓|no)\"";
const GBNF: &str = "root ::= \"\\\"\" word \"\\\"\"\nword ::= \"oui ✓\" | \"no\"";
const LARK: &str = "start: \"\\\"\" (\"oui ✓\" | \"no\") \"\\\"\"";

fn schema() -> Value {
    json!({"enum": ["oui ✓", "no"]})
}

async fn assert_constrains(server: &Server, fields: Value) {
    let request = json!({"prompt": "Hi", "n": 8, "max_tokens": 40, "temperature": 100, "seed": 3});
    for choice in server.choices(merged(request, fields.clone())).await {
        assert!(ANSWERS.contains(&choice.text.as_str()) && choice.finish_reason == "stop", "{fields}: {choice:?}");
    }
}

/// Every name under which a client may ask, all at once.
pub async fn assert_every_field_constrains(server: &Server) {
    let fields = [
        json!({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema()}}}),
        json!({"response_format": {"type": "json_object", "schema": schema()}}),
        json!({"response_format": {"type": "json_object"}, "guided_json": schema()}),
        json!({"response_format": {"type": "text"}, "guided_json": schema().to_string(), "guided_regex": ""}),
        json!({"guided_regex": REGEX, "stream": true, "logprobs": 2}),
        json!({"guided_choice": ANSWERS, "top_k": 1}),
        json!({"guided_grammar": LARK, "repetition_penalty": 2}),
        json!({"structured_outputs": {"json": schema(), "regex": null}}),
        json!({"structured_outputs": {"regex": REGEX}, "temperature": 0}),
        json!({"structured_outputs": {"choice": ANSWERS}, "logit_bias": {"70": 100}}),
        json!({"structured_outputs": {"grammar": GBNF}, "top_p": 0.1}),
        json!({"json_schema": schema().to_string()}),
        json!({"regex": REGEX, "min_p": 0.5}),
        json!({"ebnf": GBNF}),
    ];
    join_all(fields.map(|fields| assert_constrains(server, fields))).await;
}

#[tokio::test]
async fn every_field_of_openai_vllm_sglang_and_grpc_constrains() {
    let server = Server::of("llama", "").await;
    tokio::join!(assert_every_field_constrains(&server), server.assert_answers_of("llama"));
    let object = json!({"prompt": "Hi", "response_format": {"type": "json_object"}, "max_tokens": 1});
    assert!(server.choice(object).await.text.starts_with('{'));

    let mut client = crate::grpc::connect(&server).await;
    let choice = Kind::Choice(v1::Texts { texts: ANSWERS.map(str::to_owned).into() });
    for kind in [Kind::JsonSchema(schema().to_string()), Kind::Regex(REGEX.into()), Kind::Grammar(GBNF.into()), choice]
    {
        let structured_output = Some(v1::StructuredOutput { kind: Some(kind), ..Default::default() });
        let options = Some(v1::GenerationOptions { structured_output, max_tokens: Some(40), ..Default::default() });
        let prompts = vec![v1::Prompt { kind: Some(v1::prompt::Kind::Text("Hi".into())) }];
        let reply = client.complete(v1::CompleteRequest { model: MODEL.into(), prompts, options, echo: false }).await;
        let text = &reply.unwrap().into_inner().choices[0].text;
        assert!(ANSWERS.contains(&text.as_str()), "{text}");
    }
}

#[tokio::test]
async fn workers_read_every_kind_of_tokenizer() {
    for tokenizer in ["qwen", "bpe"] {
        let checkpoint = Checkpoint::of("qwen");
        checkpoint.use_tokenizer(tokenizer);
        checkpoint.write("generation_config.json", json!({"eos_token_id": 2}).to_string());
        let server = Server::start(&checkpoint, "").await;
        assert_constrains(&server, json!({"guided_choice": ANSWERS})).await;
    }
}

#[tokio::test]
async fn a_bad_or_costly_grammar_fails_only_its_own_request() {
    let server = Server::start(&Checkpoint::with_long_context(), "--tp 2").await;
    let mut neighbour = server.endless_stream().await;
    let grammar = |start: &str, lines: usize, line: fn(usize) -> String| json!({"guided_grammar": format!("start: {start}\n{}", (0..lines).map(line).collect::<Vec<_>>().join("\n"))});
    let references: serde_json::Map<_, _> =
        (0..4000).map(|link| (format!("{link}"), json!({"$ref": format!("#/$defs/{}", link + 1)}))).collect();
    let rows = [
        (json!({"guided_json": {"type": "array", "uniqueItems": true}}), "uniqueItems"),
        (json!({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}), "unsatisfiable"),
        (json!({"guided_json": {"$ref": "other.json"}}), "other.json"),
        (json!({"guided_json": format!("{}{{}}{}", r#"{"items":"#.repeat(64), "}".repeat(64))}), "--max-json-depth"),
        (json!({"guided_json": "{"}), "not a JSON schema"),
        (json!({"guided_json": {"$defs": references, "$ref": "#/$defs/0"}}), "guided_json"),
        (json!({"response_format": {"type": "json_schema"}}), "response_format.json_schema.schema"),
        (json!({"structured_outputs": {"regex": "(?<=a)b"}}), "look-around"),
        (json!({"regex": "a", "guided_choice": ["a"]}), "together"),
        (json!({"regex": "a", "ignore_eos": true}), "ignore_eos"),
        (json!({"guided_grammar": "start: <|nothing|>"}), "unknown special token"),
        (grammar("r0", 10_000, |n| format!("r{n}: r{}", n + 1)), "guided_grammar"),
        (grammar("T0", 60, |n| format!("T{n}: T{0} T{0}", n + 1)), "written out"),
        (json!({"guided_choice": ["a".repeat(1 << 20)]}), "the limit is"),
        // This one compiles, and its parser outgrows the limit after twenty digits, unless a `!` ends the answer.
        (grammar("r0 \"!\"\nr100: /[0-9]/ r0?", 100, |n| format!("r{n}: r{} | \"!\"", n + 1)), "cannot be followed"),
    ];
    let bang = server.tokenize(json!({"prompt": "!", "add_special_tokens": false})).await[0].to_string();
    for (fields, cause) in rows {
        let request = merged(json!({"prompt": "Hi", "max_tokens": 60, "logit_bias": {&bang: -100}}), fields);
        let began = Instant::now();
        let reply = server.post(COMPLETIONS, request).await;
        println!("{:?}: {}", began.elapsed(), reply.text);
        reply.assert_error(400, &[cause]);
        assert!(reply.text.len() < 1000, "{}", reply.text);
        neighbour.next().await.unwrap();
    }
    assert_constrains(&server, json!({"regex": REGEX})).await;
    assert_eq!(server.resumes().await, 0);
}
