//! Qwen3: Qwen2 with a norm on each query and key head, and no biases by default.

use super::blocks::{Bias, Decoder, Defaults};
use super::{Family, qwen2};
use crate::json::Fields;
use crate::{Architecture, Attention, NormSpan, Result};

pub(super) const FAMILY: Family = Family { name: "qwen3", class: "Qwen3ForCausalLM", read };

pub(super) const DEFAULTS: Defaults = Defaults { head_size: Some(128), ..qwen2::DEFAULTS };

fn read(config: &Fields<'_>) -> Result<Architecture> {
    assemble(config, &Decoder::read(config, &DEFAULTS)?, FAMILY.name)
}

pub(super) fn assemble(config: &Fields<'_>, decoder: &Decoder, family: &'static str) -> Result<Architecture> {
    let bias = Bias::read(config, "attention_bias")?;
    let reaches = qwen2::reaches(config, decoder)?;
    Ok(decoder.assemble(family, |layer| {
        let attention =
            Attention { reach: reaches[layer], ..decoder.normed_attention(layer, NormSpan::EachHead, bias) };
        (attention.into(), decoder.dense(layer, Bias::Absent))
    }))
}
