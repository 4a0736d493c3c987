//! The other forms in which a family's checkpoints come. Each gives the answers of the fixture that it is made from.

use std::collections::BTreeMap;

use flotilla_tests::{Checkpoint, Reference, Server, TOLERANCE, Tensor, assert_names, serve};
use serde_json::json;

const CONFIG: &str = "config.json";
const EXPERTS: usize = 8;

type Tensors = BTreeMap<String, Tensor>;

/// Of `qwen3_moe`, whose `down_proj` is square, so that only `gate_up_proj` shows the order of the axes.
fn fuse_experts(tensors: &mut Tensors, arrange: fn(&Tensor) -> Tensor) {
    for layer in 0..4 {
        let prefix = format!("model.layers.{layer}.mlp.experts");
        for (fused, parts) in [("gate_up_proj", &["gate_proj", "up_proj"][..]), ("down_proj", &["down_proj"])] {
            let names = (0..EXPERTS).flat_map(|expert| parts.iter().map(move |part| (expert, part)));
            let taken =
                names.map(|(expert, part)| tensors.remove(&format!("{prefix}.{expert}.{part}.weight")).unwrap());
            let tensor = Tensor::stacked(&taken.collect::<Vec<_>>(), &[EXPERTS, 64 * parts.len(), 64]);
            tensors.insert(format!("{prefix}.{fused}"), arrange(&tensor));
        }
    }
}

#[tokio::test]
async fn experts_may_be_fused_in_either_axis_order() {
    for arrange in [Tensor::clone, Tensor::transposed] {
        let checkpoint = Checkpoint::of("qwen3_moe");
        checkpoint.edit_tensors(|tensors| fuse_experts(tensors, arrange));
        Server::start(&checkpoint, "--tp 4 --ep 2").await.assert_answers_of("qwen3_moe").await;
    }
}

#[tokio::test]
async fn llama_4s_experts_may_be_stored_one_by_one() {
    let checkpoint = Checkpoint::of("llama4_text");
    checkpoint.edit_tensors(|tensors| {
        for prefix in [1, 3].map(|layer| format!("model.layers.{layer}.feed_forward.experts")) {
            for (fused, parts) in [("gate_up_proj", &["gate_proj", "up_proj"][..]), ("down_proj", &["down_proj"])] {
                let pieces = tensors.remove(&format!("{prefix}.{fused}")).unwrap().transposed().pieces(&[64, 64]);
                let name =
                    |index: usize| format!("{prefix}.{}.{}.weight", index / parts.len(), parts[index % parts.len()]);
                tensors.extend(pieces.into_iter().enumerate().map(|(index, piece)| (name(index), piece)));
            }
        }
    });
    Server::start(&checkpoint, "").await.assert_answers_of("llama4_text").await;
}

#[tokio::test]
async fn a_missing_expert_is_named_even_if_another_rank_would_hold_it() {
    let (checkpoint, name) = (Checkpoint::of("mixtral"), "model.layers.2.block_sparse_moe.experts.7.w3.weight");
    checkpoint.edit_tensors(|tensors| drop(tensors.remove(name).unwrap()));
    assert_names(&Server::refusal(&mut serve(checkpoint.path(), "--ep 2")).await, &[name]);
}

#[tokio::test]
async fn the_class_tells_the_family_where_the_model_type_is_missing() {
    let checkpoint = Checkpoint::of("minicpm");
    checkpoint.take(CONFIG, "model_type");
    Server::start(&checkpoint, "").await.assert_answers_of("minicpm").await;
}

/// `transformers` gives the recorded answers of `minicpm` for this config too.
#[tokio::test]
async fn dense_granite_is_minicpm_under_other_keys() {
    let checkpoint = Checkpoint::of("minicpm");
    for key in ["scale_emb", "scale_depth", "dim_model_base", "architectures"] {
        checkpoint.take(CONFIG, key);
    }
    let multipliers = json!({
        "model_type": "granite", "tie_word_embeddings": true, "embedding_multiplier": 12, "residual_multiplier": 0.7,
        "logits_scaling": 8, "attention_multiplier": 0.125,
    });
    checkpoint.set(CONFIG, multipliers);
    Server::start(&checkpoint, "").await.assert_answers_of("minicpm").await;
}

#[tokio::test]
async fn minicpm_with_experts_and_no_scaling_is_mixtral() {
    let checkpoint = Checkpoint::of("mixtral");
    checkpoint.edit_tensors(|tensors| {
        let renamed = std::mem::take(tensors).into_iter();
        tensors.extend(renamed.map(|(name, tensor)| (name.replace("block_sparse_moe", "mlp"), tensor)));
    });
    let experts = checkpoint.take(CONFIG, "num_local_experts");
    checkpoint
        .set(CONFIG, json!({"model_type": "minicpm", "num_experts": experts, "scale_depth": 2, "dim_model_base": 64}));
    Server::start(&checkpoint, "").await.assert_answers_of("mixtral").await;
}

/// No fixture has so few of them, so one worker is the reference.
#[tokio::test]
async fn a_delta_nets_key_heads_are_copied_where_ranks_outnumber_them() {
    let checkpoint = Checkpoint::of("qwen3_5_text");
    // The same tensors, read as heads of twice the size.
    checkpoint.set(CONFIG, json!({"linear_num_key_heads": 2, "linear_key_head_dim": 64}));
    let request = Reference::of("qwen3_5_text").case("tokens_70").completion(json!({}));
    let alone = Server::start(&checkpoint, "").await.choice(request.clone()).await;
    let split = Server::start(&checkpoint, "--tp 3").await.choice(request).await;
    assert_eq!(split.ids, alone.ids);
    for (split, alone) in split.logprobs.iter().zip(&alone.logprobs) {
        assert!((split.logprob - alone.logprob).abs() < TOLERANCE, "{} and {}", split.logprob, alone.logprob);
    }
}

#[tokio::test]
async fn qwen3_5s_text_model_may_keep_the_names_that_it_had_beside_a_tower() {
    let checkpoint = Checkpoint::of("qwen3_5_text");
    checkpoint.edit_tensors(|tensors| {
        let renamed = std::mem::take(tensors).into_iter();
        tensors.extend(renamed.map(|(name, tensor)| (name.replace("model.", "model.language_model."), tensor)));
        tensors.insert("mtp.fc.weight".into(), tensors["lm_head.weight"].clone());
    });
    Server::start(&checkpoint, "").await.assert_answers_of("qwen3_5_text").await;
}

#[tokio::test]
async fn dummy_weights_keep_a_delta_net_finite() {
    let server = Server::of("qwen3_5_moe_text", "--load-format dummy").await;
    let choice = server.choice(Reference::of("qwen3_5_moe_text").case("tokens_200").completion(json!({}))).await;
    assert!(!choice.logprobs.is_empty());
    assert!(choice.logprobs.iter().all(|scored| (-20.0..0.0).contains(&scored.logprob)));
}
