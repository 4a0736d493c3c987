//! How an architecture splits over ranks. The coordinator plans with this arithmetic, and workers load by it.

use std::ops::Range;

use crate::{Architecture, Attention, Dense, Dtype, Error, FeedForward, Head, Mixer, Result, Tensor};

/// One of the ranks that share each layer of a stage.
///
/// Its ranges are never empty once [`Architecture::check_tensor_ranks`] has accepted the number of ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorRank {
    rank: usize,
    ranks: usize,
}

/// In heads. There are equally many query heads for each KV head.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeadRanges {
    pub query: Range<usize>,
    pub kv: Range<usize>,
}

/// What one worker holds. The first layer brings the embedding with it, and the last the head.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shard {
    pub layers: Range<usize>,
    pub tensor: TensorRank,
}

/// Part `index` of `total` items cut into `parts`, the larger parts first.
fn part(total: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (total / parts) + index.min(total % parts);
    start(index)..start(index + 1)
}

impl TensorRank {
    pub fn new(rank: usize, ranks: usize) -> Result<Self> {
        if rank >= ranks {
            return Err(Error::Layout(format!("there is no tensor rank {rank} among {ranks}")));
        }
        Ok(Self { rank, ranks })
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
        let group = attention.query_heads / attention.kv_heads;
        let sharers = |kv| part(self.ranks, attention.kv_heads, kv);
        let shared = (0..attention.kv_heads).find(|&kv| sharers(kv).contains(&self.rank));
        match shared.filter(|_| self.ranks > attention.kv_heads) {
            Some(kv) => {
                let within = part(group, sharers(kv).len(), self.rank - sharers(kv).start);
                HeadRanges { query: kv * group + within.start..kv * group + within.end, kv: kv..kv + 1 }
            }
            None => {
                let kv = part(attention.kv_heads, self.ranks, self.rank);
                HeadRanges { query: kv.start * group..kv.end * group, kv }
            }
        }
    }

