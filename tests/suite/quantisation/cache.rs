//! The FP8 cache. A power of two moves through FP8 exactly, so keys and values that are 1,024 times as large, under
//! scales that say so, must give the answers of the plain ones.

use flotilla_tests::{Checkpoint, Reference, Server, TOLERANCE, Tensor, assert_names, serve};
use safetensors::Dtype;
use serde_json::json;

const FP8: &str = "--kv-cache-dtype fp8";
const FACTOR: f32 = 1024.0;
const LAYERS: usize = 4;

fn floats(values: impl Iterator<Item = f32>, shape: &[usize]) -> Tensor {
    Tensor { dtype: Dtype::F32, shape: shape.into(), bytes: values.flat_map(f32::to_le_bytes).collect() }
}

/// `llama` with larger keys and values, and these tensors of scales in each layer.
fn enlarged(scales: &[&str]) -> Checkpoint {
    let checkpoint = Checkpoint::of("llama");
    checkpoint.edit_tensors(|tensors| {
        for module in (0..LAYERS).map(|layer| format!("model.layers.{layer}.self_attn")) {
            for (part, factor) in [("q", 1.0 / FACTOR), ("k", FACTOR), ("v", FACTOR), ("o", 1.0 / FACTOR)] {
                let tensor = tensors.get_mut(&format!("{module}.{part}_proj.weight")).unwrap();
                let wide = tensor.converted(Dtype::F32);
                let values = wide.bytes.as_chunks().0.iter().map(|&bytes| factor * f32::from_le_bytes(bytes));
                *tensor = floats(values, &wide.shape).converted(Dtype::BF16);
            }
            tensors.extend(scales.iter().map(|name| (format!("{module}.{name}"), floats([FACTOR].into_iter(), &[]))));
        }
    });
    checkpoint
}

/// Of the recorded tokens, forced through the decode path.
async fn logprobs(server: Server) -> Vec<f64> {
    logprobs_of("llama", server).await
}

async fn logprobs_of(fixture: &str, server: Server) -> Vec<f64> {
    let case = Reference::of(fixture).case("chat");
    let choice = server.choice(case.completion(json!({"forced_token_ids": case.greedy_ids()}))).await;
    choice.logprobs.iter().map(|step| step.logprob).collect()
}

fn mean_distance(one: &[f64], other: &[f64]) -> f64 {
    assert!(!one.is_empty() && one.len() == other.len());
    one.iter().zip(other).map(|(one, other)| (one - other).abs()).sum::<f64>() / one.len() as f64
}

/// On whatever device and layout `flags` name.
pub async fn check_scales(flags: &str) {
    let wide = logprobs(Server::of("llama", flags).await).await;
    let flags = format!("{flags} {FP8}");
    let narrow = logprobs(Server::of("llama", &flags).await).await;
    let cost = mean_distance(&narrow, &wide);
    assert!(TOLERANCE < cost && cost < 0.3, "FP8 moves logprobs by {cost}");

    let unscaled = enlarged(&[]);
    let saturated = mean_distance(&logprobs(Server::start(&unscaled, &flags).await).await, &narrow);
    assert!(saturated > 100.0 * TOLERANCE, "without their scales they differ by only {saturated}");
    let layers: serde_json::Map<_, _> = (0..LAYERS).map(|layer| (layer.to_string(), json!(FACTOR))).collect();
    let file = json!({"model_type": "llama", "kv_cache": {"scaling_factor": {"0": layers, "1": layers}}});
    unscaled.write("scales.json", format!("\u{feff}{file:#}\r\n"));
    let mut from_file = serve(unscaled.path(), &flags);
    let from_file = Server::launch(from_file.arg("--quantization-param-path").arg(unscaled.file("scales.json"))).await;
    assert!(mean_distance(&logprobs(from_file).await, &narrow) < TOLERANCE);
    let stored = enlarged(&["k_scale", "v_proj.v_scale"]);
    assert!(mean_distance(&logprobs(Server::start(&stored, &flags).await).await, &narrow) < TOLERANCE);
}

#[tokio::test]
async fn scales_come_from_the_checkpoint_or_a_file() {
    check_scales("--tp 2").await;
}

/// A scale far too large leaves every latent zero.
pub async fn check_latents(flags: &str) {
    const FIXTURE: &str = "minicpm3";
    let wide = logprobs_of(FIXTURE, Server::of(FIXTURE, flags).await).await;
    let (checkpoint, flags) = (Checkpoint::of(FIXTURE), format!("{flags} {FP8}"));
    let cost = mean_distance(&logprobs_of(FIXTURE, Server::start(&checkpoint, &flags).await).await, &wide);
    assert!(TOLERANCE < cost && cost < 0.3, "FP8 moves logprobs by {cost}");
    checkpoint.edit_tensors(|tensors| {
        tensors.insert("model.layers.0.self_attn.k_scale".into(), floats([1e6].into_iter(), &[]));
    });
    let lost = mean_distance(&logprobs_of(FIXTURE, Server::start(&checkpoint, &flags).await).await, &wide);
    assert!(lost > 2.0 * cost, "the scale moves logprobs by only {lost}, and FP8 by {cost}");
}

#[tokio::test]
async fn latents_are_cached_in_fp8_too() {
    check_latents("--tp 2").await;
}

#[tokio::test]
async fn what_cannot_work_is_refused() {
    let checkpoint = Checkpoint::of("llama");
    for (ranks, cause) in [
        (json!({"0": {"0": 1}}), "scales for 1 layers"),
        (json!({"1": {"0": 1}}), "0 is missing"),
        (json!({"0": {"0": 0}}), "above 0"),
    ] {
        checkpoint.write("scales.json", json!({"kv_cache": {"scaling_factor": ranks}}).to_string());
        let mut command = serve(checkpoint.path(), FP8);
        command.arg("--quantization-param-path").arg(checkpoint.file("scales.json"));
        assert_names(&Server::refusal(&mut command).await, &[cause]);
    }
}
