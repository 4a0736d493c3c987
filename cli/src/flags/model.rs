//! Which model to serve, and how.

use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};
use flotilla_cluster::{Dtype, LoadFormat, ModelOptions, ModelSpec, Quantization, TowerPlacing};
use flotilla_models::Checkpoint;
use flotilla_router::{ReasoningParser, ToolCallParser};

use super::adapters::AdapterFlags;
use super::kv_cache::KvCacheFlags;
use super::speculation::SpeculationFlags;
use super::values::{Budget, Pin, budget, count, fraction, pin};

const MOST_RANKS: u32 = 1024;

/// Under its own name, clap would take it for a flag whose value may be left out.
type OrNone<T> = Option<T>;

#[derive(clap::Args)]
pub struct ModelFlags {
    /// A name on the Hugging Face Hub, or a folder
    #[arg(env = "FLOTILLA_MODEL", required_unless_present = "model_path", help_heading = None)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    model: Option<String>,

    /// MODEL, as SGLang and vLLM spell it
    #[arg(long, alias = "model", hide = true, value_parser = NonEmptyStringValueParser::new())]
    model_path: Option<String>,

    #[command(flatten)]
    pub given: OptionFlags,
}

/// None has a default of its own, so that an update changes only those that are given.
#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Model options")]
pub struct OptionFlags {
    /// A branch, tag or commit on the Hub [default: main]
    #[arg(long, env = "FLOTILLA_REVISION")]
    pub revision: Option<String>,

    /// What clients call the model; repeat it for more names [default: MODEL]
    #[arg(long, env = "FLOTILLA_SERVED_MODEL_NAME", value_name = "NAME")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub served_model_name: Vec<String>,

    /// The type of weights and KV on a GPU: auto, bfloat16 or float16. The CPU computes in float32
    #[arg(long, env = "FLOTILLA_DTYPE", value_parser = dtype)]
    dtype: Option<Dtype>,

    /// auto or safetensors; or dummy, for random weights
    #[arg(long, env = "FLOTILLA_LOAD_FORMAT", value_name = "FORMAT", value_parser = load_format)]
    load_format: Option<LoadFormat>,

    /// Round a plain checkpoint's weights as they load. A quantised checkpoint needs no flag [default: none]
    #[arg(long, short, env = "FLOTILLA_QUANTIZATION", value_name = "fp8|int4|none", value_parser = quantization)]
    quantization: Option<OrNone<Quantization>>,

    #[command(flatten)]
    kv_cache: KvCacheFlags,

    /// Workers that share each layer
    #[arg(long, env = "FLOTILLA_TP", value_name = "N", value_parser = pin::<MOST_RANKS>)]
    #[arg(aliases = ["tensor-parallel-size", "tp-size"])]
    tp: Option<Pin>,

    /// Pipeline stages
    #[arg(long, env = "FLOTILLA_PP", value_name = "N", value_parser = pin::<MOST_RANKS>)]
    #[arg(aliases = ["pipeline-parallel-size", "pp-size"])]
    pp: Option<Pin>,

    /// Replicas: whole copies of the model
    #[arg(long, env = "FLOTILLA_DP", value_name = "N", value_parser = pin::<MOST_RANKS>)]
    #[arg(aliases = ["data-parallel-size", "dp-size"])]
    pub dp: Option<Pin>,

    /// Workers that a layer's experts are divided among, whole
    #[arg(long, env = "FLOTILLA_EP", value_name = "N", value_parser = pin::<MOST_RANKS>)]
    #[arg(aliases = ["expert-parallel-size", "ep-size"])]
    ep: Option<Pin>,

    /// An --ep as large as --tp, as vLLM spells it
    #[arg(long, hide = true)]
    enable_expert_parallel: bool,

    /// Workers attend to different sequences, in groups of --tp if that is below --ep, and tokens travel to their experts
    #[arg(long, env = "FLOTILLA_DP_ATTENTION", value_parser = BoolishValueParser::new())]
    #[arg(alias = "enable-dp-attention")]
    dp_attention: bool,

