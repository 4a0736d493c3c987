//! What the store holds, as JSON that an operator can read.

use std::fmt;

use flotilla_proto::internal;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// A value kept at `/flotilla/<cluster>/v1/<KIND>/<name>`.
pub trait Record: Serialize + DeserializeOwned + Sync {
    const KIND: &'static str;

    fn name(&self) -> &str;
}

/// A model that the cluster should serve.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModelSpec {
    /// What clients call it.
    pub name: String,
    /// Other names that clients may use.
    #[serde(default)]
    pub aliases: Vec<String>,
    /// A Hub name or a folder.
    pub source: String,
    /// The Hub commit that every role reads; `None` for a folder.
    pub commit: Option<String>,
    #[serde(default)]
    pub options: ModelOptions,
}

/// How to serve a model. The coordinator chooses whatever is `None`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelOptions {
    pub dtype: Dtype,
    pub load_format: LoadFormat,
    pub tp: Option<u32>,
    pub pp: Option<u32>,
    pub dp: Option<u32>,
    pub max_model_len: Option<u32>,
    pub max_num_seqs: u32,
    pub max_num_batched_tokens: Option<u32>,
    /// Requests that may wait at one replica.
    pub max_waiting_requests: u32,
    pub gpu_memory_utilization: f32,
    /// The size of the KV pool, in place of all that fits.
    pub kv_pages: Option<u32>,
    pub prefix_caching: bool,
    pub cuda_graphs: bool,
}

impl Default for ModelOptions {
    fn default() -> Self {
        Self {
            dtype: Dtype::Auto,
            load_format: LoadFormat::Safetensors,
            tp: None,
            pp: None,
            dp: None,
            max_model_len: None,
            max_num_seqs: 256,
            max_num_batched_tokens: None,
            max_waiting_requests: 4096,
            gpu_memory_utilization: 0.9,
            kv_pages: None,
            prefix_caching: true,
            cuda_graphs: true,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dtype {
    Auto,
    Bfloat16,
    Float16,
    Float32,
}

impl Dtype {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Bfloat16 => "bfloat16",
            Self::Float16 => "float16",
            Self::Float32 => "float32",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LoadFormat {
    Safetensors,
    /// Random weights, for benchmarks. The checkpoint then needs only its config.
    Dummy,
}

/// A worker process that is listening.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerRecord {
    pub id: String,
    /// `host:port` of its gRPC service.
    pub address: String,
    /// `cpu` or `cuda:N`.
    pub device: String,
    pub build: String,
}

/// Rises whenever a replica re-forms: the store's revision at its assignment, then the attempts since.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Epoch {
    pub revision: u64,
    pub attempt: u64,
}

impl From<Epoch> for internal::Epoch {
    fn from(Epoch { revision, attempt }: Epoch) -> Self {
        Self { revision, attempt }
    }
}

impl fmt::Display for Epoch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.revision, self.attempt)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ReplicaState {
    /// Its workers are loading, joining or warming up.
    #[default]
    Forming,
    Serving,
    /// It lost a worker or could not form; `last_error` says why.
    Failed,
}

/// The workers that hold one whole copy of a model.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicaRecord {
    pub id: String,
    /// A [`ModelSpec::name`].
    pub model: String,
    pub state: ReplicaState,
    pub epoch: Epoch,
    pub tp: u32,
    pub pp: u32,
    /// [`WorkerRecord::id`]s, stage by stage.
    pub workers: Vec<String>,
    /// `host:port` of the coordinator that schedules it.
    pub coordinator: String,
    /// The most tokens of prompt and output together: the model's context, or the KV pool if smaller.
    /// It is 0 until the replica first serves.
    pub context_length: u32,
    pub last_error: Option<String>,
}

impl Record for ModelSpec {
    const KIND: &'static str = "models";

    fn name(&self) -> &str {
        &self.name
    }
}

impl Record for WorkerRecord {
    const KIND: &'static str = "workers";

    fn name(&self) -> &str {
        &self.id
    }
}

impl Record for ReplicaRecord {
    const KIND: &'static str = "replicas";

    fn name(&self) -> &str {
        &self.id
    }
}
