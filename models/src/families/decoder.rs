//! The pre-norm decoder that families share, with its usual config keys and tensor names.

use crate::json::Fields;
use crate::rope::MAX_POSITIONS;
use crate::{
    Architecture, Attention, Dense, Dtype, FeedForward, Head, HeadNorms, Layer, Mixer, Norm, Projection, Result, Rope,
};

/// What `transformers` assumes for a key that the config leaves out.
pub(super) struct Defaults {
    pub vocabulary: usize,
    pub intermediate_size: usize,
    pub positions: usize,
    /// None for as many as there are query heads.
    pub kv_heads: Option<usize>,
    /// None for the hidden size over the query heads.
    pub head_size: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Bias {
    Absent,
    Present,
}

impl Bias {
    pub fn read(config: &Fields<'_>, key: &str) -> Result<Self> {
        Ok(if config.flag(key)?.unwrap_or(false) { Self::Present } else { Self::Absent })
    }
}

pub(super) struct Decoder {
    pub layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    vocabulary: usize,
    query_heads: usize,
    kv_heads: usize,
    head_size: usize,
    epsilon: f32,
    dtype: Option<Dtype>,
    rope: Rope,
    head: Head,
}

impl Decoder {
    /// The upper limits are far above any published model, and keep every product of sizes within 64 bits.
    pub fn read(config: &Fields<'_>, defaults: &Defaults) -> Result<Self> {
        if !matches!(config.text("hidden_act")?, None | Some("silu" | "swish")) {
            return Err(config.refuse("hidden_act", "the only supported activation is \"silu\""));
        }
        let hidden_size = config.count("hidden_size", 1..=1 << 17)?.unwrap_or(4096);
        let query_heads = config.count("num_attention_heads", 1..=1024)?.unwrap_or(32);
        let default_kv_heads = defaults.kv_heads.filter(|_| !config.is_null("num_key_value_heads"));
        let kv_heads = config.count("num_key_value_heads", 1..=1024)?.or(default_kv_heads).unwrap_or(query_heads);
        if !query_heads.is_multiple_of(kv_heads) {
            let cure = format!("{kv_heads} KV heads do not divide the {query_heads} of `num_attention_heads`");
            return Err(config.refuse("num_key_value_heads", cure));
        }
        let head_size = config.count("head_dim", 2..=1024)?.or(defaults.head_size).unwrap_or(hidden_size / query_heads);
        if !(2..=1024).contains(&head_size) || !head_size.is_multiple_of(2) {
            let cure = format!(
                "with `hidden_size` {hidden_size} and {query_heads} heads, a head has {head_size} values, \
                 and rope needs an even number from 2 to 1024"
            );
            return Err(config.refuse("head_dim", cure));
        }
        let positions = config.count("max_position_embeddings", 1..=MAX_POSITIONS)?.unwrap_or(defaults.positions);
        let tied = config.flag("tie_word_embeddings")?.unwrap_or(false);
        Ok(Self {
            layers: config.count("num_hidden_layers", 1..=1024)?.unwrap_or(32),
            hidden_size,
            intermediate_size: config.count("intermediate_size", 1..=1 << 20)?.unwrap_or(defaults.intermediate_size),
            vocabulary: config.count("vocab_size", 1..=1 << 22)?.unwrap_or(defaults.vocabulary),
            query_heads,
            kv_heads,
            head_size,
            epsilon: config.number("rms_norm_eps", 0.0..=1.0)?.unwrap_or(1e-6) as f32,
            dtype: stored_dtype(config)?,
            rope: Rope::read(config, head_size, positions)?,
            head: if tied { Head::Tied } else { Head::Separate("lm_head.weight".to_owned()) },
        })
    }

    /// Attention over the whole sequence, without head norms.
    pub fn attention(&self, layer: usize, qkv_bias: Bias, output_bias: Bias) -> Attention {
        Attention {
            query_heads: self.query_heads,
            kv_heads: self.kv_heads,
            head_size: self.head_size,
            scale: (self.head_size as f64).powf(-0.5) as f32,
            window: None,
            query: projection(layer, "self_attn.q_proj", qkv_bias),
            key: projection(layer, "self_attn.k_proj", qkv_bias),
            value: projection(layer, "self_attn.v_proj", qkv_bias),
            output: projection(layer, "self_attn.o_proj", output_bias),
            head_norms: None,
        }
    }

