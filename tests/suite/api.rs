//! The shapes of OpenAI's HTTP API, and requests as clients really send them.

use flotilla_tests::{CHAT, COMPLETIONS, Choice, MODEL, Reference, Reply, Server, TOLERANCE, merged};
use serde_json::{Value, json};

fn greeting(changes: Value) -> Value {
    merged(json!({"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": true}), changes)
}

#[tokio::test]
async fn a_ready_server_lists_its_model() {
    let server = Server::of("llama", "").await;
    assert_eq!((server.get("/health").await.status, server.get("/ready").await.status), (200, 200));
    let list = server.get("/v1/models").await.ok();
    let model = &list["data"][0];
    assert_eq!(json!([list["object"], model["object"], model["id"]]), json!(["list", "model", MODEL]));
    assert_eq!(model["max_model_len"], 4096);
    assert_eq!(&server.get(&format!("/v1/models/{MODEL}")).await.ok(), model);
}

#[tokio::test]
async fn a_chat_has_openais_shape() {
    let server = Server::of("llama", "").await;
    let tokens = server.tokenize(json!({"prompt": "é!", "add_special_tokens": false})).await;
    let reply =
        server.post(CHAT, greeting(json!({"forced_token_ids": tokens, "max_tokens": tokens.len(), "logprobs": true})));
    let reply = reply.await.ok();
    assert_eq!(json!([reply["object"], reply["model"]]), json!(["chat.completion", MODEL]));
    assert!(reply["id"].as_str().unwrap().starts_with("chatcmpl-") && reply["created"].is_u64());

    let choice = &reply["choices"][0];
    assert_eq!(json!([choice["message"]["role"], choice["message"]["content"]]), json!(["assistant", "é!"]));
    let entries = choice["logprobs"]["content"].as_array().unwrap();
    let bytes: Vec<&Value> = entries.iter().flat_map(|entry| entry["bytes"].as_array().unwrap()).collect();
    assert_eq!(json!(bytes), json!("é!".as_bytes()));

    let prompt = server.tokenize(json!({"messages": greeting(json!({}))["messages"]})).await.len();
    let usage = ["prompt_tokens", "completion_tokens", "total_tokens"].map(|field| &reply["usage"][field]);
    assert_eq!(json!(usage), json!([prompt, tokens.len(), prompt + tokens.len()]));
}

#[tokio::test]
async fn usage_comes_in_one_last_chunk_and_only_on_request() {
    let server = Server::of("llama", "").await;
    let options = json!({"max_tokens": 5, "n": 2, "ignore_eos": true});
    for (request, object) in [
        (greeting(options.clone()), "chat.completion.chunk"),
        (merged(options, json!({"prompt": "Hi"})), "text_completion"),
    ] {
        let chunks = server.stream(request.clone()).await.rest().await;
        assert!(chunks.iter().all(|chunk| chunk["usage"].is_null() && chunk["choices"] != json!([])));

        let request = merged(request, json!({"stream_options": {"include_usage": true}}));
        let chunks = server.stream(request).await.rest().await;
        let (last, others) = chunks.split_last().unwrap();
        assert_eq!(json!([last["choices"], last["usage"]["completion_tokens"]]), json!([[], 10]));
        assert!(others.iter().all(|chunk| chunk["usage"].is_null() && chunk["choices"] != json!([])));
        assert!(chunks.iter().all(|chunk| chunk["id"] == last["id"] && chunk["object"] == object));
        assert_eq!(Choice::all_in(&chunks).len(), 2);
    }
}

#[tokio::test]
async fn max_completion_tokens_wins_and_a_chat_may_fill_the_context() {
    let server = Server::of("llama", "--max-model-len 100").await;
    let usage = async |request| server.choice(request).await.usage;
    for (limits, tokens) in [
        (json!({"max_completion_tokens": 3}), 3),
        (json!({"max_tokens": 4}), 4),
        (json!({"max_tokens": 4, "max_completion_tokens": 6}), 6),
        (json!({"max_tokens": 4, "max_completion_tokens": null}), 4),
    ] {
        assert_eq!(usage(greeting(limits)).await["completion_tokens"], tokens);
    }
    assert_eq!(usage(greeting(json!({}))).await["total_tokens"], 100);
    assert_eq!(usage(json!({"prompt": "Hi", "ignore_eos": true})).await["completion_tokens"], 16);
}

