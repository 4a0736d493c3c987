//! What a model asks of a worker, worked out once so that planning is plain arithmetic.

use std::{collections::BTreeSet, sync::Arc};

use flotilla_cluster::{Drafter, Dtype as AskedDtype, ExpertLayout, ModelOptions, Quantization, Speculation, Split};
use flotilla_models::{Architecture, Dtype, Rounding, TensorRank, Vision};
use flotilla_proto::internal;

use super::{
    Hardware, Layout, LayoutError, Worker,
    costs::Costs,
    splits,
    width::{LayerKinds, OnEach, Width, weighers},
};

const PAGE_TOKENS: u64 = internal::PAGE_TOKENS as u64;
/// A roomy replica has KV for one whole context, or for this many tokens if that is fewer.
const ROOMY_TOKENS: u32 = 32_768;
/// A worker's rope table reaches only as far as its KV pool, which is seldom further than this.
const ROPE_POSITIONS: u32 = 1 << 20;
/// What a GPU worker keeps back for the driver, libraries, graphs and communicators.
const DRIVER_BYTES: u64 = 3 << 29;
/// The default for a step on a GPU. Attention groups divide it, down to the least, since each rank sees all their tokens.
const GPU_STEP_TOKENS: u32 = 8192;
const LEAST_GPU_STEP_TOKENS: u32 = 1024;

#[derive(Clone, Debug)]
pub struct Demand {
    pub(super) layers: usize,
    /// The split that the options pin.
    pub(super) split: Option<Split>,
    pub(super) pp: Option<u32>,
    pub(super) widths: Vec<Width>,
    /// Of those that have several attention groups.
    pub(super) attention_group_widths: BTreeSet<u32>,
    /// The tokens of KV without which a replica cannot run, with which it is roomy, and past which it gains nothing.
    pub(super) least_tokens: u64,
    pub(super) roomy_tokens: u64,
    pub(super) most_tokens: u64,
    parameters: u64,
    rope_bytes: u64,
    /// The layers that have experts, and how many each has.
    experts: Option<(Vec<usize>, u32)>,
    vocabulary: usize,
    input_only_tokens: usize,
    /// What an encoder holds, and what it works in on a GPU for each row.
    tower_bytes: OnEach<u64>,
    tower_row_bytes: u64,
    vision: Option<Arc<Vision>>,
    max_model_len: u32,
    pub(super) options: ModelOptions,
}

/// What one rank of a replica holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub weight_bytes: u64,
    /// Of its attention group, that fit beside the weights.
    pub kv_tokens: u64,
}

impl Demand {
    /// Refuses options that no set of workers could make work.
    pub fn new(model: &Architecture, options: &ModelOptions) -> Result<Self, LayoutError> {
        let rounded = options.quantization.map(|to| match to {
            Quantization::Fp8 => model.clone().rounded(Rounding::Fp8),
            Quantization::Int4 => model.clone().rounded(Rounding::Int4),
        });
        let rounded = rounded.transpose().map_err(|error| LayoutError(error.to_string()))?;
        let model = rounded.as_ref().unwrap_or(model);
        let max_model_len = max_model_len(model, options)?;
        check_encoders(model, options)?;
        if let Some(cache) = &options.fp8_cache {
            let narrowed = model.clone().with_fp8_cache(&cache.scales, flotilla_models::TensorRank::ALONE);
            narrowed.map_err(|error| LayoutError(error.to_string()))?;
        }
        let layers = model.layers.len();
        let split = splits::pinned(model, options)?;
        if let Some(pp) = options.pp.filter(|&pp| !(1..=layers).contains(&(pp as usize))) {
            return Err(LayoutError(format!(
                "--pp {pp} cannot work: the model has {layers} layers and each stage needs one, so 1 to {layers} work"
            )));
        }
        let widths = widths(model, options, split);
        if !widths.iter().any(|width| width.is_allowed) {
            return Err(LayoutError(format!(
                "no layout of this model has several expert ranks and room for {} redundant experts; leave out \
                 --dp-attention, lower --redundant-experts, or name a layout with --ep",
                options.redundant_experts
            )));
        }
        let grouped = widths.iter().filter(|width| width.split.attention_groups > 1);
        let expert_layers = || model.expert_layers().map(|(layer, _)| layer).collect();
        let pinned = options.kv_pages.map(|pages| u64::from(pages.max(1)) * PAGE_TOKENS);
        let in_pages = |tokens: u32| u64::from(tokens.max(1)).next_multiple_of(PAGE_TOKENS);
        Ok(Self {
            layers,
            split,
            pp: options.pp,
            attention_group_widths: grouped.map(|width| width.split.tp).collect(),
            widths,
            least_tokens: pinned.unwrap_or(PAGE_TOKENS),
            roomy_tokens: pinned.unwrap_or(in_pages(max_model_len.min(ROOMY_TOKENS))),
            most_tokens: pinned.unwrap_or(in_pages(max_model_len) * u64::from(options.max_num_seqs.max(1))),
            parameters: model.parameters(),
            rope_bytes: 4
                * u64::from(max_model_len.min(ROPE_POSITIONS))
                * (model.rope.head_size() + model.draft.as_ref().map_or(0, |it| it.model.rope.head_size())) as u64,
            experts: model.experts().map(|experts| (expert_layers(), experts.routing.experts as u32)),
            vocabulary: model.vocabulary,
            input_only_tokens: model.input_vocabulary().saturating_sub(model.vocabulary),
            tower_bytes: weighers(model, options).map(|weigher| weigher.tower(TensorRank::ALONE)),
            tower_row_bytes: model.vision.as_ref().map_or(0, |it| it.row_bytes(TensorRank::ALONE, Dtype::Bf16)),
            vision: model.vision.clone().map(Arc::new),
            max_model_len,
            options: options.clone(),
        })
    }

