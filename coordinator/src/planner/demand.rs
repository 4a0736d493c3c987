//! What a model asks of a worker, worked out once so that planning is plain arithmetic.

use std::ops::Range;

use flotilla_cluster::{Dtype as AskedDtype, ModelOptions};
use flotilla_models::{Architecture, Dtype, FeedForward, Head, Mixer, Shard, TensorRank};
use flotilla_proto::internal;

use super::{Hardware, Layout, LayoutError, Worker};

const PAGE_TOKENS: u64 = internal::PAGE_TOKENS as u64;
/// Wider tensor groups are formed only when `--tp` asks.
const WIDEST_UNASKED: usize = 16;
/// A roomy replica has KV for one whole context, or for this many tokens if that is fewer.
const ROOMY_TOKENS: u32 = 32_768;
/// What a GPU worker keeps back for the driver, libraries, graphs and communicators.
const DRIVER_BYTES: u64 = 3 << 29;
/// The CPU pads the values of a head to a multiple of this.
const CPU_LANES: u64 = 16;

#[derive(Clone, Debug)]
pub struct Demand {
    pub(super) layers: usize,
    pub(super) tp: Option<u32>,
    pub(super) pp: Option<u32>,
    pub(super) widths: Vec<Width>,
    /// The tokens of KV without which a replica cannot run, with which it is roomy, and past which it gains nothing.
    pub(super) least_tokens: u64,
    pub(super) roomy_tokens: u64,
    pub(super) most_tokens: u64,
    vocabulary: usize,
    max_model_len: u32,
    cpu_weight_bytes: u64,
    options: ModelOptions,
}

/// The values that the fullest of `tp` ranks holds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Width {
    pub tp: u32,
    /// An uneven split runs at the pace of its widest rank.
    pub is_uneven: bool,
    layer: u64,
    embedding: u64,
    head: u64,
    is_tied: bool,
    kv_heads: u64,
    head_size: u64,
    activations_per_token: u64,
}

/// A [`Width`] in bytes, on one kind of hardware.
#[derive(Clone, Copy, Debug)]
pub(super) struct Costs {
    pub layer: u64,
    pub kv_per_layer: u64,
    embedding: u64,
    head: u64,
    is_tied: bool,
    /// Of a device's memory, what is not for weights or KV.
    reserve: u64,
    utilization: f64,
}

/// What one rank of a replica holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub weight_bytes: u64,
    /// That fit beside the weights.
    pub kv_tokens: u64,
}

impl Demand {
    /// Refuses options that no set of workers could make work.
    pub fn new(model: &Architecture, options: &ModelOptions) -> Result<Self, LayoutError> {
        let max_model_len = max_model_len(model, options)?;
        let layers = model.layers.len();
        if let Some(tp) = options.tp {
            model.check_tensor_ranks(tp as usize).map_err(|error| LayoutError(error.to_string()))?;
        }
        if let Some(pp) = options.pp.filter(|&pp| !(1..=layers).contains(&(pp as usize))) {
            return Err(LayoutError(format!(
                "--pp {pp} cannot work: the model has {layers} layers and each stage needs one, so 1 to {layers} work"
            )));
        }
        let counts = model.tensor_rank_counts().into_iter();
        let counts = counts.filter(|&tp| tp <= WIDEST_UNASKED || options.tp == Some(tp as u32));
        let pinned = options.kv_pages.map(|pages| u64::from(pages.max(1)) * PAGE_TOKENS);
        let in_pages = |tokens: u32| u64::from(tokens.max(1)).next_multiple_of(PAGE_TOKENS);
        Ok(Self {
            layers,
            tp: options.tp,
            pp: options.pp,
            widths: counts.map(|tp| Width::new(model, tp)).collect(),
            least_tokens: pinned.unwrap_or(PAGE_TOKENS),
            roomy_tokens: pinned.unwrap_or(in_pages(max_model_len.min(ROOMY_TOKENS))),
            most_tokens: pinned.unwrap_or(in_pages(max_model_len) * u64::from(options.max_num_seqs.max(1))),
            vocabulary: model.vocabulary,
            max_model_len,
            // The CPU computes in float32, but widens weights only as it reads them.
            cpu_weight_bytes: match options.dtype {
                AskedDtype::Bfloat16 | AskedDtype::Float16 => 2,
                AskedDtype::Auto | AskedDtype::Float32 => model.dtype.unwrap_or(Dtype::F32).bytes() as u64,
            },
            options: options.clone(),
        })
    }

    pub fn max_model_len(&self) -> u32 {
        self.max_model_len
    }

    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    pub fn max_step_tokens(&self, hardware: Hardware) -> u32 {
        self.options.max_num_batched_tokens.unwrap_or(match hardware {
            Hardware::Cpu => 512,
            Hardware::Cuda => 8192,
        })
    }

    /// `None` if the worker cannot hold that stage's weights.
    pub fn usage(&self, layout: &Layout, stage: usize, worker: &Worker) -> Option<Usage> {
        let layers = layout.stages.get(stage).filter(|layers| !layers.is_empty() && layers.end <= self.layers)?;
        let costs = self.costs(self.widths.iter().find(|width| width.tp == layout.tp)?, worker.hardware);
        let weight_bytes = costs.weights(layers, self.layers);
        let left = costs.budget(worker).checked_sub(weight_bytes)?;
        Some(Usage { weight_bytes, kv_tokens: left / (layers.len() as u64 * costs.kv_per_layer) })
    }

