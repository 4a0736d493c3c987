mod adapters;
mod cases;
mod cuts;
mod encoders;
mod experts;
mod machine;
mod properties;
mod quantised;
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

/// With 28 layers and 32 blocks in its tower it is Qwen2-VL-7B.
pub fn illustrated(layers: usize, blocks: usize) -> Architecture {
    Architecture::from_config_json(&format!(
        r#"{{"model_type": "qwen2_vl", "num_hidden_layers": {layers}, "num_attention_heads": 28,
            "num_key_value_heads": 4, "hidden_size": 3584, "intermediate_size": 18944, "vocab_size": 152064,
            "max_position_embeddings": 32768, "rope_scaling": {{"type": "mrope", "mrope_section": [16, 24, 24]}},
            "vision_config": {{"depth": {blocks}, "embed_dim": 1280, "num_heads": 16, "hidden_size": 3584}}}}"#
    ))
    .unwrap()
}

/// With 32 layers and 8 experts of 14,336 it is Mixtral 8x7B.
pub fn mixtral(layers: usize, experts: usize, intermediate: usize) -> Architecture {
    Architecture::from_config_json(&format!(
        r#"{{"model_type": "mixtral", "num_hidden_layers": {layers}, "num_attention_heads": 32,
            "num_key_value_heads": 8, "hidden_size": 4096, "intermediate_size": {intermediate}, "vocab_size": 32000,
            "num_local_experts": {experts}, "num_experts_per_tok": 2, "max_position_embeddings": 32768}}"#
    ))
    .unwrap()
}

/// With 61 layers and 256 experts it is DeepSeek-V3. Its first three layers are dense.
pub fn deepseek(layers: usize, experts: usize) -> Architecture {
    Architecture::from_config_json(&format!(
        r#"{{"model_type": "deepseek_v3", "num_hidden_layers": {layers}, "num_attention_heads": 128,
            "num_key_value_heads": 128, "hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048,
            "n_routed_experts": {experts}, "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8,
            "topk_group": 4, "first_k_dense_replace": 3, "q_lora_rank": 1536, "kv_lora_rank": 512,
            "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "vocab_size": 129280,
            "max_position_embeddings": 163840}}"#
    ))
    .unwrap()
}
