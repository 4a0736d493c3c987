//! The pre-norm decoder that families share.

use super::Defaults;
use crate::architecture::Unused;
use crate::json::Fields;
use crate::rope::{MAX_POSITIONS, turned_size};
use crate::{
    Architecture, Dense, Dtype, FeedForward, Gate, Head, Layer, Mixer, Norm, NormKind, Parameter, Projection, Result,
    Rope,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Bias {
    Absent,
    Present,
}

impl Bias {
    pub fn read(config: &Fields<'_>, key: &str) -> Result<Self> {
        Ok(Self::when(config.flag(key)?.unwrap_or(false)))
    }

    pub fn when(present: bool) -> Self {
        if present { Self::Present } else { Self::Absent }
    }
}

#[derive(Clone)]
pub struct Decoder {
    pub layers: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub vocabulary: usize,
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub epsilon: f32,
    pub rope: Rope,
    /// Comes before every tensor name, where the text model is part of a larger one.
    pub root: &'static str,
    /// Follows `root` in all names but the head's.
    pub body: &'static str,
    /// Comes before a layer's number.
    pub layer_list: &'static str,
    norm_offset: f32,
    dtype: Option<Dtype>,
    tied: bool,
}

impl Decoder {
    /// The upper limits are far above any published model, and keep every product of sizes within 64 bits.
    pub fn read(config: &Fields<'_>, defaults: &Defaults) -> Result<Self> {
        let keys = &defaults.keys;
        if config.text("hidden_act")?.is_some_and(|name| !defaults.activations.contains(&name)) {
            let cure = format!("the only supported activation is {:?}", defaults.activations[0]);
            return Err(config.refuse("hidden_act", cure));
        }
        let hidden_size = config.count("hidden_size", 1..=1 << 17)?.unwrap_or(defaults.hidden_size);
        let query_heads = config.count("num_attention_heads", 1..=1024)?.unwrap_or(defaults.query_heads);
        let default_kv_heads = defaults.kv_heads.filter(|_| !config.is_null("num_key_value_heads"));
        let kv_heads = config.count("num_key_value_heads", 1..=1024)?.or(default_kv_heads).unwrap_or(query_heads);
        if !query_heads.is_multiple_of(kv_heads) {
            let cure = format!("{kv_heads} KV heads do not divide the {query_heads} of `num_attention_heads`");
            return Err(config.refuse("num_key_value_heads", cure));
        }
        let default_head_size = defaults.head_size.filter(|_| !config.is_null(keys.head_size));
        let head_size =
            config.count(keys.head_size, 2..=1024)?.or(default_head_size).unwrap_or(hidden_size / query_heads);
        if !(2..=1024).contains(&head_size) || !head_size.is_multiple_of(2) {
            let cure = format!(
                "with `hidden_size` {hidden_size} and {query_heads} heads, a head has {head_size} values, \
                 and rope needs an even number from 2 to 1024"
            );
            return Err(config.refuse(keys.head_size, cure));
        }
        let positions = config.count("max_position_embeddings", 1..=MAX_POSITIONS)?.unwrap_or(defaults.positions);
        let rope_base = config.number(keys.rope_base, 2.0..=1e30)?.unwrap_or(defaults.rope_base);
        Ok(Self {
            layers: config.count("num_hidden_layers", 1..=1024)?.unwrap_or(defaults.layers),
            hidden_size,
            intermediate_size: config.count(keys.intermediate_size, 1..=1 << 20)?.unwrap_or(defaults.intermediate_size),
            vocabulary: config.count("vocab_size", 1..=1 << 22)?.unwrap_or(defaults.vocabulary),
            query_heads,
            kv_heads,
            head_size,
            epsilon: config.number(keys.epsilon, 0.0..=1.0)?.unwrap_or(defaults.epsilon) as f32,
            rope: Rope::read(config, turned_size(config, head_size, defaults.rope_share)?, positions, rope_base)?,
            root: "",
            body: "model.",
            layer_list: "layers",
            norm_offset: defaults.norm_offset,
            dtype: stored_dtype(config)?,
            tied: config.flag("tie_word_embeddings")?.unwrap_or(defaults.tied),
        })
    }

    /// The full name of something in a layer.
    pub fn name(&self, layer: usize, name: &str) -> String {
        format!("{}{}{}.{layer}.{name}", self.root, self.body, self.layer_list)
    }

    pub fn projection(&self, layer: usize, name: &str, [outputs, inputs]: [usize; 2], bias: Bias) -> Projection {
        let name = self.name(layer, name);
        Projection {
            weight: Parameter::matrix(format!("{name}.weight"), outputs, inputs),
            bias: (bias == Bias::Present).then(|| Parameter::vector(format!("{name}.bias"), &[outputs])),
            scale: 1.0,
        }
    }

    /// An RMS norm, by its full name.
    pub fn norm(&self, name: &str, size: usize) -> Norm {
        let weight = Some(Parameter::vector(format!("{name}.weight"), &[size]));
        Norm { weight, offset: self.norm_offset, ..self.weightless_norm(size) }
    }

    pub fn weightless_norm(&self, size: usize) -> Norm {
        Norm { kind: NormKind::Rms, size, weight: None, offset: 0.0, bias: None, epsilon: self.epsilon }
    }

    /// An RMS norm of the hidden state.
    pub fn layer_norm(&self, layer: usize, name: &str) -> Norm {
        self.norm(&self.name(layer, name), self.hidden_size)
    }

    /// `gate_proj`, `up_proj` and `down_proj` under `block`.
    pub fn gated(&self, layer: usize, block: &str, size: usize, bias: Bias) -> Dense {
        let projection = |name, shape| self.projection(layer, &format!("{block}.{name}_proj"), shape, bias);
        Dense {
            intermediate_size: size,
            activation: Gate::Silu,
            gate: projection("gate", [size, self.hidden_size]),
            up: projection("up", [size, self.hidden_size]),
            down: projection("down", [self.hidden_size, size]),
        }
    }

    pub fn dense(&self, layer: usize, bias: Bias) -> FeedForward {
        self.gated(layer, "mlp", self.intermediate_size, bias).into()
    }

    pub fn assemble(&self, family: &'static str, parts: impl Fn(usize) -> (Mixer, FeedForward)) -> Architecture {
        let layer = |index| {
            let (mixer, feed_forward) = parts(index);
            Layer {
                mixer_norm: self.layer_norm(index, "input_layernorm"),
                mixer,
                mixer_post_norm: None,
                feed_forward_norm: self.layer_norm(index, "post_attention_layernorm"),
                feed_forward,
                feed_forward_post_norm: None,
                gates: None,
            }
        };
        let table =
            |name: &str| Parameter::matrix(format!("{}{name}.weight", self.root), self.vocabulary, self.hidden_size);
        let caches = ["rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"];
        Architecture {
            family,
            hidden_size: self.hidden_size,
            vocabulary: self.vocabulary,
            context_length: self.rope.context_length(),
            dtype: self.dtype,
            rope: self.rope.clone(),
            embedding: table(&format!("{}embed_tokens", self.body)),
            embedding_scale: 1.0,
            layers: (0..self.layers).map(layer).collect(),
            final_norm: self.norm(&format!("{}{}norm", self.root, self.body), self.hidden_size),
            head: Head {
                weight: (!self.tied).then(|| table("lm_head")),
                scale: 1.0,
                excluded_tokens: Vec::new(),
                is_missing: false,
            },
            vision: None,
            draft: None,
            predictor: None,
            aliases: &[],
            quantisation: None,
            unused: caches.into_iter().chain(self.tied.then_some("lm_head.weight")).map(Unused::Ending).collect(),
        }
    }
}

pub fn stored_dtype(config: &Fields<'_>) -> Result<Option<Dtype>> {
    let key = if config.get("dtype").is_some() { "dtype" } else { "torch_dtype" };
    match config.text(key)?.map(|name| name.trim_start_matches("torch.")) {
        None | Some("auto") => Ok(None),
        Some("bfloat16" | "bf16") => Ok(Some(Dtype::Bf16)),
        Some("float16" | "half" | "fp16") => Ok(Some(Dtype::F16)),
        Some("float32" | "float" | "fp32") => Ok(Some(Dtype::F32)),
        Some(_) => Err(config.refuse(key, "weights must be bfloat16, float16 or float32")),
    }
}
