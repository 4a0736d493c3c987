//! How many workers `serve` starts, and their layout.

use std::{cmp::Reverse, fmt, sync::Arc};

use flotilla_cluster::{ModelOptions, Split};

use super::{Change, Demand, Hardware, LayoutError, Model, Shortfall, Worker, plan};

/// How many alternatives an error lists.
const ALTERNATIVES_SHOWN: usize = 12;

/// What a model may run on. A GPU is given as the bytes of memory that one worker has on it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Devices {
    /// As many CPU workers as the options ask for.
    Cpu,
    /// One worker for each.
    AllOf(Vec<u64>),
    /// The first so many of them as make up whole replicas.
    AnyOf(Vec<u64>),
}

/// `dp` replicas, each of `pp` stages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MachineLayout {
    pub split: Split,
    pub pp: u32,
    pub dp: u32,
    /// For each replica.
    pub encoders: u32,
}

impl MachineLayout {
    pub fn workers(&self) -> usize {
        let ranks = self.split.width().saturating_mul(self.pp as usize);
        ranks.saturating_add(self.encoders as usize).saturating_mul(self.dp as usize)
    }

    /// These options, pinned to it.
    pub fn pin(self, options: ModelOptions) -> ModelOptions {
        let Split { tp, ep, attention_groups } = self.split;
        let (tp, pp, dp, ep) = (Some(tp), Some(self.pp), Some(self.dp), (ep > 1).then_some(ep));
        ModelOptions { tp, pp, dp, ep, dp_attention: attention_groups > 1, ..options }
    }
}

impl fmt::Display for MachineLayout {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} --pp {} --dp {}", self.split, self.pp, self.dp)?;
        if self.encoders > 0 { write!(formatter, " --encoders {}", self.encoders) } else { Ok(()) }
    }
}

/// Follows the options where they speak, and otherwise chooses as [`plan`] does, among layouts that suit `devices`.
pub fn for_machine(demand: &Demand, dp: Option<u32>, devices: &Devices) -> Result<MachineLayout, LayoutError> {
    let encoders = demand.options.encoders;
    let (memory, must_use_all) = match devices {
        Devices::Cpu => {
            let split = demand.allowed_widths().next().map_or(Split::tensor(1), |width| width.split);
            return Ok(MachineLayout { split, pp: demand.pp.unwrap_or(1), dp: dp.unwrap_or(1), encoders });
        }
        Devices::AllOf(memory) => (memory, true),
        Devices::AnyOf(memory) => (memory, false),
    };
    if !demand.runs_on(Hardware::Cuda) {
        return Err(LayoutError("a GPU cannot run --dtype float32; use bfloat16 or float16, or --device cpu".into()));
    }
    let count = memory.len() as u32;
    let mut trials = Vec::new();
    for width in &demand.widths {
        let (split, ranks) = (width.split, width.split.width() as u32);
        for pp in 1..=(count / ranks).min(demand.layers as u32) {
            let layouts = (1..=count / (ranks * pp + encoders)).map(|dp| MachineLayout { split, pp, dp, encoders });
            let layouts = layouts.filter(|layout| !must_use_all || layout.workers() == memory.len());
            trials.extend(layouts.map(|layout| (layout, width, room(demand, layout, memory))));
        }
    }

    let asked = trials.iter().filter(|(layout, width, _)| {
        width.is_allowed && demand.pp.is_none_or(|pp| pp == layout.pp) && dp.is_none_or(|dp| dp == layout.dp)
    });
    let best = asked.min_by_key(|(layout, width, room)| {
        let room = room.as_ref().map(Reverse).map_err(|shortfall| shortfall.missing_bytes);
        let ranks = layout.split.width();
        (room, ranks * layout.pp as usize, Reverse(layout.dp), width.is_uneven, Reverse(ranks), width.drawbacks)
    });
    let problem = match best {
        Some((layout, _, Ok(_))) => return Ok(*layout),
        Some((layout, _, Err(Shortfall { missing_bytes: 0, .. }))) => format!("the model does not fit with {layout}"),
        Some((layout, _, Err(Shortfall { missing_bytes, .. }))) => {
            format!("the model does not fit: with {layout}, {} is missing", super::size(*missing_bytes))
        }
        None => {
            let ModelOptions { tp, ep, pp, dp_attention, .. } = demand.options;
            let pins = [
                ("--tp", tp),
                ("--ep", ep),
                ("--pp", pp),
                ("--dp", dp),
                ("--encoders", Some(encoders).filter(|&count| count > 0)),
            ];
            let given = pins.iter().filter_map(|(flag, pin)| pin.map(|pin| format!("{flag} {pin}")));
            let given: Vec<_> = given.chain(dp_attention.then(|| "--dp-attention".to_owned())).collect();
            let subject = if given.is_empty() { "the model".to_owned() } else { given.join(" ") };
            format!("{subject} cannot run on {count} GPU worker{}", if count == 1 { "" } else { "s" })
        }
    };
    let working = trials.iter().filter(|(.., room)| room.is_ok()).take(ALTERNATIVES_SHOWN);
    let working: Vec<_> = working.map(|(layout, ..)| layout.to_string()).collect();
    Err(LayoutError(if working.is_empty() && encoders > 0 {
        format!("{problem}. Each encoder is a worker: add GPUs, or name one twice, as in --device cuda:0,0")
    } else if working.is_empty() {
        let advice = match best {
            Some((_, width, Err(lack))) => demand.picture_advice(width, Hardware::Cuda, lack.missing_bytes),
            _ => String::new(),
        };
        format!("{problem}. No layout fits these devices: add GPUs, or raise --gpu-memory-utilization{advice}")
    } else {
        format!("{problem}. Name other devices with --device, or use a layout that works: {}", working.join("; "))
    }))
}

/// The tokens of KV of the tightest rank, up to what is roomy, once the planner has placed this layout.
fn room(demand: &Demand, layout: MachineLayout, memory: &[u64]) -> Result<u64, Shortfall> {
    let worker = |(index, &memory): (usize, &u64)| Worker::new(index.to_string(), Hardware::Cuda, memory);
    let workers: Vec<_> = memory.iter().take(layout.workers()).enumerate().map(worker).collect();
    let mut pinned = demand.clone();
    (pinned.split, pinned.pp) = (Some(layout.split), Some(layout.pp));
    let model = Model { least_replicas: layout.dp, ..Model::new(String::new(), Arc::new(pinned)) };
    let plan = plan(&[model], &workers, &[]);
    if let Some(shortfall) = plan.shortfalls.into_values().next() {
        return Err(shortfall);
    }
    let mut room = demand.roomy_tokens;
    for change in &plan.changes {
        let Change::Add { placement, .. } = change else { continue };
        for worker in &workers {
            if let Some(rank) = placement.workers.iter().position(|id| *id == worker.id) {
                room = room.min(demand.kv_tokens(&placement.layout, rank / layout.split.width(), worker));
            }
        }
    }
    Ok(room)
}
