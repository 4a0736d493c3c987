//! The models that operators ask for, and what the leader makes of each.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::{AdapterSpec, Speculation};

pub const DEFAULT_POOL: &str = "default";

/// A model that the cluster should serve. Operators write it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelSpec {
    /// What clients call it.
    pub name: String,
    /// Other names that clients may use.
    pub aliases: Vec<String>,
    /// A Hub name or a folder.
    pub source: String,
    /// The Hub commit that every role reads; `None` for a folder.
    pub commit: Option<String>,
    /// It runs only on workers of this pool.
    pub pool: String,
    pub min_replicas: u32,
    /// `None` is as many as there is room for.
    pub max_replicas: Option<u32>,
    /// Rises with every update, so that repeating one tries a halted rollout again.
    pub generation: u64,
    pub options: ModelOptions,
    /// Changing them leaves its replicas running.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub adapters: Vec<AdapterSpec>,
    /// How routers read its tool calls and its reasoning; `None` leaves it to the checkpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call_parser: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_parser: Option<String>,
    /// What a coordinator's flags last asked for, with the revision as it was typed. A coordinator that starts with the
    /// same flags leaves later updates alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub declared: Option<Box<Self>>,
    /// A models file declared it, so it goes when the file stops listing it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub from_file: bool,
    /// That file's line has yet to pass its check, and `commit` may still be a branch.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unchecked: bool,
    /// While it is `unchecked`: the source, as declared, for which commands added its adapters.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adapted_source: Option<String>,
}

impl Default for ModelSpec {
    fn default() -> Self {
        Self {
            name: String::new(),
            aliases: Vec::new(),
            source: String::new(),
            commit: None,
            pool: DEFAULT_POOL.to_owned(),
            min_replicas: 1,
            max_replicas: None,
            generation: 0,
            options: ModelOptions::default(),
            adapters: Vec::new(),
            tool_call_parser: None,
            reasoning_parser: None,
            declared: None,
            from_file: false,
            unchecked: false,
            adapted_source: None,
        }
    }
}

impl ModelSpec {
    /// How many replicas it may have. `dp` pins the number.
    pub fn replicas(&self) -> RangeInclusive<u32> {
        match self.options.dp {
            Some(dp) => dp..=dp,
            None => self.min_replicas..=self.max_replicas.unwrap_or(u32::MAX),
        }
    }

    /// Whether a replica of one is a replica of the other. If not, changing between them is a rollout.
    pub fn runs_like(&self, other: &Self) -> bool {
        let ModelOptions { dp, encoders, min_pixels, max_pixels, .. } = self.options;
        (&self.name, &self.source, &self.commit) == (&other.name, &other.source, &other.commit)
            && (self.options.encoders > 0) == (other.options.encoders > 0)
            && self.options == ModelOptions { dp, encoders, min_pixels, max_pixels, ..other.options.clone() }
    }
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
    pub ep: Option<u32>,
    pub dp_attention: bool,
    /// Copies of experts in each layer, beyond one of each.
    pub redundant_experts: u32,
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
    /// For saved recurrent states, on each worker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state_cache_bytes: Option<u64>,
    /// For encoded pictures, on each worker's host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub media_cache_bytes: Option<u64>,
    /// Leaves the vision tower out.
    #[serde(skip_serializing_if = "is_default")]
    pub language_only: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub tower: TowerPlacing,
    /// Workers beside each replica that hold its vision tower. With none, its first stage does.
    #[serde(skip_serializing_if = "is_default")]
    pub encoders: u32,
    /// Rounds a plain checkpoint's weights as they load.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quantization: Option<Quantization>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fp8_cache: Option<Fp8Cache>,
    /// Bounds on a picture's area after resizing, in place of the checkpoint's. A replica's room follows the upper one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_pixels: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_pixels: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub speculation: Speculation,
    /// The adapters that workers have room for, and their highest rank.
    #[serde(skip_serializing_if = "is_default")]
    pub max_loras: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_lora_rank: Option<u32>,
}

impl Default for ModelOptions {
    fn default() -> Self {
        Self {
            dtype: Dtype::Auto,
            load_format: LoadFormat::Safetensors,
            tp: None,
            pp: None,
            dp: None,
            ep: None,
            dp_attention: false,
            redundant_experts: 0,
            max_model_len: None,
            max_num_seqs: 256,
            max_num_batched_tokens: None,
            max_waiting_requests: 4096,
            gpu_memory_utilization: 0.9,
            kv_pages: None,
            prefix_caching: true,
            cuda_graphs: true,
            state_cache_bytes: None,
            media_cache_bytes: None,
            language_only: false,
            tower: TowerPlacing::Split,
            encoders: 0,
            quantization: None,
            fp8_cache: None,
            min_pixels: None,
            max_pixels: None,
            speculation: Speculation::default(),
            max_loras: 0,
            max_lora_rank: None,
        }
    }
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Quantization {
    Fp8,
    Int4,
}

impl Quantization {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Fp8 => "fp8",
            Self::Int4 => "int4",
        }
    }
}

/// Keys and values are kept in FP8.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Fp8Cache {
    /// By tensor rank and layer, in place of the checkpoint's.
    pub scales: Vec<Vec<f32>>,
}

/// How the ranks of a tensor group hold a vision tower.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TowerPlacing {
    #[default]
    Split,
    /// Each has all of it, and they share the pictures out.
    Whole,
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

/// How a model stands. The leader writes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelStatus {
    pub name: String,
    /// The [`ModelSpec::generation`] that this describes.
    pub generation: u64,
    pub state: ModelState,
    /// Why it failed, or why it has fewer replicas than it should.
    pub error: Option<String>,
    /// The memory that its pool lacks for its least replicas.
    pub missing_bytes: Option<u64>,
    /// The latest version that all its replicas served. A rollout that halts goes back to it.
    pub proven: Option<ModelSpec>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ModelState {
    /// It is being checked, or waits for workers, or its first replica is forming.
    #[default]
    Pending,
    Serving,
    /// Replicas of an earlier version are being replaced.
    Updating,
    /// This version cannot be read or loaded. Replicas of the proven one keep serving.
    Failed,
}
