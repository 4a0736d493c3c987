//! One way to cut a replica, and what it asks of each worker.

use std::{fmt, ops::Range};

use flotilla_models::{Architecture, Dtype, Mixer, Shard, TensorRank};

/// Weights and KV take two bytes a value on a GPU, whatever the checkpoint holds.
const GPU_DTYPE: Dtype = Dtype::Bf16;
/// A roomy worker has this much for activations, graphs and the driver,
const WORKING_BYTES: u64 = 2 << 30;
/// and KV for one whole context, or for this many tokens if that is fewer.
const ROOMY_KV_TOKENS: u32 = 32_768;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    Roomy,
    Tight,
    TooBig,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Split {
    pub tp: u32,
    pub pp: u32,
}

impl Split {
    /// Every split that the model allows with at most this many workers.
    pub fn up_to(model: &Architecture, workers: u32) -> impl Iterator<Item = Self> {
        let layers = model.layers.len() as u32;
        let widths = model.tensor_rank_counts().into_iter().map(|tp| tp as u32);
        widths.flat_map(move |tp| (1..=layers.min(workers / tp)).map(move |pp| Self { tp, pp }))
    }

    pub fn workers(self) -> u32 {
        self.tp * self.pp
    }

    /// An uneven split runs at the pace of its widest rank.
    pub fn divides_heads(self, model: &Architecture) -> bool {
        model.layers.iter().all(|layer| {
            let Mixer::Attention(attention) = &layer.mixer;
            attention.query_heads.is_multiple_of(self.tp as usize)
        })
    }

    /// Ranges of about equal weight, given that the first stage also holds the embedding and the last the head.
    pub fn stages(self, model: &Architecture) -> Vec<Range<usize>> {
        let (stages, layers) = (self.pp as usize, model.layers.len());
        let table = model.vocabulary as u64 * model.hidden_size as u64;
        let tables = if model.head_weight() == model.embedding { table } else { 2 * table };
        let layer = model.parameters().saturating_sub(tables) / layers as u64;

        let mut counts = vec![1; stages];
        for _ in stages..layers {
            let weight = |&stage: &usize| {
                let is_end = stage == 0 || stage == stages - 1;
                counts[stage] as u64 * layer + if is_end { table } else { 0 }
            };
            // A tie goes to the earlier stage, because the last one also samples.
            let lightest = (0..stages).min_by_key(weight).unwrap_or(0);
            counts[lightest] += 1;
        }
        let mut end = 0;
        let next_range = |count: usize| {
            end += count;
            end - count..end
        };
        counts.into_iter().map(next_range).collect()
    }

    /// Of the fullest worker.
    pub fn weight_bytes(self, model: &Architecture) -> u64 {
        self.shards(model).map(|shard| model.weight_bytes(&shard, GPU_DTYPE)).max().unwrap_or(0)
    }

    pub fn fit(self, model: &Architecture, usable_bytes: u64, max_model_len: u32) -> Fit {
        let kv_tokens = u64::from(max_model_len.min(ROOMY_KV_TOKENS));
        let fit = |shard: Shard| match usable_bytes.checked_sub(model.weight_bytes(&shard, GPU_DTYPE)) {
            None => Fit::TooBig,
            Some(left) if left < WORKING_BYTES + kv_tokens * model.kv_bytes_per_token(&shard, GPU_DTYPE) => Fit::Tight,
            Some(_) => Fit::Roomy,
        };
        self.shards(model).map(fit).max().unwrap_or(Fit::TooBig)
    }

    fn shards(self, model: &Architecture) -> impl Iterator<Item = Shard> {
        let ranks = self.tp as usize;
        self.stages(model).into_iter().flat_map(move |layers| {
            let tensors = (0..ranks).filter_map(move |rank| TensorRank::new(rank, ranks).ok());
            tensors.map(move |tensor| Shard { layers: layers.clone(), tensor })
        })
    }
}

impl fmt::Display for Split {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "--tp {} --pp {}", self.tp, self.pp)
    }
}
