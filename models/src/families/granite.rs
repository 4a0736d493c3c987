//! Granite: Llama with multipliers on the embedding, the scores, the residuals and the logits.

use super::Family;
use super::blocks::{Bias, Decoder, Defaults, Multipliers, multiplier};
use crate::json::Fields;
use crate::{Architecture, Attention, FeedForward, Result};

pub(super) const FAMILY: Family = Family { name: "granite", class: "GraniteForCausalLM", read };

fn read(config: &Fields<'_>) -> Result<Architecture> {
    let bias = Bias::read(config, "mlp_bias")?;
    assemble(config, FAMILY.name, |decoder, layer| decoder.dense(layer, bias))
}

pub(super) fn assemble(
    config: &Fields<'_>,
    family: &'static str,
    feed_forward: impl Fn(&Decoder, usize) -> FeedForward,
) -> Result<Architecture> {
    let decoder = Decoder::read(config, &Defaults::LLAMA)?;
    let bias = Bias::read(config, "attention_bias")?;
    let scale = multiplier(config, "attention_multiplier", 1.0)? as f32;
    let multipliers = Multipliers {
        embedding: multiplier(config, "embedding_multiplier", 1.0)?,
        residual: multiplier(config, "residual_multiplier", 1.0)?,
        logits: multiplier(config, "logits_scaling", 1.0)?.recip(),
    };
    Ok(multipliers.apply(decoder.assemble(family, |layer| {
        (Attention { scale, ..decoder.attention(layer, bias, bias) }.into(), feed_forward(&decoder, layer))
    })))
}
