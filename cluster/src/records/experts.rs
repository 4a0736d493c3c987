//! How a replica spreads a model's experts, and which rank holds which.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Assignment, Record};

/// How the workers of one stage share its layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Split {
    /// The workers of one attention group.
    pub tp: u32,
    /// The runs of workers that whole experts are divided among. The workers of a run slice its experts.
    pub ep: u32,
    /// Groups that attend to different sequences.
    pub attention_groups: u32,
}

impl Split {
    pub fn tensor(tp: u32) -> Self {
        Self { tp, ep: 1, attention_groups: 1 }
    }

    /// The workers of a stage.
    pub fn width(self) -> usize {
        self.tp as usize * self.attention_groups as usize
    }

    /// The workers of an expert rank.
    pub fn slices(self) -> usize {
        (self.width() / self.ep.max(1) as usize).max(1)
    }
}

/// As the flags that ask for it.
impl fmt::Display for Split {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self { tp, ep: 1, .. } => write!(formatter, "--tp {tp}"),
            Self { tp, ep, attention_groups: 1 } => write!(formatter, "--tp {tp} --ep {ep}"),
            Self { tp, ep, .. } => write!(formatter, "--tp {tp} --ep {ep} --dp-attention"),
        }
    }
}

/// A replica's experts, and the room that it has for them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ExpertLayout {
    /// The layers that have experts, ascending.
    pub layers: Vec<usize>,
    /// In each of them.
    pub experts: u32,
    /// Further copies in each layer.
    pub redundant: u32,
    pub ep: u32,
    pub attention_groups: u32,
}

impl ExpertLayout {
    /// Far more than any model has, in all its layers together.
    const MOST_COPIES: usize = 1 << 22;

    /// Whether a stage of this many workers could have it.
    pub fn suits(&self, width: usize) -> bool {
        let copies = self.experts as usize + self.redundant as usize;
        (1..=self.experts).contains(&self.ep)
            && width.is_multiple_of(self.ep as usize)
            && (1..=Self::MOST_COPIES).contains(&copies.saturating_mul(self.layers.len()))
            && self.layers.is_sorted()
    }

    /// The most experts of one layer that an expert rank may hold.
    pub fn slots(&self) -> usize {
        let experts = self.experts as usize;
        (experts + self.redundant as usize).div_ceil(self.ep.max(1) as usize).min(experts)
    }
}

impl Assignment {
    pub fn split(&self) -> Split {
        match &self.experts {
            Some(layout) => Split { tp: self.tp, ep: layout.ep, attention_groups: layout.attention_groups },
            None => Split::tensor(self.tp),
        }
    }

    /// The [`ExpertPlacement::id`] that it follows, if it has several expert ranks to choose among.
    pub fn placement_id(&self) -> Option<String> {
        let ExpertLayout { ep, redundant, .. } = self.experts.as_ref().filter(|layout| layout.ep > 1)?;
        Some(format!("{}/ep{ep}+{redundant}", self.model.name))
    }
}

/// Where the experts are in those replicas of a model that have one number of expert ranks and of redundant experts.
/// The leader and operators write it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ExpertPlacement {
    /// Such as `org/model/ep4+8`.
    pub id: String,
    /// The balancer leaves it alone.
    pub pinned: bool,
    /// Why it last changed.
    pub reason: String,
    /// What was wrong with a record that was written over this one, and has been undone.
    pub refused: Option<String>,
    pub layers: Vec<LayerExperts>,
}

impl ExpertPlacement {
    pub fn model(&self) -> &str {
        self.id.rsplit_once('/').map_or("", |(model, _)| model)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LayerExperts {
    pub layer: usize,
    /// The experts of each expert rank.
    pub ranks: Vec<Vec<u32>>,
}

/// A copy of the last placement that was valid. It takes the place of one that is not.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProvenPlacement(pub ExpertPlacement);

impl Record for ProvenPlacement {
    const KIND: &'static str = "proven-placements";

    fn name(&self) -> &str {
        &self.0.id
    }
}
