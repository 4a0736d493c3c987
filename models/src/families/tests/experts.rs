//! The options of families with experts that no fixture has.

use serde_json::{Value, json};

use super::read;
use crate::{ExpertGroups, Scoring};

fn sparse_layers(model_type: &str, changes: Value) -> Vec<usize> {
    read(model_type, changes).unwrap().expert_layers().map(|(layer, _)| layer).collect()
}

#[test]
fn each_family_says_in_its_own_way_which_layers_have_experts() {
    assert_eq!(sparse_layers("qwen2_moe", json!({"decoder_sparse_step": 2})), [1, 3]);
    assert_eq!(sparse_layers("qwen3_moe", json!({"mlp_only_layers": [0, 3]})), [1, 2]);
    assert_eq!(sparse_layers("deepseek_v3", json!({"first_k_dense_replace": 1, "moe_layer_freq": 2})), [2]);
    assert_eq!(sparse_layers("ernie4_5_moe", json!({"moe_layer_end_index": -1})), [1, 2, 3]);
    assert_eq!(sparse_layers("ernie4_5_moe", json!({"moe_layer_interval": 2, "moe_layer_end_index": 2})), [1]);
    assert_eq!(sparse_layers("llama4_text", json!({"moe_layers": [2]})), [2]);
    assert!(sparse_layers("llama4_text", json!({"interleave_moe_layer_step": 0, "num_local_experts": 0})).is_empty());
}

#[test]
fn deepseek_v2_judges_a_group_by_its_best_and_does_not_scale_what_it_renormalises() {
    let grouped = json!({
        "num_experts_per_tok": 6, "topk_method": "group_limited_greedy", "n_group": 8, "topk_group": 3,
        "norm_topk_prob": true, "routed_scaling_factor": 16,
    });
    let routing = read("deepseek_v2", grouped).unwrap().experts().unwrap().routing;
    assert_eq!(routing.groups, Some(ExpertGroups { count: 8, kept: 3, judged_by: 1 }));
    assert_eq!((routing.scoring, routing.renormalise, routing.scale), (Scoring::Softmax, true, 1.0));
}

#[test]
fn only_the_layers_for_multi_token_prediction_are_skipped() {
    let model = read("deepseek_v3", json!({"num_nextn_predict_layers": 1})).unwrap();
    let skipped = [3, 4, 5, 40].map(|layer| model.is_ignorable(&format!("model.layers.{layer}.eh_proj.weight")));
    assert_eq!(skipped, [false, true, false, false]);
    assert!(read("ernie4_5_moe", json!({})).unwrap().is_ignorable("model.mtp_block.0.mlp.up_proj.weight"));
}

#[test]
fn an_option_that_we_cannot_honour_is_refused_by_name() {
    for (family, changes, expected) in [
        ("mixtral", json!({"num_experts_per_tok": 9}), "`num_experts_per_tok` is 9"),
        ("mixtral", json!({"num_local_experts": 1}), "`num_experts_per_tok` is missing"),
        ("qwen3_moe", json!({"num_local_experts": 0}), "`num_local_experts` is 0"),
        ("qwen2_moe", json!({"mlp_only_layers": [-1]}), "layer numbers"),
        ("dots1", json!({}), "`n_routed_experts` is missing"),
        ("deepseek_v3", json!({"scoring_func": "tanh"}), "`scoring_func`"),
        ("deepseek_v3", json!({"topk_method": "random"}), "`topk_method`"),
        ("deepseek_v3", json!({"n_group": 7}), "7 groups must divide the 256 experts"),
        ("deepseek_v3", json!({"n_group": 128, "topk_group": 3}), "too few for a token to choose 8"),
        ("deepseek_v3", json!({"qk_rope_head_dim": 33}), "`qk_rope_head_dim` is 33"),
        ("deepseek_v2", json!({"mlp_bias": true}), "`mlp_bias`"),
        ("ernie4_5_moe", json!({"use_bias": true}), "`use_bias`"),
        ("ernie4_5_moe", json!({"moe_norm_min": 0.5}), "`moe_norm_min`"),
        ("granitemoe", json!({"logits_scaling": 0}), "`logits_scaling` is 0"),
        ("llama4", json!({}), "`text_config` is missing"),
        ("llama4_text", json!({"no_rope_layers": [1]}), "each of the 4 layers"),
        ("llama4_text", json!({"rope_scaling": {"type": "yarn", "factor": 4}}), "`use_qk_norm`"),
        ("minicpm", json!({"sparse_config": {"topk": 64}}), "`sparse_config`"),
        ("olmo", json!({"d_model": 4096}), "training format"),
        ("phi3small", json!({"hidden_act": "silu"}), "\"gegelu\""),
        ("phi3small", json!({"dummy_token_indices": [544]}), "below 544"),
        ("qwen", json!({"rotary_pct": 0.5}), "`rotary_pct`"),
        ("qwen", json!({"visual": {}}), "`visual`"),
    ] {
        let error = read(family, changes).unwrap_err().to_string();
        assert!(error.contains(expected), "{family}: {error}");
    }
}
