//! What cannot be honoured is refused by name, before any worker starts.

use flotilla_tests::{Checkpoint, MODEL, Server, assert_names};
use safetensors::Dtype;
use serde_json::json;

use super::{CONFIG, WEIGHTS, serve_with, tuned, variant};

const FIRST: &str = "model.layers.0.mlp.down_proj.lora_";

async fn assert_refused(base: &Checkpoint, adapter: &Checkpoint, flags: &str, causes: &[&str]) {
    assert_names(&Server::refusal(&mut serve_with(base, &[("mine", adapter)], flags)).await, causes);
}

/// Only one of the fixture's modules, under this start of a name.
fn renamed(start: &str) -> Checkpoint {
    let adapter = tuned();
    adapter.edit_tensors_of(WEIGHTS, |tensors| {
        let kept = std::mem::take(tensors).into_iter().filter(|(name, _)| name.contains(FIRST));
        tensors.extend(kept.map(|(name, tensor)| (name.replace(FIRST, start), tensor)));
    });
    adapter
}

#[tokio::test]
async fn settings_and_damaged_files() {
    let base = Checkpoint::of("llama");
    for (changes, cause) in [
        (json!({"use_dora": true}), "DoRA"),
        (json!({"modules_to_save": ["lm_head"]}), "modules_to_save"),
        (json!({"peft_type": "IA3"}), "IA3"),
        (json!({"bias": "all"}), "biases"),
        (json!({"init_lora_weights": "pissa_niter_4"}), "pissa"),
        (json!({"rank_pattern": {"(": 4}}), "regular expression"),
        (json!({"r": 4}), "[4, 128]"),
    ] {
        assert_refused(&base, &variant(changes), "", &["mine", cause]).await;
    }
    let adapter = tuned();
    assert_refused(&base, &adapter, "--max-lora-rank 4", &["rank 8", "--max-lora-rank"]).await;
    assert_refused(&base, &adapter, "--max-loras 0", &["no room"]).await;
    assert_names(&Server::refusal(&mut serve_with(&base, &[(MODEL, &adapter)], "")).await, &[MODEL, "taken"]);
    adapter.edit_tensors_of(WEIGHTS, |tensors| {
        let last = tensors.values_mut().next_back().unwrap();
        *last = last.converted(Dtype::F32);
        last.bytes[4..8].copy_from_slice(&f32::NAN.to_le_bytes());
    });
    assert_refused(&base, &adapter, "", &["v_proj", "NaN"]).await;
    adapter.write(WEIGHTS, &adapter.read(WEIGHTS)[..20_000]);
    assert_refused(&base, &adapter, "", &[WEIGHTS, "not a sound"]).await;
    adapter.remove(WEIGHTS);
    assert_refused(&base, &adapter, "", &[WEIGHTS, "pickle"]).await;
    assert_refused(&base, &base, "", &[CONFIG, "missing"]).await;
}

#[tokio::test]
async fn modules_that_cannot_be_adapted() {
    for (fixture, start, cause) in [
        ("llama", "lm_head.lora_", "the head"),
        ("llama", "model.embed_tokens.lora_embedding_", "embeddings"),
        ("llama", "model.layers.9.mlp.down_proj.lora_", "no such module"),
        ("deepseek_v3", "model.layers.1.mlp.experts.0.up_proj.lora_", "expert is not"),
        ("deepseek_v3", "model.layers.1.mlp.shared_experts.up_proj.lora_", "expert is not"),
        ("deepseek_v3", "model.layers.1.self_attn.kv_b_proj.lora_", "expansion"),
        ("qwen2_vl", "model.visual.blocks.0.attn.qkv.lora_", "vision tower"),
    ] {
        let module = start.rsplit_once('.').unwrap().0;
        assert_refused(&Checkpoint::of(fixture), &renamed(start), "", &[module, cause]).await;
    }
}
