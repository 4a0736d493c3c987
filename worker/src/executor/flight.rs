//! The steps that are on the device, and the ways to wait for them.

use std::time::{Duration, Instant};

use flotilla_kernels::{Batch, Sampled, Sheets, Slot, StepTicket};
use flotilla_proto::internal::{FaultKind, RowSum, StepDone};

use super::Rank;
use super::masks::Guided;
use crate::error::{Error, Result};
use crate::sequences::{Purpose, step_done};

/// A rank may be waiting for a peer that is still compiling its kernels.
const STEP_TIME: Duration = Duration::from_secs(300);
/// For steps that were in flight when their groups were aborted.
const DRAIN_TIME: Duration = Duration::from_secs(15);

pub(super) struct Submitted {
    number: u64,
    /// None for a step with nothing to run.
    ticket: Option<StepTicket>,
    pub purposes: Vec<(Slot, Purpose)>,
    guided: Option<Guided>,
    pub row_sums: Vec<RowSum>,
}

impl<B: Sheets> Rank<B> {
    pub fn steps_in_flight(&self) -> usize {
        self.in_flight.len()
    }

    pub fn oldest_step(&self) -> Option<u64> {
        self.in_flight.front().map(|step| step.number)
    }

    /// Runs a step of the worker's own to its end, while no other is in flight.
    pub(super) fn rehearse(
        &mut self,
        batch: &Batch<'_>,
        operations: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.enqueue(0, Vec::new(), batch, operations)?;
        while !self.interrupt.is_raised() {
            if self.collect()?.is_some() {
                return Ok(());
            }
            std::thread::yield_now();
        }
        Err(flotilla_kernels::Error::Collective("the epoch ended during its warm-up".into()).into())
    }

    /// Blocks until the one step in flight has run.
    pub(super) fn await_samples(&mut self) -> Result<(Submitted, Vec<Sampled>)> {
        while !self.interrupt.is_raised() {
            if let Some(finished) = self.poll(STEP_TIME)? {
                return Ok(finished);
            }
            std::thread::yield_now();
        }
        Err(flotilla_kernels::Error::Collective("the epoch ended during a step".into()).into())
    }

    pub(super) fn enqueue(
        &mut self,
        number: u64,
        purposes: Vec<(Slot, Purpose)>,
        batch: &Batch<'_>,
        operations: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.backend.begin(batch)?;
        // A step that fails is closed all the same, so that the back end can serve the next epoch.
        let outcome = operations(self);
        if outcome.is_ok() {
            self.groups.suspect = FaultKind::Peer;
        }
        let closed = self.backend.finish().map(|ticket| self.push(number, Some(ticket), purposes));
        outcome.and(closed.map_err(Error::from))
    }

    pub(super) fn push(&mut self, number: u64, ticket: Option<StepTicket>, purposes: Vec<(Slot, Purpose)>) {
        if self.in_flight.is_empty() {
            self.waiting_since = Instant::now();
        }
        let (guided, row_sums) = (self.guided.take(), std::mem::take(&mut self.row_sums));
        self.in_flight.push_back(Submitted { number, ticket, purposes, guided, row_sums });
    }

    /// The oldest step's report, if it has run. Never blocks.
    pub fn collect(&mut self) -> Result<Option<StepDone>> {
        self.unreported.pop_front().map_or_else(|| self.take_finished(), |done| Ok(Some(done)))
    }

    /// Blocks until the tokens of this step and those before it are known.
    pub(super) fn await_step(&mut self, number: u64) -> Result<()> {
        while self.oldest_step().is_some_and(|oldest| oldest <= number) {
            match self.take_finished()? {
                Some(done) => self.unreported.push_back(done),
                None => std::thread::yield_now(),
            }
        }
        Ok(())
    }

    fn take_finished(&mut self) -> Result<Option<StepDone>> {
        let Some((step, samples)) = self.poll(STEP_TIME)? else { return Ok(None) };
        if let Some(guided) = &step.guided {
            guided.absorb(step.number, &samples);
        }
        Ok(Some(StepDone { row_sums: step.row_sums, ..step_done(step.number, &step.purposes, samples) }))
    }

    fn poll(&mut self, patience: Duration) -> Result<Option<(Submitted, Vec<Sampled>)>> {
        let Some(oldest) = self.in_flight.front() else { return Ok(None) };
        match oldest.ticket.map_or(Ok(Some(Vec::new())), |ticket| self.backend.poll(ticket))? {
            Some(samples) => {
                self.waiting_since = Instant::now();
                Ok(self.in_flight.pop_front().map(|step| (step, samples)))
            }
            None if self.waiting_since.elapsed() < patience => Ok(None),
            None => Err(Error::Unrecoverable(format!("the device did not finish a step within {patience:?}"))),
        }
    }

    /// Waits out the steps of an epoch that has ended, and reports none of them.
    pub(super) fn drain(&mut self) -> Result<()> {
        self.waiting_since = Instant::now();
        while !self.in_flight.is_empty() {
            self.poll(DRAIN_TIME)?;
            std::thread::yield_now();
        }
        Ok(())
    }
}
