//! Turns a GGUF file's settings into the config that its family reads.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use serde_json::{Map, Value, json};

use super::tensors::ExpertNames;
use super::{Gguf, GgufTensor, GgufType};
use crate::json::Document;
use crate::{Architecture, Dtype, Error, Mixer, Pooling, Quantisation, Result, Scheme, families};

pub(super) const ARCHITECTURE: &str = "general.architecture";
/// Llama 3's rope scaling, worked out as a divisor for each frequency.
const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// After the architecture's name, with the config's key and whether a file must have it.
const SIZES: [(&str, &str, bool); 10] = [
    ("block_count", "num_hidden_layers", true),
    ("context_length", "max_position_embeddings", true),
    ("embedding_length", "hidden_size", true),
    ("attention.head_count", "num_attention_heads", true),
    ("attention.head_count_kv", "num_key_value_heads", false),
    ("attention.key_length", "head_dim", false),
    ("feed_forward_length", "intermediate_size", false),
    ("expert_count", "num_local_experts", false),
    ("expert_used_count", "num_experts_per_tok", false),
    ("expert_feed_forward_length", "moe_intermediate_size", false),
];
const SAMPLING: [(&str, &str); 5] = [
    ("temp", "temperature"),
    ("top_p", "top_p"),
    ("top_k", "top_k"),
    ("min_p", "min_p"),
    ("penalty_repeat", "repetition_penalty"),
];

impl Gguf {
    /// GGUF's name for the architecture, and our family.
    fn family(&self) -> Result<(&str, &'static str)> {
        let settings = self.settings.fields();
        let name = settings.text(ARCHITECTURE)?.unwrap_or_default();
        let family = match name {
            "llama" if settings.count("llama.expert_count", 0..=usize::MAX)?.unwrap_or(0) > 0 => "mixtral",
            "llama" => "llama",
            "qwen2" => "qwen2",
            "qwen3" => "qwen3",
            "qwen3moe" => "qwen3_moe",
            _ => {
                let cure = "in GGUF the supported ones are llama, qwen2, qwen3 and qwen3moe, so use safetensors";
                return Err(settings.refuse(ARCHITECTURE, cure));
            }
        };
        Ok((name, family))
    }

    /// By the names that the family has for them.
    pub fn named_tensors(&self) -> Result<Vec<GgufTensor>> {
        let experts = match self.family()?.1 {
            "mixtral" => ExpertNames("block_sparse_moe", ["w1", "w3", "w2"]),
            _ => ExpertNames("mlp", ["gate_proj", "up_proj", "down_proj"]),
        };
        let weights = self.tensors()?.into_iter().filter(|tensor| tensor.name != ROPE_DIVISORS);
        Ok(weights.flat_map(|tensor| tensor.renamed(&experts)).collect())
    }

    pub fn architecture(&self) -> Result<Architecture> {
        let mut architecture = families::read(&self.config()?.fields())?;
        if self.family()?.0 == "llama" {
            turn_neighbours(&mut architecture);
        }
        let packed = self.named_tensors()?.into_iter().filter_map(|tensor| match tensor.kind {
            GgufType::Blocks(block) => Some((tensor.name, block.packing())),
            GgufType::Plain(_) => None,
        });
        let packings = Some(packed.collect()).filter(|packings: &HashMap<_, _>| !packings.is_empty());
        architecture.quantisation = packings.map(|packings| Quantisation::new(Scheme::Gguf, packings));
        Ok(architecture)
    }

    pub fn config(&self) -> Result<Document> {
        let (settings, (name, family), tensors) = (self.settings.fields(), self.family()?, self.tensors()?);
        let tensor = |name: &str| tensors.iter().find(|tensor| tensor.name == name);
        let embedding = tensor("token_embd.weight");
        let embedding =
            embedding.ok_or_else(|| Error::file(&self.paths[0], "has no token_embd.weight; use a model"))?;
        let key = |suffix: &str| format!("{name}.{suffix}");

        let mut config = Map::new();
        let mut set = |key: &str, value: Value| config.insert(key.to_owned(), value);
        for (suffix, own, is_required) in SIZES {
            match settings.count(&key(suffix), 0..=u32::MAX as usize)?.filter(|&size| size > 0) {
                None if is_required => return Err(settings.refuse(&key(suffix), "the model needs it")),
                size => set(own, size.into()),
            };
        }
        for (suffix, own) in SAMPLING {
            set(own, settings.get(&format!("general.sampling.{suffix}")).cloned().into());
        }
        set("model_type", family.into());
        set("vocab_size", embedding.shape[0].into());
        set("tie_word_embeddings", tensor("output.weight").is_none().into());
        set("attention_bias", tensor("blk.0.attn_output.bias").is_some().into());
        set("mlp_bias", tensor("blk.0.ffn_down.bias").is_some().into());
        set("norm_topk_prob", true.into());
        set("is_causal", settings.flag(&key("attention.causal"))?.into());
        set("rms_norm_eps", settings.number(&key("attention.layer_norm_rms_epsilon"), 0.0..=1.0)?.into());
        set("rope_theta", settings.number(&key("rope.freq_base"), 2.0..=1e30)?.unwrap_or(10_000.0).into());
        set("rope_scaling", self.rope_scaling(name, tensor(ROPE_DIVISORS))?);
        if let GgufType::Plain(dtype) = embedding.kind {
            set("dtype", dtype.to_string().into());
        }
        let ends = ["eos", "eot", "eom"].map(|role| settings.get(&format!("tokenizer.ggml.{role}_token_id")));
        set("eos_token_id", ends.into_iter().flatten().cloned().collect());

        let size = |key: &str| config[key].as_u64();
        let head_size = size("head_dim").or_else(|| Some(size("hidden_size")? / size("num_attention_heads")?));
        for suffix in ["rope.dimension_count", "attention.value_length"] {
            if settings.get(&key(suffix)).is_some_and(|size| size.as_u64() != head_size) {
                return Err(settings.refuse(&key(suffix), "it must be the size of a head"));
            }
        }
        Ok(Document::new(&self.paths[0], config))
    }