    /// Cuts fall on the coarsest boundary that leaves every rank a share, because aligned rows multiply faster.
    pub fn intermediate(self, dense: &Dense) -> Range<usize> {
        let size = dense.intermediate_size;
        let unit =
            [64, 8].into_iter().find(|&unit| size.is_multiple_of(unit) && size / unit >= self.ranks).unwrap_or(1);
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
    /// The numbers of tensor ranks that this model can be split over, ascending.
    pub fn tensor_rank_counts(&self) -> Vec<usize> {
        let most = self.layers.iter().map(|layer| {
            let Mixer::Attention(attention) = &layer.mixer;
            let FeedForward::Dense(dense) = &layer.feed_forward;
            attention.query_heads.min(dense.intermediate_size)
        });
        let last_has_tokens =
            |&ranks: &usize| !TensorRank { rank: ranks - 1, ranks }.vocabulary(self.vocabulary).is_empty();
        (1..=most.min().unwrap_or(1)).filter(last_has_tokens).collect()
    }

    pub fn check_tensor_ranks(&self, ranks: usize) -> Result<()> {
        let counts = self.tensor_rank_counts();
        if counts.contains(&ranks) {
            return Ok(());
        }
        let choices = match counts.last() {
            Some(&most) if most > 8 && most == counts.len() => format!("1 to {most}"),
            _ => counts.iter().map(usize::to_string).collect::<Vec<_>>().join(", "),
        };
        Err(Error::Layout(format!(
            "--tp {ranks} does not fit this model: each rank needs at least one attention head and a share of the \
             feed-forward and the vocabulary. These values work: {choices}"
        )))
    }

    pub fn weight_bytes(&self, shard: &Shard, dtype: Dtype) -> u64 {
        let embeds = shard.layers.start == 0;
        let samples = shard.layers.end >= self.layers.len();
        let tables = usize::from(embeds) + usize::from(samples && !(embeds && self.head == Head::Tied));
        let rows = tables * shard.tensor.vocabulary(self.vocabulary).len() + usize::from(samples);

        let mut elements = rows as u64 * self.hidden_size as u64;
        for layer in self.layers.iter().take(shard.layers.end).skip(shard.layers.start) {
            let Mixer::Attention(attention) = &layer.mixer;
            let FeedForward::Dense(dense) = &layer.feed_forward;
            let heads = shard.tensor.heads(attention);
            let intermediate = shard.tensor.intermediate(dense).len();
            let tensors = layer.tensors(self.hidden_size, (heads.query.len(), heads.kv.len()), intermediate);
            elements += tensors.iter().map(Tensor::elements).sum::<u64>();
        }
        elements * dtype.bytes() as u64
    }

    pub fn kv_bytes_per_token(&self, shard: &Shard, dtype: Dtype) -> u64 {
        let layers = self.layers.iter().take(shard.layers.end).skip(shard.layers.start);
        let bytes = layers.map(|layer| {
            let Mixer::Attention(attention) = &layer.mixer;
            (2 * shard.tensor.heads(attention).kv.len() * attention.head_size * dtype.bytes()) as u64
        });
        bytes.sum()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn model(query_heads: usize, kv_heads: usize, intermediate: usize, vocabulary: usize) -> Architecture {
        let config = json!({
            "model_type": "qwen2", "hidden_size": 896, "head_dim": 64, "num_hidden_layers": 24,
            "num_attention_heads": query_heads, "num_key_value_heads": kv_heads, "intermediate_size": intermediate,
            "vocab_size": vocabulary, "tie_word_embeddings": true,
        });
        Architecture::from_config_json(&config.to_string()).unwrap()
    }

    fn each<T>(ranks: usize, share: impl Fn(TensorRank) -> T) -> Vec<T> {
        (0..ranks).map(|rank| share(TensorRank::new(rank, ranks).unwrap())).collect()
    }

    fn assert_tiles(ranges: &[Range<usize>], total: usize) {
        assert!(ranges.iter().all(|range| !range.is_empty()), "{ranges:?}");
        assert!(ranges.iter().cloned().flatten().eq(0..total), "{ranges:?} of {total}");
    }

    #[test]
    fn every_accepted_split_covers_the_model_once() {
        for (query, kv, intermediate, vocabulary) in [
            (4, 2, 128, 544),
            (14, 2, 4864, 1001),
            (9, 3, 200, 50),
            (32, 8, 1001, 999),
            (6, 6, 5, 64),
            (12, 1, 96, 320),
        ] {
            let model = model(query, kv, intermediate, vocabulary);
            let Mixer::Attention(attention) = &model.layers[0].mixer;
            let FeedForward::Dense(dense) = &model.layers[0].feed_forward;
            assert!(model.tensor_rank_counts().starts_with(&[1, 2, 3, 4]));
            for ranks in model.tensor_rank_counts() {
                assert_tiles(&each(ranks, |rank| rank.heads(attention).query), query);
                assert_tiles(&each(ranks, |rank| rank.intermediate(dense)), intermediate);
                assert_tiles(&each(ranks, |rank| rank.vocabulary(vocabulary)), vocabulary);
                for heads in each(ranks, |rank| rank.heads(attention)) {
                    let ratio = heads.query.len() / heads.kv.len();
                    for (local, head) in heads.query.enumerate() {
                        assert_eq!(heads.kv.start + local / ratio, head / (query / kv));
                    }
                }
            }
        }
    }

    #[test]
    fn fourteen_heads_over_four_ranks() {
        let model = model(14, 2, 4864, 151_936);
        let Mixer::Attention(attention) = &model.layers[0].mixer;
        let FeedForward::Dense(dense) = &model.layers[0].feed_forward;
        assert_eq!(each(4, |rank| rank.heads(attention).query), [0..4, 4..7, 7..11, 11..14]);
        assert_eq!(each(4, |rank| rank.heads(attention).kv), [0..1, 0..1, 1..2, 1..2]);
        assert_eq!(each(3, |rank| rank.intermediate(dense).len()), [1664, 1600, 1600]);
        assert_eq!(each(3, |rank| rank.vocabulary(544)), [0..184, 184..368, 368..544]);
    }

    #[test]
    fn an_impossible_split_is_refused_with_those_that_work() {
        let refusal = |model: Architecture, ranks| model.check_tensor_ranks(ranks).unwrap_err().to_string();
        assert!(refusal(model(4, 2, 128, 544), 5).ends_with("work: 1, 2, 3, 4"));
        assert!(refusal(model(14, 2, 4864, 151_936), 0).ends_with("work: 1 to 14"));
        assert!(TensorRank::new(2, 2).is_err());
    }

    #[test]
    fn sizes_match_qwen2_5_half_a_billion() {
        let model = model(14, 2, 4864, 151_936);
        let shard = |layers, ranks| Shard { layers, tensor: TensorRank::new(0, ranks).unwrap() };
        assert_eq!(model.parameters(), 494_032_768);
        assert_eq!(model.weight_bytes(&shard(0..24, 1), Dtype::Bf16), 2 * 494_032_768);
        // Both end stages hold the tied table.
        let stages = [0..8, 8..16, 16..24].map(|layers| model.weight_bytes(&shard(layers, 1), Dtype::F32));
        assert_eq!(stages.iter().sum::<u64>(), 4 * (494_032_768 + 151_936 * 896));
        // Two ranks hold half each, but both hold the 49 norms.
        assert_eq!(model.weight_bytes(&shard(0..24, 2), Dtype::Bf16), 494_032_768 + 49 * 896);
        assert_eq!([1, 2, 4].map(|n| model.kv_bytes_per_token(&shard(0..24, n), Dtype::Bf16)), [12_288, 6144, 6144]);
    }
}
