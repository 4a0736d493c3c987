//! Granite-MoE: Granite with experts in every layer, stored fused.

use super::blocks::softmax_routing;
use super::{Family, granite};
use crate::architecture::ExpertStorage;
use crate::json::Fields;
use crate::{Architecture, Experts, Result};

pub(super) const FAMILY: Family = Family { name: "granitemoe", class: "GraniteMoeForCausalLM", read };

fn read(config: &Fields<'_>) -> Result<Architecture> {
    // A softmax over the chosen experts equals one over all of them, renormalised.
    let routing = softmax_routing(config, (&["num_local_experts"], 8), (&["num_experts_per_tok"], 2))?;
    granite::assemble(config, FAMILY.name, |decoder, layer| {
        let storage = ExpertStorage::Fused {
            gate_up: decoder.name(layer, "block_sparse_moe.input_linear.weight"),
            down: decoder.name(layer, "block_sparse_moe.output_linear.weight"),
            transposed: false,
        };
        let router = decoder.router(layer, "block_sparse_moe.router.layer", routing.experts);
        Experts { router, storage, ..decoder.experts(layer, "block_sparse_moe", routing, decoder.intermediate_size) }
            .into()
    })
}
