//! Drives the real policy and planner, with a clock and a store of the test's own.

mod members;
mod versions;

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use flotilla_cluster::{
    Assignment, CoordinatorRecord, Epoch, Failure, FailureKind, ModelOptions, ModelSpec, ModelStatus, ReplicaRecord,
    ReplicaState, View, WorkerRecord,
};

use super::Policy;
use crate::{
    leader::errands::{Errand, Outcome},
    peers::Down,
    planner::{
        Demand,
        tests::{illustrated, llama},
    },
};

const MODEL: &str = "model";
/// The source of a model with a tower.
const ILLUSTRATED: &str = "illustrated";
const ARRIVAL_WAIT: Duration = Duration::from_secs(1);

struct World {
    view: View,
    down: Down,
    policy: Policy,
    now: Instant,
    wake_at: Option<Instant>,
    /// Workers that answer no probe, and commits that fail their check.
    broken: BTreeSet<String>,
    downloads: Vec<(WorkerRecord, ModelSpec)>,
}

impl World {
    /// One coordinator, and a model whose replicas are `pp` workers each, all serving.
    fn serving(workers: &[&str], pp: u32, max_replicas: Option<u32>) -> Self {
        let mut world = Self {
            view: View::default(),
            down: Down::default(),
            policy: Policy::new(ARRIVAL_WAIT),
            now: Instant::now(),
            wake_at: None,
            broken: BTreeSet::new(),
            downloads: Vec::new(),
        };
        world.add_coordinator("first", 1);
        workers.iter().for_each(|id| world.add_worker(id, 1));
        let options = ModelOptions { tp: Some(1), pp: Some(pp), ..ModelOptions::default() };
        let spec =
            ModelSpec { name: MODEL.into(), commit: Some("old".into()), max_replicas, options, ..Default::default() };
        world.view.models.insert(MODEL.into(), spec);
        world.pass(2);
        world.form();
        world
    }

    fn add_coordinator(&mut self, id: &str, instance: u64) {
        self.view.coordinators.insert(id.into(), CoordinatorRecord { id: id.into(), instance, ..Default::default() });
    }

    fn add_worker(&mut self, id: &str, instance: u64) {
        let record = WorkerRecord {
            id: id.into(),
            address: id.into(),
            instance,
            memory_bytes: 64 << 30,
            ..WorkerRecord::default()
        };
        self.view.workers.insert(id.into(), record);
    }

    fn update(&mut self, commit: &str) {
        let spec = self.view.models.get_mut(MODEL).unwrap();
        (spec.commit, spec.generation) = (Some(commit.into()), spec.generation + 1);
        self.decide();
    }

    /// Decides until nothing changes.
    fn decide(&mut self) {
        for _ in 0..100 {
            let before = self.view.clone();
            let decision = self.policy.decide(&before, &self.down, self.now);
            let view = &mut self.view;
            (view.assignments, view.set_aside) = (decision.assignments, decision.set_aside);
            (view.model_status, self.wake_at) = (decision.model_status, decision.wake_at);
            view.replicas.retain(|id, _| view.assignments.contains_key(id));
            view.restarts.retain(|id, _| !decision.spent_restarts.contains(id));
            view.cordons.retain(|id, _| !decision.spent_cordons.contains(id));
            let held: Vec<_> = view.assignments.values().flat_map(|it| &it.workers).map(|it| &it.id).collect();
            assert_eq!(held.iter().collect::<BTreeSet<_>>().len(), held.len(), "a worker is in two replicas");
            if *view == before && decision.errands.is_empty() {
                return;
            }
            view.revision.0 += 1;
            decision.errands.into_iter().for_each(|errand| self.run(errand));
        }
        panic!("the policy does not come to rest");
    }

    fn run(&mut self, errand: Errand) {
        let outcome = match errand {
            Errand::Check(spec) if spec.commit.iter().any(|commit| self.broken.contains(commit)) => {
                Outcome::Checked(spec, Err("config.json is missing".into()))
            }
            Errand::Check(spec) => {
                let model = if spec.source == ILLUSTRATED { illustrated(2, 1) } else { llama(4, 8) };
                let demand = Demand::new(&model, &spec.options).unwrap();
                Outcome::Checked(spec, Ok(Arc::new(demand)))
            }
            Errand::Probe(worker) => Outcome::Probed(worker.clone(), !self.broken.contains(&worker.id)),
            Errand::Fetch(worker, spec) => return self.downloads.push((worker, spec)),
        };
        self.policy.learn(outcome, self.now);
    }

    fn finish_downloads(&mut self, outcome: &Result<(), String>) {
        for (worker, spec) in self.downloads.drain(..) {
            self.policy.learn(Outcome::Fetched(worker, spec, outcome.clone()), self.now);
        }
        self.decide();
    }

    /// The policy decides only when it has asked to be woken.
    fn pass(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        self.decide();
        while let Some(time) = self.wake_at.filter(|&time| time <= end) {
            self.now = time;
            self.decide();
        }
        self.now = end;
    }

    fn report(&mut self, id: &str, state: ReplicaState) -> &mut ReplicaRecord {
        let record = self.view.replicas.entry(id.into()).or_default();
        record.epoch = Epoch { revision: self.view.assignments[id].revision, attempt: record.epoch.attempt + 1 };
        (record.state, record.failure) = (state, None);
        record
    }

    fn forming(&self) -> Vec<String> {
        let has_reported =
            |it: &Assignment| self.view.replicas.get(&it.id).is_some_and(|record| record.epoch.revision == it.revision);
        self.view.assignments.values().filter(|it| !has_reported(it)).map(|it| it.id.clone()).collect()
    }

    /// Every replica that is forming begins to serve.
    fn form(&mut self) {
        self.forming().iter().for_each(|id| _ = self.report(id, ReplicaState::Serving));
        self.decide();
    }

    fn fail(&mut self, kind: FailureKind, suspects: &[&str], streak: u32) {
        let record = self.report(&self.holding(suspects[0]).id.clone(), ReplicaState::Failed);
        let suspects = suspects.iter().map(|&id| id.to_owned()).collect();
        record.failure = Some(Failure { epoch: record.epoch, kind, suspects, cause: "the cause".into(), streak });
        self.decide();
    }

    fn holding(&self, worker: &str) -> &Assignment {
        self.view.assignments.values().find(|assignment| assignment.uses(worker)).unwrap()
    }

    /// Each replica's workers, stage by stage.
    fn placements(&self) -> Vec<String> {
        self.view.assignments.values().map(|it| it.workers.iter().map(|worker| &*worker.id).collect()).collect()
    }

    fn commits(&self) -> Vec<&str> {
        self.view.assignments.values().filter_map(|it| it.model.commit.as_deref()).collect()
    }

    fn status(&self) -> &ModelStatus {
        &self.view.model_status[MODEL]
    }

    fn elect_another(&mut self) {
        self.policy = Policy::new(ARRIVAL_WAIT);
        self.decide();
    }
}
