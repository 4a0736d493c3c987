//! The tensors that a checkpoint holds for an architecture, where the config alone does not settle them.

use std::collections::HashSet;

use super::{Architecture, ExpertParameters, Experts, FeedForward, Norm, Parameter, RowRun, Tensor};

/// Tensors that a checkpoint may hold and the model does not use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Unused {
    Starting(String),
    Ending(&'static str),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ExpertStorage {
    /// As `{prefix}.{expert}.{name}.weight`, with the names of gate, up and down.
    Separate { prefix: String, names: [&'static str; 3] },
    /// Each `[expert, out, in]`, or `[expert, in, out]` if transposed. The gate's outputs come before up's.
    Fused { gate_up: String, down: String, transposed: bool },
}

impl ExpertStorage {
    pub fn separate(prefix: String) -> Self {
        Self::Separate { prefix, names: ["gate_proj", "up_proj", "down_proj"] }
    }

    pub fn fused(prefix: &str, transposed: bool) -> Self {
        Self::Fused { gate_up: format!("{prefix}.gate_up_proj"), down: format!("{prefix}.down_proj"), transposed }
    }

    /// The other ways in which tools save the same experts.
    fn alternatives(&self) -> Vec<Self> {
        let prefix = match self {
            Self::Separate { prefix, .. } => prefix.clone(),
            Self::Fused { down, .. } => {
                let block = down.trim_end_matches(".weight").rsplit_once('.').map_or("", |(block, _)| block);
                format!("{}.experts", block.trim_end_matches(".experts"))
            }
        };
        vec![Self::fused(&prefix, false), Self::fused(&prefix, true), Self::separate(prefix)]
    }
}

impl Experts {
    /// `expert` is below `routing.experts`.
    pub fn expert(&self, expert: usize) -> ExpertParameters {
        let (count, hidden, intermediate) = (self.routing.experts, self.router.columns, self.intermediate_size);
        match &self.storage {
            ExpertStorage::Separate { prefix, names } => {
                let [gate, up, down] = names.map(|name| format!("{prefix}.{expert}.{name}.weight"));
                ExpertParameters {
                    gate: Parameter::matrix(gate, intermediate, hidden),
                    up: Parameter::matrix(up, intermediate, hidden),
                    down: Parameter::matrix(down, hidden, intermediate),
                }
            }
            ExpertStorage::Fused { gate_up, down, transposed } => {
                let part = |name: &str, [outputs, inputs]: [usize; 2], first_row: usize, rows| {
                    let (shape, row_stride, column_stride) = match transposed {
                        false => ([count, outputs, inputs], inputs, 1),
                        true => ([count, inputs, outputs], 1, outputs),
                    };
                    let run = RowRun { first: expert * outputs * inputs + first_row * row_stride, rows, row_stride };
                    Parameter::view(Tensor::new(name, &shape), run, inputs, column_stride)
                };
                ExpertParameters {
                    gate: part(gate_up, [2 * intermediate, hidden], 0, intermediate),
                    up: part(gate_up, [2 * intermediate, hidden], intermediate, intermediate),
                    down: part(down, [hidden, intermediate], 0, hidden),
                }
            }
        }
    }

    pub(crate) fn tensors(&self, expert: usize) -> [Tensor; 3] {
        let ExpertParameters { gate, up, down } = self.expert(expert);
        [gate.tensor, up.tensor, down.tensor]
    }
}

impl Architecture {
    /// Follows the way in which a checkpoint stores its experts: one by one, or fused in either axis order.
    ///
    /// `holds` says whether it has a tensor of that shape. Where no way fits, the family's usual one stays, so that a
    /// check against [`Self::tensors`] names what is wrong.
    #[must_use]
    pub fn stored_as(mut self, holds: impl Fn(&Tensor) -> bool) -> Self {
        let fits = |experts: &Experts| experts.tensors(0).iter().all(&holds);
        for layer in &mut self.layers {
            let FeedForward::Experts(experts) = &mut layer.feed_forward else { continue };
            let others = experts.storage.alternatives().into_iter();
            let mut others = others.map(|storage| Experts { storage, ..(**experts).clone() });
            if !fits(experts)
                && let Some(fitting) = others.find(fits)
            {
                **experts = fitting;
            }
        }
        self
    }

    /// The name that this architecture has for a checkpoint's tensor.
    pub fn own_name(&self, stored: &str) -> String {
        let renamed = |(alias, own): &(&str, &str)| Some(format!("{own}{}", stored.strip_prefix(alias)?));
        self.aliases.iter().find_map(renamed).or_else(|| self.nested_name(stored)).unwrap_or_else(|| stored.to_owned())
    }

    /// A model that is saved without its head, as embedding models are, has no `model.` before its names.
    fn nested_name(&self, stored: &str) -> Option<String> {
        let parts: &[&str] = match self.embedding.tensor.name.as_str() {
            "model.embed_tokens.weight" => &["embed_tokens.", "layers.", "norm."],
            "model.language_model.embed_tokens.weight" => &["language_model.", "visual."],
            _ => &[],
        };
        parts.iter().any(|part| stored.starts_with(part)).then(|| format!("model.{stored}"))
    }

    pub(crate) fn ignore(&mut self, prefixes: &[&str]) {
        self.unused.extend(prefixes.iter().map(|&prefix| Unused::Starting(prefix.to_owned())));
    }

    pub fn is_ignorable(&self, tensor: &str) -> bool {
        self.unused.iter().any(|unused| match unused {
            Unused::Starting(start) => tensor.starts_with(start),
            Unused::Ending(ending) => tensor.ends_with(ending),
        })
    }

    /// Every tensor that the model uses, once.
    pub fn tensors(&self) -> Vec<Tensor> {
        let stored = |parameter: &Parameter| parameter.tensor.clone();
        let mut tensors = vec![stored(&self.embedding)];
        for layer in &self.layers {
            tensors.extend(layer.norms().flat_map(Norm::parameters).chain(layer.mixer.parameters()).map(stored));
            tensors.extend(layer.feed_forward.dense().into_iter().flat_map(|dense| dense.parameters()).map(stored));
            tensors.extend(layer.gates.iter().flatten().map(stored));
            if let Some(experts) = layer.experts() {
                tensors.extend(experts.router_parameters().map(stored));
                tensors.extend((0..experts.routing.experts).flat_map(|expert| experts.tensors(expert)));
            }
        }
        tensors.extend(self.final_norm.parameters().chain(&self.head.weight).map(stored));
        tensors.extend(self.vision.iter().flat_map(|vision| vision.tower.parameters()).map(stored));
        let mut seen = HashSet::new();
        tensors.retain(|tensor| seen.insert(tensor.name.clone()));
        tensors
    }
}
