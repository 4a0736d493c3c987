//! The bytes of a rank's weights, packed or not.

use super::bytes::channels;
use super::{Shard, StageRank, TensorRank};
use crate::{
    Architecture, Block, Dense, Dtype, ExpertParameters, Experts, Layer, Mixer, Norm, NormSpan, Packing, Parameter,
    Projection, Routing, Vision,
};

/// A GPU has a scale and an offset for at least every so many columns, except for 8 bits with a scale for each row.
const WIDEST_GPU_GROUP: usize = 128;
/// Under act-order, a GPU pads a rank's columns of each group to a multiple of this.
const PADDED_GPU_GROUP: usize = 32;
/// A GPU pads an adapter's rank to a multiple of this.
const ADAPTER_RANK_UNIT: u64 = 16;

/// Counts as one kind of device holds a model.
#[derive(Clone, Copy)]
pub struct Weigher<'a> {
    model: &'a Architecture,
    value_bytes: u64,
    packed_bits: Option<fn(Packing, Row) -> usize>,
    /// For each value of an adapter of rank 1.
    adapter_bytes: u64,
}

/// A rank's part of a matrix's row.
#[derive(Clone, Copy)]
struct Row {
    columns: usize,
    /// Under act-order, a part has some columns of every one of the whole row's groups.
    scattered_groups: Option<usize>,
}

impl Architecture {
    pub fn on_gpu(&self) -> Weigher<'_> {
        let packed_bits = |Packing { bits, group }, Row { columns, scattered_groups }| match (group, scattered_groups) {
            (_, Some(groups)) => {
                let padded = (columns + groups * PADDED_GPU_GROUP / 2).max(groups * PADDED_GPU_GROUP);
                padded * bits + 32 * padded.div_ceil(PADDED_GPU_GROUP)
            }
            (None, _) if bits == 8 => columns * bits + 32,
            _ => columns * bits + 32 * columns.div_ceil(group.unwrap_or(columns).clamp(1, WIDEST_GPU_GROUP)),
        };
        Weigher { model: self, value_bytes: 2, packed_bits: Some(packed_bits), adapter_bytes: 0 }
    }

    /// `dtype` is that of the weights that are not packed.
    pub fn on_cpu(&self, dtype: Dtype) -> Weigher<'_> {
        let packed_bits = |Packing { bits, group }, Row { columns, scattered_groups }| {
            let groups = scattered_groups.or(group.map(|group| columns.div_ceil(group)));
            columns * bits.next_power_of_two() + 64 * groups.unwrap_or(1)
        };
        Weigher { model: self, value_bytes: dtype.bytes() as u64, packed_bits: Some(packed_bits), adapter_bytes: 0 }
    }

    /// Counts values in place of bytes.
    pub fn in_values(&self) -> Weigher<'_> {
        Weigher { model: self, value_bytes: 1, packed_bits: None, adapter_bytes: 0 }
    }

    pub fn parameters(&self) -> u64 {
        let all = Shard { layers: 0..self.layers.len(), rank: StageRank::ALONE };
        self.in_values().shard(&all).saturating_add(self.in_values().tower(TensorRank::ALONE))
    }

    /// A shard's weights as they would be with none of them packed.
    pub fn weight_bytes(&self, shard: &Shard, dtype: Dtype) -> u64 {
        self.in_values().shard(shard).saturating_mul(dtype.bytes() as u64)
    }
}

