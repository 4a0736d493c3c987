//! Multi-head latent attention, as DeepSeek-V2 introduced it.

use super::attention::pairs_to_halves;
use super::{Bias, Decoder};
use crate::json::Fields;
use crate::{LatentAttention, Mixer, Norm, QueryCompression, Result};

/// The reference code does not pass `rms_norm_eps` to the norms of the two latents.
const EPSILON: f32 = 1e-6;

pub struct LatentDefaults {
    pub query_size: usize,
    pub latent_size: usize,
    pub key_size: usize,
    /// None for the hidden size over the heads.
    pub value_size: Option<usize>,
}

/// The decoder's head size is that of the part that rope turns.
pub struct Latent {
    /// Whether rope turns neighbours.
    pub interleaved: bool,
    query_size: Option<usize>,
    latent_size: usize,
    key_size: usize,
    value_size: usize,
    bias: Bias,
}

impl Latent {
    pub fn read(config: &Fields<'_>, decoder: &Decoder, defaults: &LatentDefaults) -> Result<Self> {
        let query_size = config.count("q_lora_rank", 0..=1 << 16)?.unwrap_or(defaults.query_size);
        let value_size = defaults.value_size.unwrap_or((decoder.hidden_size / decoder.query_heads).clamp(1, 1024));
        Ok(Self {
            interleaved: false,
            query_size: Some(query_size).filter(|&size| size > 0 && !config.is_null("q_lora_rank")),
            latent_size: config.count("kv_lora_rank", 1..=1 << 16)?.unwrap_or(defaults.latent_size),
            key_size: config.count("qk_nope_head_dim", 1..=1024)?.unwrap_or(defaults.key_size),
            value_size: config.count("v_head_dim", 1..=1024)?.unwrap_or(value_size),
            bias: Bias::read(config, "attention_bias")?,
        })
    }

    pub fn mixer(&self, decoder: &Decoder, layer: usize) -> Mixer {
        let Self { latent_size, key_size, value_size, bias, .. } = *self;
        let (hidden, heads, rope_size) = (decoder.hidden_size, decoder.query_heads, decoder.head_size);
        let projection = |name, shape, bias| decoder.projection(layer, &format!("self_attn.{name}"), shape, bias);
        let norm = |name, size| Norm { epsilon: EPSILON, ..decoder.norm(&decoder.name(layer, name), size) };

        let query_name = if self.query_size.is_some() { "q_b_proj" } else { "q_proj" };
        let query_shape = [heads * (key_size + rope_size), self.query_size.unwrap_or(hidden)];
        let mut query = projection(query_name, query_shape, Bias::Absent);
        let mut compress = projection("kv_a_proj_with_mqa", [latent_size + rope_size, hidden], bias);
        if self.interleaved {
            query = pairs_to_halves(&query, key_size, rope_size);
            compress = pairs_to_halves(&compress, latent_size, rope_size);
        }
        Mixer::Latent(Box::new(LatentAttention {
            heads,
            latent_size,
            rope_size,
            key_size,
            value_size,
            scale: (((key_size + rope_size) as f64).powf(-0.5) * decoder.rope.latent_score_scale()) as f32,
            query_compression: self.query_size.map(|size| QueryCompression {
                down: projection("q_a_proj", [size, hidden], bias),
                norm: norm("self_attn.q_a_layernorm", size),
            }),
            query,
            compress,
            latent_norm: norm("self_attn.kv_a_layernorm", latent_size),
            expand: projection("kv_b_proj", [heads * (key_size + value_size), latent_size], Bias::Absent).weight,
            output: projection("o_proj", [hidden, heads * value_size], bias),
            cache: crate::CacheType::Wide,
        }))
    }
}
