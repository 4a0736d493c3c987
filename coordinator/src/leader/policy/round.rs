//! One decision in the making, and the small duties that need no memory.

use std::time::Instant;

use flotilla_cluster::{Assignment, ModelSpec, ReplicaRecord, ReplicaState, View};

use super::{Decision, REPLICA_PREFIX};
use crate::peers::Down;

pub struct Round<'a> {
    pub view: &'a View,
    pub down: &'a Down,
    pub now: Instant,
    pub decision: Decision,
}

impl<'a> Round<'a> {
    pub fn new(view: &'a View, down: &'a Down, now: Instant) -> Self {
        Self { view, down, now, decision: Decision { assignments: view.assignments.clone(), ..Decision::default() } }
    }

    /// If it has not, the next decision comes no later.
    pub fn has_come(&mut self, time: Instant) -> bool {
        if time > self.now {
            self.decision.wake_at = Some(self.decision.wake_at.map_or(time, |earlier| earlier.min(time)));
        }
        time <= self.now
    }

    /// What its coordinator has said since the assignment last changed.
    pub fn record(&self, assignment: &Assignment) -> Option<&'a ReplicaRecord> {
        self.view.replicas.get(&assignment.id).filter(|record| record.epoch.revision == assignment.revision)
    }

    pub fn state(&self, assignment: &Assignment) -> ReplicaState {
        self.record(assignment).map_or(ReplicaState::Forming, |record| record.state)
    }

    pub fn serves(&self, assignment: &Assignment) -> bool {
        matches!(self.state(assignment), ReplicaState::Serving | ReplicaState::Draining)
            && !self.down.contains(&assignment.coordinator)
    }

    pub fn replicas_of(&self, model: &str) -> impl Iterator<Item = &Assignment> {
        self.decision.assignments.values().filter(move |assignment| assignment.model.name == model)
    }

    pub fn is_served(&self, version: &ModelSpec) -> bool {
        self.replicas_of(&version.name).any(|it| it.model.runs_like(version) && self.serves(it))
    }

    /// Whether disturbing one of the model's replicas would be the only change under way.
    pub fn is_steady(&self, model: &str) -> bool {
        self.replicas_of(model).all(|assignment| self.state(assignment) != ReplicaState::Forming)
    }

    /// Whether its streams could resume elsewhere.
    pub fn has_stand_in(&self, replica: &Assignment) -> bool {
        self.replicas_of(&replica.model.name).any(|other| {
            other.id != replica.id
                && !other.retiring
                && can_resume(replica, &other.model, other.max_model_len)
                && self.serves(other)
        })
    }

    /// Makes the replica form again, under an epoch above every earlier one.
    pub fn issue(&mut self, mut assignment: Assignment, reason: String) {
        assignment.revision = self.view.revision.0.max(assignment.revision) + 1;
        assignment.reason = reason;
        for worker in &mut assignment.workers {
            if let Some(current) = self.view.workers.get(&worker.id) {
                worker.clone_from(current);
            }
        }
        if !self.is_available(&assignment.coordinator, &assignment)
            && let Some(coordinator) = self.least_busy_coordinator(&assignment)
        {
            assignment.coordinator = coordinator.clone();
        }
        self.decision.assignments.insert(assignment.id.clone(), assignment);
    }

    /// The replica goes at once if no stream needs it, and otherwise when its streams have ended.
    pub fn retire(&mut self, id: &str, reason: String) {
        let Some(mut assignment) = self.decision.assignments.remove(id) else { return };
        if self.is_needed(&assignment) {
            (assignment.retiring, assignment.reason) = (true, reason);
            self.decision.assignments.insert(assignment.id.clone(), assignment);
        }
    }

    pub fn finish_retirements(&mut self) {
        for assignment in self.view.assignments.values().filter(|assignment| assignment.retiring) {
            if !self.is_needed(assignment) {
                self.decision.assignments.remove(&assignment.id);
            }
        }
    }

    fn is_needed(&self, assignment: &Assignment) -> bool {
        self.serves(assignment) && !self.has_stand_in(assignment)
    }

    /// The assignments that this round has left as they were, and that are to stay.
    pub fn untouched(&self) -> Vec<&'a Assignment> {
        let is_untouched = |old: &&Assignment| {
            self.decision.assignments.get(&old.id).is_some_and(|new| new.revision == old.revision && !new.retiring)
        };
        self.view.assignments.values().filter(is_untouched).collect()
    }

    /// Re-forms the replicas whose workers have come back as new processes, and those that an operator restarts.
    pub fn renew_restarted(&mut self) {
        let view = self.view;
        for assignment in self.untouched() {
            let restarted = assignment.workers.iter().find(|old| {
                view.workers.get(&old.id).is_some_and(|new| !new.is_same_process(old))
                    && !self.decision.set_aside.contains_key(&old.id)
            });
            if let Some(worker) = restarted {
                self.issue(assignment.clone(), format!("worker {} was lost, and has restarted", worker.id));
            } else if view.restarts.contains_key(&assignment.id)
                && (!self.serves(assignment) || self.is_steady(&assignment.model.name))
            {
                self.issue(assignment.clone(), "an operator restarted it".to_owned());
            }
        }
    }

    pub fn spend_orders(&mut self) {
        let (view, decision) = (self.view, &mut self.decision);
        let revision = |assignment: &Assignment| assignment.revision;
        let names_a_replica = |id: &&String| id.starts_with(REPLICA_PREFIX) && !view.workers.contains_key(*id);
        let is_gone = |id: &&String| !decision.assignments.contains_key(*id);
        let has_formed_again =
            |id: &&String| decision.assignments.get(*id).map(revision) != view.assignments.get(*id).map(revision);
        let restarts = view.restarts.keys().filter(names_a_replica).filter(|id| is_gone(id) || has_formed_again(id));
        decision.spent_restarts = restarts.cloned().collect();
        decision.spent_cordons = view.cordons.keys().filter(names_a_replica).filter(is_gone).cloned().collect();
    }
}

/// A stream is pinned to its checkpoint, and needs its context.
pub fn can_resume(from: &Assignment, on: &ModelSpec, max_model_len: u32) -> bool {
    (&from.model.source, &from.model.commit) == (&on.source, &on.commit) && max_model_len >= from.max_model_len
}
