//! The final norm and the output head, split by tokens.

use std::ops::Range;

use flotilla_kernels::{Backend, Linear, Norm};
use flotilla_models::Architecture;

use crate::error::Result;
use crate::loader::Loader;

pub struct Head<B: Backend> {
    pub norm: Norm<B>,
    normed: B::Normed,
    /// With several ranks: this one's logits, and room for everyone's.
    parts: Option<(B::Logits, B::Logits)>,
    pub logits: B::Logits,
}

/// This rank's tokens of the head's matrix, with the head's multiplier and the tokens that it excludes.
pub fn load_table<B: Backend>(backend: &mut B, loader: &Loader, architecture: &Architecture) -> Result<Linear<B>> {
    let (head, tokens) = (&architecture.head, loader.rank.tensor().vocabulary(architecture.vocabulary));
    let mut bias = None;
    for token in head.excluded_tokens.iter().filter(|token| tokens.contains(token)) {
        bias.get_or_insert_with(|| vec![0.0; tokens.len()])[token - tokens.start] = f32::NEG_INFINITY;
    }
    let bias = bias.map(|bias| backend.vector(&bias)).transpose()?;
    Ok(Linear { weight: loader.table(backend, architecture.head_weight())?, bias, scale: head.scale, adapters: None })
}

impl<B: Backend> Head<B> {
    pub fn load(backend: &mut B, loader: &Loader, architecture: &Architecture) -> Result<Self> {
        Self::load_within(backend, loader, architecture, architecture.vocabulary)
    }

    /// Its logits are the first columns of rows that are as wide as the `vocabulary` which the back end samples from.
    pub fn load_within(
        backend: &mut B,
        loader: &Loader,
        architecture: &Architecture,
        vocabulary: usize,
    ) -> Result<Self> {
        let width = loader.rank.tensor().vocabulary_width(architecture.vocabulary);
        let parts = match loader.rank.tensor().ranks() {
            1 => None,
            ranks => Some((backend.logits(width)?, backend.logits(width * ranks.max(vocabulary.div_ceil(width)))?)),
        };
        Ok(Self {
            norm: loader.norm(backend, &architecture.final_norm)?,
            normed: backend.normed(architecture.hidden_size)?,
            parts,
            logits: backend.logits(vocabulary)?,
        })
    }

    /// Leaves the same whole logits on every rank, so that all of them sample the same tokens.
    pub fn project(
        &mut self,
        backend: &mut B,
        table: &Linear<B>,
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