    pub fn max_model_len(&self) -> u32 {
        self.max_model_len
    }

    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// Beyond the vocabulary: they have an embedding and no logit.
    pub fn input_only_tokens(&self) -> usize {
        self.input_only_tokens
    }

    /// The bytes of an encoder's weights.
    pub fn tower_bytes(&self, hardware: Hardware) -> u64 {
        *self.tower_bytes.on(hardware)
    }

    /// Unlike the other options that it depends on, this one changes within a version of a model.
    pub fn follow_max_pixels(self: &mut Arc<Self>, max_pixels: Option<u32>) {
        if self.options.max_pixels != max_pixels {
            Arc::make_mut(self).options.max_pixels = max_pixels;
        }
    }

    /// See [`Vision::pixel_room`].
    pub fn pixel_room(&self) -> Option<u32> {
        let vision = self.vision.as_ref().filter(|_| !self.options.language_only)?;
        vision.pixel_room(self.max_model_len as usize, self.options.max_pixels)
    }

    fn tower_rows(&self) -> u64 {
        let rows = |it: &Vision| it.most_rows(it.most_pixels(self.max_model_len as usize, self.pixel_room()));
        self.vision.as_deref().map_or(0, rows) as u64
    }

    /// A sentence to append to a refusal, if room for smaller pictures could make up for what is missing.
    pub(super) fn picture_advice(&self, width: &Width, hardware: Hardware, missing_bytes: u64) -> String {
        let bytes = self.costs(width, hardware).working_bytes;
        let least = self.vision.as_ref().map_or(0, |vision| vision.most_rows(0) as u64 * width.tower_row_bytes);
        if !(1..=bytes.saturating_sub(least)).contains(&missing_bytes) {
            return String::new();
        }
        let bytes = super::size(bytes);
        format!(". The vision tower keeps {bytes} for the largest picture; a low --max-pixels shrinks that")
    }

    pub(super) fn can_encode(&self, worker: &Worker) -> bool {
        let reserve =
            if worker.hardware == Hardware::Cpu { 0 } else { DRIVER_BYTES + self.tower_rows() * self.tower_row_bytes };
        let costs = Costs { reserve, ..self.costs(&self.widths[0], worker.hardware) };
        self.runs_on(worker.hardware) && costs.budget(worker) >= self.tower_bytes(worker.hardware)
    }

    /// `None` for a dense model.
    pub fn expert_layout(&self, Split { ep, attention_groups, .. }: Split) -> Option<ExpertLayout> {
        let (layers, experts) = self.experts.clone()?;
        Some(ExpertLayout { layers, experts, redundant: self.options.redundant_experts, ep, attention_groups })
    }

    /// For each attention group.
    pub fn max_step_tokens(&self, hardware: Hardware, split: Split) -> u32 {
        self.options.max_num_batched_tokens.unwrap_or(match hardware {
            Hardware::Cpu => 512,
            Hardware::Cuda => {
                let least = self.options.max_num_seqs.clamp(LEAST_GPU_STEP_TOKENS, GPU_STEP_TOKENS);
                (GPU_STEP_TOKENS / split.attention_groups.max(1)).max(least)
            }
        })
    }

