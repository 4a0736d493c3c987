//! Qwen3.5's delta nets and gated attention.

use serde_json::{Value, json};

use super::{attention, read};
use crate::{Architecture, Dtype, Mixer, Shard, StageLayout, TensorRank};

fn recurrent_layers(changes: Value) -> Vec<bool> {
    read("qwen3_5_text", changes).unwrap().layers.iter().map(|layer| matches!(layer.mixer, Mixer::Delta(_))).collect()
}

#[test]
fn the_list_of_layer_types_wins_over_the_interval() {
    assert_eq!(recurrent_layers(json!({})), [true, true, true, false]);
    assert_eq!(recurrent_layers(json!({"full_attention_interval": 2})), [true, false, true, false]);
    let listed = ["full_attention", "linear_attention", "linear_attention", "linear_attention"];
    let both = json!({"full_attention_interval": 2, "layer_types": listed});
    assert_eq!(recurrent_layers(both), [false, true, true, true]);
}

#[test]
fn the_share_that_rope_turns_is_read_from_either_place() {
    for (changes, size) in [
        (json!({}), 64),
        (json!({"partial_rotary_factor": 0.5}), 128),
        (json!({"rope_parameters": {"partial_rotary_factor": 1}, "partial_rotary_factor": 0.5}), 256),
        (json!({"rope_parameters": {"partial_rotary_factor": 0.125}, "rope_scaling": {"type": "yarn"}}), 32),
    ] {
        assert_eq!(read("qwen3_5_text", changes).unwrap().rope.head_size(), size);
    }
}

#[test]
fn the_gate_of_attention_can_be_turned_off() {
    for (is_gated, rows) in [(true, 2048), (false, 1024)] {
        let model = read("qwen3_5_text", json!({"attn_output_gate": is_gated})).unwrap();
        let layer = attention(&model, 3);
        assert_eq!((layer.gate.is_some(), layer.query.weight.tensor.shape[0]), (is_gated, rows));
    }
}

#[test]
fn what_a_delta_net_cannot_be_is_refused_by_name() {
    for (changes, expected) in [
        (json!({"linear_num_key_heads": 5}), "5 key heads do not divide the 32"),
        (json!({"linear_conv_kernel_dim": 0}), "`linear_conv_kernel_dim` is 0"),
        (json!({"output_gate_type": "sigmoid"}), "`output_gate_type` is \"sigmoid\""),
        (json!({"layer_types": ["sliding_attention"]}), "\"full_attention\" or \"linear_attention\""),
        (json!({"partial_rotary_factor": 0}), "rope would turn 0 of a head's 256"),
        (json!({"head_dim": 12}), "rope would turn 3 of a head's 12"),
    ] {
        let error = read("qwen3_5_moe_text", changes).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn key_heads_are_shared_out_or_copied() {
    let heads = json!({"linear_num_key_heads": 2, "linear_num_value_heads": 6, "num_attention_heads": 8});
    let model = read("qwen3_5_text", heads).unwrap();
    let Mixer::Delta(delta) = &model.layers[0].mixer else { panic!("the first layer recurs") };
    let shares = |ranks| -> Vec<_> {
        let heads = (0..ranks).map(|rank| TensorRank::new(rank, ranks).unwrap().delta_heads(delta));
        heads.map(|heads| (heads.key, heads.value)).collect()
    };
    assert_eq!(shares(2), [(0..1, 0..3), (1..2, 3..6)]);
    assert_eq!(shares(3), [(0..1, 0..2), (0..1, 2..3), (1..2, 3..6)]);
    assert_eq!(model.tensor_rank_counts(), [1, 2, 3, 4, 5, 6]);
}

#[test]
fn only_attention_has_pages_and_only_delta_nets_have_states() {
    let model = Architecture::from_config_json(r#"{"model_type": "qwen3_5_text"}"#).unwrap();
    let bytes = |layers, tp| {
        let shard = Shard { layers, rank: StageLayout::new(tp, 1, false).unwrap().rank(0).unwrap() };
        (model.kv_bytes_per_token(&shard, Dtype::Bf16), model.state_bytes(&shard))
    };
    let (token, state) = (2 * 4 * 256 * 2, 4 * 32 * (128 * 128 + 2084) + 2 * 4 * 8192);
    assert_eq!(bytes(0..32, 1), (8 * token, 24 * state));
    assert_eq!([bytes(0..3, 2), bytes(3..4, 2)], [(0, 3 * state / 2), (token / 2, 0)]);
}
