//! The final norm and the output head, split by tokens.

use std::ops::Range;

use flotilla_kernels::{Backend, Norm};
use flotilla_models::Architecture;

use crate::error::Result;
use crate::loader::Loader;

pub struct Head<B: Backend> {
    norm: Norm<B>,
    normed: B::Normed,
    /// With several ranks: this one's logits, and room for everyone's.
    parts: Option<(B::Logits, B::Logits)>,
    pub logits: B::Logits,
}

impl<B: Backend> Head<B> {
    pub fn load(backend: &mut B, loader: &Loader, architecture: &Architecture) -> Result<Self> {
        let width = loader.rank.vocabulary_width(architecture.vocabulary);
        let parts = match loader.rank.ranks() {
            1 => None,
            ranks => Some((backend.logits(width)?, backend.logits(width * ranks)?)),
        };
        Ok(Self {
            norm: loader.norm(backend, &architecture.final_norm)?,
            normed: backend.normed(architecture.hidden_size)?,
            parts,
            logits: backend.logits(architecture.vocabulary)?,
        })
    }

    /// Leaves the same whole logits on every rank, so that all of them sample the same tokens.
    pub fn project(
        &mut self,
        backend: &mut B,
        table: &B::Matrix,
        hidden: &B::Activations,
        outputs: Range<usize>,
        group: Option<&mut B::Group>,
    ) -> flotilla_kernels::Result<()> {
        let rows = outputs.len();
        match self.parts.as_mut().zip(group) {
            Some(((part, scratch), group)) => {
                backend.project_logits(hidden, outputs, &self.norm, table, &mut self.normed, part)?;
                backend.gather_logits(group, rows, part, scratch, &mut self.logits)
            }
            None => backend.project_logits(hidden, outputs, &self.norm, table, &mut self.normed, &mut self.logits),
        }
    }
}
