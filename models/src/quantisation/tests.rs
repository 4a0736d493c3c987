use serde_json::{Value, json};

use crate::{Architecture, Packing, Result, Rounding, Scheme, Shard, StageLayout, StageRank};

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

fn in_bytes(weights: Value) -> Value {
    let mut settings = compressed(weights);
    settings["format"] = "int-quantized".into();
    settings
}

#[test]
fn each_tools_settings_are_read_in_all_their_published_forms() {
    let mixed = json!({"quant_algo": "MIXED_PRECISION", "quantized_layers": {
        "model.layers.0.mlp": {"quant_algo": "NVFP4", "group_size": 16}, "model.layers.1.mlp": {"quant_algo": "FP8"}}});
    for (settings, scheme, bits, group) in [
        (json!({"load_in_4bit": true, "bnb_4bit_quant_type": "nf4"}), Scheme::Bitsandbytes, 4, Some(64)),
        (json!({"bits": 8, "group_size": -1, "desc_act": true}), Scheme::Gptq { version: 1 }, 8, None),
        (json!({"w_bit": 4, "q_group_size": 64, "version": "GEMM"}), Scheme::Awq, 4, Some(64)),
        (json!({"quant_method": "awq", "version": "gemm", "backend": "marlin"}), Scheme::Awq, 4, Some(128)),
        (json!({"producer": {}, "quantization": {"quant_algo": "W4A16_NVFP4"}}), Scheme::ModelOpt, 4, Some(16)),
        (json!({"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"}), Scheme::ModelOpt, 8, Some(128)),
        (mixed, Scheme::ModelOpt, 4, Some(16)),
        (compressed(json!({"type": "float", "block_structure": "128x64"})), Scheme::CompressedTensors, 8, Some(64)),
        (in_bytes(json!({"type": "int", "num_bits": 4, "group_size": 32})), Scheme::CompressedTensors, 8, Some(32)),
    ] {
        let found = llama(settings.clone()).unwrap().quantisation.unwrap();
        let packing = found.packings["model.layers.0.mlp.up_proj.weight"];
        assert_eq!((found.scheme, packing), (scheme, Packing { bits, group }), "{settings}");
    }
    assert_eq!(llama(json!({})).unwrap().quantisation, None);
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
fn act_order_costs_a_tensor_rank_all_the_groups_of_its_split_inputs() {
    let added_bytes = |tp| {
        let rank = StageLayout::new(tp, 1, false).unwrap().ranks().next().unwrap();
        let [plain, ordered] = [false, true].map(|desc_act| {
            let model = llama(json!({"quant_method": "gptq", "bits": 4, "desc_act": desc_act})).unwrap();
            [model.on_gpu(), model.on_cpu(crate::Dtype::Bf16)].map(|weigher| weigher.layer(&model.layers[0], rank))
        });
        [ordered[0] - plain[0], ordered[1] - plain[1]]
    };
    assert_eq!(added_bytes(1), [0, 0]);
    // The output and down projections have 4,096 rows, and 144 groups of 128 columns between them. On a GPU, a group's
    // share of 32 columns takes 17 bytes in order, and 48 on average at five bits out of it.
    assert_eq!(added_bytes(4), [4096 * 144 * (30 - 17), 4096 * (144 - 36) * 8]);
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
        (json!({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}}), "MXFP8"),
        (json!({"quant_method": "gptq", "rotation": "hadamard"}), "rotation` is \"hadamard"),
        (json!({"quant_method": "awq", "backend": "llm-awq"}), "llm-awq"),
        (json!({"quant_method": "awq", "checkpoint_format": "gemv_fast"}), "gemv_fast"),
        (json!({"w_bit": 3}), "w_bit` is 3"),
        (json!({"bits": 4}), "quant_method` is missing"),
        (json!({"quant_method": "compressed-tensors", "format": "marlin-24"}), "marlin-24"),
        (in_bytes(json!({"type": "int", "symmetric": false})), "symmetric"),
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
