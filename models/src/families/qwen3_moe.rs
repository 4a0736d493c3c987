//! Qwen3-MoE: Qwen3's attention, and Qwen2-MoE's experts without the shared one.

use super::blocks::{Bias, Decoder, Defaults, expert_size};
use super::{Family, qwen2, qwen2_moe};
use crate::json::Fields;
use crate::{Architecture, Attention, NormSpan, Result};

pub(super) const FAMILY: Family = Family { name: "qwen3_moe", class: "Qwen3MoeForCausalLM", read };

const DEFAULTS: Defaults =
    Defaults { intermediate_size: 6144, query_heads: 32, kv_heads: Some(4), ..qwen2_moe::DEFAULTS };

fn read(config: &Fields<'_>) -> Result<Architecture> {
    let decoder = Decoder::read(config, &DEFAULTS)?;
    let (bias, reach) = (Bias::read(config, "attention_bias")?, qwen2::window(config)?);
    let (routing, size) = (qwen2_moe::routing(config, 128, 8)?, expert_size(config, 768)?);
    let has_experts = qwen2_moe::sparse_layers(config)?;
    Ok(decoder.assemble(FAMILY.name, |layer| {
        let feed_forward = match has_experts(layer) {
            true => decoder.experts(layer, "mlp", routing, size).into(),
            false => decoder.dense(layer, Bias::Absent),
        };
        (Attention { reach, ..decoder.normed_attention(layer, NormSpan::EachHead, bias) }.into(), feed_forward)
    }))
}
