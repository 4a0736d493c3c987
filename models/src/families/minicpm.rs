//! MiniCPM 1, 2 and 4: Llama with multipliers, and in MiniCPM-MoE with Mixtral's experts.

use super::Family;
use super::blocks::{Bias, Decoder, Defaults, Multipliers, multiplier, softmax_routing};
use crate::json::Fields;
use crate::{Architecture, Result};

pub(super) const FAMILY: Family = Family { name: "minicpm", class: "MiniCPMForCausalLM", read };

pub(super) const DEFAULTS: Defaults = Defaults { tied: true, ..Defaults::LLAMA };

fn read(config: &Fields<'_>) -> Result<Architecture> {
    if config.get("sparse_config").is_some() {
        return Err(
            config.refuse("sparse_config", "InfLLM attention is not supported; remove the key to attend densely")
        );
    }
    let decoder = Decoder::read(config, &DEFAULTS)?;
    let bias = Bias::read(config, "attention_bias")?;
    let has_experts = config.count("num_experts", 0..=1024)?.is_some_and(|experts| experts > 0);
    let routing = has_experts
        .then(|| softmax_routing(config, (&["num_experts"], 0), (&["num_experts_per_tok"], 0)))
        .transpose()?;
    Ok(multipliers(config, &decoder, [1.0; 3])?.apply(decoder.assemble(FAMILY.name, |layer| {
        let feed_forward = match routing {
            Some(routing) => decoder.numbered_experts(layer, "mlp", routing).into(),
            None => decoder.dense(layer, Bias::Absent),
        };
        (decoder.attention(layer, bias, bias).into(), feed_forward)
    })))
}

/// The defaults are for a missing key. A null means no scaling.
pub(super) fn multipliers(
    config: &Fields<'_>,
    decoder: &Decoder,
    [embedding, depth, base]: [f64; 3],
) -> Result<Multipliers> {
    let ratio = |key, default, unit: f64| {
        multiplier(config, key, if config.is_null(key) { unit } else { default }).map(|value| value / unit)
    };
    Ok(Multipliers {
        embedding: ratio("scale_emb", embedding, 1.0)?,
        residual: ratio("scale_depth", depth, (decoder.layers as f64).sqrt())?,
        logits: ratio("dim_model_base", base, decoder.hidden_size as f64)?,
    })
}
