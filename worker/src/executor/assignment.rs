//! A `Load` command, checked against its checkpoint.

use flotilla_kernels::{Capacity, Dtype};
use flotilla_models::{self as models, Architecture, Checkpoint, Shard, StageLayout, StageRank};
use flotilla_proto::internal::{AdapterRoom, Load, Placement, Tower, sampled_rows};

use super::speculation::Settings;
use crate::Device;
use crate::error::{Error, Result, require};
use crate::loader::Loader;
use crate::sequences::Stage;

/// All that decides what a worker puts on its device. While it stays equal, so do the weights.
pub struct Assignment {
    load: Load,
    pub architecture: Architecture,
    pub shard: Shard,
    pub capacity: Capacity,
    /// None is "auto".
    pub dtype: Option<Dtype>,
    pub dummy_weights: bool,
    pub tower: Tower,
    /// In a picture or a frame.
    pub most_pixels: usize,
    pub speculation: Option<Settings>,
}

impl Assignment {
    pub fn new(load: &Load) -> Result<Self> {
        let checkpoint = Checkpoint::open(&load.model, &load.commit)?;
        let architecture = match load.tower() {
            Tower::None => checkpoint.architecture()?.language_only(),
            _ => checkpoint.architecture()?,
        };
        let (speculation, architecture) = Settings::read(load, architecture)?;
        let architecture = match load.quantization.as_str() {
            "" => architecture,
            "fp8" => architecture.rounded(models::Rounding::Fp8)?,
            "int4" => architecture.rounded(models::Rounding::Int4)?,
            other => return Err(Error::Command(format!("{other:?} is not a quantisation"))),
        };
        let placement = load.placement.ok_or_else(|| Error::Command("a load has no placement".into()))?;
        let (layers, all_layers) =
            (placement.first_layer as usize..placement.end_layer as usize, architecture.layers.len());
        let is_last = layers.end == all_layers;
        require!(
            !layers.is_empty()
                && layers.end <= all_layers
                && placement.stage < placement.stages
                && (placement.stage == 0) == (layers.start == 0)
                && (placement.stage + 1 == placement.stages) == is_last,
            "{placement:?} is not a part of a model of {all_layers} layers"
        );
        let rank = stage_rank(&architecture, &placement, load.redundant_experts as usize)?;
        architecture.check_layout(rank.layout())?;
        let scales: Vec<_> = load.cache_scales.iter().map(|of_rank| of_rank.scales.clone()).collect();
        let architecture =
            if load.fp8_cache { architecture.with_fp8_cache(&scales, rank.tensor())? } else { architecture };

        let capacity = Capacity {
            tokens: load.max_step_tokens as usize,
            sequences: sampled_rows(load.max_sequences as usize, speculation.as_ref().map_or(0, |it| it.longest)),
            context: load.max_model_len as usize,
            vocabulary: if is_last { architecture.vocabulary } else { 0 },
        };
        let longest = architecture.context_length;
        require!(
            capacity.tokens > 0 && capacity.sequences > 0 && (1..=longest).contains(&capacity.context),
            "{capacity:?} does not suit a model with a context of {longest}"
        );
        let dtype = match load.dtype.as_str() {
            "auto" => None,
            "bfloat16" => Some(Dtype::Bf16),
            "float16" => Some(Dtype::F16),
            "float32" => Some(Dtype::F32),
            other => return Err(Error::Command(format!("{other:?} is not a dtype"))),
        };
        let most_pixels =
            architecture.vision.as_ref().map_or(0, |vision| vision.most_pixels(capacity.context, load.pixel_room));
        let (shard, dummy_weights) = (Shard { layers, rank }, load.dummy_weights);
        Ok(Self {
            load: essence(load),
            architecture,
            shard,
            capacity,
            dtype,
            dummy_weights,
            tower: load.tower(),
            most_pixels,
            speculation,
        })
    }

