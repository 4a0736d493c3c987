//! What carries information between positions.

use super::{DeltaNet, Norm, Parameter, Projection};

#[derive(Clone, Debug, PartialEq)]
pub enum Mixer {
    Attention(Box<Attention>),
    Latent(Box<LatentAttention>),
    Delta(Box<DeltaNet>),
}

/// After the projections come, in this order: `qk_norms`, `clip`, rope and `sharpening`.
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    /// A multiple of `kv_heads`.
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// Multiplies the scores.
    pub scale: f32,
    pub reach: Reach,
    pub query: Projection,
    pub key: Projection,
    pub value: Projection,
    /// Its sigmoid multiplies what `output` reads.
    pub gate: Option<Projection>,
    pub output: Projection,
    pub qk_norms: Option<QkNorms>,
    /// The largest magnitude of a query, key or value element.
    pub clip: Option<f32>,
    pub uses_rope: bool,
    pub sharpening: Option<Sharpening>,
    pub cache: crate::CacheType,
}

/// RMS norms without biases.
#[derive(Clone, Debug, PartialEq)]
pub struct QkNorms {
    pub span: NormSpan,
    pub query: Norm,
    pub key: Norm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormSpan {
    EachHead,
    AllHeads,
}

/// Which earlier tokens a token attends to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    All,
    /// The latest this many, counting itself.
    Window(usize),
    /// Those since the last multiple of this position.
    Chunk(usize),
    Blocks(SparseBlocks),
    /// None, but the features of pictures, from which `key` and `value` project.
    Cross,
}

/// A head sees the latest `local` blocks, and every `stride`th one, shifted by `head_step` from head to head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SparseBlocks {
    /// In a block.
    pub tokens: usize,
    pub local: usize,
    pub stride: usize,
    pub head_step: usize,
}

/// Queries grow by `strength` times the logarithm of the `period`s that have begun.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sharpening {
    pub period: usize,
    pub strength: f32,
}

/// Multi-head latent attention: all heads expand their keys and values from one small cached vector a token.
#[derive(Clone, Debug, PartialEq)]
pub struct LatentAttention {
    pub heads: usize,
    pub latent_size: usize,
    pub rope_size: usize,
    /// The part of a head's key that is expanded from the latent.
    pub key_size: usize,
    pub value_size: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// What `query` reads, if not the hidden state.
    pub query_compression: Option<QueryCompression>,
    /// For each head, `key_size` outputs and then `rope_size`.
    pub query: Projection,
    /// The latent and then the rope key.
    pub compress: Projection,
    pub latent_norm: Norm,
    /// For each head, `key_size` rows and then `value_size`.
    pub expand: Parameter,
    pub output: Projection,
    pub cache: crate::CacheType,
}

#[derive(Clone, Debug, PartialEq)]
pub struct QueryCompression {
    pub down: Projection,
    pub norm: Norm,
}

impl From<Attention> for Mixer {
    fn from(attention: Attention) -> Self {
        Self::Attention(Box::new(attention))
    }
}

impl Mixer {
    /// The heads that ranks divide among them.
    pub fn query_heads(&self) -> usize {
        match self {
            Self::Attention(attention) => attention.query_heads,
            Self::Latent(latent) => latent.heads,
            Self::Delta(delta) => delta.value_heads,
        }
    }

    pub(crate) fn output_mut(&mut self) -> &mut Projection {
        match self {
            Self::Attention(attention) => &mut attention.output,
            Self::Latent(latent) => &mut latent.output,
            Self::Delta(delta) => &mut delta.output,
        }
    }

    pub(crate) fn parameters(&self) -> Vec<&Parameter> {
        match self {
            Self::Attention(attention) => {
                let projections = [&attention.query, &attention.key, &attention.value, &attention.output];
                let norms = attention.qk_norms.iter().flat_map(|norms| [&norms.query, &norms.key]);
                norms
                    .flat_map(Norm::parameters)
                    .chain(projections.into_iter().chain(&attention.gate).flat_map(Projection::parameters))
                    .collect()
            }
            Self::Latent(latent) => {
                let split = [&latent.query, &latent.output].into_iter().flat_map(Projection::parameters);
                latent.unsplit_parameters().chain(split).chain([&latent.expand]).collect()
            }
            Self::Delta(delta) => delta.parameters().collect(),
        }
    }
}

impl LatentAttention {
    /// Those that belong to no head.
    pub(crate) fn unsplit_parameters(&self) -> impl Iterator<Item = &Parameter> {
        let query =
            self.query_compression.iter().flat_map(|query| query.down.parameters().chain(query.norm.parameters()));
        query.chain(self.compress.parameters()).chain(self.latent_norm.parameters())
    }
}
