//! Mistral: Llama with a sliding window.

use super::decoder::{Bias, Decoder, Defaults, sliding_window};
use crate::json::Fields;
use crate::{Architecture, Attention, Mixer, Result};

pub(super) const NAME: &str = "mistral";

const DEFAULTS: Defaults =
    Defaults { vocabulary: 32_000, intermediate_size: 14_336, positions: 131_072, kv_heads: Some(8), head_size: None };

pub(super) fn read(config: &Fields<'_>) -> Result<Architecture> {
    let decoder = Decoder::read(config, &DEFAULTS)?;
    let window = sliding_window(config)?;
    // Ministral has this model type, and a window in only some layers.
    let windows = decoder.windows_by_type(config, window)?.unwrap_or_else(|| vec![window; decoder.layers]);
    Ok(decoder.assemble(NAME, |layer| {
        let attention = Attention { window: windows[layer], ..decoder.attention(layer, Bias::Absent, Bias::Absent) };
        (Mixer::Attention(attention), decoder.dense(layer, Bias::Absent))
    }))
}
