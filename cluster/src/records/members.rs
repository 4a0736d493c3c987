//! The processes of a cluster.

use serde::{Deserialize, Serialize};

use super::DEFAULT_POOL;

/// A worker process that is listening. It keeps this under its own lease.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WorkerRecord {
    pub id: String,
    /// Differs each time that a process starts under this id.
    pub instance: u64,
    /// `host:port` of its gRPC service.
    pub address: String,
    /// Workers of one host can share a tensor group.
    pub host: String,
    pub pool: String,
    /// `cpu` or `cuda:N`.
    pub device: String,
    /// Its share of its device's memory, before `gpu_memory_utilization`.
    pub memory_bytes: u64,
    /// The most bytes that it may use for weights and KV.
    pub memory_cap: Option<u64>,
    /// Comparable among workers with one kind of device.
    pub speed: f32,
    pub build: String,
    /// It is about to stop, and waits until no assignment names it.
    pub draining: bool,
}

impl Default for WorkerRecord {
    fn default() -> Self {
        Self {
            id: String::new(),
            instance: 0,
            address: String::new(),
            host: String::new(),
            pool: DEFAULT_POOL.to_owned(),
            device: "cpu".to_owned(),
            memory_bytes: 0,
            memory_cap: None,
            speed: 1.0,
            build: String::new(),
            draining: false,
        }
    }
}

impl WorkerRecord {
    pub fn is_cpu(&self) -> bool {
        self.device == "cpu"
    }

    pub fn is_same_process(&self, other: &Self) -> bool {
        self.id == other.id && self.instance == other.instance
    }
}

/// A worker process that gets no shards for now, because it failed. The leader writes it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SetAside {
    pub worker: String,
    pub instance: u64,
    pub cause: String,
}

/// A coordinator process. It keeps this under its own lease.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CoordinatorRecord {
    pub id: String,
    /// Differs each time that a process starts under this id.
    pub instance: u64,
    /// `host:port` of its gRPC service.
    pub address: String,
    pub build: String,
    /// It is about to stop, and is handing its replicas over.
    pub draining: bool,
}

impl CoordinatorRecord {
    pub fn is_same_process(&self, other: &Self) -> bool {
        self.id == other.id && self.instance == other.instance
    }
}