    pub(super) fn kv_tokens(&self, layout: &Layout, stage: usize, worker: &Worker) -> u64 {
        self.usage(layout, stage, worker).map_or(0, |usage| usage.kv_tokens)
    }

    /// In its layers, as a measure of its size.
    pub(super) fn values(&self) -> u64 {
        self.widths[0].layer.saturating_mul(self.layers as u64)
    }

    pub(super) fn runs_on(&self, hardware: Hardware) -> bool {
        hardware == Hardware::Cpu || self.options.dtype != AskedDtype::Float32
    }

    pub(super) fn allowed_widths(&self) -> impl Iterator<Item = &Width> {
        self.widths.iter().filter(|width| self.tp.is_none_or(|tp| tp == width.tp))
    }

    pub(super) fn costs(&self, width: &Width, hardware: Hardware) -> Costs {
        let (weight, kv_head, reserve) = match hardware {
            Hardware::Cpu => {
                (self.cpu_weight_bytes, 4 * (width.head_size + width.head_size.next_multiple_of(CPU_LANES)), 0)
            }
            Hardware::Cuda => {
                let activations = 2 * u64::from(self.max_step_tokens(hardware)) * width.activations_per_token;
                let logits = 4 * u64::from(self.options.max_num_seqs) * self.vocabulary as u64;
                (2, 4 * width.head_size, DRIVER_BYTES + activations + logits)
            }
        };
        Costs {
            layer: width.layer.saturating_mul(weight),
            kv_per_layer: (width.kv_heads * kv_head).max(1),
            embedding: width.embedding * weight,
            head: width.head * weight,
            is_tied: width.is_tied,
            reserve,
            utilization: self.options.gpu_memory_utilization.into(),
        }
    }
}

impl Width {
    fn new(model: &Architecture, tp: usize) -> Self {
        let end = model.layers.len();
        let ranks = || (0..tp).filter_map(|rank| TensorRank::new(rank, tp).ok());
        let values = |layers, tensor| model.weight_bytes(&Shard { layers, tensor }, Dtype::Bf16) / 2;
        let most = |measure: &dyn Fn(TensorRank) -> u64| ranks().map(measure).max().unwrap_or(0);
        // A family's layers are all of one size. With one more after it, the first brings only the embedding.
        let layer = |rank| values(0..1, rank) - if end > 1 { values(0..0, rank) } else { tables(model, rank) };

        let (Mixer::Attention(attention), FeedForward::Dense(dense)) =
            (&model.layers[0].mixer, &model.layers[0].feed_forward);
        let hidden = model.hidden_size as u64;
        let widest = 3 * (attention.query_heads * attention.head_size + dense.intermediate_size) as u64;
        Self {
            tp: tp as u32,
            is_uneven: !attention.query_heads.is_multiple_of(tp),
            layer: most(&layer),
            embedding: most(&|rank| values(0..0, rank)),
            head: most(&|rank| values(end..end, rank)),
            is_tied: model.head == Head::Tied,
            kv_heads: most(&|rank| rank.heads(attention).kv.len() as u64),
            head_size: attention.head_size as u64,
            activations_per_token: 2 * hidden + widest / tp as u64,
        }
    }
}

/// The values outside the layers, for a rank that holds both ends of the model.
fn tables(model: &Architecture, rank: TensorRank) -> u64 {
    let tables = if model.head == Head::Tied { 1 } else { 2 };
    (tables * rank.vocabulary(model.vocabulary).len() as u64 + 1) * model.hidden_size as u64
}

impl Costs {
    /// The bytes that a worker has for weights and KV.
    pub fn budget(&self, worker: &Worker) -> u64 {
        let usable = ((worker.memory as f64 * self.utilization) as u64).saturating_sub(self.reserve);
        worker.memory_cap.map_or(usable, |cap| cap.min(usable))
    }

    pub fn tables(&self, is_first: bool, is_last: bool) -> u64 {
        match (is_first, is_last) {
            (true, true) if !self.is_tied => self.embedding + self.head,
            (_, true) => self.head,
            (true, false) => self.embedding,
            (false, false) => 0,
        }
    }

    pub fn weights(&self, layers: &Range<usize>, all_layers: usize) -> u64 {
        let tables = self.tables(layers.start == 0, layers.end == all_layers);
        self.layer.saturating_mul(layers.len() as u64).saturating_add(tables)
    }

    /// A layer's weights and its KV for this many tokens.
    pub fn layer_with(&self, tokens: u64) -> u64 {
        self.layer.saturating_add(tokens.saturating_mul(self.kv_per_layer))
    }
}

fn max_model_len(model: &Architecture, options: &ModelOptions) -> Result<u32, LayoutError> {
    let narrow = |length: usize| u32::try_from(length).unwrap_or(u32::MAX);
    let context = narrow(model.context_length);
    match options.max_model_len {
        Some(asked) if asked > context => Err(LayoutError(format!(
            "--max-model-len {asked} is more than the model's context; give {context} or less"
        ))),
        asked => Ok(asked.unwrap_or(narrow(model.default_context_length()))),
    }
}
