//! Qwen3.5-MoE's text model: Qwen3.5 with Qwen2-MoE's experts in every layer.

use super::blocks::{Decoder, Defaults, expert_size};
use super::{Family, qwen2_moe, qwen3_5};
use crate::json::Fields;
use crate::{Architecture, Result, Routing};

pub(super) const FAMILY: Family = Family { name: "qwen3_5_moe_text", class: "Qwen3_5MoeForCausalLM", read };

pub(super) const DEFAULTS: Defaults =
    Defaults { hidden_size: 2048, layers: 40, kv_heads: Some(2), ..qwen3_5::DEFAULTS };

fn read(config: &Fields<'_>) -> Result<Architecture> {
    assemble(config, &Decoder::read(config, &DEFAULTS)?, FAMILY.name).map(qwen3_5::without_tower)
}

pub(super) fn assemble(config: &Fields<'_>, decoder: &Decoder, family: &'static str) -> Result<Architecture> {
    // The reference code does not read `norm_topk_prob`.
    let routing = Routing { renormalise: true, ..qwen2_moe::routing(config, 256, 8)? };
    let sizes = [expert_size(config, 512)?, qwen2_moe::shared_size(config, 512)?];
    qwen3_5::hybrid(config, decoder, family, |decoder, layer| qwen2_moe::experts(decoder, layer, routing, sizes).into())
}
