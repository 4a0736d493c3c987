//! A loaded shard, and what it holds during an epoch.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flotilla_kernels::cpu::Interrupt;
use flotilla_kernels::{Batch, Overlay, Sampled, Sheets, Slot, StepTicket};
use flotilla_proto::internal::{FaultKind, RowSum, Step, StepDone};

use super::adapters::Slots;
use super::assignment::Assignment;
use super::drafter::Drafter;
use super::masks::Guided;
use super::media::{Optics, overlays};
use super::speculation::Outlooks;
use crate::error::{Error, Result};
use crate::experts::{Keeper, Usage};
use crate::guides::Workshop;
use crate::layers::{Decoder, Groups, Pool};
use crate::loader::Loader;
use crate::sequences::{Plan, Pooled, Purpose, Sequences, Sums, step_done};
use crate::stash::Stash;

/// A rank may be waiting for a peer that is still compiling its kernels.
const STEP_TIME: Duration = Duration::from_secs(300);
/// For steps that were in flight when their groups were aborted.
const DRAIN_TIME: Duration = Duration::from_secs(15);

/// Fields drop in this order: graphs before the groups that they use, and everything before the back end.
pub struct Rank<B: Sheets> {
    pub(super) graphs: Vec<(Recording, B::Graph)>,
    pub(super) drafter: Option<Drafter<B>>,
    pub(super) groups: Groups<B>,
    pub(super) pools: Vec<Pool<B>>,
    pub(super) decoder: Decoder<B>,
    pub(super) optics: Optics<B>,
    pub(super) backend: B,
    pub(super) assignment: Assignment,
    pub(super) weight_bytes: u64,
    pub(super) keeper: Keeper,
    pub(super) adapters: Option<Slots>,
    pub(super) usage: Usage,
    /// A step has been queued since new experts last had their turn.
    pub(super) has_stepped: bool,
    pub(super) workshop: Option<Arc<Workshop>>,
    /// These three belong to the step that is being queued.
    pub(super) outlooks: Outlooks,
    pub(super) guided: Option<Guided>,
    row_sums: Vec<RowSum>,
    sums: Sums,
    /// Reports of steps that were waited for, by a later step's masks or by drafts.
    pub(super) unreported: VecDeque<StepDone>,
    in_flight: VecDeque<Submitted>,
    /// When the oldest step in flight became the oldest.
    waiting_since: Instant,
    interrupt: Interrupt,
}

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

pub(super) struct Submitted {
    number: u64,
    /// None for a step with nothing to run.
    ticket: Option<StepTicket>,
    pub purposes: Vec<(Slot, Purpose)>,
    guided: Option<Guided>,
    pub row_sums: Vec<RowSum>,
}

impl<B: Sheets> Rank<B> {
    pub fn load(
        assignment: Assignment,
        loader: &Loader<'_>,
        weight_bytes: u64,
        mut backend: B,
        interrupt: Interrupt,
    ) -> Result<Self> {
        let Assignment { architecture, shard, capacity, .. } = &assignment;
        if let Some(settings) = &assignment.speculation {
            backend.expect_drafts(settings.longest);
        }
        let mut decoder = Decoder::load(&mut backend, loader, architecture, shard, capacity.context)?;
        let adapters = Slots::make(&mut backend, loader, &mut decoder, &assignment)?;
        let optics = Optics::load(&mut backend, loader, &assignment)?;
        Ok(Self {
            keeper: Keeper::new(architecture, shard, &loader.weights),
            adapters,
            usage: Usage::default(),
            has_stepped: false,
            graphs: Vec::new(),
            drafter: Drafter::load(&mut backend, loader, &assignment)?,
            outlooks: Vec::new(),
            groups: Groups::NONE,
            pools: Vec::new(),
            decoder,
            optics,
            backend,
            assignment,
            weight_bytes,
            workshop: None,
            guided: None,
            row_sums: Vec::new(),
            sums: Sums::default(),
            unreported: VecDeque::new(),
            in_flight: VecDeque::new(),
            waiting_since: Instant::now(),
            interrupt,
        })
    }

    pub fn steps_in_flight(&self) -> usize {
        self.in_flight.len()
    }

    pub fn oldest_step(&self) -> Option<u64> {
        self.in_flight.front().map(|step| step.number)
    }

    pub fn has_peers(&self) -> bool {
        let groups = &self.groups;
        [&groups.tensor, &groups.exchange, &groups.upstream, &groups.downstream].iter().any(|group| group.is_some())
    }

    /// The group that a failed collective belongs to. A GPU reports the failure later, without naming it.
    pub fn suspect(&self) -> FaultKind {
        match &self.groups {
            Groups { suspect, .. } if *suspect != FaultKind::Peer => *suspect,
            Groups { tensor, exchange, upstream: None, downstream: None, .. }
                if tensor.is_some() || exchange.is_some() =>
            {
                FaultKind::TensorPeer
            }
            Groups { tensor: None, exchange: None, upstream: Some(_), downstream: None, .. } => FaultKind::UpstreamPeer,
            Groups { tensor: None, exchange: None, upstream: None, downstream: Some(_), .. } => {
                FaultKind::DownstreamPeer
            }
            _ => FaultKind::Peer,
        }
    }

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
                rank.run_eagerly(batch, &plan.rows, &overlays)?;
                rank.pool_rows(&plan.pooled)
            });
        };
        let graph = self.graphs.iter().position(|(captured, _)| *captured == Recording::of(batch));
        let graph = graph.ok_or_else(|| Error::Command(format!("there is no graph of size {size}")))?;
        self.enqueue(number, plan.purposes, batch, |rank| {
            if overlays.is_empty() {
                rank.backend.replay(&rank.graphs[graph].1)?;
            } else {
                rank.decoder.forward(&mut rank.backend, &mut rank.groups, &mut rank.pools, &plan.rows, &overlays)?;
                rank.decoder.project_logits(&mut rank.backend, &mut rank.groups, 0..size)?;
            }
            rank.sample(0..batch.outputs.len())?;
            rank.pool_rows(&plan.pooled)
        })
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
    ) -> Result<()> {
        self.decoder.forward(&mut self.backend, &mut self.groups, &mut self.pools, rows, overlays)?;
        let (outputs, most) = (batch.outputs.len(), self.assignment.capacity.sequences);
        for slice in (0..outputs).step_by(most).map(|start| start..outputs.min(start + most)) {
            self.decoder.project_logits(&mut self.backend, &mut self.groups, slice.clone())?;
            self.sample(slice)?;
        }
        Ok(())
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

    fn push(&mut self, number: u64, ticket: Option<StepTicket>, purposes: Vec<(Slot, Purpose)>) {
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

    /// Lets go of all but the weights. After an error the device is in doubt, and the rank is of no further use.
    pub fn end_epoch(&mut self) -> Result<()> {
        let (began, abandoned) = (Instant::now(), self.in_flight.len());
        self.keeper.end_epoch();
        self.adapters.iter_mut().for_each(Slots::end_epoch);
        self.unreported.clear();
        self.guided = None;
        self.outlooks.clear();
        self.graphs.clear();
        self.drafter.iter_mut().for_each(Drafter::drop_graphs);
        self.groups = Groups::NONE;
        self.waiting_since = Instant::now();
        while !self.in_flight.is_empty() {
            self.poll(DRAIN_TIME)?;
            std::thread::yield_now();
        }
        self.pools.clear();
        self.drafter.iter_mut().for_each(Drafter::drop_pools);
        if abandoned > 0 {
            tracing::info!(abandoned, "let go of the epoch's steps in {:.1?}", began.elapsed());
        }
        Ok(())
    }
}
