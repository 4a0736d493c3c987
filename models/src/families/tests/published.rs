//! The sizes of published models, whose parameter counts are known.

use serde_json::{Value, json};

use super::attention;
use crate::{Architecture, Reach};

fn read(config: &Value) -> Architecture {
    Architecture::from_config_json(&config.to_string()).unwrap()
}

#[test]
fn parameter_counts_match_published_models() {
    for (name, parameters, config) in [
        ("Llama 2 7B", 6_738_415_616, json!({"model_type": "llama"})),
        ("Mistral 7B", 7_241_732_096, json!({"model_type": "mistral"})),
        ("Mixtral 8x7B", 46_702_792_704, json!({"model_type": "mixtral"})),
        ("Qwen-7B", 7_721_324_544, json!({"model_type": "qwen"})),
        ("Qwen1.5-MoE-A2.7B", 14_315_784_192, json!({"model_type": "qwen2_moe"})),
        (
            "Qwen3-8B",
            8_190_735_360,
            json!({"model_type": "qwen3", "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}),
        ),
        ("Qwen3-30B-A3B", 30_532_122_624, json!({"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128})),
        ("Qwen3.5-9B's text model", 8_953_803_264, json!({"model_type": "qwen3_5_text"})),
        ("Qwen3.5-35B-A3B's text model", 34_660_610_688, json!({"model_type": "qwen3_5_moe_text"})),
        ("OLMo 7B", 6_888_095_744, json!({"model_type": "olmo"})),
        ("OLMo 2 7B", 7_298_617_344, json!({"model_type": "olmo2", "vocab_size": 100_352})),
        ("OLMoE-1B-7B", 6_919_161_856, json!({"model_type": "olmoe", "intermediate_size": 1024})),
        ("Phi-3-small", 7_392_272_384, json!({"model_type": "phi3small"})),
        ("MiniCPM3-4B", 4_073_875_968, json!({"model_type": "minicpm3"})),
        ("ERNIE-4.5-21B-A3B", 21_825_437_888, json!({"model_type": "ernie4_5_moe"})),
        ("Llama 4 Scout's text model", 107_769_861_120, json!({"model_type": "llama4", "text_config": {}})),
        ("DeepSeek-V3", 671_026_419_200, json!({"model_type": "deepseek_v3"})),
        (
            "DeepSeek-V2-Lite",
            15_706_484_224,
            json!({
                "model_type": "deepseek_v2", "hidden_size": 2048, "intermediate_size": 10944, "num_hidden_layers": 27,
                "num_attention_heads": 16, "q_lora_rank": null, "first_k_dense_replace": 1, "num_experts_per_tok": 6,
                "moe_intermediate_size": 1408,
            }),
        ),
    ] {
        let model = read(&config);
        assert_eq!(model.parameters(), parameters, "{name}");
        assert_eq!(model.tensors().iter().map(|tensor| tensor.elements()).sum::<u64>(), parameters, "{name}");
    }
}

#[test]
fn llama_4_maverick_as_it_was_first_published() {
    let model = read(&json!({"model_type": "llama4", "torch_dtype": "bfloat16", "text_config": {
        "no_rope_layers": [], "attn_temperature_tuning": 4, "interleave_moe_layer_step": 2, "num_local_experts": 128,
        "use_qk_norm": false, "rope_scaling": null,
    }}));
    assert!(model.dtype.is_some() && model.expert_layers().map(|(layer, _)| layer).eq((1..48).step_by(2)));
    let kind = |layer| Some(attention(&model, layer)).map(|it| (it.uses_rope, it.reach, it.sharpening.is_some()));
    assert_eq!([kind(2), kind(3)], [Some((true, Reach::Chunk(8192), false)), Some((false, Reach::All, true))]);
}

#[test]
fn phi_3_small_excludes_its_dummy_tokens_and_has_a_magnitude_for_each_length() {
    let factors = vec![1.0; 64];
    let model = read(&json!({"model_type": "phi3small", "max_position_embeddings": 131_072, "rope_scaling": {
        "type": "su", "short_factor": factors, "long_factor": factors, "short_mscale": 1.0, "long_mscale": 1.25,
        "original_max_position_embeddings": 8192,
    }}));
    assert_eq!(model.head.excluded_tokens.len(), 91);
    assert!([100_257, 100_261, 100_266].iter().all(|token| !model.head.excluded_tokens.contains(token)));
    assert_eq!((model.default_context_length(), model.context_length), (8192, 131_072));
    assert_eq!([8192, 8193].map(|length| model.rope.table(length)[0]), [1.0, 1.25]);
}

#[test]
fn the_first_qwens_context_ends_where_its_length_tricks_would_begin() {
    let mut config = json!({"model_type": "qwen", "seq_length": 2048, "max_position_embeddings": 8192});
    assert_eq!(read(&config).context_length, 2048);
    (config["use_dynamic_ntk"], config["use_logn_attn"]) = (json!(false), json!(false));
    assert_eq!(read(&config).context_length, 8192);
}
