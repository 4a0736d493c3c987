//! Bad requests get a 4xx that names the cause, and disturb nobody.

use flotilla_tests::{CHAT, COMPLETIONS, Checkpoint, Reply, Server, merged};
use serde_json::{Value, json};

/// Runs `abuse` beside a stream that must go on, and requests that must get their recorded answers.
async fn beside_a_neighbour(flags: &str, abuse: impl AsyncFnOnce(&Server)) {
    let server = Server::start(&Checkpoint::with_long_context(), flags).await;
    let mut neighbour = server.endless_stream().await;
    tokio::select! {
        () = async { tokio::join!(abuse(&server), server.assert_answers_of("llama")); } => {}
        () = async { while neighbour.next().await.is_some() {} } => panic!("the neighbour's stream was ended"),
    }
    server.await_metric("flotilla_requests_running", 1.0).await;
    drop(neighbour);
    server.await_idle().await;
    server.assert_answers_of("llama").await;
}

#[tokio::test]
async fn bad_options_are_named_on_both_routes() {
    let stops: Vec<String> = (0..33).map(|index| index.to_string()).collect();
    let rows = [
        ("temperature", json!(-1)),
        ("temperature", json!("hot")),
        ("top_p", json!(0)),
        ("top_p", json!(1.5)),
        ("top_k", json!(-2)),
        ("min_p", json!(2)),
        ("n", json!(0)),
        ("n", json!(129)),
        ("n", json!(1.5)),
        ("max_tokens", json!(-1)),
        ("max_tokens", json!(1e30)),
        ("min_tokens", json!(9)),
        ("seed", json!("lucky")),
        ("presence_penalty", json!(3)),
        ("frequency_penalty", json!(-3)),
        ("repetition_penalty", json!(0)),
        ("stop", json!(stops)),
        ("stop", json!([1])),
        ("stop_token_ids", json!([544])),
        ("stop_token_ids", json!([-1])),
        ("forced_token_ids", json!([1, 544])),
        ("logit_bias", json!({"544": 1})),
        ("logit_bias", json!({"word": 1})),
        ("logit_bias", json!({"1": 1e39})),
        ("prompt_logprobs", json!(21)),
        ("guided_regex", json!("a(")),
        ("priority", json!(0.5)),
        ("deadline_ms", json!(0)),
        // Known, and not to be ignored.
        ("response_format", json!({"type": "structural_tag"})),
        ("allowed_token_ids", json!([1])),
        ("use_beam_search", json!(true)),
    ];
    beside_a_neighbour("", async |server| {
        let chat = json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8});
        for (route, request) in [(CHAT, chat), (COMPLETIONS, json!({"prompt": "Hi", "max_tokens": 8}))] {
            for ((field, value), stream) in rows.iter().flat_map(|row| [(row, false), (row, true)]) {
                let request = merged(request.clone(), json!({*field: value, "stream": stream}));
                server.post(route, request).await.assert_error(400, &[field]);
            }
        }
    })
    .await;
}

#[tokio::test]
async fn bad_prompts_and_conversations_are_named() {
    let user = |content: Value| json!([{"role": "user", "content": content}]);
    let picture = json!([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]);
    let tools = json!([{"type": "function", "function": {"name": "f", "parameters": 7}}]);
    let rows = [
        (COMPLETIONS, json!({}), "prompt"),
        (COMPLETIONS, json!({"prompt": []}), "prompt"),
        (COMPLETIONS, json!({"prompt": [[1], []]}), "prompt"),
        (COMPLETIONS, json!({"prompt": "", "add_special_tokens": false}), "prompt"),
        (COMPLETIONS, json!({"prompt": [1, "a"]}), "prompt"),
        (COMPLETIONS, json!({"prompt": [1, 544]}), "544"),
        (COMPLETIONS, json!({"prompt": [[1], [-1]]}), "-1"),
        (COMPLETIONS, json!({"prompt": [4_294_967_297_u64]}), "4294967297"),
        (COMPLETIONS, json!({"prompt": "Hi", "logprobs": 21}), "logprobs"),
        (COMPLETIONS, json!({"prompt": "Hi", "suffix": "end"}), "suffix"),
        (CHAT, json!({}), "messages"),
        (CHAT, json!({"messages": []}), "messages"),
        (CHAT, json!({"messages": [{"content": "Hi"}]}), "role"),
        (CHAT, json!({"messages": user(json!(7))}), "content"),
        (CHAT, json!({"messages": user(picture)}), "image"),
        (CHAT, json!({"messages": user(json!("Hi")), "logprobs": true, "top_logprobs": 21}), "top_logprobs"),
        (CHAT, json!({"messages": user(json!("Hi")), "tools": tools, "tool_choice": "required"}), "tool"),
        ("/tokenize", json!({}), "prompt"),
        ("/detokenize", json!({"tokens": [1, 544]}), "544"),
    ];
    beside_a_neighbour("--tp 2 --pp 2", async |server| {
        for (route, request, cause) in rows {
            server.post(route, request).await.assert_error(400, &[cause]);
        }
        server.post(COMPLETIONS, json!({"model": "other", "prompt": "Hi"})).await.assert_error(404, &["other"]);
        server.get("/v1/models/other").await.assert_error(404, &["other"]);
        server.get("/v1/nothing").await.assert_error(404, &[]);
        server.get(CHAT).await.assert_error(405, &[]);
    })
    .await;
}

