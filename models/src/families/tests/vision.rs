//! Vision-language families, at the sizes of published models.

use serde_json::{Value, json};

use crate::{Architecture, MediaShape, Result, TensorRank};

fn read(config: &Value) -> Result<Architecture> {
    Architecture::from_config_json(&config.to_string())
}

/// The 7B models of Qwen2-VL and Qwen2.5-VL, with their text keys at the top.
fn qwen2(model_type: &str, tower: Value) -> Value {
    json!({
        "model_type": model_type, "hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28,
        "num_attention_heads": 28, "num_key_value_heads": 4, "vision_config": tower,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    })
}

fn qwen3_vl(tower: Value) -> Value {
    let text = json!({"intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8});
    json!({"model_type": "qwen3_vl", "text_config": text, "vision_config": tower})
}

fn mllama(tower: Value) -> Value {
    json!({"model_type": "mllama", "text_config": {}, "vision_config": tower})
}

fn llama4() -> Value {
    json!({"model_type": "llama4", "text_config": {}, "vision_config": {"hidden_size": 1408, "image_size": 336}})
}

#[test]
fn parameter_counts_match_published_models() {
    let sparse = json!({
        "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    });
    let dots = json!({
        "model_type": "dots_ocr", "hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28,
        "num_attention_heads": 12, "num_key_value_heads": 2, "vision_config": {},
    });
    for (name, parameters, config) in [
        ("Qwen2-VL-7B", 8_291_375_616, qwen2("qwen2_vl", json!({}))),
        ("Qwen2.5-VL-7B", 8_292_166_656, qwen2("qwen2_5_vl", json!({"hidden_size": 1280}))),
        ("Qwen3-VL-8B", 8_767_123_696, qwen3_vl(json!({}))),
        (
            "Qwen3-VL-30B-A3B",
            31_070_754_032,
            json!({"model_type": "qwen3_vl_moe", "text_config": sparse, "vision_config": {}}),
        ),
        ("dots.ocr", 3_039_179_264, dots),
        ("Llama 3.2 11B Vision", 10_670_220_835, mllama(json!({"image_size": 560}))),
        ("Llama 4 Scout", 108_641_793_536, llama4()),
    ] {
        let model = read(&config).unwrap();
        assert_eq!(model.parameters(), parameters, "{name}");
        assert_eq!(model.tensors().iter().map(|tensor| tensor.elements()).sum::<u64>(), parameters, "{name}");
    }
}

#[test]
fn shapes_give_the_published_numbers_of_tokens() {
    let rows = |config: &Value, frames, height, width| {
        let (vision, shape) = (read(config).unwrap().vision.unwrap(), MediaShape { frames, height, width });
        vision.check(shape).map(|()| vision.feature_rows(shape))
    };
    assert_eq!(rows(&qwen3_vl(json!({})), 1, 1024, 1024), Ok(1024));
    assert_eq!(rows(&qwen3_vl(json!({})), 5, 64, 96), Ok(18));
    assert_eq!([rows(&llama4(), 1, 336, 336), rows(&llama4(), 1, 336, 672)], [Ok(144), Ok(3 * 144)]);
    assert_eq!(rows(&mllama(json!({})), 1, 448, 896), Ok(4 * 1025));
    assert!(rows(&qwen3_vl(json!({})), 1, 1024, 1000).unwrap_err().contains("squares of 32"));
    assert!(rows(&llama4(), 2, 336, 336).unwrap_err().contains("2 frames"));
    assert!(rows(&mllama(json!({})), 1, 896, 1344).unwrap_err().contains("2 rows of 3 tiles"));
}

#[test]
fn features_are_read_by_the_layers_that_need_them() {
    let (deep, crossing) = (read(&qwen3_vl(json!({}))).unwrap(), read(&mllama(json!({}))).unwrap());
    assert_eq!([0..1, 2..9, 3..36].map(|layers| deep.reads_features(layers)), [true, true, false]);
    assert_eq!([0..3, 2..4, 39..40].map(|layers| crossing.reads_features(layers)), [false, true, false]);
    let blind = deep.language_only();
    assert!(!blind.reads_features(0..36) && blind.is_ignorable(&blind.own_name("visual.pos_embed.weight")));
}

#[test]
fn a_split_tower_is_smaller_even_where_a_rank_has_no_head() {
    let model = read(&qwen3_vl(json!({"num_heads": 3}))).unwrap();
    let vision = model.vision.as_ref().unwrap();
    let ranks = [0, 3].map(|rank| TensorRank::new(rank, 4).unwrap());
    assert_eq!(ranks.map(|rank| rank.tower_heads(&vision.tower).len()), [1, 0]);
    let bytes = [TensorRank::ALONE, ranks[0], ranks[1]].map(|rank| model.on_gpu().tower(rank));
    assert!(bytes.is_sorted_by(|larger, smaller| larger > smaller), "{bytes:?}");
}

#[test]
fn towers_that_cannot_work_are_refused_by_name() {
    let mut sections = qwen2("qwen2_vl", json!({}));
    sections["rope_scaling"]["mrope_section"] = json!([16, 24, 25]);
    for (config, expected) in [
        (sections, "`rope_scaling.mrope_section` is [16,24,25]; its three numbers must sum to 64"),
        (qwen3_vl(json!({"num_heads": 7})), "`vision_config.num_heads` is 7"),
        (qwen3_vl(json!({"in_channels": 4})), "`vision_config.in_channels` is 4"),
        (qwen3_vl(json!({"hidden_act": "relu"})), "`vision_config.hidden_act` is \"relu\""),
        (qwen3_vl(json!({"out_hidden_size": 8})), "it must be 4096"),
        (qwen3_vl(json!({"depth": 20})), "ascending blocks below 20"),
        (qwen3_vl(json!({"patch_size": 0})), "`vision_config.patch_size` is 0"),
        (mllama(json!({"image_size": 450})), "a multiple of 14 pixels"),
        (mllama(json!({"supported_aspect_ratios": [[2, 3]]})), "at most 4 tiles"),
        (mllama(json!({"num_hidden_layers": 30})), "blocks below 30"),
    ] {
        let error = read(&config).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
