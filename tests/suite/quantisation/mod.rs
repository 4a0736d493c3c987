//! Quantised checkpoints give the answers of `transformers` on their own library's dequantised weights.

pub mod cache;
mod forms;
mod gguf;
mod stacked;

use flotilla_tests::{Reference, Server};
use futures::future::join_all;
use serde_json::json;

for_each_quantised_fixture!(one_worker: check_answers("", 1));
for_each_quantised_fixture!(tp2: check_answers("--tp 2", 2));
for_each_quantised_fixture!(pp2: check_answers("--pp 2", 2));
// Cuts fall inside groups and blocks, unevenly.
for_fixtures!([] tp3: check_answers("--tp 3", 3); fp8_block "fp8_block" gptq "gptq" awq "awq" gguf_llama "gguf_llama");
for_fixtures!([] dp_attention: check_answers("--ep 2 --dp-attention", 2); fp8_block "fp8_block" gptq_v2 "gptq_v2");

/// A fixture `rounded_X` is a plain checkpoint, with the answers of `--quantization X`.
pub fn with_rounding(fixture: &str, flags: &str) -> String {
    fixture.strip_prefix("rounded_").map_or_else(|| flags.to_owned(), |to| format!("{flags} --quantization {to}"))
}

async fn check_answers(fixture: &str, layout: &str, workers: usize) {
    let server = Server::of(fixture, &with_rounding(fixture, layout)).await;
    assert_eq!(server.workers.len(), workers);
    assert_recorded(&server, fixture).await;
}

/// Chat cases go through the checkpoint's template and tokenizer.
async fn assert_recorded(server: &Server, fixture: &str) {
    join_all(Reference::of(fixture).cases.iter().map(async |case| {
        let scored = json!({"prompt_logprobs": 1});
        let choice =
            server.choice(if case.messages.is_some() { case.chat(scored) } else { case.completion(scored) }).await;
        case.check(&choice, fixture);
        case.check_prompt_logprobs(&choice, fixture);
    }))
    .await;
}

async fn forced_logprobs(server: &Server) -> Vec<f64> {
    let request = json!({"prompt": [1, 2, 3], "max_tokens": 4, "forced_token_ids": [4, 5, 6, 7], "logprobs": 0,
        "return_token_ids": true, "return_tokens_as_token_ids": true});
    server.choice(request).await.logprobs.iter().map(|step| step.logprob).collect()
}

fn distance(one: &[f64], other: &[f64]) -> f64 {
    one.iter().zip(other).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max)
}
