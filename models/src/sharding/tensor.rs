//! A rank's share of heads, intermediate values and the vocabulary.

use std::ops::Range;

use super::{choices, part};
use crate::{Architecture, Attention, DeltaNet, Error, LatentAttention, Result, Tower};

/// One of the ranks that share each layer of a stage.
///
/// Its ranges are never empty once [`Architecture::check_tensor_ranks`] has accepted the number of ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorRank {
    pub(super) rank: usize,
    pub(super) ranks: usize,
    /// The columns that share a scale in quantised weights.
    pub(super) weight_group: usize,
}

/// In heads. There are equally many query heads for each KV head.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeadRanges {
    pub query: Range<usize>,
    pub kv: Range<usize>,
}

/// In heads of a delta net. There are equally many value heads for each key head.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeltaHeads {
    pub key: Range<usize>,
    pub value: Range<usize>,
}

impl TensorRank {
    pub const ALONE: Self = Self { rank: 0, ranks: 1, weight_group: 1 };

    pub fn new(rank: usize, ranks: usize) -> Result<Self> {
        if rank >= ranks {
            return Err(Error::Layout(format!("there is no tensor rank {rank} among {ranks}")));
        }
        Ok(Self { rank, ranks, ..Self::ALONE })
    }

    pub fn rank(self) -> usize {
        self.rank
    }

    pub fn ranks(self) -> usize {
        self.ranks
    }

    /// Ranks take whole KV heads with their query heads. Where ranks outnumber KV heads, each KV head is copied to
    /// several ranks, which divide its query heads.
    pub fn heads(self, attention: &Attention) -> HeadRanges {
        self.grouped_heads(attention.query_heads, attention.kv_heads)
    }

    /// Key heads are shared out and copied as KV heads are, and value heads follow them as query heads do.
    pub fn delta_heads(self, delta: &DeltaNet) -> DeltaHeads {
        let HeadRanges { query: value, kv: key } = self.grouped_heads(delta.value_heads, delta.key_heads);
        DeltaHeads { key, value }
    }

    fn grouped_heads(self, query_heads: usize, kv_heads: usize) -> HeadRanges {
        let group = query_heads / kv_heads;
        let sharers = |kv| part(self.ranks, kv_heads, kv);
        let shared = (0..kv_heads).find(|&kv| sharers(kv).contains(&self.rank));
        match shared.filter(|_| self.ranks > kv_heads) {
            Some(kv) => {
                let within = part(group, sharers(kv).len(), self.rank - sharers(kv).start);
                HeadRanges { query: kv * group + within.start..kv * group + within.end, kv: kv..kv + 1 }
            }
            None => {
                let kv = part(kv_heads, self.ranks, self.rank);
                HeadRanges { query: kv.start * group..kv.end * group, kv }
            }
        }
    }

    /// Every rank keeps the whole latent, whichever heads it has.
    pub fn latent_heads(self, latent: &LatentAttention) -> Range<usize> {
        part(latent.heads, self.ranks, self.rank)
    }

    /// A rank may have none.
    pub fn tower_heads(self, tower: &Tower) -> Range<usize> {
        part(tower.heads, self.ranks, self.rank)
    }

    /// Cuts fall on the coarsest boundary that leaves every rank a share, because aligned rows multiply faster.
    /// Ranks that are too many for a quantisation group each share the scales of those that they cut.
    pub fn intermediate(self, size: usize) -> Range<usize> {
        let unit = [self.weight_group.max(64), 64, 8]
            .into_iter()
            .find(|&unit| size.is_multiple_of(unit) && size / unit >= self.ranks)
            .unwrap_or(1);
        let units = part(size / unit, self.ranks, self.rank);
        units.start * unit..units.end * unit
    }

    /// This rank's rows of the embedding and the head. Only the last rank has fewer than [`Self::vocabulary_width`].
    pub fn vocabulary(self, vocabulary: usize) -> Range<usize> {
        let start = |rank: usize| (rank * self.vocabulary_width(vocabulary)).min(vocabulary);
        start(self.rank)..start(self.rank + 1)
    }

    /// The same for all ranks, so that their logits can be gathered as equal parts.
    pub fn vocabulary_width(self, vocabulary: usize) -> usize {
        vocabulary.div_ceil(self.ranks).next_multiple_of(8)
    }
}

impl Architecture {
    /// The numbers of ranks that attention, dense layers and the vocabulary can be split over, ascending.
    pub fn tensor_rank_counts(&self) -> Vec<usize> {
        let dense = self.layers.iter().filter_map(|layer| Some(layer.feed_forward.dense()?.intermediate_size));
        let most = self.layers.iter().map(|layer| layer.mixer.query_heads()).chain(dense).min();
        let last_has_tokens = |&ranks: &usize| {
            [self.vocabulary, self.input_vocabulary()].iter().all(|&tokens| {
                !TensorRank { rank: ranks - 1, ranks, ..TensorRank::ALONE }.vocabulary(tokens).is_empty()
            })
        };
        let of_draft = self.draft.as_ref().map(|draft| draft.model.tensor_rank_counts());
        let suits_draft = |ranks: &usize| of_draft.as_ref().is_none_or(|counts| counts.contains(ranks));
        (1..=most.unwrap_or(1)).filter(last_has_tokens).filter(suits_draft).collect()
    }

    pub fn check_tensor_ranks(&self, ranks: usize) -> Result<()> {
        self.check_attention_ranks("--tp", ranks, "")
    }

    pub(super) fn check_attention_ranks(&self, flag: &str, ranks: usize, way_out: &str) -> Result<()> {
        let counts = self.tensor_rank_counts();
        if counts.contains(&ranks) {
            return Ok(());
        }
        Err(Error::Layout(format!(
            "{flag} {ranks} does not fit this model: each rank needs at least one attention head and a share of the \
             feed-forward and the vocabulary{way_out}. These values work: {}",
            choices(&counts)
        )))
    }
}
