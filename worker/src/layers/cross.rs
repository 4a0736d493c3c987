//! Attention to pictures' features, whose keys and values are stored before a sequence's first tokens run.

use std::borrow::Cow;

use flotilla_kernels::{Backend, Linear, Norm, PageId, Sheets, Update};
use flotilla_models as models;

use super::attention::{Workspace, elements};
use super::mixer::Mixer;
use super::{Decoder, Pool};
use crate::error::Result;
use crate::loader::Loader;

pub struct Cross<B: Backend> {
    pub query: Linear<B>,
    keys_and_values: Linear<B>,
    query_norm: Option<Norm<B>>,
    key_norm: Option<Norm<B>>,
    pub output: Linear<B>,
}

/// The layer with its gates folded into the last projection of each block.
pub fn with_gates<'a>(loader: &Loader, layer: &'a models::Layer) -> Result<Cow<'a, models::Layer>> {
    let Some([mixer_gate, feed_forward_gate]) = &layer.gates else { return Ok(Cow::Borrowed(layer)) };
    let mut layer = layer.clone();
    if let (models::Mixer::Attention(mixer), models::FeedForward::Dense(dense)) =
        (&mut layer.mixer, &mut layer.feed_forward)
    {
        mixer.output.scale *= loader.gate(mixer_gate)?;
        dense.down.scale *= loader.gate(feed_forward_gate)?;
    }
    Ok(Cow::Owned(layer))
}

impl<B: Backend> Cross<B> {
    pub fn load(backend: &mut B, loader: &Loader, layer: &models::Attention) -> Result<Self> {
        let ([queries, keys], norms) = (elements(layer, loader.rank.tensor()), layer.qk_norms.as_ref());
        Ok(Self {
            query: loader.split_outputs(backend, &[(&layer.query, queries.clone())])?,
            keys_and_values: loader.split_outputs(backend, &[(&layer.key, keys.clone()), (&layer.value, keys)])?,
            query_norm: norms.map(|norms| loader.norm(backend, &norms.query)).transpose()?,
            key_norm: norms.map(|norms| loader.norm(backend, &norms.key)).transpose()?,
            output: loader.split_inputs(backend, &layer.output, queries)?,
        })
    }

    pub fn compute(
        &self,
        backend: &mut B,
        Workspace { kernel, qkv: queries, attended, .. }: &mut Workspace<B>,
        normed: &B::Normed,
        pool: &B::KvPool,
    ) -> flotilla_kernels::Result<()> {
        backend.project(normed, &self.query, queries)?;
        backend.attend_cross(kernel, self.query_norm.as_ref(), queries, pool, attended)
    }
}

impl<B: Sheets> Decoder<B> {
    /// The bytes of one page in all of this stage's cross-attention layers.
    pub fn cross_page_bytes(&self, backend: &B) -> usize {
        let bytes = |mixer: &Mixer<B>| match mixer {
            Mixer::Cross(_, at) => backend.page_bytes(&self.mixers.attention[*at].kernel),
            _ => 0,
        };
        self.layers.iter().map(|layer| bytes(&layer.mixer)).sum()
    }

    /// Has each cross-attention layer store these rows of features as its keys from `first_key` on.
    pub fn store_cross(
        &self,
        backend: &mut B,
        pools: &mut [Pool<B>],
        [features, scratch]: &mut [B::Sheet; 2],
        first_key: usize,
        pages: &[PageId],
    ) -> flotilla_kernels::Result<()> {
        for (layer, pool) in self.layers.iter().zip(pools) {
            let Mixer::Cross(cross, at) = &layer.mixer else { continue };
            backend.project_sheet(features, &cross.keys_and_values, Update::Replace, scratch)?;
            let kernel = &self.mixers.attention[*at].kernel;
            backend.store_cross(kernel, cross.key_norm.as_ref(), scratch, first_key, pages, pool.pages())?;
        }
        Ok(())
    }
}
