//! What the planner is told, and what it answers.

use std::{collections::BTreeMap, fmt, ops::Range, sync::Arc};

use flotilla_cluster::Split;

use super::Demand;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hardware {
    Cuda,
    Cpu,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Worker {
    pub id: String,
    /// Workers with the same host may share a tensor group.
    pub host: String,
    pub pool: String,
    /// A replica never mixes builds, nor kinds of hardware.
    pub build: String,
    pub hardware: Hardware,
    /// Bytes of its device, divided among the workers that share it.
    pub memory: u64,
    /// `--memory`: the most bytes of weights and KV.
    pub memory_cap: Option<u64>,
    /// In any unit, the same for all workers of one kind of hardware.
    pub speed: f32,
    /// Cordoned or draining: it gets no new shard, and gives up the one that it has.
    pub leaving: bool,
    /// The ids of workers that it cannot reach, and so never shares a replica with.
    pub apart_from: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Model {
    pub name: String,
    pub pool: String,
    pub demand: Arc<Demand>,
    pub least_replicas: u32,
    /// `None` fills the pool.
    pub most_replicas: Option<u32>,
    /// For each new replica.
    pub encoders: u32,
    /// It cannot load. Its replicas are repaired, but none is added or brought up to date.
    pub halted: bool,
}

/// The shape of one replica.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub split: Split,
    /// The layers of each stage.
    pub stages: Vec<Range<usize>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub layout: Layout,
    /// Ids, stage by stage.
    pub workers: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Not serving yet, or not any more.
    Forming,
    Serving,
    /// It has been removed, and keeps its workers until its streams are gone.
    Draining,
}

/// A replica as it is now. Any of its workers that the planner is not told of is lost.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Replica {
    pub id: String,
    pub model: String,
    pub placement: Placement,
    pub phase: Phase,
    /// It runs an earlier revision or earlier options than its model's.
    pub outdated: bool,
    /// The ids of the workers that hold its vision tower, and how many should.
    pub encoders: Vec<String>,
    pub wanted_encoders: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Add {
        model: String,
        placement: Placement,
    },
    /// The same layout, revision and options, with some workers replaced.
    Substitute {
        replica: String,
        workers: Vec<String>,
        reason: Reason,
    },
    /// A new placement, with the model's present revision and options.
    Reshape {
        replica: String,
        placement: Placement,
        reason: Reason,
    },
    /// The replica goes on as it is, with these as its encoders.
    Staff {
        replica: String,
        encoders: Vec<String>,
    },
    Remove {
        replica: String,
        reason: Reason,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reason {
    WorkerLost(String),
    WorkerLeaving(String),
    Outdated,
    MoreRoom,
    ModelRemoved,
    Surplus,
    /// The named model needs its workers.
    Yielded(String),
}

/// Why a model has fewer replicas than its least, or too few encoders.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shortfall {
    /// Beyond what the idle workers offer. It is 0 where memory suffices and something else is in the way.
    pub missing_bytes: u64,
    pub message: String,
}

/// The next safe steps. Plan again whenever anything changes, these steps included.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// To be applied in order.
    pub changes: Vec<Change>,
    /// By model.
    pub shortfalls: BTreeMap<String, Shortfall>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct LayoutError(pub(super) String);

const DEFAULT_POOL: &str = "default";

impl Worker {
    /// In the default pool, on a host and of a build without names.
    pub fn new(id: String, hardware: Hardware, memory: u64) -> Self {
        let (host, pool, build) = (String::new(), DEFAULT_POOL.to_owned(), String::new());
        Self {
            id,
            host,
            pool,
            build,
            hardware,
            memory,
            memory_cap: None,
            speed: 1.0,
            leaving: false,
            apart_from: Vec::new(),
        }
    }
}

impl Model {
    /// It fills the default pool.
    pub fn new(name: String, demand: Arc<Demand>) -> Self {
        let (pool, encoders) = (DEFAULT_POOL.to_owned(), demand.options.encoders);
        Self { name, pool, demand, least_replicas: 1, most_replicas: None, encoders, halted: false }
    }
}

impl Layout {
    /// The workers of each stage.
    pub fn width(&self) -> usize {
        self.split.width()
    }

    pub fn pp(&self) -> u32 {
        self.stages.len() as u32
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::WorkerLost(worker) => write!(formatter, "worker {worker} was lost"),
            Self::WorkerLeaving(worker) => write!(formatter, "worker {worker} is leaving"),
            Self::Outdated => formatter.write_str("the model was updated"),
            Self::MoreRoom => formatter.write_str("more workers gave it more room for KV"),
            Self::ModelRemoved => formatter.write_str("the model was removed"),
            Self::Surplus => formatter.write_str("the model has enough other replicas"),
            Self::Yielded(model) => write!(formatter, "model {model} needed its workers"),
        }
    }
}
