//! What the fullest rank of a stage holds under one split: in values, and then in bytes on one kind of hardware.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use flotilla_cluster::Split;
use flotilla_models::{Architecture, Layer, Mixer, Shard, StageLayout, StageRank};

use super::Worker;

/// The CPU pads the values of a head to a multiple of this.
const CPU_LANES: usize = 16;
/// A GPU pads a latent, and its rope key, to a multiple of this.
const GPU_LATENT_UNIT: usize = 64;
/// A thinner slice of an expert multiplies too slowly, so that whole experts are the better split.
const THINNEST_GOOD_SLICE: usize = 256;

#[derive(Clone, Debug)]
pub(super) struct Width {
    pub split: Split,
    pub is_allowed: bool,
    /// An uneven split runs at the pace of its widest rank.
    pub is_uneven: bool,
    pub drawbacks: Drawbacks,
    /// Before each layer and after the last: the values so far, and the layers so far that have experts.
    running: Vec<(u64, usize)>,
    spare_slots: u64,
    embedding: u64,
    head: u64,
    is_tied: bool,
    /// For one token in one layer.
    pub gpu_kv: u64,
    pub cpu_kv: u64,
    pub activations_per_token: u64,
}

/// What tells splits of one width apart, the gravest first. The least is the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Drawbacks {
    /// The ranks that cache the same KV. With latent attention that is every rank of an attention group.
    kv_copies: usize,
    attention_groups: u32,
    has_thin_slices: bool,
    /// Whole experts are never used equally, and slices are.
    expert_ranks: u32,
}

/// A [`Width`] in bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Costs<'a> {
    pub width: &'a Width,
    pub value_bytes: u64,
    pub kv_per_layer: u64,
    /// Of a device's memory, what is not for weights or KV.
    pub reserve: u64,
    pub utilization: f64,
}

/// A model has few sizes of layer, so each is worked out once.
pub(super) struct LayerKinds<'a> {
    examples: Vec<&'a Layer>,
    of_layer: Vec<usize>,
}

impl<'a> LayerKinds<'a> {
    pub fn new(model: &'a Architecture) -> Self {
        let (mut examples, mut kinds) = (Vec::new(), BTreeMap::new());
        let kind = |layer: &'a Layer| {
            let size = (layer.values(StageRank::ALONE), layer.kv_values(StageRank::ALONE), layer.experts().is_some());
            *kinds.entry(size).or_insert_with(|| {
                examples.push(layer);
                examples.len() - 1
            })
        };
        let of_layer = model.layers.iter().map(kind).collect();
        Self { examples, of_layer }
    }
}

impl Width {
    pub fn new(
        model: &Architecture,
        kinds: &LayerKinds<'_>,
        split: Split,
        layout: StageLayout,
        is_allowed: bool,
    ) -> Self {
        // Attention groups are alike, and none is narrower than an expert rank.
        let ranks = || layout.ranks().take(layout.attention_ranks());
        let most = |measure: &dyn Fn(StageRank) -> u64| ranks().map(measure).max().unwrap_or(0);
        let of_layers = |measure: &dyn Fn(&Layer, StageRank) -> u64| {
            kinds.examples.iter().map(|layer| most(&|rank| measure(layer, rank))).max().unwrap_or(0)
        };
        let sizes: Vec<_> = kinds.examples.iter().map(|layer| most(&|rank| layer.values(rank))).collect();
        let mut running = vec![(0_u64, 0)];
        for (index, &kind) in kinds.of_layer.iter().enumerate() {
            let ((values, with_experts), has_experts) = (running[index], kinds.examples[kind].experts().is_some());
            running.push((values.saturating_add(sizes[kind]), with_experts + usize::from(has_experts)));
        }
        let end = model.layers.len();
        let head = |rank| model.weight_bytes(&Shard { layers: end..end, rank }, flotilla_models::Dtype::Bf16) / 2;

        let (tp, mixer) = (split.tp as usize, &model.layers[0].mixer);
        let kv_heads = match mixer {
            Mixer::Attention(attention) => attention.kv_heads,
            Mixer::Latent(_) => 1,
        };
        let experts = model.experts();
        let copies = experts.map_or(0, |it| it.routing.experts.saturating_add(layout.redundant_experts()));
        let slices = layout.expert_slices();
        Self {
            split,
            is_allowed,
            is_uneven: !mixer.query_heads().is_multiple_of(tp) || !copies.is_multiple_of(split.ep as usize),
            drawbacks: Drawbacks {
                kv_copies: tp.div_ceil(kv_heads),
                attention_groups: split.attention_groups,
                has_thin_slices: slices > 1
                    && experts.is_some_and(|it| it.intermediate_size / slices < THINNEST_GOOD_SLICE),
                expert_ranks: split.ep,
            },
            running,
            spare_slots: most(&|rank| model.spare_values(rank)),
            embedding: most(&|rank| model.table_values(rank)),
            head: most(&head),
            is_tied: model.head.is_tied(),
            gpu_kv: of_layers(&gpu_kv_values),
            cpu_kv: of_layers(&cpu_kv_values),
            activations_per_token: activations(model, &kinds.examples, layout),
        }
    }
}

