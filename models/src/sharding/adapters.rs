//! The room that adapters take on a rank.

use super::TensorRank;
use crate::{FeedForward, Layer, Mixer, Projection};

impl Layer {
    /// The values of one adapter of rank 1: the inputs and the outputs of each projection's slice.
    pub(super) fn adapter_values(&self, rank: TensorRank) -> u64 {
        let with_outputs = |projection: &Projection, outputs: usize| projection.weight.columns + outputs;
        let with_inputs = |projection: &Projection, inputs: usize| projection.weight.rows() + inputs;
        let whole = |projection: &Projection| with_outputs(projection, projection.weight.rows());
        let mixer = match &self.mixer {
            Mixer::Attention(it) => {
                let heads = rank.heads(it);
                let (queries, keys) = (heads.query.len() * it.head_size, heads.kv.len() * it.head_size);
                (1 + it.gate.iter().len()) * with_outputs(&it.query, queries)
                    + if self.is_cross() { 0 } else { 2 * with_outputs(&it.key, keys) }
                    + with_inputs(&it.output, queries)
            }
            Mixer::Latent(it) => {
                let heads = rank.latent_heads(it).len();
                it.query_compression.as_ref().map_or(0, |compression| whole(&compression.down))
                    + whole(&it.compress)
                    + with_outputs(&it.query, heads * (it.key_size + it.rope_size))
                    + with_inputs(&it.output, heads * it.value_size)
            }
            Mixer::Delta(it) => {
                let heads = rank.delta_heads(it);
                let (keys, values) = (heads.key.len() * it.key_size, heads.value.len() * it.value_size);
                let pairs = [keys, values, heads.value.len()].map(|outputs| 2 * with_outputs(&it.query, outputs));
                pairs.iter().sum::<usize>() + with_inputs(&it.output, values)
            }
        };
        let feed_forward = match &self.feed_forward {
            FeedForward::Dense(it) => 3 * with_outputs(&it.up, rank.intermediate(it.intermediate_size).len()),
            FeedForward::Experts(_) => 0,
        };
        (mixer + feed_forward) as u64
    }
}