#[tokio::test]
async fn every_option_may_be_null() {
    let server = Server::of("llama", "--max-model-len 64").await;
    let options = "model temperature top_p top_k min_p n seed stop stream stream_options max_tokens min_tokens logprobs \
        presence_penalty frequency_penalty repetition_penalty logit_bias user stop_token_ids ignore_eos cache_salt \
        return_token_ids prompt_logprobs skip_special_tokens response_format";
    let chat = "max_completion_tokens top_logprobs tools tool_choice parallel_tool_calls chat_template_kwargs metadata";
    for (request, own) in [(greeting(json!({})), chat), (json!({"prompt": "Hi"}), "echo suffix best_of")] {
        let names = options.split_whitespace().chain(own.split_whitespace());
        let nulls = Value::Object(names.map(|name| (name.to_owned(), Value::Null)).collect());
        assert_ne!(server.choice(merged(request, nulls)).await.usage["completion_tokens"], 0);
    }
}

#[tokio::test]
async fn content_may_be_text_parts_or_absent_beside_tool_calls() {
    let (server, case) = (Server::of("llama", "").await, Reference::of("llama").case("chat"));
    let mut messages = case.messages.clone().unwrap();
    for message in messages.as_array_mut().unwrap() {
        message["content"] = json!([{"type": "text", "text": message["content"]}]);
    }
    case.check(&server.choice(case.chat(json!({"messages": messages}))).await, "as text parts");

    let calls = json!([{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]);
    for turn in [json!({"role": "assistant"}), json!({"role": "assistant", "content": null})] {
        let result = json!({"role": "tool", "tool_call_id": "1", "content": "4"});
        let messages = json!([{"role": "user", "content": "Hi"}, merged(turn, json!({"tool_calls": calls})), result]);
        server.choice(json!({"messages": messages, "max_tokens": 1})).await;
    }
}

#[tokio::test]
async fn untidy_requests_work_like_clean_ones() {
    let (server, case) = (Server::of("llama", "").await, Reference::of("llama").case("tokens_7"));
    let untidy = json!({"max_tokens": 24.0, "n": 1.0, "logprobs": 5.0, "stop": [], "a_field_of_another_server": 1});
    let body = serde_json::to_string_pretty(&case.completion(untidy)).unwrap().replace('\n', "\r\n");
    for request in [
        server.request(COMPLETIONS).body(format!("\u{feff}{body}")),
        server.request(COMPLETIONS).header("content-type", "application/x-www-form-urlencoded").body(body.clone()),
        server
            .request(COMPLETIONS)
            .header("content-type", "application/json; charset=UTF-8")
            .bearer_auth("x")
            .body(body),
    ] {
        case.check(&Choice::all_in(&[Reply::to(request).await.ok()])[0], "sent untidily");
    }
}

#[tokio::test]
async fn many_prompts_give_choices_in_order() {
    let server = Server::of("llama", "").await;
    let prompts = ["The ferry leaves", "今天", "A"];
    let request = |prompt| json!({"prompt": prompt, "temperature": 0, "max_tokens": 4, "return_token_ids": true});
    for stream in [false, true] {
        let choices = server.choices(merged(request(json!(prompts)), json!({"n": 2, "stream": stream}))).await;
        assert_eq!(choices.len(), 6);
        for (index, choice) in choices.iter().enumerate() {
            let tokens = server.tokenize(json!({"prompt": prompts[index / 2]})).await;
            assert_eq!(choice.ids, server.choice(request(json!(tokens))).await.ids);
        }
    }
}

#[tokio::test]
async fn echo_scores_a_prompt() {
    let (server, case) = (Server::of("qwen3", "").await, Reference::of("qwen3").case("chat"));
    let prompt = case.prompt_text.clone().unwrap();
    for (max_tokens, stream) in [(0, false), (24, false), (24, true)] {
        let options = json!({"prompt": prompt, "echo": true, "max_tokens": max_tokens, "stream": stream});
        let choice = server.choice(case.completion(options)).await;
        assert_eq!(choice.text, if max_tokens == 0 { prompt.clone() } else { prompt.clone() + &case.greedy_text });

        let generated = case.greedy[..max_tokens].iter().map(|step| step.logprob);
        let recorded: Vec<f64> = case.prompt_logprobs.iter().flatten().copied().chain(generated).collect();
        assert_eq!(choice.logprobs.len(), recorded.len() + 1);
        assert!(choice.logprobs[0].logprob.is_nan(), "the first token has a logprob");
        assert!(choice.logprobs[1..].iter().zip(recorded).all(|(found, it)| (found.logprob - it).abs() < TOLERANCE));
    }
}

#[tokio::test]
async fn the_longest_prompt_can_be_echoed_with_logprobs() {
    let server = Server::of("mistral", "").await;
    let prompt: Vec<u32> = (0..4095).map(|position| position * 7 % 512).collect();
    let choice = server.choice(json!({"prompt": prompt, "echo": true, "logprobs": 20, "max_tokens": 1})).await;
    assert_eq!(choice.logprobs.len(), 4096);
}