impl Weigher<'_> {
    /// Its layers then include room for adapters, whose values have this type.
    #[must_use]
    pub fn with_adapters(self, slots: u32, rank: u32, dtype: Dtype) -> Self {
        let values = u64::from(slots).saturating_mul(u64::from(rank).next_multiple_of(ADAPTER_RANK_UNIT));
        Self { adapter_bytes: values.min(u32::MAX.into()) * dtype.bytes() as u64, ..self }
    }

    /// With spare expert slots, and without the tower.
    pub fn shard(self, shard: &Shard) -> u64 {
        let (model, rank) = (self.model, shard.rank);
        let tables = match (shard.layers.start == 0, shard.layers.end >= model.layers.len()) {
            (true, true) if model.head.is_tied() => self.head(rank),
            (embeds, samples) => u64::from(embeds) * self.embedding(rank) + u64::from(samples) * self.head(rank),
        };
        let draft = if shard.layers.end >= model.layers.len() { self.draft(rank, shard.layers.start == 0) } else { 0 };
        let spare = if model.expert_slots(shard) > 0 { self.spare_slots(rank) } else { 0 };
        model.layers_of(shard).map(|layer| self.layer(layer, rank)).fold(tables + spare + draft, u64::saturating_add)
    }

    /// What the last stage holds for the draft, if there is one. Unless it is the first, it may lack the embedding.
    pub fn draft(self, rank: StageRank, is_first: bool) -> u64 {
        let Some(draft) = &self.model.draft else { return 0 };
        let own = Weigher { model: &draft.model, adapter_bytes: 0, ..self };
        let embedding = match draft.has_own_embedding {
            true => own.embedding(rank),
            false => u64::from(!is_first && !self.model.head.is_tied()) * self.embedding(rank),
        };
        let layers: u64 = draft.model.layers.iter().map(|layer| own.layer(layer, rank)).sum();
        layers + embedding + u64::from(draft.has_own_head) * own.head(rank) + own.whole(draft.projection.parameters())
    }

    /// With every expert slot of the layer full.
    pub fn layer(self, layer: &Layer, rank: StageRank) -> u64 {
        let experts = layer.experts().map_or(0, |experts| {
            let slots = rank.layout().slots_per_layer(experts.routing.experts);
            self.whole(experts.router_parameters()) + slots as u64 * self.slot(experts, rank)
        });
        let dense = layer.feed_forward.dense().map_or(0, |dense| self.dense(dense, rank.tensor()));
        let small = self.whole(layer.norms().flat_map(Norm::parameters).chain(layer.gates.iter().flatten()));
        let adapters = self.adapter_bytes * layer.adapter_values(rank.tensor());
        small + self.mixer(&layer.mixer, rank.tensor()) + dense + experts + adapters
    }

    /// What a step of `tokens` is expected to read of a layer: of its experts, only those that some token chooses.
    pub fn layer_read(self, layer: &Layer, rank: StageRank, tokens: i32) -> u64 {
        let unread = layer.experts().map_or(0, |experts| {
            let Routing { experts: count, chosen, .. } = experts.routing;
            let held = rank.layout().slots_per_layer(count) as u64 * self.slot(experts, rank);
            (held as f64 * (1.0 - chosen as f64 / count as f64).powi(tokens)) as u64
        });
        self.layer(layer, rank).saturating_sub(unread)
    }

    /// What such a step reads after the last layer: the head, and one pass of any draft with the head that it uses.
    pub fn ending_read(self, rank: StageRank, tokens: i32) -> u64 {
        let draft = self.model.draft.as_ref().map_or(0, |draft| {
            let own = Weigher { model: &draft.model, ..self };
            let layers: u64 = draft.model.layers.iter().map(|layer| own.layer_read(layer, rank, tokens)).sum();
            layers + own.whole(draft.projection.parameters()) + if draft.has_own_head { own } else { self }.head(rank)
        });
        self.head(rank) + draft
    }

    pub fn embedding(self, rank: StageRank) -> u64 {
        self.table(&self.model.embedding, rank)
    }

    /// With the final norm.
    pub fn head(self, rank: StageRank) -> u64 {
        self.table(self.model.head_weight(), rank) + self.whole(self.model.final_norm.parameters())
    }

    /// Of a rank that has any layer with experts.
    pub fn spare_slots(self, rank: StageRank) -> u64 {
        let spare = |experts: &Experts| rank.layout().spare_slots(experts.routing.experts) as u64;
        self.model.experts().map_or(0, |experts| spare(experts) * self.slot(experts, rank))
    }

    /// 0 for a model without one.
    pub fn tower(self, rank: TensorRank) -> u64 {
        let Some(Vision { tower, .. }) = &self.model.vision else { return 0 };
        let attended = rank.tower_heads(tower).len() * tower.head_size();
        let split = tower.blocks().map(|Block { attention, mlp, .. }| {
            let size = rank.intermediate(mlp.up.weight.rows()).len();
            self.with_outputs([&attention.query, &attention.key, &attention.value], attended)
                + self.with_inputs(&attention.output, attended)
                + self.with_outputs(mlp.gate.iter().chain([&mlp.up]), size)
                + self.with_inputs(&mlp.down, size)
        });
        split.fold(self.whole(tower.unsplit_parameters()), u64::saturating_add)
    }

    fn mixer(self, mixer: &Mixer, rank: TensorRank) -> u64 {
        match mixer {
            Mixer::Attention(attention) => {
                let heads = rank.heads(attention);
                let (queries, keys) = (heads.query.len() * attention.head_size, heads.kv.len() * attention.head_size);
                let norms = attention.qk_norms.as_ref().map_or(0, |norms| match norms.span {
                    NormSpan::EachHead => self.whole(norms.query.parameters().chain(norms.key.parameters())),
                    NormSpan::AllHeads => (queries + keys) as u64 * self.value_bytes,
                });
                norms
                    + self.with_outputs(attention.gate.iter().chain([&attention.query]), queries)
                    + self.with_outputs([&attention.key, &attention.value], keys)
                    + self.with_inputs(&attention.output, queries)
            }
            Mixer::Latent(latent) => {
                let heads = rank.latent_heads(latent).len();
                self.whole(latent.unsplit_parameters())
                    + self.with_outputs([&latent.query], heads * (latent.key_size + latent.rope_size))
                    + self.part(&latent.expand, heads * (latent.key_size + latent.value_size), latent.latent_size)
                    + self.with_inputs(&latent.output, heads * latent.value_size)
            }
            Mixer::Delta(delta) => {
                let heads = rank.delta_heads(delta);
                let (keys, values) = (heads.key.len() * delta.key_size, heads.value.len() * delta.value_size);
                self.with_outputs([&delta.query, &delta.key], keys)
                    + self.with_outputs([&delta.value, &delta.gate], values)
                    + self.with_outputs([&delta.strength, &delta.step], heads.value.len())
                    + (channels(delta, rank) * delta.taps + 2 * heads.value.len()) as u64 * self.value_bytes
                    + self.whole(delta.norm.parameters())
                    + self.with_inputs(&delta.output, values)
            }
        }
    }

    fn dense(self, dense: &Dense, rank: TensorRank) -> u64 {
        let size = rank.intermediate(dense.intermediate_size).len();
        self.with_outputs([&dense.gate, &dense.up], size) + self.with_inputs(&dense.down, size)
    }

    fn slot(self, experts: &Experts, rank: StageRank) -> u64 {
        let (ExpertParameters { gate, up, down }, hidden) = (experts.expert(0), experts.router.columns);
        let size = rank.expert_slice().intermediate(experts.intermediate_size).len();
        self.part(&gate, size, hidden) + self.part(&up, size, hidden) + self.part(&down, hidden, size)
    }

    fn table(self, table: &Parameter, rank: StageRank) -> u64 {
        self.part(table, rank.tensor().vocabulary(table.rows()).len(), table.columns)
    }

    fn whole<'p>(self, parameters: impl IntoIterator<Item = &'p Parameter>) -> u64 {
        parameters.into_iter().map(|parameter| self.part(parameter, parameter.rows(), parameter.columns)).sum()
    }

    fn with_outputs<'p>(self, projections: impl IntoIterator<Item = &'p Projection>, outputs: usize) -> u64 {
        let parameters = projections.into_iter().flat_map(Projection::parameters);
        parameters.map(|parameter| self.part(parameter, outputs, parameter.columns)).sum()
    }

    fn with_inputs(self, projection: &Projection, inputs: usize) -> u64 {
        self.part(&projection.weight, projection.weight.rows(), inputs) + self.whole(&projection.bias)
    }

    fn part(self, parameter: &Parameter, rows: usize, columns: usize) -> u64 {
        let row = match self.packed_bits.zip(self.model.packing(parameter)) {
            Some((bits, packing)) => {
                let group = packing.group.filter(|_| columns < parameter.columns && self.model.has_act_order());
                let scattered_groups = group.map(|group| parameter.columns.div_ceil(group));
                bits(packing, Row { columns, scattered_groups }).div_ceil(8) as u64
            }
            None => columns as u64 * self.value_bytes,
        };
        rows as u64 * row
    }
}
