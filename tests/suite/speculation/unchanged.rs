//! Whatever a request asks for, its answer is that of a server without speculation.

use flotilla_tests::{Case, Reference, Server, merged};
use futures::future::join_all;
use serde_json::{Value, json};

use super::{FIXED, Pair, assert_same, counts};

fn requests(case: &Case) -> Vec<Value> {
    let (ids, text) = (case.greedy_ids(), &case.greedy_text);
    let looping: Vec<u32> = (0..40).map(|index| if index % 11 == 10 { 100 + index } else { 50 + index % 4 }).collect();
    let schema = json!({"type": "array", "minItems": 6, "items": {"enum": ["north by north west", "north by east"]}});
    let mut changes = vec![
        json!({}),
        // Together these outgrow a pool of 12 pages.
        json!({"temperature": 0.4, "seed": 7, "n": 4, "max_tokens": 80}),
        json!({"temperature": 1.0, "seed": 8, "top_k": 3, "top_p": 0.9}),
        json!({"repetition_penalty": 1.05, "presence_penalty": 0.1, "frequency_penalty": 0.1}),
        json!({"logit_bias": {"70": 60, "71": 58}, "frequency_penalty": 2.0}),
        json!({"prompt_logprobs": 1, "max_tokens": 9}),
        json!({"forced_token_ids": looping}),
        json!({"stop_token_ids": [ids[6], ids[22]], "min_tokens": 8}),
        json!({"stop": text.chars().skip(12).take(3).collect::<String>()}),
        json!({"structured_outputs": {"json": schema}, "ignore_eos": false, "max_tokens": 100}),
        json!({"structured_outputs": {"regex": "(one two ){4}"}, "ignore_eos": false}),
    ];
    // One of these ends at each place in a draft.
    changes.extend((1..6).map(|place| json!({"stop_token_ids": [ids[place]]})));
    changes.extend((1..7).map(|tokens| json!({"max_tokens": tokens})));
    changes.into_iter().map(|changes| case.completion(changes)).collect()
}

async fn compare(plain: &Server, server: &Server, requests: &[Value]) {
    let ask = async |server: &Server| join_all(requests.iter().map(|request| server.choices(request.clone()))).await;
    let (expected, found) = tokio::join!(ask(plain), ask(server));
    for ((expected, found), request) in expected.iter().zip(&found).zip(requests) {
        assert_eq!(found.len(), expected.len());
        let what = merged(request.clone(), json!({"prompt": null})).to_string();
        found.iter().zip(expected).for_each(|(found, expected)| assert_same(found, expected, &what));
    }
    server.await_idle().await;
}

async fn check(target: &str, drafter: &str, layouts: &[&str]) {
    let (pair, plain) = (Pair::new(target, drafter), Server::of(target, "").await);
    let requests = requests(&Reference::of(target).case("tokens_7"));
    for layout in layouts {
        let server = pair.serve(layout).await;
        if layout.contains("--kv-pages") {
            server.with_preemption(layout, async |_| compare(&plain, &server, &requests).await).await;
        } else {
            compare(&plain, &server, &requests).await;
            assert_eq!(server.metric("flotilla_preemptions_total").await, 0.0, "{layout}");
        }
        let [_, drafted, accepted] = counts(&server).await;
        assert!(accepted > 0.0 && drafted > accepted, "{layout}: {accepted} of {drafted}");
    }
}

#[tokio::test]
async fn with_eagle() {
    check("qwen2_eagle_target", "qwen2_eagle", &["", "--draft-length fixed --num-speculative-tokens 7 --tp 2 --pp 2"])
        .await;
}

#[tokio::test]
async fn with_a_recurrent_models_own_head() {
    check("qwen3_5_mtp", "mtp", &[FIXED, "--draft-length fixed --pp 2 --kv-pages 12"]).await;
}

#[tokio::test]
async fn with_lookup() {
    check("qwen3_5_text", "ngram", &["--draft-length fixed --kv-pages 12 --max-num-batched-tokens 24"]).await;
    check("deepseek_v3", "ngram", &["--draft-length fixed --ep 2 --dp-attention --pp 2"]).await;
}

#[tokio::test]
async fn useless_drafts_are_stopped() {
    let pair = Pair::new("deepseek_v3.published", "mtp");
    let server = pair.serve("").await;
    server.choice(json!({"prompt": [1, 2, 3], "max_tokens": 400, "temperature": 0, "ignore_eos": true})).await;
    let [_, drafted, accepted] = counts(&server).await;
    assert!(drafted > 0.0 && drafted < 900.0, "{accepted} of {drafted}, where a fixed length would draft 1,200");
}
