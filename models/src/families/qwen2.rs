//! Qwen1.5, Qwen2 and Qwen2.5: biases on queries, keys and values, and an optional window in the later layers.

use super::Family;
use super::blocks::{Bias, Decoder, Defaults, layer_reaches, sliding_window};
use crate::json::Fields;
use crate::{Architecture, Attention, Reach, Result};

pub(super) const FAMILY: Family = Family { name: "qwen2", class: "Qwen2ForCausalLM", read };

pub(super) const DEFAULTS: Defaults = Defaults {
    vocabulary: 151_936,
    intermediate_size: 22_016,
    positions: 32_768,
    kv_heads: Some(32),
    ..Defaults::LLAMA
};

fn read(config: &Fields<'_>) -> Result<Architecture> {
    assemble(config, &Decoder::read(config, &DEFAULTS)?, FAMILY.name)
}

pub(super) fn assemble(config: &Fields<'_>, decoder: &Decoder, family: &'static str) -> Result<Architecture> {
    let reaches = reaches(config, decoder)?;
    Ok(decoder.assemble(family, |layer| {
        let attention = Attention { reach: reaches[layer], ..decoder.attention(layer, Bias::Present, Bias::Absent) };
        (attention.into(), decoder.dense(layer, Bias::Absent))
    }))
}

pub(super) fn reaches(config: &Fields<'_>, decoder: &Decoder) -> Result<Vec<Reach>> {
    // Despite its name, this counts the first layers, which have no window.
    let full_layers = max_window_layers(config, 28)?;
    layer_reaches(config, decoder.layers, ("sliding_attention", window(config)?), |layer| layer >= full_layers)
}

pub(super) fn window(config: &Fields<'_>) -> Result<Reach> {
    if config.flag("use_sliding_window")?.unwrap_or(false) { sliding_window(config, 4096) } else { Ok(Reach::All) }
}

pub(super) fn max_window_layers(config: &Fields<'_>, default: usize) -> Result<usize> {
    Ok(config.count("max_window_layers", 0..=i32::MAX as usize)?.unwrap_or(default))
}
