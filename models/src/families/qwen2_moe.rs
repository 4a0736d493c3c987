//! Qwen1.5-MoE and Qwen2-MoE: Qwen2 with experts, and a shared one behind a sigmoid gate.

use super::blocks::{Bias, Decoder, Defaults, expert_size, layer_numbers, layer_reaches, softmax_routing};
use super::{Family, qwen2};
use crate::json::Fields;
use crate::{Architecture, Attention, Experts, Result, Routing};

pub(super) const FAMILY: Family = Family { name: "qwen2_moe", class: "Qwen2MoeForCausalLM", read };

pub(super) const DEFAULTS: Defaults = Defaults {
    hidden_size: 2048,
    intermediate_size: 5632,
    layers: 24,
    query_heads: 16,
    kv_heads: Some(16),
    ..qwen2::DEFAULTS
};

fn read(config: &Fields<'_>) -> Result<Architecture> {
    let decoder = Decoder::read(config, &DEFAULTS)?;
    let bias = Bias::when(config.flag("qkv_bias")?.unwrap_or(true));
    // Unlike in Qwen2, the window is in every other one of the first layers.
    let (window, first_layers) = (("sliding_attention", qwen2::window(config)?), qwen2::max_window_layers(config, 28)?);
    let reaches = layer_reaches(config, decoder.layers, window, |layer| layer % 2 == 0 && layer < first_layers)?;
    let (routing, sizes) = (routing(config, 60, 4)?, [expert_size(config, 1408)?, shared_size(config, 5632)?]);
    let has_experts = sparse_layers(config)?;
    Ok(decoder.assemble(FAMILY.name, |layer| {
        let attention = Attention { reach: reaches[layer], ..decoder.attention(layer, bias, Bias::Absent) };
        let experts = || experts(&decoder, layer, routing, sizes);
        (attention.into(), if has_experts(layer) { experts().into() } else { decoder.dense(layer, Bias::Absent) })
    }))
}

pub(super) fn experts(decoder: &Decoder, layer: usize, routing: Routing, [size, shared_size]: [usize; 2]) -> Experts {
    Experts {
        shared: (shared_size > 0).then(|| decoder.gated(layer, "mlp.shared_expert", shared_size, Bias::Absent)),
        shared_gate: (shared_size > 0).then(|| decoder.router(layer, "mlp.shared_expert_gate", 1)),
        ..decoder.experts(layer, "mlp", routing, size)
    }
}

pub(super) fn shared_size(config: &Fields<'_>, default: usize) -> Result<usize> {
    Ok(config.count("shared_expert_intermediate_size", 0..=1 << 20)?.unwrap_or(default))
}

pub(super) fn routing(config: &Fields<'_>, experts: usize, chosen: usize) -> Result<Routing> {
    let routing =
        softmax_routing(config, (&["num_experts", "num_local_experts"], experts), (&["num_experts_per_tok"], chosen))?;
    Ok(Routing { renormalise: config.flag("norm_topk_prob")?.unwrap_or(false), ..routing })
}

/// Whether a layer has experts.
pub(super) fn sparse_layers(config: &Fields<'_>) -> Result<impl Fn(usize) -> bool> {
    let dense = layer_numbers(config, "mlp_only_layers")?.unwrap_or_default();
    let step = config.count("decoder_sparse_step", 1..=1024)?.unwrap_or(1);
    Ok(move |layer: usize| !dense.contains(&layer) && (layer + 1).is_multiple_of(step))
}
