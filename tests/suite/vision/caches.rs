//! Whatever is cached, chunked, preempted or resumed, an answer is that of a cold, undisturbed run.

use flotilla_tests::{Choice, Reference, Server, merged};
use serde_json::json;

use super::{ask, assert_alike, is_alike, noise, picture, text};

for_fixtures!([] other_pictures: check_other_pictures(); qwen2_5_vl "qwen2_5_vl" qwen3_5 "qwen3_5" mllama "mllama" llama4 "llama4");
for_fixtures!([] preempted: check_preempted(); qwen3_vl "qwen3_vl" qwen3_5 "qwen3_5" mllama "mllama");
for_fixtures!([] resumed: check_resumed(); qwen3_vl "qwen3_vl" mllama "mllama");

async fn check_other_pictures(fixture: &str) {
    // Whole pages come before and after the picture.
    let around = text(&"The ferry leaves at nine, and then again at noon. ".repeat(3));
    let pictures = [(56, 112, 1), (56, 112, 2), (112, 56, 2), (30, 150, 3), (150, 30, 3), (64, 128, 4), (128, 64, 4)];
    let requests = pictures.map(|(width, height, seed)| {
        ask(&[around.clone(), picture(&noise(width, height, seed)), around.clone()], json!({}))
    });
    let (warm, cold) = tokio::join!(Server::of(fixture, ""), Server::of(fixture, "--no-enable-prefix-caching"));

    // Were two pictures taken for one, each server would answer for the one that it saw first.
    let mut expected: Vec<Choice> = Vec::new();
    for request in requests.iter().rev() {
        let choice = cold.choice(request.clone()).await;
        assert!(!expected.iter().any(|other| is_alike(other, &choice)), "two pictures have one answer");
        expected.insert(0, choice);
    }
    for (request, expected) in requests.iter().zip(&expected) {
        assert_alike(&warm.choice(request.clone()).await, expected, "after another picture");
    }
    let again = warm.choice(requests[1].clone()).await;
    assert_alike(&again, &expected[1], "from the cache");
    assert!(again.prompt_ids.len() - again.cached_tokens() <= 32, "{again:?}");
}

/// The picture's tokens span chunks, and four choices outgrow a pool that holds one and a half.
async fn check_preempted(fixture: &str) {
    let case = Reference::of(fixture).case("image_resized");
    let flags = "--max-num-batched-tokens 16 --max-num-seqs 16 --kv-pages 12 --no-enable-prefix-caching";
    let server = Server::of(fixture, flags).await;
    case.check(&server.choice(case.chat(json!({}))).await, "in 16-token chunks");

    let forced: Vec<u32> = (100..180).collect();
    let request = case.chat(json!({"forced_token_ids": forced, "max_tokens": forced.len()}));
    let undisturbed = server.choice(request.clone()).await;
    assert_eq!(server.metric("flotilla_preemptions_total").await, 0.0);
    let ask = async |_| server.choices(merged(request.clone(), json!({"n": 4}))).await;
    for choice in server.with_preemption(fixture, ask).await {
        assert_alike(&choice, &undisturbed, "after preemption");
    }
}

/// The router has only the files by then, and decodes them again.
async fn check_resumed(fixture: &str) {
    let server = Server::of(fixture, "--pp 2").await;
    let forced: Vec<u32> = (0..300).collect();
    let request =
        Reference::of(fixture).case("two_images").chat(json!({"forced_token_ids": forced, "max_tokens": 300}));
    let undisturbed = server.choice(request.clone()).await;

    let mut events = server.stream(request).await;
    let mut chunks = vec![events.next().await.unwrap(), events.next().await.unwrap()];
    server.workers[0].signal(libc::SIGKILL);
    chunks.extend(events.rest().await);
    assert_eq!(server.resumes().await, 1);
    assert_alike(&Choice::all_in(&chunks)[0], &undisturbed, "after a resume");
}
