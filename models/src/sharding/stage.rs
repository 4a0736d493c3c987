//! How the ranks of one pipeline stage divide attention and experts.

use std::ops::Range;

use super::{TensorRank, part};
use crate::{Architecture, Error, Result};

/// The ranks form attention groups and, independently, expert ranks. Both are runs of neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StageLayout {
    width: usize,
    attention_ranks: usize,
    expert_ranks: usize,
    redundant_experts: usize,
    weight_group: usize,
}

/// One rank's place in a [`StageLayout`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StageRank {
    layout: StageLayout,
    index: usize,
}

impl StageLayout {
    /// From the flags, with 1 for one that is left out.
    pub fn new(tp: usize, ep: usize, dp_attention: bool) -> Result<Self> {
        let width = tp.max(ep);
        if tp == 0 || ep == 0 || !width.is_multiple_of(tp) || !width.is_multiple_of(ep) {
            return Err(Error::Layout(format!(
                "--tp {tp} and --ep {ep} cannot work together: both must be at least 1, and one must divide the other"
            )));
        }
        let (attention_ranks, expert_ranks) = match dp_attention {
            true => (if tp < width { tp } else { 1 }, width),
            false => (width, ep),
        };
        Ok(Self { width, attention_ranks, expert_ranks, redundant_experts: 0, weight_group: 1 })
    }

    /// With room for this many more copies of experts in each layer.
    #[must_use]
    pub fn with_redundant_experts(self, redundant_experts: usize) -> Self {
        Self { redundant_experts, ..self }
    }

    /// With cuts that keep this model's quantisation groups whole.
    #[must_use]
    pub fn aligned_for(self, model: &Architecture) -> Self {
        Self { weight_group: model.widest_group(), ..self }
    }

    pub fn width(self) -> usize {
        self.width
    }

    /// In one attention group.
    pub fn attention_ranks(self) -> usize {
        self.attention_ranks
    }

    pub fn attention_groups(self) -> usize {
        self.width / self.attention_ranks
    }

    /// The places that whole experts are divided among.
    pub fn expert_ranks(self) -> usize {
        self.expert_ranks
    }

    /// The ranks that make up one such place, each with a slice of its experts.
    pub fn expert_slices(self) -> usize {
        self.width / self.expert_ranks
    }

    pub fn redundant_experts(self) -> usize {
        self.redundant_experts
    }

    /// The most of one layer's experts that an expert rank may hold.
    pub fn slots_per_layer(self, experts: usize) -> usize {
        experts.saturating_add(self.redundant_experts).div_ceil(self.expert_ranks).min(experts)
    }

    /// The slots, beyond those of its layers, into which a rank loads experts while it still serves the old ones.
    pub fn spare_slots(self, experts: usize) -> usize {
        if self.expert_ranks > 1 { self.slots_per_layer(experts) } else { 0 }
    }

    /// What an expert rank holds until a placement says otherwise.
    pub fn home_experts(self, experts: usize, expert_rank: usize) -> Range<usize> {
        part(experts, self.expert_ranks, expert_rank)
    }

    pub fn rank(self, index: usize) -> Result<StageRank> {
        if index >= self.width {
            return Err(Error::Layout(format!("there is no rank {index} in a stage of {}", self.width)));
        }
        Ok(StageRank { layout: self, index })
    }

    pub fn ranks(self) -> impl Iterator<Item = StageRank> {
        (0..self.width).map(move |index| StageRank { layout: self, index })
    }
}

impl StageRank {
    /// The only rank of its stage.
    pub const ALONE: Self = Self {
        layout: StageLayout { width: 1, attention_ranks: 1, expert_ranks: 1, redundant_experts: 0, weight_group: 1 },
        index: 0,
    };

    pub fn layout(self) -> StageLayout {
        self.layout
    }

    pub fn index(self) -> usize {
        self.index
    }

    pub fn attention_group(self) -> usize {
        self.index / self.layout.attention_ranks
    }

    /// Within its attention group, which also splits dense layers, shared experts, the embedding and the head.
    pub fn tensor(self) -> TensorRank {
        self.among(self.layout.attention_ranks)
    }

    pub fn expert_rank(self) -> usize {
        self.index / self.layout.expert_slices()
    }

    /// Among the ranks that slice the same experts.
    pub fn expert_slice(self) -> TensorRank {
        self.among(self.layout.expert_slices())
    }

    fn among(self, ranks: usize) -> TensorRank {
        TensorRank { rank: self.index % ranks, ranks, weight_group: self.layout.weight_group }
    }
}

impl Architecture {
    /// Refuses a layout that leaves a rank with nothing, and says which values work.
    pub fn check_layout(&self, layout: StageLayout) -> Result<()> {
        let refuse = |problem: String| Err(Error::Layout(problem));
        let StageLayout { attention_ranks, expert_ranks, redundant_experts, .. } = layout;
        let Some(experts) = self.experts() else {
            if expert_ranks > 1 || redundant_experts > 0 {
                return refuse(format!(
                    "--ep, --dp-attention and --redundant-experts need a model with experts, and this {} model has \
                     none; use --tp, --pp or --dp",
                    self.family
                ));
            }
            return self.check_tensor_ranks(attention_ranks);
        };
        let (count, size) = (experts.routing.experts, experts.intermediate_size);
        if expert_ranks > count {
            return refuse(format!(
                "--ep {expert_ranks} does not fit this model: a layer has {count} experts and each rank needs one, so \
                 1 to {count} work"
            ));
        }
        if layout.expert_slices() > size {
            return refuse(format!(
                "--tp {} does not fit this model: an expert has only {size} intermediate values to slice; add --ep",
                layout.width
            ));
        }
        let most_copies = count * (expert_ranks - 1);
        if redundant_experts > most_copies {
            return refuse(format!(
                "--redundant-experts {redundant_experts} cannot work: a rank holds at most one copy of an expert, so \
                 --ep {expert_ranks} has room for {most_copies}; give fewer, or a larger --ep"
            ));
        }
        match attention_ranks == expert_ranks {
            true => self.check_attention_ranks("--ep", attention_ranks, ", unless you add --dp-attention"),
            false => self.check_tensor_ranks(attention_ranks),
        }
    }
}