    /// The default, for an update; it wins over the flag above and its variable
    #[arg(long, hide = true)]
    no_dp_attention: bool,

    /// Further copies of the busiest experts, in each layer [default: 0]
    #[arg(long, env = "FLOTILLA_REDUNDANT_EXPERTS", value_name = "N", value_parser = count::<0, 65_536>)]
    #[arg(aliases = ["num-redundant-experts", "ep-num-redundant-experts"])]
    redundant_experts: Option<u32>,

    /// The most tokens of prompt and output together [default: the model's context]
    #[arg(long, env = "FLOTILLA_MAX_MODEL_LEN", value_name = "N", value_parser = pin::<{ 1 << 30 }>)]
    #[arg(alias = "context-length")]
    max_model_len: Option<Pin>,

    /// The most sequences that run at once on a replica, or on each of its attention groups [default: 256]
    #[arg(long, env = "FLOTILLA_MAX_NUM_SEQS", value_name = "N", value_parser = count::<1, 65_536>)]
    #[arg(alias = "max-running-requests")]
    max_num_seqs: Option<u32>,

    /// The most tokens in one step [default: 8192 on a GPU, 512 on the CPU]
    #[arg(long, env = "FLOTILLA_MAX_NUM_BATCHED_TOKENS", value_name = "N", value_parser = pin::<{ 1 << 20 }>)]
    #[arg(alias = "chunked-prefill-size")]
    max_num_batched_tokens: Option<Pin>,

    /// The most sequences that a replica takes beyond --max-num-seqs [default: 4096]
    #[arg(long, env = "FLOTILLA_MAX_WAITING_REQUESTS", value_name = "N", value_parser = count::<0, { 1 << 20 }>)]
    #[arg(alias = "max-queued-requests")]
    max_waiting_requests: Option<u32>,

    /// The share of a GPU's memory for weights, activations and KV [default: 0.9]
    #[arg(long, env = "FLOTILLA_GPU_MEMORY_UTILIZATION", value_name = "FRACTION", value_parser = fraction)]
    #[arg(alias = "mem-fraction-static")]
    gpu_memory_utilization: Option<f32>,

    /// The size of the KV pool, in pages of 16 tokens [default: what fits]
    #[arg(long, env = "FLOTILLA_NUM_GPU_BLOCKS_OVERRIDE", value_name = "N", value_parser = pin::<{ 1 << 24 }>)]
    #[arg(visible_alias = "kv-pages")]
    num_gpu_blocks_override: Option<Pin>,

    /// Never reuse the KV of earlier requests
    #[arg(long, env = "FLOTILLA_NO_ENABLE_PREFIX_CACHING", value_parser = BoolishValueParser::new())]
    #[arg(alias = "disable-radix-cache")]
    no_enable_prefix_caching: bool,

    /// The default, as vLLM spells it; it wins over the flag above and its variable
    #[arg(long, hide = true)]
    enable_prefix_caching: bool,

    /// Launch every kernel by itself, without CUDA graphs
    #[arg(long, env = "FLOTILLA_ENFORCE_EAGER", value_parser = BoolishValueParser::new())]
    #[arg(alias = "disable-cuda-graph")]
    enforce_eager: bool,

    /// The default, as vLLM spells it; it wins over the flag above and its variable
    #[arg(long, hide = true)]
    no_enforce_eager: bool,

    /// How the model writes tool calls, such as hermes or llama3_json [default: auto, from the checkpoint]
    #[arg(long, env = "FLOTILLA_TOOL_CALL_PARSER", value_name = "NAME", value_parser = parser_name::<ToolCallParser>)]
    tool_call_parser: Option<String>,

    /// How it marks its reasoning, such as qwen3 or deepseek_r1; or none [default: auto, from the checkpoint]
    #[arg(long, env = "FLOTILLA_REASONING_PARSER", value_name = "NAME", value_parser = parser_name::<ReasoningParser>)]
    reasoning_parser: Option<String>,

