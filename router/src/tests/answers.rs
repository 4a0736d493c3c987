use super::{
    scripted::{CACHED_TOKENS, Cue, update},
    *,
};
use crate::text::samples::{BOS, EOS, WORD};

fn joined(chunks: &[Value], pointer: &str) -> String {
    chunks.iter().filter_map(|chunk| chunk.pointer(pointer)?.as_str()).collect()
}

#[tokio::test]
async fn a_chat_streams_the_text_that_it_returns_whole_and_ends_with_its_usage() {
    let stage = Stage::new().await;
    let forced = [&[WORD, 0xE2, 0x82, 0xAC, 0xFF, BOS, 0xF0, 0x9F][..], &[EOS]].concat();
    let body = json!({"model": MODEL, "messages": user("hi"), "forced_token_ids": forced, "return_token_ids": true,
        "stream_options": {"include_usage": true}});
    let whole = stage.post(CHAT, body.clone()).await;
    let text = " word€\u{FFFD}\u{FFFD}";
    assert_eq!(whole["choices"][0]["message"], json!({"role": "assistant", "content": text}));
    assert_eq!(whole["choices"][0]["finish_reason"], "stop");
    assert_eq!(whole["choices"][0]["token_ids"], json!(forced));
    assert_eq!(whole["prompt_token_ids"], json!([vec![BOS], ids("u:hi;>")].concat()));
    let usage = json!({"prompt_tokens": 7, "completion_tokens": 9, "total_tokens": 16,
        "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS}});
    assert_eq!(whole["usage"], usage);

    let chunks = stage.stream(CHAT, body).await;
    assert_eq!(joined(&chunks, "/choices/0/delta/content"), text);
    assert_eq!(joined(&chunks, "/choices/0/delta/role"), "assistant");
    assert_eq!(joined(&chunks, "/choices/0/finish_reason"), "stop");
    let (last, rest) = chunks.split_last().unwrap();
    assert_eq!((&last["choices"], &last["usage"]), (&json!([]), &usage));
    assert!(rest.iter().all(|chunk| chunk.get("usage") == Some(&Value::Null)));
}

#[tokio::test]
async fn a_stop_inside_a_run_of_tokens_ends_text_usage_and_logprobs_there_and_cancels() {
    let stage = Stage::new().await;
    let (de, fg) = (WORD + 1, WORD + 2);
    for (include, text) in [(false, "D"), (true, "DEF")] {
        stage.coordinator.cue(Cue::Send(vec![Ok(update(&[de, fg, WORD, WORD], Some(0)))]));
        let body = json!({"prompt": "a", "stop": "EF", "logprobs": 0, "include_stop_str_in_output": include});
        let answer = stage.post(COMPLETE, body).await;
        let choice = &answer["choices"][0];
        assert_eq!([&choice["text"], &choice["finish_reason"], &choice["stop_reason"]], [text, "stop", "EF"]);
        assert_eq!(choice["logprobs"]["tokens"], json!(["DE", "FG"]));
        assert_eq!(answer["usage"]["completion_tokens"], 2);
        eventually(async || stage.coordinator.open_streams() == 0).await;
    }
}

#[tokio::test]
async fn options_shape_the_text() {
    let stage = Stage::new().await;
    for (options, text, reason) in [
        (json!({"stop": "xy"}), "aba", Value::Null),
        (json!({"stop": "ab!", "max_tokens": 2}), "ab", Value::Null),
        (json!({"stop": "a", "min_tokens": 1}), "ab", json!("a")),
        (json!({"stop_token_ids": [98]}), "a", json!(98)),
        (json!({"stop_token_ids": [98], "include_stop_str_in_output": true}), "ab", json!(98)),
        (json!({"skip_special_tokens": false}), "ab<s>a", Value::Null),
        (json!({"skip_special_tokens": false, "ignore_eos": true, "max_tokens": 6}), "ab<s>a</s>x", Value::Null),
    ] {
        let body = merged(json!({"prompt": "p", "forced_token_ids": [97, 98, BOS, 97, EOS]}), options);
        let choice = stage.post(COMPLETE, body.clone()).await["choices"][0].take();
        assert_eq!((&choice["text"], &choice["stop_reason"]), (&json!(text), &reason), "{body}");
        assert_eq!(joined(&stage.stream(COMPLETE, body).await, "/choices/0/text"), text);
    }
}

#[tokio::test]
async fn an_echo_scores_the_prompt_and_counts_offsets_in_characters() {
    let stage = Stage::new().await;
    let body = json!({"prompt": "éa", "echo": true, "logprobs": 1, "max_tokens": 1});
    let choice = stage.post(COMPLETE, body.clone()).await["choices"][0].take();
    assert_eq!(choice["text"], "éax");
    assert_eq!(choice["logprobs"]["tokens"], json!(["<s>", r"bytes:\xc3", r"bytes:\xa9", "a", "x"]));
    assert_eq!(choice["logprobs"]["token_logprobs"], json!([null, -195.0, -169.0, -97.0, -120.0]));
    assert_eq!(choice["logprobs"]["text_offset"], json!([0, 0, 0, 1, 2]));
    assert_eq!(choice["logprobs"]["top_logprobs"][0], Value::Null);
    assert_eq!(choice["logprobs"]["top_logprobs"][3], json!({r"bytes:\xe0": -0.25, "a": -97.0}));

    let scored = stage.post(COMPLETE, merged(body, json!({"max_tokens": 0, "prompt_logprobs": 0}))).await;
    assert_eq!((&scored["choices"][0]["text"], &scored["usage"]["completion_tokens"]), (&json!("éa"), &json!(0)));
    let last = json!({"97": {"logprob": -97.0, "rank": null, "decoded_token": "a"}});
    assert_eq!(scored["choices"][0]["prompt_logprobs"][3], last);
}

#[tokio::test]
async fn chat_logprobs_carry_the_bytes_of_part_of_a_character() {
    let stage = Stage::new().await;
    let body = json!({"messages": user("a"), "logprobs": true, "top_logprobs": 1, "max_tokens": 1,
        "forced_token_ids": [0xC3]});
    let top = json!({"token": "\u{FFFD}", "logprob": -0.25, "bytes": [0xE0]});
    let token = json!({"token": "\u{FFFD}", "logprob": -195.0, "bytes": [0xC3], "top_logprobs": [top]});
    assert_eq!(stage.post(CHAT, body).await["choices"][0]["logprobs"], json!({"content": [token]}));
}

#[tokio::test]
async fn many_prompts_and_choices_are_indexed_prompt_by_prompt_and_counted_once() {
    let stage = Stage::new().await;
    let answer = stage.post(COMPLETE, json!({"prompt": ["a", [98]], "n": 2, "echo": true, "max_tokens": 1})).await;
    let texts: Vec<_> = answer["choices"].as_array().unwrap().iter().map(|choice| &choice["text"]).collect();
    assert_eq!(texts, ["ax", "ax", "bx", "bx"]);
    assert_eq!(answer["usage"]["prompt_tokens"], 3);
    assert_eq!(answer["usage"]["prompt_tokens_details"]["cached_tokens"], 2 * CACHED_TOKENS);
    let mut noise: Vec<_> =
        stage.coordinator.calls().into_iter().map(|call| (call.sampling.unwrap().seed, call.choice)).collect();
    noise.sort_unstable();
    noise.dedup();
    assert_eq!(noise.len(), 4);
}

#[tokio::test]
async fn defaults_come_from_the_checkpoint_and_yield_to_the_request() {
    let stage = Stage::new().await;
    let nulls = json!({"messages": user("a"), "temperature": null, "stop": null, "n": null, "tools": null});
    let call = stage.call_for(CHAT, nulls).await;
    let sampling = call.sampling.unwrap();
    assert_eq!((sampling.temperature, sampling.top_k, sampling.stop_tokens), (0.5, 7, vec![EOS]));
    assert_eq!(sampling.vocabulary_size as usize, samples::byte_level().size());
    assert_eq!(call.max_tokens, CONTEXT - 6);
    for top_k in [-1, 0, 100_000] {
        let body = json!({"prompt": "a", "top_k": top_k, "temperature": 1e-9, "seed": u64::MAX - 1});
        let call = stage.call_for(COMPLETE, body).await;
        let sampling = call.sampling.unwrap();
        assert_eq!((call.max_tokens, sampling.top_k, sampling.temperature, sampling.seed), (16, 0, 0.0, u64::MAX - 1));
    }
    let both = json!({"messages": user("a"), "max_completion_tokens": 2.0, "max_tokens": 3});
    assert_eq!(stage.call_for(CHAT, both).await.max_tokens, 2);
    let truncated = json!({"prompt": "abcdef", "truncate_prompt_tokens": -1, "max_tokens": CONTEXT - 2});
    assert_eq!(stage.call_for(COMPLETE, truncated).await.prompt, ids("ef"));
}

#[tokio::test]
async fn a_conversation_with_tool_calls_is_tokenised_with_one_bos() {
    let stage = Stage::new().await;
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": r#"{"city": "Oslo"}"#}});
    let messages = json!([
        {"role": "user", "content": [{"type": "text", "text": "q"}], "tool_calls": null},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "5"},
    ]);
    let body = json!({"messages": messages, "add_special_tokens": true, "chat_template_kwargs": {"cue": "?"}});
    let tokenized = stage.post("/tokenize", body).await;
    assert_eq!((&tokenized["count"], &tokenized["max_model_len"]), (&json!(17), &json!(CONTEXT)));
    let text = stage.post("/detokenize", json!({"tokens": tokenized["tokens"]})).await;
    assert_eq!(text, json!({"prompt": "<s>u:q;a:Oslo;t:5;?"}));
    let card: Value = stage.get("/v1/models/org%2Ftiny").await.json().await.unwrap();
    assert_eq!((&card["id"], &card["max_model_len"]), (&json!(MODEL), &json!(CONTEXT)));
    assert_eq!(stage.get("/v1/models").await.json::<Value>().await.unwrap()["data"], json!([card]));
}

#[tokio::test]
async fn without_a_tokenizer_ids_are_served_a_chunk_an_update_and_text_is_refused() {
    let folder = checkpoint();
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::remove_file(folder.path().join(name)).unwrap();
    }
    let stage = Stage::with(folder, Limits::default()).await;
    let chunks = stage.stream(COMPLETE, json!({"prompt": [1, 2], "max_tokens": 5})).await;
    assert_eq!((chunks.len(), joined(&chunks, "/choices/0/text")), (5, String::new()));
    let error = error_of(stage.send(COMPLETE, json!({"prompt": "a"}).to_string()).await, 400).await;
    assert!(error["message"].as_str().unwrap().contains("no tokenizer.json"));
}
