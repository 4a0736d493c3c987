//! Qwen3: Qwen2 with a norm on each query and key head, and no biases by default.

use super::decoder::{Bias, Decoder, Defaults};
use super::qwen2;
use crate::json::Fields;
use crate::{Architecture, Attention, Mixer, Result};

pub(super) const NAME: &str = "qwen3";

const DEFAULTS: Defaults = Defaults { head_size: Some(128), ..qwen2::DEFAULTS };

pub(super) fn read(config: &Fields<'_>) -> Result<Architecture> {
    let decoder = Decoder::read(config, &DEFAULTS)?;
    let bias = Bias::read(config, "attention_bias")?;
    let windows = qwen2::windows(config, &decoder)?;
    Ok(decoder.assemble(NAME, |layer| {
        let head_norms = Some(decoder.head_norms(layer));
        let attention = Attention { window: windows[layer], head_norms, ..decoder.attention(layer, bias, bias) };
        (Mixer::Attention(attention), decoder.dense(layer, Bias::Absent))
    }))
}