    pub fn head_norms(&self, layer: usize) -> HeadNorms {
        HeadNorms { query: self.norm(layer, "self_attn.q_norm"), key: self.norm(layer, "self_attn.k_norm") }
    }

    pub fn dense(&self, layer: usize, bias: Bias) -> FeedForward {
        FeedForward::Dense(Dense {
            intermediate_size: self.intermediate_size,
            gate: projection(layer, "mlp.gate_proj", bias),
            up: projection(layer, "mlp.up_proj", bias),
            down: projection(layer, "mlp.down_proj", bias),
        })
    }

    /// Each layer's window as `layer_types` gives it, or None without that key.
    pub fn windows_by_type(&self, config: &Fields<'_>, window: Option<usize>) -> Result<Option<Vec<Option<usize>>>> {
        let sliding = config.list("layer_types", "\"full_attention\" or \"sliding_attention\"", |kind| {
            ["full_attention", "sliding_attention"].iter().position(|known| kind == known).map(|index| index == 1)
        })?;
        let Some(sliding) = sliding else { return Ok(None) };
        if sliding.len() != self.layers {
            let cure = format!("it has {} entries, but `num_hidden_layers` is {}", sliding.len(), self.layers);
            return Err(config.refuse("layer_types", cure));
        }
        if window.is_none() && sliding.contains(&true) {
            return Err(config.refuse("layer_types", "it has sliding layers, but the sliding window is off"));
        }
        Ok(Some(sliding.into_iter().map(|slides| window.filter(|_| slides)).collect()))
    }

    pub fn assemble(&self, family: &'static str, parts: impl Fn(usize) -> (Mixer, FeedForward)) -> Architecture {
        let layer = |index| {
            let (mixer, feed_forward) = parts(index);
            let mixer_norm = self.norm(index, "input_layernorm");
            Layer { mixer_norm, mixer, feed_forward_norm: self.norm(index, "post_attention_layernorm"), feed_forward }
        };
        let mut ignorable = vec!["rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"];
        if self.head == Head::Tied {
            ignorable.push("lm_head.weight");
        }
        Architecture {
            family,
            hidden_size: self.hidden_size,
            vocabulary: self.vocabulary,
            context_length: self.rope.context_length(),
            dtype: self.dtype,
            rope: self.rope.clone(),
            embedding: "model.embed_tokens.weight".to_owned(),
            layers: (0..self.layers).map(layer).collect(),
            final_norm: Norm { weight: "model.norm.weight".to_owned(), epsilon: self.epsilon },
            head: self.head.clone(),
            ignorable,
        }
    }

    fn norm(&self, layer: usize, name: &str) -> Norm {
        Norm { weight: format!("model.layers.{layer}.{name}.weight"), epsilon: self.epsilon }
    }
}

/// `sliding_window`: 4,096 when absent, and none when null or 0.
pub(super) fn sliding_window(config: &Fields<'_>) -> Result<Option<usize>> {
    let window = config.count("sliding_window", 0..=i32::MAX as usize)?.unwrap_or(4096);
    Ok(Some(window).filter(|&window| window > 0 && !config.is_null("sliding_window")))
}

fn projection(layer: usize, name: &str, bias: Bias) -> Projection {
    let tensor = |part| format!("model.layers.{layer}.{name}.{part}");
    Projection { weight: tensor("weight"), bias: (bias == Bias::Present).then(|| tensor("bias")) }
}

fn stored_dtype(config: &Fields<'_>) -> Result<Option<Dtype>> {
    let key = if config.get("dtype").is_some() { "dtype" } else { "torch_dtype" };
    match config.text(key)?.map(|name| name.trim_start_matches("torch.")) {
        None | Some("auto") => Ok(None),
        Some("bfloat16" | "bf16") => Ok(Some(Dtype::Bf16)),
        Some("float16" | "half" | "fp16") => Ok(Some(Dtype::F16)),
        Some("float32" | "float" | "fp32") => Ok(Some(Dtype::F32)),
        Some(_) => Err(config.refuse(key, "weights must be bfloat16, float16 or float32")),
    }
}
