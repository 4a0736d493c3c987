//! What the leader decides. It is synchronous and does no I/O: a view and the time go in, and records come out.

mod arrivals;
mod bench;
mod changes;
mod coordinators;
mod cuts;
mod encoders;
mod failures;
mod round;
mod status;
#[cfg(test)]
mod tests;
mod versions;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use flotilla_cluster::{Assignment, Epoch, ModelStatus, SetAside, View};

use super::errands::{Errand, Outcome};
use crate::peers::Down;
use arrivals::Arrivals;
use bench::Bench;
use cuts::Cuts;
use round::Round;
use versions::Versions;

const REPLICA_PREFIX: &str = "replica-";

/// What the store should hold, of the kinds that the leader writes.
#[derive(Debug, Default)]
pub struct Decision {
    pub assignments: BTreeMap<String, Assignment>,
    pub model_status: BTreeMap<String, ModelStatus>,
    pub set_aside: BTreeMap<String, SetAside>,
    /// Orders that have been carried out, or whose replica is gone.
    pub spent_restarts: Vec<String>,
    pub spent_cordons: Vec<String>,
    pub errands: Vec<Errand>,
    /// When to decide again, if nothing changes before then.
    pub wake_at: Option<Instant>,
}

/// What a leader remembers beyond the store. A new leader does without it.
pub struct Policy {
    arrivals: Arrivals,
    bench: Bench,
    cuts: Cuts,
    versions: Versions,
    /// The latest failure of each replica that has been acted on.
    judged: BTreeMap<String, Epoch>,
    /// The same for each encoder, by its worker.
    judged_encoders: BTreeMap<String, Epoch>,
    next_replica: u64,
    /// When a replica last changed, or a coordinator arrived.
    calm_since: Option<Instant>,
    coordinators: usize,
}

impl Policy {
    pub fn new(arrival_wait: Duration) -> Self {
        Self {
            arrivals: Arrivals::new(arrival_wait),
            bench: Bench::default(),
            cuts: Cuts::default(),
            versions: Versions::default(),
            judged: BTreeMap::new(),
            judged_encoders: BTreeMap::new(),
            next_replica: 0,
            calm_since: None,
            coordinators: 0,
        }
    }

    pub fn decide(&mut self, view: &View, down: &Down, now: Instant) -> Decision {
        let mut round = Round::new(view, down, now);
        self.versions.follow(&mut round);
        self.judge_failures(&mut round);
        self.judge_encoders(&mut round);
        self.bench.review(&mut round);
        round.finish_retirements();
        let shortfalls = self.follow_plan(&mut round);
        round.renew_restarted();
        round.renew_encoders();
        round.replace_coordinators();
        self.spread(&mut round);
        self.describe_models(&mut round, &shortfalls);
        round.spend_orders();
        round.decision
    }

    pub fn learn(&mut self, outcome: Outcome, now: Instant) {
        match outcome {
            Outcome::Checked(spec, demand) => self.versions.checked(&spec, demand, now),
            Outcome::Fetched(worker, spec, outcome) => self.versions.fetched(&worker, &spec, outcome, now),
            Outcome::Probed(worker, is_fit) => self.bench.probed(&worker, is_fit, now),
        }
    }

    fn name_replica(&mut self, view: &View) -> String {
        let ids = view.assignments.keys().chain(view.replicas.keys()).chain(view.cordons.keys());
        let taken = ids.filter_map(|id| id.strip_prefix(REPLICA_PREFIX)?.parse::<u32>().ok());
        let number = taken.map(|number| u64::from(number) + 1).fold(self.next_replica, u64::max);
        self.next_replica = number + 1;
        format!("{REPLICA_PREFIX}{number}")
    }
}
