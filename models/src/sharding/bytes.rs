//! How much of a model a rank holds.

use super::{Shard, StageRank, TensorRank};
use crate::{Architecture, Dense, Dtype, Experts, Layer, Mixer, Norm, NormSpan, Parameter, Projection};

fn whole<'a>(parameters: impl Iterator<Item = &'a Parameter>) -> u64 {
    parameters.map(|parameter| parameter.rows() as u64 * parameter.columns as u64).sum()
}

fn with_outputs(projection: &Projection, outputs: usize) -> u64 {
    projection.parameters().map(|parameter| outputs as u64 * parameter.columns as u64).sum()
}

fn with_inputs(projection: &Projection, inputs: usize) -> u64 {
    projection.weight.rows() as u64 * inputs as u64 + whole(projection.bias.iter())
}

fn mixer_values(mixer: &Mixer, rank: TensorRank) -> u64 {
    match mixer {
        Mixer::Attention(attention) => {
            let heads = rank.heads(attention);
            let (queries, keys) = (heads.query.len() * attention.head_size, heads.kv.len() * attention.head_size);
            let norms = attention.qk_norms.as_ref().map_or(0, |norms| match norms.span {
                NormSpan::EachHead => whole(norms.query.parameters().chain(norms.key.parameters())),
                NormSpan::AllHeads => (queries + keys) as u64,
            });
            norms
                + with_outputs(&attention.query, queries)
                + with_outputs(&attention.key, keys)
                + with_outputs(&attention.value, keys)
                + with_inputs(&attention.output, queries)
        }
        Mixer::Latent(latent) => {
            let heads = rank.latent_heads(latent).len();
            whole(latent.unsplit_parameters())
                + with_outputs(&latent.query, heads * (latent.key_size + latent.rope_size))
                + (heads * (latent.key_size + latent.value_size)) as u64 * latent.latent_size as u64
                + with_inputs(&latent.output, heads * latent.value_size)
        }
    }
}

fn dense_values(dense: &Dense, rank: TensorRank) -> u64 {
    let size = rank.intermediate(dense.intermediate_size).len();
    with_outputs(&dense.gate, size) + with_outputs(&dense.up, size) + with_inputs(&dense.down, size)
}

impl Experts {
    /// In one slot of this rank.
    pub fn slot_values(&self, rank: StageRank) -> u64 {
        3 * self.router.columns as u64 * rank.expert_slice().intermediate(self.intermediate_size).len() as u64
    }
}

impl Layer {
    /// The weights that a rank holds for this layer, with every expert slot of the layer full.
    pub fn values(&self, rank: StageRank) -> u64 {
        let experts = self.experts().map_or(0, |experts| {
            let slots = rank.layout().slots_per_layer(experts.routing.experts);
            whole(experts.router_parameters()) + slots as u64 * experts.slot_values(rank)
        });
        let dense = self.feed_forward.dense().map_or(0, |dense| dense_values(dense, rank.tensor()));
        whole(self.norms().flat_map(Norm::parameters)) + mixer_values(&self.mixer, rank.tensor()) + dense + experts
    }

    /// What a rank caches for a token of its attention group.
    pub fn kv_values(&self, rank: StageRank) -> u64 {
        match &self.mixer {
            Mixer::Attention(attention) => (2 * rank.tensor().heads(attention).kv.len() * attention.head_size) as u64,
            Mixer::Latent(latent) => (latent.latent_size + latent.rope_size) as u64,
        }
    }
}

impl Architecture {
    pub fn parameters(&self) -> u64 {
        self.weight_values(&Shard { layers: 0..self.layers.len(), rank: StageRank::ALONE })
    }

    /// A rank's share of the embedding, or of the head.
    pub fn table_values(&self, rank: StageRank) -> u64 {
        rank.tensor().vocabulary(self.vocabulary).len() as u64 * self.hidden_size as u64
    }

    /// In the spare slots of a rank that has any layer with experts.
    pub fn spare_values(&self, rank: StageRank) -> u64 {
        self.experts()
            .map_or(0, |experts| rank.layout().spare_slots(experts.routing.experts) as u64 * experts.slot_values(rank))
    }

    /// The size of a shard's pool of experts, spare slots included.
    pub fn expert_slots(&self, shard: &Shard) -> usize {
        let (layout, mut layers) = (shard.rank.layout(), self.layers_of(shard).filter_map(Layer::experts));
        let Some(experts) = layers.next().map(|experts| experts.routing.experts) else { return 0 };
        (1 + layers.count()) * layout.slots_per_layer(experts) + layout.spare_slots(experts)
    }

    /// Spare expert slots included.
    pub fn weight_bytes(&self, shard: &Shard, dtype: Dtype) -> u64 {
        self.weight_values(shard).saturating_mul(dtype.bytes() as u64)
    }

    pub fn kv_bytes_per_token(&self, shard: &Shard, dtype: Dtype) -> u64 {
        self.layers_of(shard).map(|layer| layer.kv_values(shard.rank)).sum::<u64>() * dtype.bytes() as u64
    }

    fn weight_values(&self, shard: &Shard) -> u64 {
        let embeds = shard.layers.start == 0;
        let samples = shard.layers.end >= self.layers.len();
        let tables = u64::from(embeds) + u64::from(samples && !(embeds && self.head.is_tied()));
        let final_norm = if samples { whole(self.final_norm.parameters()) } else { 0 };
        let spare = if self.expert_slots(shard) > 0 { self.spare_values(shard.rank) } else { 0 };
        let layers = self.layers_of(shard).map(|layer| layer.values(shard.rank));
        layers.fold(tables * self.table_values(shard.rank) + final_norm + spare, u64::saturating_add)
    }

    fn layers_of(&self, shard: &Shard) -> impl Iterator<Item = &Layer> {
        self.layers.iter().take(shard.layers.end).skip(shard.layers.start)
    }
}
