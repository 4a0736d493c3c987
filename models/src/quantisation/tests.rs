use serde_json::{Value, json};

use crate::{Architecture, Result, Rounding, Shard, StageLayout, StageRank};

/// Llama-3.1-8B.
fn llama(settings: Value) -> Result<Architecture> {
    let config = json!({"model_type": "llama", "num_key_value_heads": 8, "intermediate_size": 14336,
        "vocab_size": 128_256, "quantization_config": settings});
    Architecture::from_config_json(&config.to_string())
}

fn megabytes_on_gpu(model: &Architecture) -> u64 {
    model.on_gpu().shard(&Shard { layers: 0..model.layers.len(), rank: StageRank::ALONE }) / 1_000_000
}

fn compressed(weights: Value) -> Value {
    json!({"quant_method": "compressed-tensors", "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}})
}

#[test]
fn bytes_follow_the_bits_and_the_scales_of_what_is_packed() {
    // The layers have 6,979.3 million weights in 1.38 million rows, and each table has 525.3 million.
    for (settings, megabytes) in [
        (Value::Null, 16_060),
        (compressed(json!({"num_bits": 8, "type": "float", "strategy": "channel"})), 9_086),
        (json!({"quant_method": "fp8", "weight_block_size": [128, 128]}), 9_299),
        (json!({"quant_method": "awq", "bits": 4, "group_size": 128}), 5_809),
        (json!({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}), 7_336),
    ] {
        assert_eq!(megabytes_on_gpu(&llama(settings.clone()).unwrap()), megabytes, "{settings}");
    }
    let rounded = llama(Value::Null).unwrap().rounded(Rounding::Int4).unwrap();
    assert_eq!(megabytes_on_gpu(&rounded), 5_038, "the head is rounded too");
    assert_eq!(rounded.parameters(), 8_030_261_248);
}

#[test]
fn each_tools_way_of_leaving_modules_out_is_followed() {
    let packings = |settings: Value, modules: [&str; 2]| {
        let packings = llama(settings).unwrap().quantisation.unwrap().packings;
        modules.map(|module| packings.get(&format!("model.layers.{module}.weight")).map(|packing| packing.bits))
    };
    let modules = ["1.mlp.up_proj", "11.mlp.up_proj"];
    for (key, entry) in [
        ("modules_to_not_convert", "model.layers.1"),
        ("ignored_layers", "layers.1.mlp.up_proj"),
        ("exclude_modules", "model.layers.1.*"),
        ("ignore", r"re:.*\.(?!11)\d+\.mlp"),
    ] {
        assert_eq!(packings(json!({"quant_method": "fp8", key: [entry]}), modules), [None, Some(8)], "{entry}");
    }
    let dynamic = json!({r"-:.*\.1\.": {}, r"+:.*\.11\.": {"bits": 8}});
    assert_eq!(packings(json!({"quant_method": "gptq", "dynamic": dynamic}), modules), [None, Some(8)]);
}

#[test]
fn an_unsupported_scheme_is_refused_by_name() {
    for (settings, name) in [
        (json!({"quant_method": "mxfp4"}), "mxfp4"),
        (json!({"quant_method": "fp8", "fmt": "e5m2"}), "e5m2"),
        (json!({"quant_method": "gptq", "bits": 3}), "bits` is 3"),
        (json!({"quant_method": "gptq", "dynamic": {"+:.*": {"bits": 2}}}), "bits` is 2"),
        (json!({"quant_method": "gptq", "group_size": 0}), "group_size` is 0"),
        (json!({"quant_method": "gptq", "checkpoint_format": "marlin"}), "marlin"),
        (json!({"quant_method": "awq", "version": "GEMV"}), "GEMV"),
        (json!({"quant_method": "bitsandbytes", "load_in_8bit": true}), "load_in_8bit"),
        (json!({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "fp4"}), "\"fp4\""),
        (json!({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}), "W4A8_AWQ"),
        (json!({"quant_method": "compressed-tensors", "format": "int-quantized"}), "int-quantized"),
        (
            json!({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}),
            "sparse-24",
        ),
        (json!({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}), "transform_config"),
        (compressed(json!({"num_bits": 4, "type": "float", "group_size": 32})), "NVFP4"),
    ] {
        let error = llama(settings).unwrap_err().to_string();
        assert!(error.contains(name), "{error}");
    }
}

#[test]
fn a_checkpoint_that_is_quantised_already_is_not_rounded_again() {
    let model = llama(json!({"quant_method": "fp8", "weight_block_size": [128, 128]})).unwrap();
    assert_eq!(model.clone().rounded(Rounding::Fp8).unwrap(), model);
    assert!(model.rounded(Rounding::Int4).unwrap_err().to_string().contains("quantised already, with FP8"));
}

#[test]
fn cuts_fall_between_groups_while_every_rank_can_have_one() {
    let model = llama(json!({"quant_method": "fp8", "weight_block_size": [128, 128]})).unwrap();
    assert_eq!(model.packing(&model.embedding), None);
    let shares = |tp: usize| {
        let ranks = StageLayout::new(tp, 1, false).unwrap().aligned_for(&model).ranks();
        ranks.map(|rank| rank.expert_slice().intermediate(768).len()).collect::<Vec<_>>()
    };
    assert_eq!(shares(4), [256, 256, 128, 128]);
    assert_eq!(shares(8), [128, 128, 128, 128, 64, 64, 64, 64]);
}
