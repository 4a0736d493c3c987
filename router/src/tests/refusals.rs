use super::*;

#[tokio::test]
async fn a_bad_field_is_named_and_reaches_no_replica() {
    let stage = Stage::new().await;
    let picture = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]);
    for (fields, param) in [
        (json!({"temperature": "hot"}), "temperature"),
        (json!({"temperature": -1}), "temperature"),
        (json!({"top_p": 0}), "top_p"),
        (json!({"top_k": -2}), "top_k"),
        (json!({"n": 129}), "n"),
        (json!({"n": 1.5}), "n"),
        (json!({"repetition_penalty": 0}), "repetition_penalty"),
        (json!({"stop": vec!["a"; 33]}), "stop"),
        (json!({"stop": [""]}), "stop"),
        (json!({"logprobs": true, "top_logprobs": 21}), "top_logprobs"),
        (json!({"top_logprobs": 1}), "top_logprobs"),
        (json!({"logit_bias": {"272": 1}}), "logit_bias"),
        (json!({"logit_bias": {"word": 1}}), "logit_bias"),
        (json!({"stop_token_ids": [-1]}), "stop_token_ids"),
        (json!({"forced_token_ids": [1_u64 << 32]}), "forced_token_ids"),
        (json!({"max_tokens": 0}), "max_tokens"),
        (json!({"max_tokens": CONTEXT}), "max_tokens"),
        (json!({"max_tokens": CONTEXT - 5}), "messages"),
        (json!({"max_tokens": 2, "min_tokens": 3}), "min_tokens"),
        (json!({"stream_options": {"include_usage": "yes"}}), "stream_options.include_usage"),
        (json!({"messages": []}), "messages"),
        (json!({"messages": [7]}), "messages[0]"),
        (json!({"messages": [{"role": "wizard", "content": "a"}]}), "messages[0].role"),
        (json!({"messages": [{"role": "user"}]}), "messages[0].content"),
        (json!({"messages": [{"role": "assistant", "tool_calls": [1]}]}), "messages[0].tool_calls[0].function"),
        (json!({"messages": picture}), "messages[0].content[0]"),
        (json!({"continue_final_message": true, "add_generation_prompt": true}), "continue_final_message"),
        (json!({"tools": [{"type": "function"}]}), "tools[0].function"),
        (json!({"tool_choice": "required"}), "tool_choice"),
        (json!({"response_format": {"type": "yaml"}}), "response_format.type"),
        (json!({"guided_regex": "(a+"}), "guided_regex"),
        (json!({"reasoning_effort": "high"}), "reasoning_effort"),
        (json!({"best_of": 2}), "best_of"),
    ] {
        let body = merged(json!({"messages": user("a")}), fields).to_string();
        assert_eq!(error_of(stage.send(CHAT, body.clone()).await, 400).await["param"], param, "{body}");
    }
    for prompt in [json!(null), json!([]), json!([[]]), json!([272]), json!([1, "a"]), json!("a".repeat(1 << 20))] {
        let response = stage.send(COMPLETE, json!({"prompt": prompt}).to_string()).await;
        assert_eq!(error_of(response, 400).await["param"], "prompt");
    }
    assert!(stage.coordinator.calls().is_empty());
}

#[tokio::test]
async fn values_that_ask_for_nothing_and_bodies_saved_on_windows_are_accepted() {
    let stage = Stage::new().await;
    let body = json!({"messages": user("é[{\\\""), "tools": [], "tool_choice": "auto", "best_of": 1, "suffix": "",
        "response_format": {"type": "text"}, "guided_json": null, "store": false, "user": "u", "never_heard_of": 1});
    let text = format!("\u{FEFF}{body:#}").replace('\n', "\r\n");
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.into_bytes(), utf16] {
        assert_eq!(stage.send(CHAT, bytes).await.status(), 200);
        assert_eq!(stage.coordinator.calls().pop().unwrap().prompt[1..], ids("u:é[{\\\";>"));
    }
}

#[tokio::test]
async fn an_empty_value_of_any_type_turns_no_feature_on() {
    let stage = Stage::new().await;
    let names = "ebnf guided_choice guided_grammar guided_regex json_schema lora_path mm_processor_kwargs no_stop_trim \
        priority prompt_embeds regex response_format structured_outputs";
    let all = |empty: Value| names.split(' ').map(|name| (name, empty.clone())).collect::<Value>();
    let text = json!({"response_format": {"type": "text", "json_schema": {"schema": {"type": "object"}}}});
    for fields in [json!(false), json!(0), json!(""), json!([]), json!({})].map(all).into_iter().chain([text]) {
        for (route, body) in [(CHAT, json!({"messages": user("a")})), (COMPLETE, json!({"prompt": "a"}))] {
            let body = merged(body, fields.clone()).to_string();
            assert_eq!(stage.send(route, body.clone()).await.status(), 200, "{body}");
            assert_eq!(stage.coordinator.calls().pop().unwrap().grammar, "", "{body}");
        }
    }
}

#[tokio::test]
async fn bad_routes_and_bodies_get_openais_error_shape() {
    let stage = Stage::with(checkpoint(), Limits { max_body_bytes: 1000, ..Limits::default() }).await;
    error_of(stage.get("/v1/nothing").await, 404).await;
    error_of(stage.get("/v1/models/other").await, 404).await;
    error_of(stage.get(CHAT).await, 405).await;
    error_of(stage.send("/health", "").await, 405).await;
    error_of(stage.send(COMPLETE, vec![b' '; 20 << 20]).await, 413).await;
    let undeclared = futures::stream::iter((0..3).map(|_| Ok::<_, std::io::Error>(vec![b' '; 500])));
    error_of(stage.send(COMPLETE, reqwest::Body::wrap_stream(undeclared)).await, 413).await;
    let unknown = error_of(stage.send(COMPLETE, r#"{"model": "other", "prompt": "a"}"#).await, 404).await;
    assert_eq!(unknown["code"], "model_not_found");

    let nested =
        |depth: usize| format!(r#"{{"prompt": "a", "x": {}{}}}"#, "[".repeat(depth - 1), "]".repeat(depth - 1));
    assert_eq!(stage.send(COMPLETE, nested(64)).await.status(), 200);
    for (body, cause) in [
        (nested(65).into_bytes(), "deeper than 64"),
        (br#"{"prompt": "a", "top_p": NaN}"#.to_vec(), "`top_p`"),
        (b"[]".to_vec(), "a JSON object"),
        (b"\xE9".to_vec(), "not UTF-8"),
    ] {
        let error = error_of(stage.send(COMPLETE, body).await, 400).await;
        assert!(error["message"].as_str().unwrap().contains(cause), "{error}");
    }
    let metrics = stage.get("/metrics").await.text().await.unwrap();
    assert!(metrics.contains(r#"flotilla_router_errors_total{code="request_too_large"} 2"#), "{metrics}");
}
