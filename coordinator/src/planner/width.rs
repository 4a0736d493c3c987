//! What the fullest rank of a stage holds under one split, on each kind of hardware.

use std::collections::{BTreeMap, BTreeSet};

use flotilla_cluster::{Dtype as AskedDtype, ModelOptions, Split, TowerPlacing};
use flotilla_models::{Architecture, Dtype, Layer, Mixer, StageLayout, StageRank, TensorRank, Weigher};
use flotilla_proto::internal;

use super::Hardware;

/// The CPU pads the values of a head to a multiple of this.
const CPU_LANES: usize = 16;
/// A GPU pads a latent, and its rope key, to a multiple of this.
const GPU_LATENT_UNIT: usize = 64;
/// What a GPU's delta net works in for each token and value head, beside a copy of its channels.
const DELTA_SCRATCH: usize = 130;
/// A thinner slice of an expert multiplies too slowly, so that whole experts are the better split.
const THINNEST_GOOD_SLICE: usize = 256;
/// A replica divides its room when it forms. This is near to what it then gives cross-attention.
const CROSS_ROWS_A_TOKEN: u64 = 4;
/// A GPU's step takes as long as reading its weights, which include each expert that a batch of about this size chooses.
const GPU_BATCH_TOKENS: i32 = 16;

#[derive(Clone, Debug)]
pub(super) struct Width {
    pub split: Split,
    pub is_allowed: bool,
    /// An uneven split runs at the pace of its widest rank.
    pub is_uneven: bool,
    pub drawbacks: Drawbacks,
    /// Before each layer and after the last.
    pub running: Vec<Sums>,
    pub weights: OnEach<WeightBytes>,
    /// What the first stage's tower works in on a GPU, for each row.
    pub tower_row_bytes: u64,
    pub is_tied: bool,
    /// For one token in one layer.
    pub gpu_kv: u64,
    pub cpu_kv: u64,
    pub activations_per_token: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct OnEach<T> {
    pub cpu: T,
    pub gpu: T,
}

impl<T> OnEach<T> {
    pub fn on(&self, hardware: Hardware) -> &T {
        if hardware == Hardware::Cpu { &self.cpu } else { &self.gpu }
    }

    pub fn map<U>(self, change: impl Fn(T) -> U) -> OnEach<U> {
        OnEach { cpu: change(self.cpu), gpu: change(self.gpu) }
    }
}

#[derive(Clone, Debug)]
pub(super) struct WeightBytes {
    /// Before each layer and after the last.
    pub running: Vec<u64>,
    /// Likewise, what a step reads. The last layer's includes the head and the draft.
    pub work: Vec<u64>,
    pub spare_slots: u64,
    pub embedding: u64,
    pub head: u64,
    /// In the first stage.
    pub tower: u64,
    /// In the last stage, if that is not the first and if it is.
    pub draft: [u64; 2],
}

/// Over some layers.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sums {
    pub with_experts: usize,
    /// The rows of KV that they keep for one token.
    pub kv_rows: u64,
    pub state_bytes: u64,
}

pub(super) fn weighers<'a>(model: &'a Architecture, options: &ModelOptions) -> OnEach<Weigher<'a>> {
    // The CPU computes in float32, but widens weights only as it reads them.
    let dtype = match options.dtype {
        AskedDtype::Bfloat16 | AskedDtype::Float16 => Dtype::Bf16,
        AskedDtype::Auto | AskedDtype::Float32 => model.dtype.unwrap_or(Dtype::F32),
    };
    let internal::AdapterRoom { slots, rank } = options.adapter_room().unwrap_or_default();
    OnEach {
        cpu: model.on_cpu(dtype).with_adapters(slots, rank, Dtype::F32),
        gpu: model.on_gpu().with_adapters(slots, rank, Dtype::Bf16),
    }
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

/// A model has few sizes of layer, so each is worked out once.
pub(super) struct LayerKinds<'a> {
    examples: Vec<&'a Layer>,
    of_layer: Vec<usize>,
}

impl<'a> LayerKinds<'a> {
    pub fn new(model: &'a Architecture) -> Self {
        let (mut examples, mut kinds) = (Vec::new(), BTreeMap::new());
        let kind = |layer: &'a Layer| {
            let bytes = [model.in_values(), model.on_gpu()].map(|weigher| weigher.layer(layer, StageRank::ALONE));
            let size = (bytes, layer.kv_values(StageRank::ALONE), layer.experts().is_some());
            *kinds.entry(size).or_insert_with(|| {
                examples.push(layer);
                examples.len() - 1
            })
        };
        let of_layer = model.layers.iter().map(kind).collect();
        Self { examples, of_layer }
    }

    /// The sum of `measure` before each layer and after the last.
    fn running(&self, measure: impl Fn(&Layer) -> u64) -> Vec<u64> {
        let sizes: Vec<_> = self.examples.iter().map(|layer| measure(layer)).collect();
        let mut running = vec![0_u64];
        for (index, &kind) in self.of_layer.iter().enumerate() {
            running.push(running[index].saturating_add(sizes[kind]));
        }
        running
    }
}

