//! Which of a model's matrices are quantised, and how far.

mod cache;
mod detection;
mod modules;
mod schemes;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};
use std::fmt;

pub use cache::CacheType;
pub(crate) use detection::{FILES, gptq_weights_file, read};

use crate::{Architecture, Error, Experts, Parameter, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Quantisation {
    pub scheme: Scheme,
    /// By tensor. From a config this is a forecast, for planning; the loader goes by the tensors that it finds.
    pub packings: HashMap<String, Packing>,
    /// Every size of a group, or of a block's side, that the settings name.
    pub group_sizes: BTreeSet<usize>,
    /// Parts that a packed matrix may do without, each with the setting by which this checkpoint needs it.
    pub promised_parts: Vec<(&'static str, &'static str)>,
}

impl Quantisation {
    pub(crate) fn new(scheme: Scheme, packings: HashMap<String, Packing>) -> Self {
        Self { scheme, packings, group_sizes: BTreeSet::new(), promised_parts: Vec::new() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    Fp8,
    CompressedTensors,
    /// Version 1 stores each zero point less one.
    Gptq {
        version: u8,
    },
    Awq,
    Bitsandbytes,
    ModelOpt,
    Gguf,
    /// The checkpoint is plain, and is rounded as it loads.
    AtLoad,
}

/// What `--quantization` asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    Fp8,
    Int4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    pub bits: usize,
    /// The columns that share a scale. None is a whole row.
    pub group: Option<usize>,
}

impl Rounding {
    pub fn packing(self) -> Packing {
        match self {
            Self::Fp8 => Packing { bits: 8, group: None },
            Self::Int4 => Packing { bits: 4, group: Some(128) },
        }
    }
}

impl Packing {
    /// What stands in for it where there are no stored codes, as with dummy weights.
    pub fn rounding(self) -> Rounding {
        if self.bits > 4 { Rounding::Fp8 } else { Rounding::Int4 }
    }
}

impl Architecture {
    pub fn packing(&self, parameter: &Parameter) -> Option<Packing> {
        self.quantisation.as_ref()?.packings.get(&parameter.tensor.name).copied()
    }

    /// Whether a group's columns lie anywhere in their row.
    pub(crate) fn has_act_order(&self) -> bool {
        self.quantisation.iter().flat_map(|it| &it.promised_parts).any(|(part, _)| part.ends_with("g_idx"))
    }

    pub fn has_packed_experts(&self) -> bool {
        let Some(Quantisation { packings, .. }) = &self.quantisation else { return false };
        let tensors =
            |experts: &'_ Experts| (0..experts.routing.experts).flat_map(|it| experts.tensors(it)).collect::<Vec<_>>();
        self.expert_layers().flat_map(|(_, experts)| tensors(experts)).any(|tensor| packings.contains_key(&tensor.name))
    }

    /// Ranks cut a matrix between groups of this many columns, where each can have one.
    pub fn widest_group(&self) -> usize {
        let packings = self.quantisation.iter().flat_map(|quantisation| quantisation.packings.values());
        packings.filter_map(|packing| packing.group).max().unwrap_or(1)
    }

    /// Rounds the layers' projections and the head. Routers, a tower and an embedding that is not the head stay.
    ///
    /// A checkpoint that is quantised to as many bits already stays as it is.
    pub fn rounded(mut self, to: Rounding) -> Result<Self> {
        if let Some(Quantisation { scheme, packings, .. }) = &self.quantisation {
            if 2 * packings.values().filter(|packing| packing.bits == to.packing().bits).count() > packings.len() {
                return Ok(self);
            }
            return Err(Error::Layout(format!(
                "--quantization {to} cannot work: the checkpoint is quantised already, with {scheme}; leave it out"
            )));
        }
        if let Some(draft) = self.draft.as_mut().filter(|draft| draft.model.quantisation.is_none()) {
            draft.model = draft.model.clone().rounded(to)?;
        }
        let mut rounded = modules::layer_matrices(&self);
        rounded.push(self.head_weight().tensor.name.clone());
        let packings = rounded.into_iter().map(|tensor| (tensor, to.packing())).collect();
        self.quantisation = Some(Quantisation::new(Scheme::AtLoad, packings));
        Ok(self)
    }
}

impl fmt::Display for Rounding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if *self == Self::Fp8 { "fp8" } else { "int4" })
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Fp8 => "FP8",
            Self::CompressedTensors => "compressed-tensors",
            Self::Gptq { .. } => "GPTQ",
            Self::Awq => "AWQ",
            Self::Bitsandbytes => "bitsandbytes",
            Self::ModelOpt => "ModelOpt",
            Self::Gguf => "GGUF",
            Self::AtLoad => "--quantization",
        })
    }
}
