//! A model as data: its layers, their sizes and the checkpoint's names for their tensors.

use std::fmt;
use std::path::Path;

use crate::json::Document;
use crate::{Result, Rope, families};

/// Tensor names are complete, and matrices are stored `[out, in]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Architecture {
    /// The config's `model_type`.
    pub family: &'static str,
    pub hidden_size: usize,
    /// Rows of the embedding and the head. The tokenizer may have fewer tokens.
    pub vocabulary: usize,
    /// The longest sequence that the model can run. See also [`Self::default_context_length`].
    pub context_length: usize,
    /// What the config says that the weights are stored as.
    pub dtype: Option<Dtype>,
    pub rope: Rope,
    pub embedding: String,
    pub layers: Vec<Layer>,
    pub final_norm: Norm,
    pub head: Head,
    /// How the names end of tensors that a checkpoint may hold and the model does not use.
    pub(crate) ignorable: Vec<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dtype {
    Bf16,
    F16,
    F32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Head {
    /// The embedding serves as the head.
    Tied,
    Separate(String),
}

/// `x += mixer(mixer_norm(x))`, then `x += feed_forward(feed_forward_norm(x))`.
#[derive(Clone, Debug, PartialEq)]
pub struct Layer {
    pub mixer_norm: Norm,
    pub mixer: Mixer,
    pub feed_forward_norm: Norm,
    pub feed_forward: FeedForward,
}

/// RMS norm.
#[derive(Clone, Debug, PartialEq)]
pub struct Norm {
    pub weight: String,
    pub epsilon: f32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Projection {
    pub weight: String,
    pub bias: Option<String>,
}

/// What carries information between positions.
#[derive(Clone, Debug, PartialEq)]
pub enum Mixer {
    Attention(Attention),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    /// A multiple of `kv_heads`.
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// A token sees at most this many tokens, itself included.
    pub window: Option<usize>,
    pub query: Projection,
    pub key: Projection,
    pub value: Projection,
    pub output: Projection,
    pub head_norms: Option<HeadNorms>,
}

/// Norms of `head_size` values, applied to each head before rope.
#[derive(Clone, Debug, PartialEq)]
pub struct HeadNorms {
    pub query: Norm,
    pub key: Norm,
}

#[derive(Clone, Debug, PartialEq)]
pub enum FeedForward {
    Dense(Dense),
}

/// `down(silu(gate(x)) * up(x))`.
#[derive(Clone, Debug, PartialEq)]
pub struct Dense {
    pub intermediate_size: usize,
    pub gate: Projection,
    pub up: Projection,
    pub down: Projection,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub name: String,
    pub shape: Vec<usize>,
}

impl Architecture {
    pub fn from_config_json(text: &str) -> Result<Self> {
        families::read(&Document::parse(Path::new("config.json"), text)?.fields())
    }

    /// The context to serve unless the user asks for another. It is `context_length`, except under a rope whose
    /// frequencies depend on the length: there it is the longest context that leaves short sequences unchanged.
    pub fn default_context_length(&self) -> usize {
        self.rope.switch_length().map_or(self.context_length, |length| length.min(self.context_length))
    }

    pub fn head_weight(&self) -> &str {
        match &self.head {
            Head::Tied => &self.embedding,
            Head::Separate(name) => name,
        }
    }

    pub fn is_ignorable(&self, tensor: &str) -> bool {
        self.ignorable.iter().any(|ending| tensor.ends_with(ending))
    }

    /// Every tensor that the model uses, once.
    pub fn tensors(&self) -> Vec<Tensor> {
        let table = [self.vocabulary, self.hidden_size];
        let mut tensors = vec![Tensor::new(&self.embedding, &table)];
        for layer in &self.layers {
            let Mixer::Attention(attention) = &layer.mixer;
            let FeedForward::Dense(dense) = &layer.feed_forward;
            let heads = (attention.query_heads, attention.kv_heads);
            tensors.extend(layer.tensors(self.hidden_size, heads, dense.intermediate_size));
        }
        tensors.push(Tensor::new(&self.final_norm.weight, &[self.hidden_size]));
        if let Head::Separate(name) = &self.head {
            tensors.push(Tensor::new(name, &table));
        }
        tensors
    }

    pub fn parameters(&self) -> u64 {
        self.tensors().iter().map(Tensor::elements).sum()
    }
}

impl Layer {
    /// The layer's tensors, cut down to this many (query, KV) heads and intermediate values.
    pub(crate) fn tensors(&self, hidden: usize, heads: (usize, usize), intermediate: usize) -> Vec<Tensor> {
        let Mixer::Attention(attention) = &self.mixer;
        let FeedForward::Dense(dense) = &self.feed_forward;
        let (queries, keys) = (heads.0 * attention.head_size, heads.1 * attention.head_size);

        let mut tensors = vec![
            Tensor::new(&self.mixer_norm.weight, &[hidden]),
            Tensor::new(&self.feed_forward_norm.weight, &[hidden]),
        ];
        if let Some(norms) = &attention.head_norms {
            tensors.extend([&norms.query, &norms.key].map(|norm| Tensor::new(&norm.weight, &[attention.head_size])));
        }
        for (projection, rows, columns) in [
            (&attention.query, queries, hidden),
            (&attention.key, keys, hidden),
            (&attention.value, keys, hidden),
            (&attention.output, hidden, queries),
            (&dense.gate, intermediate, hidden),
            (&dense.up, intermediate, hidden),
            (&dense.down, hidden, intermediate),
        ] {
            tensors.push(Tensor::new(&projection.weight, &[rows, columns]));
            tensors.extend(projection.bias.iter().map(|bias| Tensor::new(bias, &[rows])));
        }
        tensors
    }
}

impl Tensor {
    fn new(name: &str, shape: &[usize]) -> Self {
        Self { name: name.to_owned(), shape: shape.to_vec() }
    }

    pub(crate) fn elements(&self) -> u64 {
        self.shape.iter().map(|&size| size as u64).product()
    }
}

impl Dtype {
    pub fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Bf16 => "bfloat16",
            Self::F16 => "float16",
            Self::F32 => "float32",
        })
    }
}
