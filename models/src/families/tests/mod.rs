use serde_json::{Value, json};

mod experts;
mod hybrid;
mod published;
mod vision;

use crate::{Architecture, Attention, Dtype, Mixer, Reach, Result};

/// A small config of this family, with `changes` laid over it.
fn read(model_type: &str, changes: Value) -> Result<Architecture> {
    let mut config = json!({
        "model_type": model_type, "hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 4,
        "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 544, "max_position_embeddings": 4096,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Architecture::from_config_json(&config.to_string())
}

fn attention(model: &Architecture, layer: usize) -> &Attention {
    let Mixer::Attention(attention) = &model.layers[layer].mixer else { panic!("layer {layer} has latent attention") };
    attention
}

fn windows(model_type: &str, changes: Value) -> Vec<Option<usize>> {
    let model = read(model_type, changes).unwrap();
    let window = |layer| if let Reach::Window(tokens) = attention(&model, layer).reach { Some(tokens) } else { None };
    (0..4).map(window).collect()
}

fn biased(model_type: &str, changes: Value) -> Vec<String> {
    let names = read(model_type, changes).unwrap().tensors().into_iter().map(|tensor| tensor.name);
    let projection = |name: String| {
        Some(name.strip_prefix("model.layers.0.")?.strip_suffix("_proj.bias")?.split_once('.')?.1.to_owned())
    };
    names.filter_map(projection).collect()
}

#[test]
fn both_dialects_give_the_same_architecture() {
    let new = json!({
        "dtype": "float16", "head_dim": 64,
        "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 50000.0},
    });
    let new = read("llama", new).unwrap();
    assert_eq!(new.dtype, Some(Dtype::F16));
    for old in [
        json!({"torch_dtype": "float16", "rope_theta": 50000, "rope_scaling": {"type": "linear", "factor": 4}}),
        json!({
            "torch_dtype": "float32", "dtype": "float16", "head_dim": null, "hidden_size": 256.0,
            "rope_parameters": {"rope_type": "default", "rope_theta": 5e4},
            "rope_scaling": {"rope_type": "linear", "factor": 4}, "quantization_config": null,
        }),
    ] {
        assert_eq!(read("llama", old).unwrap(), new);
    }
}

#[test]
fn biases_follow_the_family_and_its_flags() {
    assert!(biased("llama", json!({})).is_empty());
    assert_eq!(biased("llama", json!({"attention_bias": true})), ["q", "k", "v", "o"]);
    assert_eq!(biased("llama", json!({"mlp_bias": true})), ["gate", "up", "down"]);
    assert_eq!(biased("qwen2", json!({})), ["q", "k", "v"]);
    assert!(biased("qwen3", json!({})).is_empty());
    assert_eq!(biased("qwen3", json!({"attention_bias": true})), ["q", "k", "v", "o"]);
}

#[test]
fn qwen3_has_head_norms_and_its_own_head_size() {
    let model = read("qwen3", json!({})).unwrap();
    assert_eq!(attention(&model, 1).head_size, 128);
    assert_eq!(
        attention(&model, 1).qk_norms.as_ref().unwrap().key.weight.as_ref().unwrap().tensor.name,
        "model.layers.1.self_attn.k_norm.weight"
    );
    let output = model.tensors().into_iter().find(|tensor| tensor.name.ends_with("o_proj.weight")).unwrap();
    assert_eq!(output.shape, [256, 512]);
}

#[test]
fn null_kv_heads_means_one_for_each_query_head() {
    assert_eq!(attention(&read("qwen2", json!({"num_key_value_heads": null})).unwrap(), 0).kv_heads, 4);
}

#[test]
fn windows_apply_to_the_right_layers() {
    let alternating = json!(["sliding_attention", "full_attention", "sliding_attention", "full_attention"]);
    assert_eq!(windows("mistral", json!({})), [Some(4096); 4]);
    assert_eq!(windows("mistral", json!({"sliding_window": null})), [None; 4]);
    assert_eq!(windows("llama", json!({"sliding_window": 16})), [None; 4]);
    for family in ["qwen2", "qwen3"] {
        assert_eq!(windows(family, json!({"sliding_window": 16, "max_window_layers": 0})), [None; 4]);
        let late = json!({"sliding_window": 16, "use_sliding_window": true, "max_window_layers": 3});
        assert_eq!(windows(family, late), [None, None, None, Some(16)]);
    }
    let on = json!({"sliding_window": 16, "use_sliding_window": true, "max_window_layers": 2});
    assert_eq!(windows("qwen2_moe", on.clone()), [Some(16), None, None, None]);
    assert_eq!(windows("qwen3_moe", on.clone()), [Some(16); 4]);
    assert_eq!(windows("mixtral", on), [Some(16); 4]);
    assert_eq!(windows("mixtral", json!({})), [None; 4]);
    for family in ["qwen2", "qwen3", "mistral"] {
        let listed = json!({"sliding_window": 16, "use_sliding_window": true, "layer_types": alternating});
        assert_eq!(windows(family, listed), [Some(16), None, Some(16), None]);
    }
}

#[test]
fn only_a_tied_model_ignores_a_stored_head() {
    let tied = read("llama", json!({"tie_word_embeddings": true})).unwrap();
    assert_eq!((tied.head.is_tied(), tied.head_weight().tensor.name.as_str()), (true, "model.embed_tokens.weight"));
    assert!(tied.is_ignorable("lm_head.weight"));
    let untied = read("llama", json!({})).unwrap();
    assert!(!untied.is_ignorable("lm_head.weight"));
    assert!(untied.is_ignorable("model.layers.3.self_attn.rotary_emb.inv_freq"));
}

#[test]
fn what_we_cannot_run_is_refused_by_name() {
    for (changes, expected) in [
        (json!({"model_type": "gpt2"}), "`model_type` is \"gpt2\"; the supported types are deepseek_v2, deepseek_v3"),
        (json!({"model_type": null}), "`model_type` is null"),
        (json!({"architectures": ["Qwen2ForSequenceClassification"]}), "Qwen2ForSequenceClassification"),
        (json!({"hidden_act": "gelu"}), "`hidden_act` is \"gelu\""),
        (json!({"quantization_config": {"quant_method": "hqq"}}), "hqq"),
        (json!({"torch_dtype": "int8"}), "`torch_dtype` is \"int8\""),
        (json!({"rope_scaling": {"type": "spiral"}}), "`rope_scaling.type` is \"spiral\""),
        (json!({"rope_parameters": {"rope_type": "axial"}}), "`rope_parameters.rope_type` is \"axial\""),
        (json!({"rope_scaling": {"factor": 2}}), "`rope_scaling.rope_type` is missing"),
        (json!({"rope_scaling": {"type": "linear"}}), "`rope_scaling.factor` is missing"),
        (json!({"rope_scaling": {"type": "longrope", "short_factor": [1]}}), "must list 32 numbers"),
        (json!({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}), "one rope for all layers"),
        (json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "partial_rotary_factor` is 0.5"),
        (json!({"rope_theta": 0}), "`rope_theta` is 0"),
        (json!({"num_attention_heads": 0}), "`num_attention_heads` is 0"),
        (json!({"num_key_value_heads": 3}), "3 KV heads do not divide the 4"),
        (json!({"num_hidden_layers": 1e12}), "`num_hidden_layers`"),
        (json!({"vocab_size": -1}), "`vocab_size` is -1"),
        (json!({"hidden_size": 2}), "a head has 0 values"),
        (json!({"hidden_size": 256.5}), "`hidden_size` is 256.5"),
        (json!({"head_dim": 63}), "`head_dim` is 63"),
        (json!({"tie_word_embeddings": "no"}), "true or false"),
        (json!({"layer_types": ["full_attention"]}), "has 1 entries"),
        (json!({"layer_types": ["linear_attention"]}), "linear_attention"),
    ] {
        let error = read("qwen2", changes).unwrap_err().to_string();
        assert!(error.starts_with("config.json: ") && error.contains(expected), "{error}");
    }
}
