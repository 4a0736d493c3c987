//! ERNIE-4.5-MoE: interleaved rope, and softmax routing with a correction bias.

use super::Family;
use super::blocks::{Bias, Decoder, Defaults, expert_size, interleave_rope, softmax_routing};
use crate::architecture::Unused;
use crate::json::{Fields, as_integer};
use crate::{Architecture, Experts, Parameter, Result};

pub(super) const FAMILY: Family = Family { name: "ernie4_5_moe", class: "Ernie4_5_MoeForCausalLM", read };

const DEFAULTS: Defaults = Defaults {
    vocabulary: 103_424,
    hidden_size: 2560,
    intermediate_size: 12_288,
    layers: 28,
    query_heads: 20,
    kv_heads: Some(4),
    positions: 131_072,
    rope_base: 5e5,
    epsilon: 1e-5,
    tied: true,
    ..Defaults::LLAMA
};

fn read(config: &Fields<'_>) -> Result<Architecture> {
    if config.flag("use_bias")?.unwrap_or(false) {
        return Err(config.refuse("use_bias", "biases on the head and the experts are not supported"));
    }
    if config.text("moe_gate_act")?.is_some_and(|scoring| scoring != "softmax") {
        return Err(config.refuse("moe_gate_act", "only \"softmax\" is supported"));
    }
    // The floor under the sum of a token's weights. We have none, so it must be too low to matter.
    config.number("moe_norm_min", 0.0..=1e-9)?;

    let decoder = Decoder::read(config, &DEFAULTS)?;
    let routing =
        softmax_routing(config, (&["moe_num_experts", "num_experts"], 64), (&["moe_k", "num_experts_per_tok"], 6))?;
    let size = expert_size(config, 1536)?;
    let shared_size = size * config.count("moe_num_shared_experts", 0..=64)?.unwrap_or(2);
    let is_corrected = config.flag("moe_use_aux_free")?.unwrap_or(true);
    let first = config.count("moe_layer_start_index", 0..=1024)?.unwrap_or(1);
    let last = config
        .typed("moe_layer_end_index", "a layer number or -1", |last| as_integer(last).filter(|&last| last >= -1))?;
    let last = last.and_then(|last| usize::try_from(last).ok()).unwrap_or(decoder.layers);
    let interval = config.count("moe_layer_interval", 1..=1024)?.unwrap_or(1);

    let mut model = decoder.assemble(FAMILY.name, |layer| {
        let attention = interleave_rope(decoder.attention(layer, Bias::Absent, Bias::Absent));
        if !(first..=last).contains(&layer) || !(layer + 1).is_multiple_of(interval) {
            return (attention.into(), decoder.dense(layer, Bias::Absent));
        }
        let correction = decoder.name(layer, "mlp.moe_statics.e_score_correction_bias");
        let experts = Experts {
            router_bias: is_corrected.then(|| Parameter::vector(correction, &[1, routing.experts])),
            shared: (shared_size > 0).then(|| decoder.gated(layer, "mlp.shared_experts", shared_size, Bias::Absent)),
            ..decoder.experts(layer, "mlp", routing, size)
        };
        (attention.into(), experts.into())
    });
    // The layers for multi-token prediction.
    model.unused.push(Unused::Starting("model.mtp_".to_owned()));
    Ok(model)
}
