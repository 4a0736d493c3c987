//! Routed experts.

use super::Decoder;
use crate::architecture::ExpertStorage;
use crate::json::{Fields, as_integer};
use crate::{Experts, Parameter, Result, Routing, Scoring};

const MOST_EXPERTS: usize = 1024;

/// Renormalised softmax routing. Each pair has the keys that may give a number, and its default.
pub fn softmax_routing(config: &Fields<'_>, experts: (&[&str], usize), chosen: (&[&str], usize)) -> Result<Routing> {
    let read = |(keys, default): (&[&str], usize), most| {
        let key = keys.iter().find(|key| config.get(key).is_some()).unwrap_or(&keys[0]);
        let count = config.count(key, 1..=most)?.or(Some(default).filter(|default| (1..=most).contains(default)));
        count.ok_or_else(|| config.refuse(key, format!("it must be a whole number from 1 to {most}")))
    };
    let experts = read(experts, MOST_EXPERTS)?;
    Ok(Routing {
        experts,
        chosen: read(chosen, experts)?,
        scoring: Scoring::Softmax,
        groups: None,
        renormalise: true,
        scale: 1.0,
        weigh_input: false,
    })
}

pub fn expert_size(config: &Fields<'_>, default: usize) -> Result<usize> {
    Ok(config.count("moe_intermediate_size", 1..=1 << 20)?.unwrap_or(default))
}

pub fn layer_numbers(config: &Fields<'_>, key: &str) -> Result<Option<Vec<usize>>> {
    config.list(key, "layer numbers", |layer| usize::try_from(as_integer(layer)?).ok())
}

impl Decoder {
    /// The router `gate` and the list `experts` under `block`, with no shared expert.
    pub fn experts(&self, layer: usize, block: &str, routing: Routing, intermediate_size: usize) -> Experts {
        Experts {
            routing,
            intermediate_size,
            router: self.router(layer, &format!("{block}.gate"), routing.experts),
            router_bias: None,
            shared: None,
            shared_gate: None,
            storage: ExpertStorage::separate(self.name(layer, &format!("{block}.experts"))),
        }
    }

    /// The same, with Mixtral's names for an expert's matrices.
    pub fn numbered_experts(&self, layer: usize, block: &str, routing: Routing) -> Experts {
        let prefix = self.name(layer, &format!("{block}.experts"));
        let storage = ExpertStorage::Separate { prefix, names: ["w1", "w3", "w2"] };
        Experts { storage, ..self.experts(layer, block, routing, self.intermediate_size) }
    }

    pub fn router(&self, layer: usize, name: &str, rows: usize) -> Parameter {
        Parameter::matrix(self.name(layer, &format!("{name}.weight")), rows, self.hidden_size)
    }
}
