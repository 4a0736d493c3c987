mod cases;
mod machine;
mod properties;
mod scale;
mod world;

use flotilla_models::Architecture;

const GIB: u64 = 1 << 30;

/// A Llama with 128,256 tokens and heads of 128.
pub fn llama(layers: usize, heads: usize) -> Architecture {
    let (hidden, intermediate) = (heads * 128, heads * 448);
    Architecture::from_config_json(&format!(
        r#"{{"model_type": "llama", "num_hidden_layers": {layers}, "num_attention_heads": {heads},
            "num_key_value_heads": 8, "hidden_size": {hidden}, "intermediate_size": {intermediate},
            "vocab_size": 128256, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "rope_theta": 500000}}"#
    ))
    .unwrap()
}
