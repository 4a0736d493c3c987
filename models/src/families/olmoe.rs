//! OLMoE: experts in every layer, and norms across all heads of queries and keys.

use super::blocks::{Bias, Decoder, Defaults};
use super::{Family, olmo, qwen2_moe};
use crate::json::Fields;
use crate::{Architecture, Attention, NormSpan, Result};

pub(super) const FAMILY: Family = Family { name: "olmoe", class: "OlmoeForCausalLM", read };

const DEFAULTS: Defaults = Defaults {
    hidden_size: 2048,
    intermediate_size: 2048,
    layers: 16,
    query_heads: 16,
    positions: 4096,
    ..olmo::DEFAULTS
};

fn read(config: &Fields<'_>) -> Result<Architecture> {
    let decoder = Decoder::read(config, &DEFAULTS)?;
    let (bias, clip) = (Bias::read(config, "attention_bias")?, olmo::clip(config)?);
    let routing = qwen2_moe::routing(config, 64, 8)?;
    Ok(decoder.assemble(FAMILY.name, |layer| {
        let attention = Attention { clip, ..decoder.normed_attention(layer, NormSpan::AllHeads, bias) };
        (attention.into(), decoder.experts(layer, "mlp", routing, decoder.intermediate_size).into())
    }))
}