impl Width {
    pub fn new(
        (model, options): (&Architecture, &ModelOptions),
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
        let states: Vec<_> = kinds.examples.iter().map(|layer| most(&|rank| layer.state_bytes(rank))).collect();
        let mut running = vec![Sums::default()];
        for (index, &kind) in kinds.of_layer.iter().enumerate() {
            let (before, layer) = (running[index], kinds.examples[kind]);
            running.push(Sums {
                with_experts: before.with_experts + usize::from(layer.experts().is_some()),
                kv_rows: before.kv_rows
                    + if layer.is_cross() { CROSS_ROWS_A_TOKEN } else { (states[kind] == 0).into() },
                state_bytes: before.state_bytes.saturating_add(states[kind]),
            });
        }
        let draft = model.draft.as_ref().map(|draft| &draft.model);
        running[model.layers.len()].kv_rows += draft.map_or(0, |draft| draft.layers.len() as u64);
        // Beside its layer's room, a draft has the taps and its inputs, each also in the form that a product reads.
        let draft_activations = draft.map_or(0, |draft| {
            activations(draft, &[&draft.layers[0]], layout) + ((2 * model.taps().len() + 6) * draft.hidden_size) as u64
        });
        let tower_ranks: Vec<_> = match options.tower {
            _ if options.language_only || options.encoders > 0 => Vec::new(),
            TowerPlacing::Whole => vec![TensorRank::ALONE],
            TowerPlacing::Split => ranks().map(StageRank::tensor).collect(),
        };
        let of_towers =
            |measure: &dyn Fn(TensorRank) -> u64| tower_ranks.iter().copied().map(measure).max().unwrap_or(0);
        let work = |weigher: Weigher<'_>, tokens| {
            // The first rank has the larger part of whatever divides unevenly.
            let rank = ranks().next().unwrap_or(StageRank::ALONE);
            let mut work = kinds.running(|layer| weigher.layer_read(layer, rank, tokens));
            work[model.layers.len()] = work[model.layers.len()].saturating_add(weigher.ending_read(rank, tokens));
            work
        };
        let weigh = |weigher: Weigher<'_>, work| WeightBytes {
            running: kinds.running(|layer| most(&|rank| weigher.layer(layer, rank))),
            work,
            spare_slots: most(&|rank| weigher.spare_slots(rank)),
            embedding: most(&|rank| weigher.embedding(rank)),
            head: most(&|rank| weigher.head(rank)),
            tower: of_towers(&|rank| weigher.tower(rank)),
            draft: [false, true].map(|is_first| most(&|rank| weigher.draft(rank, is_first))),
        };
        // A CPU's batch takes as long as its multiplications, however the weights are stored.
        let OnEach { cpu, gpu } = weighers(model, options);
        let weights = OnEach {
            cpu: weigh(cpu, work(model.in_values(), 1)),
            gpu: weigh(gpu, work(model.on_gpu(), GPU_BATCH_TOKENS)),
        };

        let with_kv = model.layers.iter().find(|layer| layer.kv_values(StageRank::ALONE) > 0);
        let (tp, mixer) = (split.tp as usize, &with_kv.unwrap_or(&model.layers[0]).mixer);
        let kv_heads = match mixer {
            Mixer::Attention(attention) => attention.kv_heads,
            Mixer::Latent(_) => 1,
            Mixer::Delta(delta) => delta.key_heads,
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
            weights,
            tower_row_bytes: of_towers(&|rank| model.vision.as_ref().map_or(0, |it| it.row_bytes(rank, Dtype::Bf16))),
            is_tied: model.head.is_tied(),
            gpu_kv: of_layers(&gpu_kv_values),
            cpu_kv: of_layers(&cpu_kv_values),
            activations_per_token: activations(model, &kinds.examples, layout) + draft_activations,
        }
    }

    /// A rank's part of one recurrent state, over all layers.
    pub fn state_bytes(&self) -> u64 {
        self.running[self.running.len() - 1].state_bytes
    }
}

fn gpu_kv_values(layer: &Layer, rank: StageRank) -> u64 {
    match &layer.mixer {
        Mixer::Attention(_) | Mixer::Delta(_) => layer.kv_values(rank),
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
        Mixer::Latent(_) | Mixer::Delta(_) => layer.kv_values(rank),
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
            Mixer::Delta(it) => 4 * it.key_heads * it.key_size + it.value_heads * (4 * it.value_size + DELTA_SCRATCH),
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
