//! Qwen1.5, Qwen2 and Qwen2.5: biases on queries, keys and values, and an optional window in the later layers.

use super::decoder::{Bias, Decoder, Defaults, sliding_window};
use crate::json::Fields;
use crate::{Architecture, Attention, Mixer, Result};

pub(super) const NAME: &str = "qwen2";

pub(super) const DEFAULTS: Defaults =
    Defaults { vocabulary: 151_936, intermediate_size: 22_016, positions: 32_768, kv_heads: Some(32), head_size: None };

pub(super) fn read(config: &Fields<'_>) -> Result<Architecture> {
    let decoder = Decoder::read(config, &DEFAULTS)?;
    let windows = windows(config, &decoder)?;
    Ok(decoder.assemble(NAME, |layer| {
        let attention = Attention { window: windows[layer], ..decoder.attention(layer, Bias::Present, Bias::Absent) };
        (Mixer::Attention(attention), decoder.dense(layer, Bias::Absent))
    }))
}

pub(super) fn windows(config: &Fields<'_>, decoder: &Decoder) -> Result<Vec<Option<usize>>> {
    let window = if config.flag("use_sliding_window")?.unwrap_or(false) { sliding_window(config)? } else { None };
    if let Some(windows) = decoder.windows_by_type(config, window)? {
        return Ok(windows);
    }
    // Despite its name, this counts the first layers, which have no window.
    let full_layers = config.count("max_window_layers", 0..=i32::MAX as usize)?.unwrap_or(28);
    Ok((0..decoder.layers).map(|layer| window.filter(|_| layer >= full_layers)).collect())
}