    /// Needs no file, so a shard stays in use even if its checkpoint has gone.
    pub fn is_for(&self, load: &Load) -> bool {
        self.load == essence(load)
    }

    /// The bytes of this shard's weights on a device. The CPU keeps them as they are stored, unless told to round.
    pub fn weight_bytes(&self, device: Device, loader: &Loader<'_>) -> u64 {
        let cpu_dtype =
            match self.dtype.filter(|&dtype| dtype != Dtype::F32).or(loader.stored_dtype()).or(self.stored_dtype()) {
                Some(Dtype::Bf16 | Dtype::F16) => models::Dtype::Bf16,
                Some(Dtype::F32) | None => models::Dtype::F32,
            };
        let AdapterRoom { slots, rank } = self.adapter_room().unwrap_or_default();
        self.weigh(match device {
            Device::Cpu => self.architecture.on_cpu(cpu_dtype).with_adapters(slots, rank, models::Dtype::F32),
            Device::Cuda(_) => self.architecture.on_gpu().with_adapters(slots, rank, models::Dtype::Bf16),
        })
    }

    pub fn adapter_room(&self) -> Option<AdapterRoom> {
        self.load.adapter_room
    }

    pub fn weight_values(&self) -> u64 {
        self.weigh(self.architecture.in_values())
    }

    fn weigh(&self, weigher: models::Weigher<'_>) -> u64 {
        let decoder = if self.tower == Tower::Alone { 0 } else { weigher.shard(&self.shard) };
        decoder + self.tower_rank().map_or(0, |rank| weigher.tower(rank))
    }

    pub fn loader<'a>(&mut self) -> Result<Loader<'a>> {
        if self.dummy_weights {
            return Ok(Loader::dummy(self.architecture.quantisation.as_ref(), self.shard.rank));
        }
        Loader::open(&Checkpoint::open(&self.load.model, &self.load.commit)?, &mut self.architecture, self.shard.rank)
    }

    /// The checkpoint's name and commit.
    pub fn source(&self) -> (String, String) {
        (self.load.model.clone(), self.load.commit.clone())
    }

    pub fn stage(&self) -> Stage {
        match (self.shard.layers.start, self.shard.layers.end == self.architecture.layers.len()) {
            (0, true) => Stage::Only,
            (_, true) => Stage::Last,
            (_, false) => Stage::Earlier,
        }
    }

    /// What the checkpoint's config says that its weights are.
    pub fn stored_dtype(&self) -> Option<Dtype> {
        self.architecture.dtype.map(|dtype| match dtype {
            models::Dtype::Bf16 => Dtype::Bf16,
            models::Dtype::F16 => Dtype::F16,
            models::Dtype::F32 => Dtype::F32,
        })
    }
}

fn stage_rank(model: &Architecture, placement: &Placement, redundant_experts: usize) -> Result<StageRank> {
    let Placement { tensor_rank, tensor_ranks, attention_group, attention_groups, expert_ranks, .. } = *placement;
    let sizes @ [ranks, groups, expert_ranks] =
        [tensor_ranks, attention_groups, expert_ranks].map(|size| size as usize);
    require!(tensor_rank < tensor_ranks, "there is no tensor rank {tensor_rank} among {tensor_ranks}");
    let layout = StageLayout::new(ranks, expert_ranks, groups > 1)?.with_redundant_experts(redundant_experts);
    let is_as_told = [layout.attention_ranks(), layout.attention_groups(), layout.expert_ranks()] == sizes;
    require!(is_as_told, "{placement:?} is not the layout of a stage");
    Ok(layout.aligned_for(model).rank(attention_group as usize * ranks + tensor_rank as usize)?)
}

/// A load without what has no bearing on the shard, such as how the other stages divide their layers, or which
/// experts fill its slots.
fn essence(load: &Load) -> Load {
    let placement = load.placement.map(|placement| Placement { stage: 0, stages: 0, ..placement });
    Load { placement, memory_utilization: 0.0, experts: Vec::new(), ..load.clone() }
}
