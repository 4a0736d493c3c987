//! Chooses how to split a model over the devices of one machine.

mod split;
#[cfg(test)]
pub mod tests;

use std::{cmp::Reverse, fmt, ops::Range};

use flotilla_cluster::ModelOptions;
use flotilla_models::Architecture;

use split::{Fit, Split};

/// How many alternatives an error lists.
const ALTERNATIVES_SHOWN: usize = 12;

/// What a model may run on. A GPU is given as the bytes of memory that one worker has on it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Devices {
    /// As many CPU workers as the options ask for.
    Cpu,
    /// One worker for each.
    AllOf(Vec<u64>),
    /// As many of them as make up whole replicas.
    AnyOf(Vec<u64>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hardware {
    Cpu,
    Cuda,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct LayoutError(String);

/// `dp` replicas, each of `pp` stages that are `tp` ranks wide.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub(crate) tp: u32,
    dp: u32,
    /// The layers of each stage.
    pub(crate) stages: Vec<Range<usize>>,
    pub(crate) hardware: Hardware,
    pub(crate) max_model_len: u32,
    pub(crate) vocabulary: usize,
}

impl Layout {
    /// Follows `options` where they speak. Otherwise a replica is as small as holds the model with room for KV,
    /// split by tensor before by stage, and the other devices hold more replicas.
    pub fn choose(model: &Architecture, options: &ModelOptions, devices: &Devices) -> Result<Self, LayoutError> {
        let max_model_len = max_model_len(model, options)?;
        check_pinned(model, options)?;
        let (split, dp, hardware) = match devices {
            Devices::Cpu => {
                let split = Split { tp: options.tp.unwrap_or(1), pp: options.pp.unwrap_or(1) };
                (split, options.dp.unwrap_or(1), Hardware::Cpu)
            }
            Devices::AllOf(memory) | Devices::AnyOf(memory) => {
                let must_use_all = matches!(devices, Devices::AllOf(_));
                let (split, dp) = choose_for_gpus(model, options, memory, must_use_all, max_model_len)?;
                (split, dp, Hardware::Cuda)
            }
        };
        let stages = split.stages(model);
        Ok(Self { tp: split.tp, dp, stages, hardware, max_model_len, vocabulary: model.vocabulary })
    }

    /// In all replicas together.
    pub fn workers(&self) -> usize {
        self.tp as usize * self.stages.len() * self.dp as usize
    }

    pub(crate) fn pp(&self) -> u32 {
        self.stages.len() as u32
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "tp={} pp={} dp={}, layers {:?}", self.tp, self.pp(), self.dp, self.stages)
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

/// Refuses what no set of devices could make work.
fn check_pinned(model: &Architecture, options: &ModelOptions) -> Result<(), LayoutError> {
    if let Some(tp) = options.tp {
        model.check_tensor_ranks(tp as usize).map_err(|error| LayoutError(error.to_string()))?;
    }
    let layers = model.layers.len();
    match options.pp {
        Some(pp) if !(1..=layers).contains(&(pp as usize)) => Err(LayoutError(format!(
            "--pp {pp} cannot work: the model has {layers} layers and each stage needs one, so 1 to {layers} work"
        ))),
        _ => Ok(()),
    }
}

fn choose_for_gpus(
    model: &Architecture,
    options: &ModelOptions,
    memory: &[u64],
    must_use_all: bool,
    max_model_len: u32,
) -> Result<(Split, u32), LayoutError> {
    let count = memory.len() as u32;
    let smallest = memory.iter().copied().min().unwrap_or(0);
    let usable = (smallest as f64 * f64::from(options.gpu_memory_utilization)) as u64;
    let fit = |split: Split| split.fit(model, usable, max_model_len);
    let uses_devices = |split: Split, dp: u32| {
        let workers = u64::from(split.workers()) * u64::from(dp);
        if must_use_all { workers == u64::from(count) } else { workers <= u64::from(count) }
    };
    let possible: Vec<_> =
        Split::up_to(model, count).filter(|&split| uses_devices(split, count / split.workers())).collect();

    let asked = possible
        .iter()
        .filter(|split| options.tp.is_none_or(|tp| tp == split.tp) && options.pp.is_none_or(|pp| pp == split.pp))
        .map(|&split| (split, options.dp.unwrap_or(count / split.workers())))
        .filter(|&(split, dp)| uses_devices(split, dp));
    let best = asked.min_by_key(|&(split, _)| {
        let fit = fit(split);
        let size = i64::from(split.workers());
        // Where none is roomy, the largest comes closest.
        (fit, if fit == Fit::Roomy { size } else { -size }, !split.divides_heads(model), Reverse(split.tp))
    });

    let problem = match best {
        Some((split, dp)) if fit(split) != Fit::TooBig => return Ok((split, dp)),
        Some((split, _)) => format!(
            "the model does not fit: with {split}, a worker's weights take {:.1} GiB of the {:.1} GiB that it may use",
            gibibytes(split.weight_bytes(model)),
            gibibytes(usable)
        ),
        None => format!("{} cannot run on {count} GPU worker{}", pinned(options), if count == 1 { "" } else { "s" }),
    };
    let working = possible.iter().filter(|&&split| fit(split) != Fit::TooBig).take(ALTERNATIVES_SHOWN);
    let working: Vec<_> = working.map(|split| format!("{split} --dp {}", count / split.workers())).collect();
    Err(LayoutError(if working.is_empty() {
        format!("{problem}. No layout fits these devices: add GPUs, or raise --gpu-memory-utilization")
    } else {
        format!("{problem}. Name other devices with --device, or use a layout that works: {}", working.join("; "))
    }))
}

fn pinned(options: &ModelOptions) -> String {
    let flags = [("--tp", options.tp), ("--pp", options.pp), ("--dp", options.dp)];
    let given: Vec<_> = flags.iter().filter_map(|(flag, value)| value.map(|value| format!("{flag} {value}"))).collect();
    given.join(" ")
}

fn gibibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 30)
}