    /// `None` if the worker cannot hold that stage's weights.
    pub fn usage(&self, layout: &Layout, stage: usize, worker: &Worker) -> Option<Usage> {
        let layers = layout.stages.get(stage).filter(|layers| !layers.is_empty() && layers.end <= self.layers)?;
        let costs = self.costs(self.widths.iter().find(|width| width.split == layout.split)?, worker.hardware);
        let weight_bytes = costs.weights(layers);
        let left = costs.budget(worker).checked_sub(weight_bytes + if stage == 0 { costs.working_bytes } else { 0 })?;
        Some(Usage { weight_bytes, kv_tokens: costs.tokens_within(layers, left) })
    }

    pub(super) fn kv_tokens(&self, layout: &Layout, stage: usize, worker: &Worker) -> u64 {
        self.usage(layout, stage, worker).map_or(0, |usage| usage.kv_tokens)
    }

    pub(super) fn has_experts(&self) -> bool {
        self.experts.is_some()
    }

    /// As a measure of its size.
    pub(super) fn values(&self) -> u64 {
        self.parameters
    }

    pub(super) fn runs_on(&self, hardware: Hardware) -> bool {
        hardware == Hardware::Cpu || self.options.dtype != AskedDtype::Float32
    }

    pub(super) fn allowed_widths(&self) -> impl Iterator<Item = &Width> {
        self.widths.iter().filter(|width| self.split.map_or(width.is_allowed, |split| split == width.split))
    }

    pub(super) fn costs<'a>(&self, width: &'a Width, hardware: Hardware) -> Costs<'a> {
        let (kv_per_layer, reserve) = match hardware {
            Hardware::Cpu => (4 * width.cpu_kv, 0),
            Hardware::Cuda => {
                let tokens = u64::from(self.max_step_tokens(hardware, width.split));
                let Speculation { drafter, tokens: drafts, .. } = &self.options.speculation;
                let drafts = drafter.as_ref().map_or(0, |_| *drafts as usize);
                let heads = if matches!(drafter, None | Some(Drafter::Ngram)) { 1 } else { 2 };
                let rows = internal::sampled_rows(self.options.max_num_seqs as usize, drafts);
                // A head's ranks gather their parts in a further copy, and the sampler has scores and counts.
                let ranks = width.split.tp as usize;
                let gathering = if ranks > 1 { self.vocabulary + self.vocabulary / ranks } else { 0 };
                let logits = (4 * rows * (heads * (self.vocabulary + gathering) + 2 * self.vocabulary)) as u64;
                let value_bytes = if self.options.fp8_cache.is_some() { 1 } else { 2 };
                (
                    value_bytes * width.gpu_kv,
                    DRIVER_BYTES + 2 * tokens * width.activations_per_token + logits + self.rope_bytes,
                )
            }
        };
        let utilization = self.options.gpu_memory_utilization.into();
        let working_bytes = if hardware == Hardware::Cpu { 0 } else { self.tower_rows() * width.tower_row_bytes };
        let slots = self.options.max_num_seqs as u64;
        let most_states = slots
            + match self.options.state_cache_bytes {
                _ if !self.options.prefix_caching => 0,
                Some(bytes) => bytes / width.state_bytes().max(1),
                None => slots / 2,
            };
        let weights = width.weights.on(hardware);
        Costs {
            width,
            weights,
            running: (&width.running, &weights.running),
            kv_per_layer: kv_per_layer.max(1),
            most_states,
            working_bytes,
            reserve,
            utilization,
        }
    }
}

/// The splits that suit the model, the narrowest first.
fn widths(model: &Architecture, options: &ModelOptions, pinned: Option<Split>) -> Vec<Width> {
    let mut splits = splits::unasked(model, options);
    splits.extend(pinned.filter(|pinned| !splits.contains(pinned)));
    let kinds = LayerKinds::new(model);
    let width = |split| {
        let layout = splits::stage_layout(split, options.redundant_experts).ok()?.aligned_for(model);
        let is_allowed = pinned.map_or_else(|| splits::is_allowed(split, options), |pinned| pinned == split);
        model.check_layout(layout).is_ok().then(|| Width::new((model, options), &kinds, split, layout, is_allowed))
    };
    let mut widths: Vec<_> = splits.into_iter().filter_map(width).collect();
    widths.sort_by_key(|width| (width.split.width(), width.drawbacks));
    widths
}

fn check_encoders(model: &Architecture, options: &ModelOptions) -> Result<(), LayoutError> {
    let problem = match options.encoders {
        0 => return Ok(()),
        _ if model.vision.is_none() => "the model has no vision tower; leave it out",
        _ if options.language_only => "--language-only leaves out the vision tower that they would hold; give only one",
        _ => return Ok(()),
    };
    Err(LayoutError(format!("--encoders {} cannot work: {problem}", options.encoders)))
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