#[tokio::test]
async fn bodies_that_are_broken_too_deep_or_too_large_are_refused() {
    beside_a_neighbour("", async |server| {
        let send = async |body: Vec<u8>| Reply::to(server.request(COMPLETIONS).body(body)).await;
        for body in
            [&b""[..], b"{\"prompt\": ", b"[]", b"{\"prompt\": \"\xFF\"}", b"{\"prompt\": \"A\", \"top_p\": NaN}"]
        {
            send(body.into()).await.assert_error(400, &[]);
        }

        let nested =
            |depth| format!(r#"{{"prompt": "A", "x": {}{}}}"#, "[".repeat(depth), "]".repeat(depth)).into_bytes();
        send(nested(63)).await.ok();
        send(nested(64)).await.assert_error(400, &["64"]);
        send(nested(100_000)).await.assert_error(400, &["64"]);

        let padded = |size| {
            let mut body = br#"{"prompt": "A"}"#.to_vec();
            body.resize(size, b' ');
            body
        };
        send(padded(32 << 20)).await.ok();
        send(padded((32 << 20) + 1)).await.assert_error(413, &[]);
    })
    .await;
}

#[tokio::test]
async fn prompt_and_output_must_fit_the_context_or_a_smaller_pool() {
    for flags in ["--max-model-len 96", "--kv-pages 6"] {
        let server = Server::of("llama", flags).await;
        let send = async |prompt: usize, output: usize| {
            server.post(COMPLETIONS, json!({"prompt": vec![7; prompt], "max_tokens": output, "ignore_eos": true})).await
        };
        assert_eq!(send(70, 26).await.ok()["usage"]["total_tokens"], 96);
        send(70, 27).await.assert_error(400, &["96", "70", "27"]);
        send(97, 1).await.assert_error(400, &["96", "97"]);

        let chat = json!({"messages": [{"role": "user", "content": "7".repeat(200)}]});
        server.post(CHAT, chat).await.assert_error(400, &["96"]);
    }
}

#[tokio::test]
async fn each_limit_has_a_flag() {
    let flags = "--max-n 2 --max-stop-strings 1 --max-logprobs 30 --max-json-depth 3 --max-body-bytes 1000";
    let server = Server::of("llama", flags).await;
    let send = async |options| server.post(COMPLETIONS, merged(json!({"prompt": [1]}), options)).await;
    send(json!({"n": 2, "stop": ["a"], "logprobs": 30})).await.ok();
    for options in [json!({"n": 3}), json!({"stop": ["a", "b"]}), json!({"logprobs": 31}), json!({"x": [[[1]]]})] {
        send(options).await.assert_error(400, &[]);
    }
    send(json!({"user": "x".repeat(1000)})).await.assert_error(413, &["1000"]);
}

#[tokio::test]
async fn a_full_queue_gets_a_429_and_those_in_it_are_served() {
    let server = Server::start(&Checkpoint::with_long_context(), "--max-num-seqs 1 --max-waiting-requests 2").await;
    let running = server.endless_stream().await;
    let send = || Reply::to(server.request_with(COMPLETIONS, json!({"prompt": "Hi"})));
    let queued = [tokio::spawn(send()), tokio::spawn(send())];
    server.await_metric("flotilla_requests_waiting", 2.0).await;

    let refused = send().await;
    refused.assert_error(429, &[]);
    assert!(refused.headers["retry-after"].to_str().unwrap().parse::<u32>().is_ok());

    drop(running);
    for reply in queued {
        reply.await.unwrap().ok();
    }
}