    pub fn pooling(&self) -> Result<Pooling> {
        let (settings, key) = (self.settings.fields(), format!("{}.pooling_type", self.family()?.0));
        match settings.count(&key, 0..=u32::MAX as usize)? {
            None | Some(0 | 3) => Ok(Pooling::Last),
            Some(1) => Ok(Pooling::Mean),
            Some(2) => Ok(Pooling::First),
            Some(_) => Err(settings.refuse(&key, "the supported ones are 1 (mean), 2 (cls) and 3 (last)")),
        }
    }

    fn rope_scaling(&self, name: &str, divisors: Option<&GgufTensor>) -> Result<Value> {
        let (settings, key) = (self.settings.fields(), |suffix: &str| format!("{name}.rope.scaling.{suffix}"));
        let factor = settings.get(&key("factor")).or(settings.get(&format!("{name}.rope.scale_linear")));
        match (settings.text(&key("type"))?, factor.filter(|factor| factor.as_f64() != Some(0.0)), divisors) {
            (Some("none"), _, None) | (None, None, None) => Ok(Value::Null),
            (Some("none"), _, Some(divisors)) | (None, None, Some(divisors)) => {
                // Longrope with one list for every length divides the frequencies, and does nothing else.
                let scaling =
                    |list| json!({"type": "longrope", "factor": 1, "short_factor": list, "long_factor": list});
                Ok(self.floats(divisors)?.map(scaling).into())
            }
            (kind @ (None | Some("linear" | "yarn")), factor, None) => Ok(json!({
                "type": kind.unwrap_or("linear"),
                "factor": factor,
                "original_max_position_embeddings": settings.get(&key("original_context_length")),
                "beta_fast": settings.get(&key("yarn_beta_fast")),
                "beta_slow": settings.get(&key("yarn_beta_slow")),
                "truncate": settings.get(&key("yarn_truncate")),
            })),
            _ => Err(settings.refuse(&key("type"), format!("it must be linear or yarn, or {ROPE_DIVISORS} alone"))),
        }
    }

    /// None where only the header has been fetched, which is enough for all but running the model.
    fn floats(&self, tensor: &GgufTensor) -> Result<Option<Vec<f32>>> {
        let path = &self.paths[tensor.file];
        let (GgufType::Plain(Dtype::F32), &[count @ ..=1024]) = (tensor.kind, &tensor.shape[..]) else {
            return Err(Error::file(path, format!("tensor {:?} must be a short list in float32", tensor.name)));
        };
        if !path.exists() {
            return Ok(None);
        }
        self.check_lengths()?;
        let mut bytes = vec![[0; 4]; count];
        let read = File::open(path).and_then(|file| file.read_exact_at(bytes.as_flattened_mut(), tensor.bytes.start));
        read.map_err(|error| Error::unreadable(path, &error))?;
        Ok(Some(bytes.into_iter().map(f32::from_le_bytes).collect()))
    }
}

/// llama.cpp stores a Llama's queries and keys so that rope turns neighbours. It leaves Qwen's as they are.
fn turn_neighbours(architecture: &mut Architecture) {
    for layer in &mut architecture.layers {
        let Mixer::Attention(attention) = &mut layer.mixer else { continue };
        let size = attention.head_size;
        let stored_row = |row: usize| row / size * size + row % (size / 2) * 2 + row % size / (size / 2);
        for projection in [&mut attention.query, &mut attention.key] {
            *projection = projection.select((0..projection.weight.rows()).map(stored_row));
        }
    }
}
