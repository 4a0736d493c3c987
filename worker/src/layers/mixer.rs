//! The kinds of layer that carry information between positions, and what a stage's layers of one shape share.

use flotilla_kernels::{Backend, Residual};
use flotilla_models::{self as models, TensorRank};

use super::attention::{self, Attention};
use super::latent::{self, Latent};
use crate::error::Result;
use crate::loader::Loader;

/// Each with the number of its workspace.
pub enum Mixer<B: Backend> {
    Attention(Attention<B>, usize),
    Latent(Latent<B>, usize),
}

pub struct Workspaces<B: Backend> {
    attention: Vec<attention::Workspace<B>>,
    latent: Vec<latent::Workspace<B>>,
}

impl<B: Backend> Workspaces<B> {
    pub fn new<'a>(backend: &mut B, mixers: impl Iterator<Item = &'a models::Mixer>, rank: TensorRank) -> Result<Self> {
        let mut workspaces = Self { attention: Vec::new(), latent: Vec::new() };
        for mixer in mixers {
            match mixer {
                _ if workspaces.find(mixer, rank).is_some() => {}
                models::Mixer::Attention(layer) => {
                    workspaces.attention.push(attention::Workspace::new(backend, layer, rank)?);
                }
                models::Mixer::Latent(layer) => workspaces.latent.push(latent::Workspace::new(backend, layer, rank)?),
            }
        }
        Ok(workspaces)
    }

    fn find(&self, mixer: &models::Mixer, rank: TensorRank) -> Option<usize> {
        match mixer {
            models::Mixer::Attention(layer) => self.attention.iter().position(|other| other.suits(layer, rank)),
            models::Mixer::Latent(layer) => self.latent.iter().position(|other| other.suits(layer, rank)),
        }
    }
}

impl<B: Backend> Mixer<B> {
    pub fn load(backend: &mut B, loader: &Loader, mixer: &models::Mixer, workspaces: &Workspaces<B>) -> Result<Self> {
        let workspace = workspaces.find(mixer, loader.rank.tensor()).expect("each of the stage's layers has one");
        Ok(match mixer {
            models::Mixer::Attention(layer) => Self::Attention(Attention::load(backend, loader, layer)?, workspace),
            models::Mixer::Latent(layer) => Self::Latent(Latent::load(backend, loader, layer)?, workspace),
        })
    }

    pub fn kernel<'a>(&self, workspaces: &'a Workspaces<B>) -> &'a B::Attention {
        match self {
            Self::Attention(_, workspace) => &workspaces.attention[*workspace].kernel,
            Self::Latent(_, workspace) => &workspaces.latent[*workspace].kernel,
        }
    }

    /// Reads `normed`, and leaves its result in the workspace for [`Self::add`].
    pub fn compute(
        &self,
        backend: &mut B,
        Workspaces { attention, latent }: &mut Workspaces<B>,
        rope: &B::Rope,
        normed: &B::Normed,
        pool: &mut B::KvPool,
        group: Option<&mut B::Group>,
    ) -> flotilla_kernels::Result<()> {
        match self {
            Self::Attention(layer, at) => layer.compute(backend, &mut attention[*at], rope, normed, pool, group),
            Self::Latent(layer, at) => layer.compute(backend, &mut latent[*at], rope, normed, pool),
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
            Self::Latent(layer, workspace) => (&workspaces.latent[*workspace].attended, &layer.output),
        };
        backend.project_residual(attended, output, to)
    }
}
