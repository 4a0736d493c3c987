//! A model as data: its layers, their sizes and where the checkpoint keeps their parameters.

mod attention;
mod delta;
mod draft;
mod feed_forward;
mod parameter;
mod storage;

use std::fmt;
use std::path::Path;

pub use attention::{
    Attention, LatentAttention, Mixer, NormSpan, QkNorms, QueryCompression, Reach, Sharpening, SparseBlocks,
};
pub use delta::DeltaNet;
pub use draft::{Draft, Wiring};
pub use feed_forward::{Dense, ExpertGroups, ExpertParameters, Experts, FeedForward, Gate, Routing, Scoring};
pub use parameter::{Parameter, RowRun, Tensor};
pub(crate) use storage::{ExpertStorage, Unused};

use crate::json::Document;
use crate::{Quantisation, Result, Rope, Vision, families, quantisation};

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
    /// Turns the two halves of a head, or of its start. Where a checkpoint turns neighbours, its parameters are viewed
    /// reordered.
    pub rope: Rope,
    pub embedding: Parameter,
    pub embedding_scale: f32,
    pub layers: Vec<Layer>,
    pub final_norm: Norm,
    pub head: Head,
    pub vision: Option<Vision>,
    pub quantisation: Option<Quantisation>,
    /// The one that it is served with.
    pub draft: Option<Box<Draft>>,
    /// The head for multi-token prediction that its checkpoint holds, until that becomes its draft.
    pub(crate) predictor: Option<Box<Draft>>,
    pub(crate) unused: Vec<Unused>,
    /// Other starts of tensor names, each with the one that it stands for.
    pub(crate) aliases: &'static [(&'static str, &'static str)],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dtype {
    Bf16,
    F16,
    F32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Head {
    /// None where the embedding serves as the head.
    pub weight: Option<Parameter>,
    /// Multiplies the logits.
    pub scale: f32,
    /// Their logits are minus infinity.
    pub excluded_tokens: Vec<usize>,
    /// The checkpoint was saved for embeddings, and the logits of the matrix that stands in mean nothing.
    pub is_missing: bool,
}

/// `x += mixer_post_norm(mixer(mixer_norm(x)))`, then the same for the feed-forward.
#[derive(Clone, Debug, PartialEq)]
pub struct Layer {
    pub mixer_norm: Norm,
    pub mixer: Mixer,
    pub mixer_post_norm: Option<Norm>,
    pub feed_forward_norm: Norm,
    pub feed_forward: FeedForward,
    pub feed_forward_post_norm: Option<Norm>,
    /// Their tanh multiplies the mixer's result and the feed-forward's. Only cross-attention layers have them.
    pub gates: Option<[Parameter; 2]>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Norm {
    pub kind: NormKind,
    pub size: usize,
    /// None for ones.
    pub weight: Option<Parameter>,
    /// Added to `weight`.
    pub offset: f32,
    pub bias: Option<Parameter>,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    /// LayerNorm, which first takes away the mean.
    Centred,
    /// No norm.
    Identity,
}

/// `scale * (x Wᵀ + bias)`.
#[derive(Clone, Debug, PartialEq)]
pub struct Projection {
    pub weight: Parameter,
    pub bias: Option<Parameter>,
    pub scale: f32,
}

impl Architecture {
    pub fn from_config_json(text: &str) -> Result<Self> {
        Self::from_config(&Document::parse(Path::new("config.json"), text)?, None)
    }

    /// `folder` may hold a quantiser's settings.
    pub(crate) fn from_config(config: &Document, folder: Option<&Path>) -> Result<Self> {
        let mut model = families::read(&config.fields())?;
        if let Some(predictor) = &mut model.predictor {
            predictor.model.quantisation = quantisation::read(&predictor.model, &config.fields(), folder)?;
        }
        Ok(Self { quantisation: quantisation::read(&model, &config.fields(), folder)?, ..model })
    }

    /// The context to serve unless the user asks for another. It is `context_length`, except under a rope whose
    /// frequencies depend on the length: there it is the longest context that leaves short sequences unchanged.
    pub fn default_context_length(&self) -> usize {
        self.rope.switch_length().map_or(self.context_length, |length| length.min(self.context_length))
    }

    /// Whether a sequence needs a recurrent state beside its KV pages.
    pub fn is_recurrent(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer.mixer, Mixer::Delta(_)))
    }

    /// The tokens that a prompt may hold. Those from `vocabulary` on have no logit.
    pub fn input_vocabulary(&self) -> usize {
        self.embedding.rows()
    }

    pub fn head_weight(&self) -> &Parameter {
        self.head.weight.as_ref().unwrap_or(&self.embedding)
    }

    /// The layers that have experts, by number. All of them have the same routing and sizes.
    pub fn expert_layers(&self) -> impl Iterator<Item = (usize, &Experts)> {
        self.layers.iter().enumerate().filter_map(|(index, layer)| Some((index, layer.experts()?)))
    }

    /// The first layer's experts, which stand for those of every layer in all but their parameters.
    pub fn experts(&self) -> Option<&Experts> {
        self.layers.iter().find_map(Layer::experts)
    }
}

impl Head {
    pub fn is_tied(&self) -> bool {
        self.weight.is_none()
    }
}

impl Layer {
    pub fn experts(&self) -> Option<&Experts> {
        match &self.feed_forward {
            FeedForward::Experts(experts) => Some(experts),
            FeedForward::Dense(_) => None,
        }
    }

    pub fn is_cross(&self) -> bool {
        matches!(&self.mixer, Mixer::Attention(attention) if attention.reach == Reach::Cross)
    }

    pub(crate) fn norms(&self) -> impl Iterator<Item = &Norm> {
        let after = self.mixer_post_norm.iter().chain(&self.feed_forward_post_norm);
        [&self.mixer_norm, &self.feed_forward_norm].into_iter().chain(after)
    }
}

impl Norm {
    pub(crate) fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.weight.iter().chain(&self.bias)
    }
}

impl Projection {
    pub(crate) fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        std::iter::once(&self.weight).chain(&self.bias)
    }

    /// The projection whose outputs are these outputs of this one.
    pub(crate) fn select(&self, outputs: impl Iterator<Item = usize> + Clone) -> Self {
        let bias = self.bias.as_ref().map(|bias| bias.select(outputs.clone()));
        Self { weight: self.weight.select(outputs), bias, scale: self.scale }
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
