//! The recorded answers of the vision-language families, in float32, wherever the tower is.
//!
//! Resizing gives the reference's own bytes, so resized pictures need no wider tolerance than text.

use flotilla_tests::{Reference, Server};

use crate::accuracy::in_a_crowd;

for_each_vision_fixture!(one_worker: check("", 1));
for_each_vision_fixture!(pp2: check("--pp 2", 2));
for_each_vision_fixture!(pp4: check("--pp 4", 4));
for_each_vision_fixture!(tp4: check("--tp 4", 4));
for_each_vision_fixture!(encoders: check("--encoders 1", 2));
for_each_vision_twin!(twins: check("", 1));
for_each_vision_twin!(twins_tp2_pp2_encoders: check("--tp 2 --pp 2 --encoders 1", 5));
for_fixtures!([] ep2: check("--ep 2", 2);
    qwen3_5_moe "qwen3_5_moe" qwen3_5_moe_published "qwen3_5_moe.published" dots_vlm "dots_vlm" llama4 "llama4"
    qwen3_vl_moe "qwen3_vl_moe");
for_fixtures!([] dp_attention: check("--ep 2 --dp-attention", 2); dots_vlm "dots_vlm");
// These two have features that later stages read.
for_fixtures!([] whole_tower: check("--tp 2 --pp 2 --tower whole", 4); qwen3_vl "qwen3_vl" mllama "mllama");
for_fixtures!([] encoders_pp4: check("--pp 4 --encoders 2", 6); qwen3_vl "qwen3_vl" mllama "mllama");

/// The budget cuts prompts into chunks, within pictures too. Bare token ids are run only at one worker.
async fn check(fixture: &str, layout: &str, workers: usize) {
    let mut cases = Reference::of(fixture).cases;
    assert!(cases.iter().filter(|case| case.media.is_some()).count() >= 3);
    cases.retain(|case| workers == 1 || case.messages.is_some());
    let server = Server::of(fixture, &format!("{layout} --max-num-batched-tokens 56 --max-num-seqs 16")).await;
    assert_eq!(server.workers.len(), workers);
    in_a_crowd(&server, &cases, "in a crowd").await;
    server.await_idle().await;
}
