//! Latent attention, split by heads. Every rank compresses and caches the whole latent.

use flotilla_kernels::{Backend, CacheScales, Expansion, LatentInputs, LatentShape, Linear, Norm};
use flotilla_models::{LatentAttention, TensorRank};

use super::attention::cache_format;
use crate::error::Result;
use crate::loader::Loader;

pub struct Latent<B: Backend> {
    pub query_compression: Option<(Linear<B>, Norm<B>)>,
    pub query: Linear<B>,
    pub compress: Linear<B>,
    expansion: Expansion<B>,
    pub output: Linear<B>,
    pub cache_scales: CacheScales,
}

pub struct Workspace<B: Backend> {
    sizes: (LatentShape, Option<usize>),
    pub kernel: B::Attention,
    /// Before and after its norm.
    compressed_query: Option<(B::Activations, B::Normed)>,
    queries: B::Activations,
    compressed: B::Activations,
    pub attended: B::Activations,
}

/// The shape, and the width of a compressed query.
fn sizes(layer: &LatentAttention, rank: TensorRank) -> (LatentShape, Option<usize>) {
    let LatentAttention { latent_size, rope_size, key_size, value_size, scale, .. } = *layer;
    let (heads, cache) = (rank.latent_heads(layer).len(), cache_format(layer.cache));
    let shape = LatentShape { heads, latent_size, rope_size, key_size, value_size, scale, cache };
    (shape, layer.query_compression.as_ref().map(|compression| compression.norm.size))
}

impl<B: Backend> Workspace<B> {
    pub fn new(backend: &mut B, layer: &LatentAttention, rank: TensorRank) -> Result<Self> {
        let sizes @ (shape, query_width) = sizes(layer, rank);
        let compressed_query = match query_width {
            Some(width) => Some((backend.activations(width)?, backend.normed(width)?)),
            None => None,
        };
        Ok(Self {
            sizes,
            kernel: backend.latent_attention(shape)?,
            compressed_query,
            queries: backend.activations(shape.heads * (shape.key_size + shape.rope_size))?,
            compressed: backend.activations(shape.latent_size + shape.rope_size)?,
            attended: backend.activations(shape.heads * shape.value_size)?,
        })
    }

    pub fn suits(&self, layer: &LatentAttention, rank: TensorRank) -> bool {
        self.sizes == sizes(layer, rank)
    }
}

impl<B: Backend> Latent<B> {
    pub fn load(backend: &mut B, loader: &Loader, layer: &LatentAttention) -> Result<Self> {
        let heads = loader.rank.tensor().latent_heads(layer);
        let of_heads = |size: usize| heads.start * size..heads.end * size;
        let query_compression = match &layer.query_compression {
            Some(query) => Some((loader.whole(backend, &query.down)?, loader.norm(backend, &query.norm)?)),
            None => None,
        };
        Ok(Self {
            query_compression,
            query: loader.split_outputs(backend, &[(&layer.query, of_heads(layer.key_size + layer.rope_size))])?,
            compress: loader.whole(backend, &layer.compress)?,
            expansion: Expansion {
                norm: loader.norm(backend, &layer.latent_norm)?,
                weight: loader.stack(backend, &[(&layer.expand, of_heads(layer.key_size + layer.value_size))])?,
            },
            output: loader.split_inputs(backend, &layer.output, of_heads(layer.value_size))?,
            cache_scales: loader.cache_scales(layer.cache, &layer.compress),
        })
    }

    pub fn compute(
        &self,
        backend: &mut B,
        Workspace { kernel, compressed_query, queries, compressed, attended, .. }: &mut Workspace<B>,
        rope: &B::Rope,
        normed: &B::Normed,
        pool: &mut B::KvPool,
    ) -> flotilla_kernels::Result<()> {
        backend.project(normed, &self.compress, compressed)?;
        match self.query_compression.as_ref().zip(compressed_query.as_mut()) {
            Some(((down, norm), (raw, normalised))) => {
                backend.project(normed, down, raw)?;
                backend.normalise(raw, norm, normalised)?;
                backend.project(normalised, &self.query, queries)?;
            }
            None => backend.project(normed, &self.query, queries)?,
        }
        backend.attend_latent(kernel, rope, &self.expansion, LatentInputs { queries, compressed }, pool, attended)
    }
}
