//! A loaded shard, and what it holds during an epoch.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use flotilla_kernels::Sheets;
use flotilla_kernels::cpu::Interrupt;
use flotilla_proto::internal::{FaultKind, RowSum, StepDone};

use super::adapters::Slots;
use super::assignment::Assignment;
use super::drafter::Drafter;
use super::flight::Submitted;
use super::masks::Guided;
use super::media::Optics;
use super::speculation::Outlooks;
use super::steps::Recording;
use crate::error::Result;
use crate::experts::{Keeper, Usage};
use crate::guides::Workshop;
use crate::layers::{Decoder, Groups, Pool};
use crate::loader::Loader;
use crate::sequences::Sums;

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
    pub(super) row_sums: Vec<RowSum>,
    pub(super) sums: Sums,
    /// Reports of steps that were waited for, by a later step's masks or by drafts.
    pub(super) unreported: VecDeque<StepDone>,
    pub(super) in_flight: VecDeque<Submitted>,
    /// When the oldest step in flight became the oldest.
    pub(super) waiting_since: Instant,
    pub(super) interrupt: Interrupt,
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
        self.drain()?;
        self.pools.clear();
        self.drafter.iter_mut().for_each(Drafter::drop_pools);
        if abandoned > 0 {
            tracing::info!(abandoned, "let go of the epoch's steps in {:.1?}", began.elapsed());
        }
        Ok(())
    }
}
