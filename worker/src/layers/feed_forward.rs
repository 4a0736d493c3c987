//! The gated feed-forward block, split by its intermediate values.

use flotilla_kernels::{Backend, Linear, Residual};
use flotilla_models::Dense;

use crate::error::Result;
use crate::loader::Loader;

pub struct FeedForward<B: Backend> {
    gate_and_up: Linear<B>,
    down: Linear<B>,
    workspace: usize,
}

/// Shared by the layers of one width.
pub struct Workspace<B: Backend> {
    width: usize,
    gate_and_up: B::Activations,
    gated: B::Activations,
}

impl<B: Backend> FeedForward<B> {
    pub fn load(backend: &mut B, loader: &Loader, layer: &Dense, workspaces: &mut Vec<Workspace<B>>) -> Result<Self> {
        let slice = loader.rank.intermediate(layer);
        let width = slice.len();
        let workspace = workspaces.iter().position(|workspace| workspace.width == width).unwrap_or(workspaces.len());
        if workspace == workspaces.len() {
            let (gate_and_up, gated) = (backend.activations(2 * width)?, backend.activations(width)?);
            workspaces.push(Workspace { width, gate_and_up, gated });
        }
        Ok(Self {
            gate_and_up: loader.split_outputs(backend, &[(&layer.gate, slice.clone()), (&layer.up, slice.clone())])?,
            down: loader.split_inputs(backend, &layer.down, slice)?,
            workspace,
        })
    }

    /// Reads `normed`, and leaves its result in the workspace for [`Self::add`].
    pub fn compute(
        &self,
        backend: &mut B,
        workspaces: &mut [Workspace<B>],
        normed: &B::Normed,
    ) -> flotilla_kernels::Result<()> {
        let Workspace { gate_and_up, gated, .. } = &mut workspaces[self.workspace];
        backend.project_gated(normed, &self.gate_and_up, gate_and_up, gated)
    }

    pub fn add(
        &self,
        backend: &mut B,
        workspaces: &[Workspace<B>],
        to: Residual<'_, B>,
    ) -> flotilla_kernels::Result<()> {
        backend.project_residual(&workspaces[self.workspace].gated, &self.down, to)
    }
}
