//! Attention, split by heads.

use std::ops::Range;

use flotilla_kernels::{AttentionShape, Backend, Linear, Norm, Residual};
use flotilla_models::{self as models, TensorRank};

use crate::error::Result;
use crate::loader::Loader;

pub struct Attention<B: Backend> {
    qkv: Linear<B>,
    output: Linear<B>,
    /// For queries and for keys.
    head_norms: Option<(Norm<B>, Norm<B>)>,
    workspace: usize,
}

/// What the attention layers of a stage share.
pub struct Workspaces<B: Backend> {
    rope: B::Rope,
    by_shape: Vec<Workspace<B>>,
}

struct Workspace<B: Backend> {
    shape: AttentionShape,
    kernel: B::Attention,
    qkv: B::Activations,
    attended: B::Activations,
}

fn shape(attention: &models::Attention, rank: TensorRank) -> AttentionShape {
    let heads = rank.heads(attention);
    let models::Attention { head_size, scale, window, .. } = *attention;
    AttentionShape { query_heads: heads.query.len(), kv_heads: heads.kv.len(), head_size, scale, window }
}

impl<B: Backend> Workspaces<B> {
    pub fn new<'a>(
        backend: &mut B,
        layers: impl Iterator<Item = &'a models::Attention>,
        rank: TensorRank,
        rope: &models::Rope,
        context: usize,
    ) -> Result<Self> {
        let mut by_shape: Vec<Workspace<B>> = Vec::new();
        for shape in layers.map(|layer| shape(layer, rank)) {
            if by_shape.iter().all(|workspace| workspace.shape != shape) {
                by_shape.push(Workspace {
                    shape,
                    kernel: backend.attention(shape)?,
                    qkv: backend.activations((shape.query_heads + 2 * shape.kv_heads) * shape.head_size)?,
                    attended: backend.activations(shape.query_heads * shape.head_size)?,
                });
            }
        }
        Ok(Self { rope: backend.rope(rope.head_size(), &rope.table(context))?, by_shape })
    }
}

impl<B: Backend> Attention<B> {
    pub fn load(
        backend: &mut B,
        loader: &Loader,
        layer: &models::Attention,
        workspaces: &Workspaces<B>,
    ) -> Result<Self> {
        let heads = loader.rank.heads(layer);
        let elements = |heads: Range<usize>| heads.start * layer.head_size..heads.end * layer.head_size;
        let (queries, keys) = (elements(heads.query), elements(heads.kv));
        let parts = [(&layer.query, queries.clone()), (&layer.key, keys.clone()), (&layer.value, keys)];
        let head_norms = match &layer.head_norms {
            Some(norms) => Some((loader.norm(backend, &norms.query)?, loader.norm(backend, &norms.key)?)),
            None => None,
        };
        let workspace = workspaces.by_shape.iter().position(|workspace| workspace.shape == shape(layer, loader.rank));
        Ok(Self {
            qkv: loader.split_outputs(backend, &parts)?,
            output: loader.split_inputs(backend, &layer.output, queries)?,
            head_norms,
            workspace: workspace.expect("the workspaces were made for this stage's layers"),
        })
    }

    pub fn kernel<'a>(&self, workspaces: &'a Workspaces<B>) -> &'a B::Attention {
        &workspaces.by_shape[self.workspace].kernel
    }

    /// Reads `normed`, and leaves its result in the workspace for [`Self::add`].
    pub fn compute(
        &self,
        backend: &mut B,
        workspaces: &mut Workspaces<B>,
        normed: &B::Normed,
        pool: &mut B::KvPool,
    ) -> flotilla_kernels::Result<()> {
        let Workspace { kernel, qkv, attended, .. } = &mut workspaces.by_shape[self.workspace];
        backend.project(normed, &self.qkv, qkv)?;
        let head_norms = self.head_norms.as_ref().map(|(query, key)| (query, key));
        backend.attend(kernel, &workspaces.rope, head_norms, qkv, pool, attended)
    }

    pub fn add(
        &self,
        backend: &mut B,
        workspaces: &Workspaces<B>,
        to: Residual<'_, B>,
    ) -> flotilla_kernels::Result<()> {
        backend.project_residual(&workspaces.by_shape[self.workspace].attended, &self.output, to)
    }
}
