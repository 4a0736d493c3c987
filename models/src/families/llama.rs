//! Llama 1 to 3, and models built like them, such as SmolLM2 and TinyLlama.

use super::decoder::{Bias, Decoder, Defaults};
use crate::json::Fields;
use crate::{Architecture, Mixer, Result};

pub(super) const NAME: &str = "llama";

const DEFAULTS: Defaults =
    Defaults { vocabulary: 32_000, intermediate_size: 11_008, positions: 2048, kv_heads: None, head_size: None };

pub(super) fn read(config: &Fields<'_>) -> Result<Architecture> {
    let decoder = Decoder::read(config, &DEFAULTS)?;
    let attention_bias = Bias::read(config, "attention_bias")?;
    let mlp_bias = Bias::read(config, "mlp_bias")?;
    Ok(decoder.assemble(NAME, |layer| {
        (Mixer::Attention(decoder.attention(layer, attention_bias, attention_bias)), decoder.dense(layer, mlp_bias))
    }))
}
