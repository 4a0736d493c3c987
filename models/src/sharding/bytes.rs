//! What a rank's pools take: KV, recurrent states and slots for experts.

use super::{Shard, StageRank, TensorRank};
use crate::{Architecture, DeltaNet, Dtype, Layer, Mixer};

const LOGGED_UPDATES: usize = 8;
const LOG_PADDING: usize = 4;

/// Those of a delta net's convolution.
pub(super) fn channels(delta: &DeltaNet, rank: TensorRank) -> usize {
    let heads = rank.delta_heads(delta);
    2 * heads.key.len() * delta.key_size + heads.value.len() * delta.value_size
}

impl Layer {
    /// What a rank caches for a token of its attention group.
    pub fn kv_values(&self, rank: StageRank) -> u64 {
        if self.is_cross() { 0 } else { self.cached_values(rank) }
    }

    /// What a rank caches for a row of a picture's features.
    pub fn cross_values(&self, rank: StageRank) -> u64 {
        if self.is_cross() { self.cached_values(rank) } else { 0 }
    }

    fn cached_values(&self, rank: StageRank) -> u64 {
        match &self.mixer {
            Mixer::Attention(attention) => (2 * rank.tensor().heads(attention).kv.len() * attention.head_size) as u64,
            Mixer::Latent(latent) => (latent.latent_size + latent.rope_size) as u64,
            Mixer::Delta(_) => 0,
        }
    }

    /// What a rank holds of one recurrent state on a GPU, which is more than on the CPU: each value head's matrix and its
    /// log of recent updates in float32, and the convolution's inputs in 16 bits.
    pub fn state_bytes(&self, rank: StageRank) -> u64 {
        let Mixer::Delta(delta) = &self.mixer else { return 0 };
        let log = LOG_PADDING + LOGGED_UPDATES * (delta.key_size + delta.value_size + LOG_PADDING);
        let heads = rank.tensor().delta_heads(delta).value.len() * (delta.key_size * delta.value_size + log);
        (heads * Dtype::F32.bytes() + delta.taps * channels(delta, rank.tensor()) * Dtype::Bf16.bytes()) as u64
    }
}

impl Architecture {
    /// The size of a shard's pool of experts, spare slots included.
    pub fn expert_slots(&self, shard: &Shard) -> usize {
        let (layout, mut layers) = (shard.rank.layout(), self.layers_of(shard).filter_map(Layer::experts));
        let Some(experts) = layers.next().map(|experts| experts.routing.experts) else { return 0 };
        (1 + layers.count()) * layout.slots_per_layer(experts) + layout.spare_slots(experts)
    }

    pub fn kv_bytes_per_token(&self, shard: &Shard, dtype: Dtype) -> u64 {
        self.layers_of(shard).map(|layer| layer.kv_values(shard.rank)).sum::<u64>() * dtype.bytes() as u64
    }

    pub fn state_bytes(&self, shard: &Shard) -> u64 {
        self.layers_of(shard).map(|layer| layer.state_bytes(shard.rank)).sum()
    }

    /// For a row of a picture's features, in the pool for cross-attention.
    pub fn cross_bytes_per_row(&self, shard: &Shard, dtype: Dtype) -> u64 {
        self.layers_of(shard).map(|layer| layer.cross_values(shard.rank)).sum::<u64>() * dtype.bytes() as u64
    }

    pub(super) fn layers_of(&self, shard: &Shard) -> impl Iterator<Item = &Layer> {
        self.layers.iter().take(shard.layers.end).skip(shard.layers.start)
    }
}
