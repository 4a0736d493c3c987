//! Qwen3-MoE: Qwen3's attention, and Qwen2-MoE's experts without the shared one.

use super::blocks::{Bias, Decoder, Defaults, expert_size};
use super::{Family, qwen2, qwen2_moe};
use crate::json::Fields;
use crate::{Architecture, Attention, NormSpan, Result, Routing};

pub(super) const FAMILY: Family = Family { name: "qwen3_moe", class: "Qwen3MoeForCausalLM", read };

pub(super) const DEFAULTS: Defaults =
    Defaults { intermediate_size: 6144, query_heads: 32, kv_heads: Some(4), ..qwen2_moe::DEFAULTS };

fn read(config: &Fields<'_>) -> Result<Architecture> {
    assemble(config, &Decoder::read(config, &DEFAULTS)?, FAMILY.name, qwen2_moe::routing(config, 128, 8)?)
}

pub(super) fn assemble(
    config: &Fields<'_>,
    decoder: &Decoder,
    family: &'static str,
    routing: Routing,
) -> Result<Architecture> {
    let (bias, reach) = (Bias::read(config, "attention_bias")?, qwen2::window(config)?);
    let size = expert_size(config, 768)?;
    let has_experts = qwen2_moe::sparse_layers(config)?;
    Ok(decoder.assemble(family, |layer| {
        let feed_forward = match has_experts(layer) {
            true => decoder.experts(layer, "mlp", routing, size).into(),
            false => decoder.dense(layer, Bias::Absent),
        };
        (Attention { reach, ..decoder.normed_attention(layer, NormSpan::EachHead, bias) }.into(), feed_forward)
    }))
}
