//! Random adapters for other families answer like the same updates added to the checkpoint's weights.

use std::collections::BTreeMap;

use flotilla_tests::{Api, Checkpoint, Choice, Reference, Server, TOLERANCE, Tensor};
use futures::future::join_all;
use rand::{Rng, SeedableRng, rngs::StdRng};
use safetensors::Dtype;
use serde_json::json;

use super::{TUNED, WEIGHTS, serve_with, variant};

const RANK: usize = 3;
const SCALE: f32 = 2.0;
const TOKENS: usize = 4;
/// What adapters cannot change, and a layer that this one leaves alone.
const LEFT_OUT: [&str; 10] =
    ["expert", "router", "mlp.gate.", "kv_b_proj", "cross_attn.k", "cross_attn.v", "vis", "moe", "mtp", "layers.2."];

// Fused and interleaved tensors, multipliers, latent attention, delta nets, and both ways of reading pictures.
for_fixtures!([] tp2: check_family("--tp 2"); phi3small "phi3small");
for_fixtures!([] pp2: check_family("--pp 2"); mllama "mllama");
for_fixtures!([] tp3: check_family("--tp 3"); qwen3_5 "qwen3_5");
for_fixtures!([] dp_attention: check_family("--ep 2 --dp-attention"); deepseek_v3 "deepseek_v3");

fn tensor(shape: [usize; 2], values: &[f32]) -> Tensor {
    let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    Tensor { dtype: Dtype::F32, shape: shape.into(), bytes }
}

/// Adds a random update to each projection, and returns the adapter that holds them.
fn merge_into(model: &Checkpoint) -> Checkpoint {
    let (mut random, mut updates) = (StdRng::seed_from_u64(1), BTreeMap::new());
    model.edit_tensors(|tensors| {
        for (name, weight) in tensors {
            let (&[rows, columns], Some(module)) = (&weight.shape[..], name.strip_suffix(".weight")) else { continue };
            if ![".layers.", ".h."].iter().any(|it| name.contains(it)) || LEFT_OUT.iter().any(|it| name.contains(it)) {
                continue;
            }
            let mut draw = |count| (0..count).map(|_| random.random_range(-0.1..0.1)).collect::<Vec<f32>>();
            let (down, up, stored) = (draw(RANK * columns), draw(rows * RANK), weight.converted(Dtype::F32).bytes);
            let sums = stored.as_chunks().0.iter().enumerate().map(|(at, &bytes)| {
                let terms =
                    (0..RANK).map(|inner| up[at / columns * RANK + inner] * down[inner * columns + at % columns]);
                f32::from_le_bytes(bytes) + SCALE * terms.sum::<f32>()
            });
            *weight = tensor([rows, columns], &sums.collect::<Vec<_>>());
            updates.insert(format!("base_model.model.{module}.lora_A.weight"), tensor([RANK, columns], &down));
            updates.insert(format!("base_model.model.{module}.lora_B.weight"), tensor([rows, RANK], &up));
        }
    });
    let adapter = variant(json!({"r": RANK, "lora_alpha": SCALE * RANK as f32}));
    adapter.edit_tensors_of(WEIGHTS, |tensors| *tensors = updates);
    adapter
}

/// Of the first recorded tokens of each case.
async fn logprobs(api: &Api, fixture: &str) -> Vec<f64> {
    let cases = Reference::of(fixture).cases;
    let choices: Vec<Choice> = join_all(cases.iter().map(|case| {
        let forced = json!({"forced_token_ids": case.greedy_ids()[..TOKENS], "max_tokens": TOKENS});
        api.choice(if case.media.is_some() { case.chat(forced) } else { case.completion(forced) })
    }))
    .await;
    choices.iter().flat_map(|choice| &choice.logprobs).map(|token| token.logprob).collect()
}

fn distance(one: &[f64], other: &[f64]) -> f64 {
    assert_eq!(one.len(), other.len());
    one.iter().zip(other).map(|(one, other)| (one - other).abs()).fold(0.0, f64::max)
}

async fn check_family(fixture: &str, layout: &str) {
    let (base, merged) = (Checkpoint::of(fixture), Checkpoint::of(fixture));
    let adapter = merge_into(&merged);
    let plainly_served = Server::start(&merged, "").await;
    let expected = logprobs(&plainly_served, fixture).await;
    let server = Server::launch(&mut serve_with(&base, &[(TUNED, &adapter)], layout)).await;
    let (tuned, plain) = (server.for_model(TUNED), server.api());
    let (tuned, plain) = tokio::join!(logprobs(&tuned, fixture), logprobs(&plain, fixture));
    assert!(distance(&tuned, &expected) <= TOLERANCE, "{tuned:?} and, merged, {expected:?}");
    assert!(distance(&plain, &expected) > 100.0 * TOLERANCE, "the adapter changes too little to tell");
}

/// Rounding moves the logprobs a little, and the adapter a lot.
#[tokio::test]
async fn an_adapter_applies_to_a_quantised_model() {
    let (base, adapter) = (Checkpoint::of("llama"), super::tuned());
    let server = Server::launch(&mut serve_with(&base, &[(TUNED, &adapter)], "--quantization fp8 --tp 2")).await;
    let cases = Reference::of(TUNED).cases;
    let recorded: Vec<_> = cases.iter().flat_map(|case| &case.greedy[..TOKENS]).map(|step| step.logprob).collect();
    let tuned = distance(&logprobs(&server.for_model(TUNED), TUNED).await, &recorded);
    let plain = distance(&logprobs(&server, TUNED).await, &recorded);
    assert!(tuned < plain / 5.0, "{tuned} with the adapter, and {plain} without");
}
