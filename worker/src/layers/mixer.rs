//! The kinds of layer that carry information between positions, and what a stage's layers of one shape share.

use flotilla_kernels::{Backend, Residual};
use flotilla_models::{self as models, TensorRank};

use super::attention::{self, Attention};
use super::cross::Cross;
use super::delta::{self, Delta};
use super::latent::{self, Latent};
use super::pool::{Pool, PoolSizes};
use crate::error::Result;
use crate::loader::Loader;

/// Each with the number of its workspace.
pub enum Mixer<B: Backend> {
    Attention(Attention<B>, usize),
    Cross(Cross<B>, usize),
    Latent(Latent<B>, usize),
    Delta(Delta<B>, usize),
}

pub struct Workspaces<B: Backend> {
    pub attention: Vec<attention::Workspace<B>>,
    latent: Vec<latent::Workspace<B>>,
    delta: Vec<delta::Workspace<B>>,
}

impl<B: Backend> Workspaces<B> {
    pub fn new<'a>(
        backend: &mut B,
        mixers: impl Iterator<Item = &'a models::Mixer>,
        rank: TensorRank,
        rope_size: usize,
    ) -> Result<Self> {
        let mut workspaces = Self { attention: Vec::new(), latent: Vec::new(), delta: Vec::new() };
        for mixer in mixers {
            match mixer {
                _ if workspaces.find(mixer, rank).is_some() => {}
                models::Mixer::Attention(layer) => {
                    workspaces.attention.push(attention::Workspace::new(backend, layer, rank, rope_size)?);
                }
                models::Mixer::Latent(layer) => workspaces.latent.push(latent::Workspace::new(backend, layer, rank)?),
                models::Mixer::Delta(layer) => workspaces.delta.push(delta::Workspace::new(backend, layer, rank)?),
            }
        }
        Ok(workspaces)
    }

    fn find(&self, mixer: &models::Mixer, rank: TensorRank) -> Option<usize> {
        match mixer {
            models::Mixer::Attention(layer) => self.attention.iter().position(|other| other.suits(layer, rank)),
            models::Mixer::Latent(layer) => self.latent.iter().position(|other| other.suits(layer, rank)),
            models::Mixer::Delta(layer) => self.delta.iter().position(|other| other.suits(layer, rank)),
        }
    }
}

impl<B: Backend> Mixer<B> {
    pub fn load(backend: &mut B, loader: &Loader, mixer: &models::Mixer, workspaces: &Workspaces<B>) -> Result<Self> {
        let workspace = workspaces.find(mixer, loader.rank.tensor()).expect("each of the stage's layers has one");
        Ok(match mixer {
            models::Mixer::Attention(layer) if layer.reach == models::Reach::Cross => {
                Self::Cross(Cross::load(backend, loader, layer)?, workspace)
            }
            models::Mixer::Attention(layer) => Self::Attention(Attention::load(backend, loader, layer)?, workspace),
            models::Mixer::Latent(layer) => Self::Latent(Latent::load(backend, loader, layer)?, workspace),
            models::Mixer::Delta(layer) => Self::Delta(Delta::load(backend, loader, layer)?, workspace),
        })
    }

    pub fn page_bytes(&self, backend: &B, workspaces: &Workspaces<B>) -> usize {
        match self {
            Self::Attention(_, at) => backend.page_bytes(&workspaces.attention[*at].kernel),
            Self::Latent(_, at) => backend.page_bytes(&workspaces.latent[*at].kernel),
            Self::Cross(..) | Self::Delta(..) => 0,
        }
    }

    pub fn state_bytes(&self, backend: &B, workspaces: &Workspaces<B>) -> usize {
        let Self::Delta(_, at) = self else { return 0 };
        backend.state_bytes(&workspaces.delta[*at].kernel)
    }

    pub fn pool(
        &self,
        backend: &mut B,
        workspaces: &Workspaces<B>,
        sizes: PoolSizes,
    ) -> flotilla_kernels::Result<Pool<B>> {
        let mut pages = |kernel, scales| {
            let mut pool = backend.kv_pool(kernel, sizes.pages)?;
            backend.scale_cache(&mut pool, scales);
            Ok(Pool::Pages(pool))
        };
        match self {
            Self::Attention(layer, at) => pages(&workspaces.attention[*at].kernel, layer.cache_scales),
            // A replica that takes no pictures has none, but its layers still name a pool.
            Self::Cross(_, at) => {
                backend.kv_pool(&workspaces.attention[*at].kernel, sizes.cross_pages.max(1)).map(Pool::Pages)
            }
            Self::Latent(layer, at) => pages(&workspaces.latent[*at].kernel, layer.cache_scales),
            Self::Delta(_, at) => backend.state_pool(&workspaces.delta[*at].kernel, sizes.states).map(Pool::States),
        }
    }

    /// Reads `normed`, and leaves its result in the workspace for [`Self::add`].
    pub fn compute(
        &self,
        backend: &mut B,
        Workspaces { attention, latent, delta }: &mut Workspaces<B>,
        rope: &B::Rope,
        normed: &B::Normed,
        pool: &mut Pool<B>,
        group: Option<&mut B::Group>,
    ) -> flotilla_kernels::Result<()> {
        match self {
            Self::Attention(layer, at) => {
                layer.compute(backend, &mut attention[*at], rope, normed, pool.pages(), group)
            }
            Self::Cross(layer, at) => layer.compute(backend, &mut attention[*at], normed, pool.pages()),
            Self::Latent(layer, at) => layer.compute(backend, &mut latent[*at], rope, normed, pool.pages()),
            Self::Delta(layer, at) => layer.compute(backend, &mut delta[*at], normed, pool.states()),
        }
    }

    pub fn add(
        &self,
        backend: &mut B,
        workspaces: &Workspaces<B>,
        to: Residual<'_, B>,
    ) -> flotilla_kernels::Result<()> {
        let (attended, output) = match self {
            Self::Attention(layer, workspace) => (&workspaces.attention[*workspace].attended, &layer.output),
            Self::Cross(layer, workspace) => (&workspaces.attention[*workspace].attended, &layer.output),
            Self::Latent(layer, workspace) => (&workspaces.latent[*workspace].attended, &layer.output),
            Self::Delta(layer, workspace) => (&workspaces.delta[*workspace].recalled, &layer.output),
        };
        backend.project_residual(attended, output, to)
    }
}
