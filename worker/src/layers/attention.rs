//! Attention, split by heads.

use std::ops::Range;

use flotilla_kernels::{
    AttentionShape, Backend, CacheFormat, CacheScales, Linear, Norm, Reach, Sharpening, SparseBlocks, WideNorm,
};
use flotilla_models::{self as models, NormSpan, QkNorms, TensorRank};

use crate::error::Result;
use crate::loader::Loader;

pub struct Attention<B: Backend> {
    pub qkv: Linear<B>,
    /// At most one of these two is present. Each is for queries and for keys.
    head_norms: Option<(Norm<B>, Norm<B>)>,
    wide_norms: Option<[WideNorm<B>; 2]>,
    clip: Option<f32>,
    uses_rope: bool,
    pub cache_scales: CacheScales,
    pub output: Linear<B>,
}

pub struct Workspace<B: Backend> {
    shape: AttentionShape,
    pub kernel: B::Attention,
    pub qkv: B::Activations,
    pub attended: B::Activations,
}

pub fn cache_format(cache: models::CacheType) -> CacheFormat {
    if cache == models::CacheType::Wide { CacheFormat::Wide } else { CacheFormat::Fp8 }
}

fn shape(attention: &models::Attention, rank: TensorRank, rope_size: usize) -> AttentionShape {
    let heads = rank.heads(attention);
    let reach = match attention.reach {
        models::Reach::All => Reach::All,
        models::Reach::Cross => Reach::Cross,
        models::Reach::Window(tokens) => Reach::Window(tokens),
        models::Reach::Chunk(tokens) => Reach::Chunk(tokens),
        models::Reach::Blocks(models::SparseBlocks { tokens, local, stride, head_step }) => {
            Reach::Blocks(SparseBlocks { tokens, local, stride, head_step, first_head: heads.query.start })
        }
    };
    AttentionShape {
        query_heads: heads.query.len(),
        kv_heads: heads.kv.len(),
        head_size: attention.head_size,
        scale: attention.scale,
        reach,
        sharpening: attention.sharpening.map(|models::Sharpening { period, strength }| Sharpening { period, strength }),
        rope_size,
        gated: attention.gate.is_some(),
        cache: cache_format(attention.cache),
    }
}

/// This rank's elements of the queries, and of the keys or the values.
pub fn elements(layer: &models::Attention, rank: TensorRank) -> [Range<usize>; 2] {
    let heads = rank.heads(layer);
    [heads.query, heads.kv].map(|heads| heads.start * layer.head_size..heads.end * layer.head_size)
}

fn wide_norms<B: Backend>(
    backend: &mut B,
    loader: &Loader,
    layer: &models::Attention,
    norms: &QkNorms,
) -> Result<[WideNorm<B>; 2]> {
    let [queries, keys] = elements(layer, loader.rank.tensor());
    let group = loader.rank.layout().ranks().filter(|other| other.attention_group() == 0);
    let key_holders = group.filter(|other| elements(layer, other.tensor())[1] == keys).count();
    let mut load = |norm: &models::Norm, part: &Range<usize>, first_column: usize, holders: usize| -> Result<_> {
        Ok(WideNorm {
            norm: loader.norm_part(backend, norm, part.clone())?,
            columns: first_column..first_column + part.len(),
            share: 1.0 / (norm.size * holders) as f32,
        })
    };
    Ok([load(&norms.query, &queries, 0, 1)?, load(&norms.key, &keys, queries.len(), key_holders)?])
}

impl<B: Backend> Workspace<B> {
    pub fn new(backend: &mut B, layer: &models::Attention, rank: TensorRank, rope_size: usize) -> Result<Self> {
        let shape = shape(layer, rank, rope_size);
        Ok(Self {
            shape,
            kernel: backend.attention(shape)?,
            qkv: backend.activations(shape.input_width())?,
            attended: backend.activations(shape.output_width())?,
        })
    }

    pub fn suits(&self, layer: &models::Attention, rank: TensorRank) -> bool {
        self.shape == shape(layer, rank, self.shape.rope_size)
    }
}

impl<B: Backend> Attention<B> {
    pub fn load(backend: &mut B, loader: &Loader, layer: &models::Attention) -> Result<Self> {
        let [queries, keys] = elements(layer, loader.rank.tensor());
        let mut parts = vec![(&layer.query, queries.clone()), (&layer.key, keys.clone()), (&layer.value, keys)];
        parts.extend(layer.gate.as_ref().map(|gate| (gate, queries.clone())));
        let (head_norms, wide_norms) = match &layer.qk_norms {
            None => (None, None),
            Some(norms) if norms.span == NormSpan::AllHeads => (None, Some(wide_norms(backend, loader, layer, norms)?)),
            Some(norms) => (Some((loader.norm(backend, &norms.query)?, loader.norm(backend, &norms.key)?)), None),
        };
        Ok(Self {
            qkv: loader.split_outputs(backend, &parts)?,
            head_norms,
            wide_norms,
            clip: layer.clip,
            uses_rope: layer.uses_rope,
            cache_scales: loader.cache_scales(layer.cache, &layer.key),
            output: loader.split_inputs(backend, &layer.output, queries)?,
        })
    }

    pub fn compute(
        &self,
        backend: &mut B,
        Workspace { kernel, qkv, attended, .. }: &mut Workspace<B>,
        rope: &B::Rope,
        normed: &B::Normed,
        pool: &mut B::KvPool,
        group: Option<&mut B::Group>,
    ) -> flotilla_kernels::Result<()> {
        backend.project(normed, &self.qkv, qkv)?;
        if let Some(norms) = &self.wide_norms {
            backend.normalise_wide(qkv, norms, group)?;
        }
        if let Some(limit) = self.clip {
            backend.clamp(qkv, limit)?;
        }
        let head_norms = self.head_norms.as_ref().map(|(query, key)| (query, key));
        backend.attend(kernel, self.uses_rope.then_some(rope), head_norms, qkv, pool, attended)
    }
}
