//! Mistral: Llama with a sliding window.

use super::Family;
use super::blocks::{Bias, Decoder, Defaults, layer_reaches, sliding_window};
use crate::json::Fields;
use crate::{Architecture, Attention, Result};

pub(super) const FAMILY: Family = Family { name: "mistral", class: "MistralForCausalLM", read };

pub(super) const DEFAULTS: Defaults =
    Defaults { intermediate_size: 14_336, positions: 131_072, kv_heads: Some(8), ..Defaults::LLAMA };

fn read(config: &Fields<'_>) -> Result<Architecture> {
    let decoder = Decoder::read(config, &DEFAULTS)?;
    // Ministral has this model type, and a window in only some layers.
    let reaches =
        layer_reaches(config, decoder.layers, ("sliding_attention", sliding_window(config, 4096)?), |_| true)?;
    Ok(decoder.assemble(FAMILY.name, |layer| {
        let attention = Attention { reach: reaches[layer], ..decoder.attention(layer, Bias::Absent, Bias::Absent) };
        (attention.into(), decoder.dense(layer, Bias::Absent))
    }))
}