fn gpu_kv_values(layer: &Layer, rank: StageRank) -> u64 {
    match &layer.mixer {
        Mixer::Attention(_) => layer.kv_values(rank),
        Mixer::Latent(it) => {
            [it.latent_size, it.rope_size].map(|size| size.next_multiple_of(GPU_LATENT_UNIT) as u64).iter().sum()
        }
    }
}

fn cpu_kv_values(layer: &Layer, rank: StageRank) -> u64 {
    match &layer.mixer {
        Mixer::Attention(attention) => {
            let head = attention.head_size + attention.head_size.next_multiple_of(CPU_LANES);
            (rank.tensor().heads(attention).kv.len() * head) as u64
        }
        Mixer::Latent(_) => layer.kv_values(rank),
    }
}

/// The values that a rank works in for each token of its own attention group. Layers of one size share their room, and
/// a dense layer's lies beside that of the experts.
fn activations(model: &Architecture, layers: &[&Layer], layout: StageLayout) -> u64 {
    let (mut attention, mut dense_widths, mut routed) = (0, BTreeSet::new(), 0);
    for layer in layers {
        attention = attention.max(match &layer.mixer {
            Mixer::Attention(attention) => 3 * attention.query_heads * attention.head_size,
            Mixer::Latent(it) => it.heads * (it.key_size + it.rope_size + it.value_size + it.latent_size),
        });
        dense_widths.extend(layer.feed_forward.dense().map(|dense| dense.intermediate_size));
        if let Some(experts) = layer.experts() {
            let each = model.hidden_size + experts.intermediate_size / layout.expert_slices();
            let exchanged = if layout.attention_groups() > 1 { 2 * layout.attention_groups() } else { 0 };
            routed = experts.routing.chosen * each + (1 + exchanged) * model.hidden_size;
        }
    }
    let dense = 3 * dense_widths.into_iter().sum::<usize>();
    (3 * model.hidden_size + (attention + dense) / layout.attention_ranks() + routed) as u64
}

impl Costs<'_> {
    /// The bytes that a worker has for weights and KV.
    pub fn budget(&self, worker: &Worker) -> u64 {
        let usable = ((worker.memory as f64 * self.utilization) as u64).saturating_sub(self.reserve);
        worker.memory_cap.map_or(usable, |cap| cap.min(usable))
    }

    pub fn layers(&self) -> usize {
        self.width.running.len() - 1
    }

    pub fn tables(&self, is_first: bool, is_last: bool) -> u64 {
        let Width { embedding, head, is_tied, .. } = *self.width;
        let values = match (is_first, is_last) {
            (true, true) if !is_tied => embedding + head,
            (_, true) => head,
            (true, false) => embedding,
            (false, false) => 0,
        };
        values * self.value_bytes
    }

    /// The weights of these layers, with spare slots if they have experts, and their KV for this many tokens.
    pub fn layers_with(&self, layers: Range<usize>, tokens: u64) -> u64 {
        let (before, after) = (self.width.running[layers.start], self.width.running[layers.end]);
        let spare = if after.1 > before.1 { self.width.spare_slots } else { 0 };
        let kv = tokens.saturating_mul(self.kv_per_layer * (layers.end - layers.start) as u64);
        (after.0 - before.0).saturating_add(spare).saturating_mul(self.value_bytes).saturating_add(kv)
    }

    /// The same for an average layer, without the spare slots.
    pub fn mean_layer_with(&self, tokens: u64) -> u64 {
        let values = self.width.running[self.layers()].0 / self.layers() as u64;
        values.saturating_mul(self.value_bytes).saturating_add(tokens.saturating_mul(self.kv_per_layer)).max(1)
    }

    /// The boundary between layers that has nearest to `count` average layers' weights before it.
    pub fn boundary(&self, count: u64) -> usize {
        let running = &self.width.running;
        let wanted = (running[self.layers()].0 / self.layers() as u64).saturating_mul(count);
        let after = running.partition_point(|&(values, _)| values < wanted).clamp(1, self.layers());
        after - usize::from(wanted.abs_diff(running[after - 1].0) < wanted.abs_diff(running[after].0))
    }

    pub fn weights(&self, layers: &Range<usize>) -> u64 {
        let tables = self.tables(layers.start == 0, layers.end == self.layers());
        self.layers_with(layers.clone(), 0).saturating_add(tables)
    }
}
