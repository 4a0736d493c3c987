//! What a rank does for its experts between steps: it reports their use, and takes in new ones.

use std::time::Duration;

use flotilla_kernels::Sheets;
use flotilla_proto::internal::{ExpertUse, ExpertsPrepared, PrepareExperts, report};

use super::{Executor, Phase, Rank, Reporter};
use crate::error::Result;
use crate::experts::{Holding, Store};
use crate::loader::Loader;

/// How often an idle rank looks for experts that have been read.
const ARRIVAL_INTERVAL: Duration = Duration::from_micros(500);

impl<B: Sheets> Executor<'_, B> {
    pub(super) fn tend_experts(&mut self, reporter: &Reporter) -> Result<()> {
        let (Phase::Ready(_), Some(rank)) = (&self.phase, &mut self.rank) else { return Ok(()) };
        // A GPU's steps would queue behind the copies if these went on for as long as the host has time.
        if std::mem::take(&mut rank.has_stepped) || rank.steps_in_flight() == 0 {
            let store = Store { backend: &mut rank.backend, pool: rank.decoder.expert_pool() };
            if let Some(number) = rank.keeper.take_turn(store)? {
                reporter.send(report::Kind::ExpertsPrepared(ExpertsPrepared { number }));
            }
        }
        if rank.usage.due_in().is_some_and(|wait| wait.is_zero()) {
            reporter.send(report::Kind::ExpertUse(rank.take_expert_use()?));
        }
        Ok(())
    }

    /// How long an idle rank may wait for an order before its experts need it; None for ever.
    pub(super) fn leisure(&self) -> Option<Duration> {
        let (Phase::Ready(_), Some(rank)) = (&self.phase, &self.rank) else { return None };
        if rank.keeper.is_preparing() { Some(ARRIVAL_INTERVAL) } else { rank.usage.due_in() }
    }
}

impl<B: Sheets> Rank<B> {
    pub(super) fn arrange_experts(&mut self, loader: &Loader<'_>, holdings: &[Holding]) -> Result<()> {
        let store = Store { backend: &mut self.backend, pool: self.decoder.expert_pool() };
        self.keeper.arrange(store, loader, &self.assignment.architecture, holdings)
    }

    pub(super) fn prepare_experts(&mut self, order: &PrepareExperts) -> Result<()> {
        self.keeper.prepare(&self.assignment.architecture, &self.assignment.shard, order)
    }

    pub(super) fn switch_experts(&mut self, number: u64) -> Result<()> {
        self.keeper.switch(Store { backend: &mut self.backend, pool: self.decoder.expert_pool() }, number)
    }

    pub(super) fn note_step(&mut self) {
        self.has_stepped = true;
        if self.decoder.expert_pool().is_some() {
            self.usage.note_step();
        }
    }

    pub(super) fn take_expert_use(&mut self) -> Result<ExpertUse> {
        let Some(pool) = self.decoder.expert_pool() else { return Ok(ExpertUse::default()) };
        // The ranks of an attention group route the same tokens.
        let expert_use = self.usage.take(&mut self.backend, pool, self.assignment.shard.rank.tensor().rank() == 0)?;
        if self.steps_in_flight() > 0 {
            self.usage.note_step();
        }
        Ok(expert_use)
    }
}
