//! Mixtral: Mistral with experts in every layer.

use super::blocks::{Bias, Decoder, Defaults, sliding_window, softmax_routing};
use super::{Family, mistral};
use crate::json::Fields;
use crate::{Architecture, Attention, Result};

pub(super) const FAMILY: Family = Family { name: "mixtral", class: "MixtralForCausalLM", read };

const DEFAULTS: Defaults = Defaults { rope_base: 1e6, epsilon: 1e-5, ..mistral::DEFAULTS };

fn read(config: &Fields<'_>) -> Result<Architecture> {
    let decoder = Decoder::read(config, &DEFAULTS)?;
    let reach = sliding_window(config, 0)?;
    let routing = softmax_routing(config, (&["num_local_experts", "num_experts"], 8), (&["num_experts_per_tok"], 2))?;
    Ok(decoder.assemble(FAMILY.name, |layer| {
        let attention = Attention { reach, ..decoder.attention(layer, Bias::Absent, Bias::Absent) };
        (attention.into(), decoder.numbered_experts(layer, "block_sparse_moe", routing).into())
    }))
}