    /// Always on; vLLM needs to be told
    #[arg(long, hide = true)]
    enable_auto_tool_choice: bool,

    /// Memory on each worker for saved recurrent states, which a hybrid model's prefix cache needs [default: a share]
    #[arg(long, env = "FLOTILLA_STATE_CACHE_MEMORY", value_name = "SIZE", value_parser = budget)]
    state_cache_memory: Option<Budget>,

    /// Host memory on each worker for encoded pictures [default: 1GiB]
    #[arg(long, env = "FLOTILLA_MEDIA_CACHE_MEMORY", value_name = "SIZE", value_parser = budget)]
    media_cache_memory: Option<Budget>,

    /// Leave a vision-language model's tower out, and refuse pictures
    #[arg(long, env = "FLOTILLA_LANGUAGE_ONLY", value_parser = BoolishValueParser::new())]
    #[arg(alias = "language-model-only")]
    language_only: bool,

    /// The default, for an update; it wins over the flag above and its variable
    #[arg(long, hide = true)]
    no_language_only: bool,

    /// The vision tower is split over a tensor group, or whole on each rank with the pictures shared out [default: split]
    #[arg(long, env = "FLOTILLA_TOWER", value_name = "split|whole", value_parser = tower)]
    #[arg(alias = "mm-encoder-tp-mode")]
    tower: Option<TowerPlacing>,

    /// Separate workers that hold the vision tower, for each replica [default: 0]
    #[arg(long, env = "FLOTILLA_ENCODERS", value_name = "N", value_parser = count::<0, MOST_RANKS>)]
    encoders: Option<u32>,

    /// The least area to which a picture is enlarged, unless its request says otherwise [default: the checkpoint's]
    #[arg(long, env = "FLOTILLA_MIN_PIXELS", value_name = "N", value_parser = pin::<{ u32::MAX }>)]
    min_pixels: Option<Pin>,

    /// The most area that a picture or a frame keeps, whatever its request says [default: the checkpoint's, as a default]
    #[arg(long, env = "FLOTILLA_MAX_PIXELS", value_name = "N", value_parser = pin::<{ u32::MAX }>)]
    max_pixels: Option<Pin>,

    #[command(flatten)]
    speculation: SpeculationFlags,

    #[command(flatten)]
    pub adapters: AdapterFlags,
}

impl ModelFlags {
    pub fn source(&self) -> &str {
        self.model_path.as_deref().or(self.model.as_deref()).unwrap_or_default()
    }

    pub fn revision(&self) -> Option<&str> {
        self.given.revision.as_deref()
    }

    /// What clients call the model.
    pub fn name(&self) -> &str {
        self.given.name(self.source())
    }

    pub fn spec(&self, checkpoint: &Checkpoint) -> ModelSpec {
        crate::catalog::pinned(self.given.request(self.source()), checkpoint)
    }
}

impl OptionFlags {
    /// The model as it was asked for: its `commit` is still a revision, such as a branch.
    pub fn request(&self, source: &str) -> ModelSpec {
        self.with_parsers(ModelSpec {
            name: self.name(source).to_owned(),
            aliases: self.served_model_name.iter().skip(1).cloned().collect(),
            source: source.to_owned(),
            commit: self.revision.clone(),
            options: self.applied_to(ModelOptions::default()),
            adapters: self.adapters.listed(),
            ..ModelSpec::default()
        })
    }

    pub fn with_parsers(&self, spec: ModelSpec) -> ModelSpec {
        let chosen = |given: &Option<String>, old| given.clone().or(old).filter(|name| name != "auto");
        ModelSpec {
            tool_call_parser: chosen(&self.tool_call_parser, spec.tool_call_parser),
            reasoning_parser: chosen(&self.reasoning_parser, spec.reasoning_parser),
            ..spec
        }
    }

