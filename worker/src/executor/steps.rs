//! The operations of a step: a graph's replay, or each in turn.

use flotilla_kernels::{Batch, Overlay, Sheets, Span};
use flotilla_proto::internal::Step;

use super::Rank;
use super::masks::Guided;
use super::media::overlays;
use crate::error::{Error, Result};
use crate::layers::Wanted;
use crate::sequences::{Plan, Pooled, Sequences};
use crate::stash::Stash;

/// Leaving out fewer saves less than picking the others costs.
const LEAST_UNREAD_ROWS: usize = 16;

/// What a graph of the decoder holds for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Recording {
    size: Option<usize>,
    short_spans: bool,
    adapted: bool,
}

impl Recording {
    pub fn of(batch: &Batch<'_>) -> Self {
        Self { size: batch.graph_size, short_spans: batch.drafting.short_spans, adapted: batch.adapted }
    }
}

impl<B: Sheets> Rank<B> {
    /// Queues a step on the device.
    pub fn submit(&mut self, sequences: &mut Sequences, step: Step, stash: &Stash) -> Result<()> {
        if self.assignment.speculation.is_some() && self.assignment.stage().samples() {
            return self.speculate(sequences, step, stash);
        }
        self.queue(step.number, sequences.advance(step)?, stash)
    }

    pub(super) fn queue(&mut self, number: u64, plan: Plan<'_>, stash: &Stash) -> Result<()> {
        for (slot, prompt, generated) in plan.histories {
            let has_logit = |token: &u32| (*token as usize) < self.assignment.architecture.vocabulary;
            self.backend.reset_counts(
                slot,
                &prompt.iter().copied().filter(has_logit).collect::<Vec<_>>(),
                generated,
            )?;
        }
        for &(from, to) in &plan.state_copies {
            self.pools.iter_mut().try_for_each(|pool| pool.copy_state(&mut self.backend, from, to))?;
        }
        let batch = &plan.batch;
        if plan.rows.is_empty() {
            self.push(number, None, plan.purposes);
            return Ok(());
        }
        self.note_step();
        match self.assignment.speculation {
            Some(_) => self.look_ahead(batch, plan.guided),
            None => self.guided = Guided::new(number, plan.guided),
        }
        let laid = self.read_features(&plan.reads, stash)?;
        let overlays = overlays(&laid, &self.assignment);
        let Some(size) = plan.graph else {
            return self.enqueue(number, plan.purposes, batch, |rank| {
                rank.run_eagerly(batch, &plan.rows, &overlays, rank.wanted(batch, &plan.pooled))?;
                rank.pool_rows(&plan.pooled)
            });
        };
        let graph = self.graphs.iter().position(|(captured, _)| *captured == Recording::of(batch));
        let graph = graph.ok_or_else(|| Error::Command(format!("there is no graph of size {size}")))?;
        self.enqueue(number, plan.purposes, batch, |rank| {
            if overlays.is_empty() {
                rank.backend.replay(&rank.graphs[graph].1)?;
            } else {
                rank.decoder.forward(
                    &mut rank.backend,
                    &mut rank.groups,
                    &mut rank.pools,
                    &plan.rows,
                    &overlays,
                    Wanted::AllRows,
                )?;
                rank.decoder.project_logits(&mut rank.backend, &mut rank.groups, 0..size)?;
            }
            rank.sample(0..batch.outputs.len())?;
            rank.pool_rows(&plan.pooled)
        })
    }

    fn wanted(&self, batch: &Batch<'_>, pooled: &[Pooled]) -> Wanted {
        let unread_rows = batch.spans.iter().map(Span::tokens).sum::<usize>().saturating_sub(batch.outputs.len());
        // A draft reads every row, and adapters are sorted by row.
        let may_narrow = pooled.is_empty() && self.drafter.is_none() && !batch.adapted && batch.graph_size.is_none();
        if may_narrow && unread_rows >= LEAST_UNREAD_ROWS {
            Wanted::Outputs(batch.outputs.len())
        } else {
            Wanted::AllRows
        }
    }

    /// Only the rank that reports has any use for the sums, and they make it wait for the device.
    fn pool_rows(&mut self, pooled: &[Pooled]) -> Result<()> {
        if !pooled.is_empty() && self.assignment.shard.rank.tensor().rank() == 0 {
            let rows: Vec<_> = pooled.iter().map(|part| part.rows.clone()).filter(|rows| !rows.is_empty()).collect();
            self.row_sums = self.sums.add(pooled, self.decoder.sum_rows(&mut self.backend, &rows)?);
        }
        Ok(())
    }

    pub(super) fn run_eagerly(
        &mut self,
        batch: &Batch<'_>,
        rows: &[usize],
        overlays: &[Vec<Overlay<'_>>],
        wanted: Wanted,
    ) -> Result<()> {
        self.decoder.forward(&mut self.backend, &mut self.groups, &mut self.pools, rows, overlays, wanted)?;
        let (outputs, most) = (batch.outputs.len(), self.assignment.capacity.sequences);
        for slice in (0..outputs).step_by(most).map(|start| start..outputs.min(start + most)) {
            self.decoder.project_logits(&mut self.backend, &mut self.groups, slice.clone())?;
            self.sample(slice)?;
        }
        Ok(())
    }
}
