//! A loaded shard, and what it holds during an epoch.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use flotilla_kernels::cpu::Interrupt;
use flotilla_kernels::{Backend, Batch, Sampled, Slot, StepTicket};
use flotilla_proto::internal::{FaultKind, Step, StepDone};

use super::assignment::Assignment;
use crate::error::{Error, Result};
use crate::experts::{Keeper, Usage};
use crate::layers::{Decoder, Groups};
use crate::loader::Loader;
use crate::sequences::{Purpose, Sequences, step_done};

/// A rank may be waiting for a peer that is still compiling its kernels.
const STEP_TIME: Duration = Duration::from_secs(300);
/// For steps that were in flight when their groups were aborted.
const DRAIN_TIME: Duration = Duration::from_secs(15);

/// Fields drop in this order: graphs before the groups that they use, and everything before the back end.
pub struct Rank<B: Backend> {
    pub(super) graphs: Vec<(usize, B::Graph)>,
    pub(super) groups: Groups<B>,
    pub(super) pools: Vec<B::KvPool>,
    pub(super) decoder: Decoder<B>,
    pub(super) backend: B,
    pub(super) assignment: Assignment,
    pub(super) weight_bytes: u64,
    pub(super) keeper: Keeper,
    pub(super) usage: Usage,
    /// A step has been queued since new experts last had their turn.
    pub(super) has_stepped: bool,
    in_flight: VecDeque<Submitted>,
    /// When the oldest step in flight became the oldest.
    waiting_since: Instant,
    interrupt: Interrupt,
}

struct Submitted {
    number: u64,
    /// None for a step with nothing to run.
    ticket: Option<StepTicket>,
    purposes: Vec<(Slot, Purpose)>,
}

impl<B: Backend> Rank<B> {
    pub fn load(
        assignment: Assignment,
        loader: &Loader<'_>,
        weight_bytes: u64,
        mut backend: B,
        interrupt: Interrupt,
    ) -> Result<Self> {
        let Assignment { architecture, shard, capacity, .. } = &assignment;
        let decoder = Decoder::load(&mut backend, loader, architecture, shard, capacity.context)?;
        Ok(Self {
            keeper: Keeper::new(architecture, shard, &loader.weights),
            usage: Usage::default(),
            has_stepped: false,
            graphs: Vec::new(),
            groups: Groups::NONE,
            pools: Vec::new(),
            decoder,
            backend,
            assignment,
            weight_bytes,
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
    pub fn submit(&mut self, sequences: &mut Sequences, step: Step) -> Result<()> {
        let number = step.number;
        let plan = sequences.advance(step)?;
        for (slot, prompt, generated) in plan.histories {
            self.backend.reset_counts(slot, prompt, generated)?;
        }
        let batch = &plan.batch;
        if plan.rows.is_empty() {
            self.push(Submitted { number, ticket: None, purposes: plan.purposes });
            return Ok(());
        }
        self.note_step();
        let Some(size) = plan.graph else {
            return self.enqueue(number, plan.purposes, batch, |rank| rank.run_eagerly(batch, &plan.rows));
        };
        let graph = self.graphs.iter().position(|(captured, _)| *captured == size);
        let graph = graph.ok_or_else(|| Error::Command(format!("there is no graph of size {size}")))?;
        self.enqueue(number, plan.purposes, batch, |rank| {
            rank.backend.replay(&rank.graphs[graph].1)?;
            rank.decoder.sample(&mut rank.backend, 0..batch.outputs.len())
        })
    }

    pub(super) fn run_eagerly(&mut self, batch: &Batch<'_>, rows: &[usize]) -> flotilla_kernels::Result<()> {
        self.decoder.forward(&mut self.backend, &mut self.groups, &mut self.pools, rows)?;
        let (outputs, most) = (batch.outputs.len(), self.assignment.capacity.sequences);
        for slice in (0..outputs).step_by(most).map(|start| start..outputs.min(start + most)) {
            self.decoder.project_logits(&mut self.backend, &mut self.groups, slice.clone())?;
            self.decoder.sample(&mut self.backend, slice)?;
        }
        Ok(())
    }

    /// Runs a step of the worker's own to its end, while no other is in flight.
    pub(super) fn rehearse(
        &mut self,
        batch: &Batch<'_>,
        operations: impl FnOnce(&mut Self) -> flotilla_kernels::Result<()>,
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

    fn enqueue(
        &mut self,
        number: u64,
        purposes: Vec<(Slot, Purpose)>,
        batch: &Batch<'_>,
        operations: impl FnOnce(&mut Self) -> flotilla_kernels::Result<()>,
    ) -> Result<()> {
        self.backend.begin(batch)?;
        // A step that fails is closed all the same, so that the back end can serve the next epoch.
        let outcome = operations(self);
        if outcome.is_ok() {
            self.groups.suspect = FaultKind::Peer;
        }
        let closed =
            self.backend.finish().map(|ticket| self.push(Submitted { number, ticket: Some(ticket), purposes }));
        Ok(outcome.and(closed)?)
    }

    fn push(&mut self, step: Submitted) {
        if self.in_flight.is_empty() {
            self.waiting_since = Instant::now();
        }
        self.in_flight.push_back(step);
    }

    /// The oldest step's report, if it has run. Never blocks.
    pub fn collect(&mut self) -> Result<Option<StepDone>> {
        Ok(self.poll(STEP_TIME)?.map(|(step, samples)| step_done(step.number, &step.purposes, samples)))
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
        self.graphs.clear();
        self.groups = Groups::NONE;
        self.waiting_since = Instant::now();
        while !self.in_flight.is_empty() {
            self.poll(DRAIN_TIME)?;
            std::thread::yield_now();
        }
        self.pools.clear();
        if abandoned > 0 {
            tracing::info!(abandoned, "let go of the epoch's steps in {:.1?}", began.elapsed());
        }
        Ok(())
    }
}