    pub fn applied_to(&self, old: ModelOptions) -> ModelOptions {
        let tp = self.tp.unwrap_or(old.tp);
        ModelOptions {
            max_loras: self.adapters.max_loras(&old),
            max_lora_rank: self.adapters.max_lora_rank(&old),
            dtype: self.dtype.unwrap_or(old.dtype),
            quantization: self.quantization.unwrap_or(old.quantization),
            fp8_cache: self.kv_cache.applied_to(old.fp8_cache),
            load_format: self.load_format.unwrap_or(old.load_format),
            tp,
            pp: self.pp.unwrap_or(old.pp),
            dp: self.dp.unwrap_or(old.dp),
            ep: self.ep.unwrap_or(if self.enable_expert_parallel { tp } else { old.ep }),
            dp_attention: !self.no_dp_attention && (self.dp_attention || old.dp_attention),
            redundant_experts: self.redundant_experts.unwrap_or(old.redundant_experts),
            max_model_len: self.max_model_len.unwrap_or(old.max_model_len),
            max_num_seqs: self.max_num_seqs.unwrap_or(old.max_num_seqs),
            max_num_batched_tokens: self.max_num_batched_tokens.unwrap_or(old.max_num_batched_tokens),
            max_waiting_requests: self.max_waiting_requests.unwrap_or(old.max_waiting_requests),
            gpu_memory_utilization: self.gpu_memory_utilization.unwrap_or(old.gpu_memory_utilization),
            kv_pages: self.num_gpu_blocks_override.unwrap_or(old.kv_pages),
            prefix_caching: self.enable_prefix_caching || (old.prefix_caching && !self.no_enable_prefix_caching),
            cuda_graphs: self.no_enforce_eager || (old.cuda_graphs && !self.enforce_eager),
            state_cache_bytes: self.state_cache_memory.unwrap_or(old.state_cache_bytes),
            media_cache_bytes: self.media_cache_memory.unwrap_or(old.media_cache_bytes),
            language_only: !self.no_language_only && (self.language_only || old.language_only),
            tower: self.tower.unwrap_or(old.tower),
            encoders: self.encoders.unwrap_or(old.encoders),
            min_pixels: self.min_pixels.unwrap_or(old.min_pixels),
            max_pixels: self.max_pixels.unwrap_or(old.max_pixels),
            speculation: self.speculation.applied_to(old.speculation),
        }
    }

    fn name<'a>(&'a self, source: &'a str) -> &'a str {
        self.served_model_name.first().map_or(source, String::as_str)
    }
}

fn dtype(text: &str) -> Result<Dtype, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "auto" => Ok(Dtype::Auto),
        "bfloat16" | "bf16" => Ok(Dtype::Bfloat16),
        "float16" | "fp16" | "f16" | "half" => Ok(Dtype::Float16),
        "float32" | "fp32" | "f32" | "float" => Ok(Dtype::Float32),
        _ => Err("give auto, bfloat16, float16 or float32"),
    }
}

fn tower(text: &str) -> Result<TowerPlacing, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "split" | "weights" => Ok(TowerPlacing::Split),
        "whole" | "data" => Ok(TowerPlacing::Whole),
        _ => Err("give split or whole"),
    }
}

fn parser_name<P: std::str::FromStr<Err = String>>(text: &str) -> Result<String, String> {
    let name = text.trim().to_lowercase();
    if name != "auto" {
        name.parse::<P>()?;
    }
    Ok(name)
}

fn quantization(text: &str) -> Result<OrNone<Quantization>, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "fp8" => Ok(Some(Quantization::Fp8)),
        "int4" => Ok(Some(Quantization::Int4)),
        "none" | "auto" => Ok(None),
        _ => Err("give fp8 or int4 to round a plain checkpoint. A quantised one is recognised without this flag"),
    }
}

fn load_format(text: &str) -> Result<LoadFormat, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "auto" | "safetensors" | "gguf" => Ok(LoadFormat::Safetensors),
        "dummy" => Ok(LoadFormat::Dummy),
        _ => Err("give auto, safetensors or dummy"),
    }
}
