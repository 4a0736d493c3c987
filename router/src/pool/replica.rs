//! A replica that is serving, and this router's sequences on it.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use flotilla_cluster::Epoch;
use tokio::time::Instant;

use super::{Kind, Pool};
use crate::{
    balance::{Candidate, fingerprint},
    link::Connection,
};

/// A report that comes sooner after a failure may have been sent before it.
const AVOIDANCE: Duration = Duration::from_millis(250);
/// The tokens that one router's resumes may be recomputing on a replica at once.
const RECOMPUTE_BUDGET: usize = 32_768;
/// What the shortest resume counts for, which makes at most 256 at once.
const LEAST_RECOMPUTE: usize = 128;

/// As its coordinator last reported it.
#[derive(Clone)]
pub struct Replica {
    pub id: String,
    pub epoch: Epoch,
    /// If not, it is cordoned or retiring, and takes only resumes.
    pub takes_new_work: bool,
    pub context_length: u32,
    /// Running and waiting, from all routers.
    pub sequences: usize,
    /// Those of them that are in its queue.
    pub waiting: usize,
    pub kv_pages: u32,
    pub kv_pages_used: u32,
    /// A separate one, which serves.
    pub has_encoder: bool,
    pub reported_at: Instant,
    pub connection: Connection,
}

/// A model's replicas, and this router's own sequences, so that a sum over routers counts each once.
#[derive(Default)]
pub struct Load {
    pub replicas: usize,
    pub running: f64,
    pub waiting: f64,
    pub kv_pages: u64,
    pub kv_pages_used: u64,
}

/// One epoch of a replica.
pub(super) struct Slot {
    replica: Replica,
    /// Its load is that of the other routers.
    candidate: Candidate,
    own: Arc<Share>,
    /// When it failed a sequence and how, unless it has since been reported well.
    failure: Option<(Instant, String)>,
}

#[derive(Default)]
struct Share {
    sequences: AtomicUsize,
    recomputing: AtomicUsize,
}

/// One sequence's place on a replica, until it is dropped.
pub struct Seat {
    pub replica: Replica,
    pub replica_key: u64,
    pool: Arc<Pool>,
    share: Arc<Share>,
    recomputing: usize,
}

impl Slot {
    pub fn holds(&self, replica: &Replica) -> bool {
        self.replica.id == replica.id && self.replica.epoch == replica.epoch
    }

    pub fn updated(known: Option<Self>, replica: Replica) -> Self {
        let (own, failure) = match known {
            Some(known) if known.replica.reported_at == replica.reported_at => return known,
            Some(known) => (known.own, known.failure.filter(|(at, _)| replica.reported_at < *at + AVOIDANCE)),
            None => (Arc::default(), None),
        };
        let candidate = Candidate {
            replica: fingerprint(&replica.id),
            cache: fingerprint((&replica.id, replica.epoch.revision, replica.epoch.attempt)),
            load: replica.sequences.saturating_sub(own.sequences.load(Relaxed)),
        };
        Self { replica, candidate, own, failure }
    }

    pub fn takes(&self, kind: Kind) -> bool {
        self.failure.is_none() && (self.replica.takes_new_work || kind != Kind::New)
    }

    pub fn has_encoder(&self) -> bool {
        self.replica.has_encoder
    }

    pub fn failure(&self) -> Option<&String> {
        self.failure.as_ref().map(|(_, cause)| cause)
    }

    pub fn context_length(&self) -> usize {
        self.replica.context_length as usize
    }

    pub fn candidate(&self) -> Candidate {
        Candidate { load: self.candidate.load + self.own.sequences.load(Relaxed), ..self.candidate }
    }

    /// A pulse does not say whose sequences wait, so each router takes its share of them.
    pub fn add_to(&self, load: &mut Load) {
        let (replica, own) = (&self.replica, self.own.sequences.load(Relaxed));
        let waiting = (own * replica.waiting) as f64 / replica.sequences.max(replica.waiting).max(1) as f64;
        load.replicas += usize::from(self.takes(Kind::New));
        load.running += own as f64 - waiting;
        load.waiting += waiting;
        load.kv_pages += u64::from(replica.kv_pages);
        load.kv_pages_used += u64::from(replica.kv_pages_used);
    }

    pub fn has_room_for(&self, kind: Kind) -> bool {
        self.own.recomputing.load(Relaxed) + recompute_cost(kind) <= RECOMPUTE_BUDGET
    }

    pub fn seat(&self, pool: &Arc<Pool>, kind: Kind) -> Seat {
        let (share, recomputing) = (self.own.clone(), recompute_cost(kind));
        share.sequences.fetch_add(1, Relaxed);
        share.recomputing.fetch_add(recomputing, Relaxed);
        pool.metrics.sequences.inc();
        Seat {
            replica: self.replica.clone(),
            replica_key: self.candidate.replica,
            pool: pool.clone(),
            share,
            recomputing,
        }
    }
}

fn recompute_cost(kind: Kind) -> usize {
    match kind {
        Kind::New => 0,
        Kind::Resume(tokens) => tokens.clamp(LEAST_RECOMPUTE, RECOMPUTE_BUDGET),
    }
}

impl Seat {
    pub fn patience(&self) -> Duration {
        self.pool.patience
    }

    /// The sequence has a token from this replica, so another resume may start.
    pub fn caught_up(&mut self) {
        if self.recomputing > 0 {
            self.share.recomputing.fetch_sub(mem::take(&mut self.recomputing), Relaxed);
            self.pool.changed.notify_waiters();
        }
    }

    /// Keeps all sequences away from the replica until its coordinator vouches for it again.
    pub fn fail(self, cause: &str) {
        let mut state = self.pool.state();
        state.note_served();
        if let Some(slot) = state.slots.iter_mut().find(|slot| slot.holds(&self.replica)) {
            slot.failure.get_or_insert_with(|| (Instant::now(), cause.to_owned()));
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.caught_up();
        self.share.sequences.fetch_sub(1, Relaxed);
        self.pool.metrics.sequences.dec();
    }
}
