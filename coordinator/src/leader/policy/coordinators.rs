//! Which coordinator runs which replica.

use std::time::Duration;

use flotilla_cluster::{Assignment, CoordinatorRecord, FailureKind};

use super::{Policy, round::Round};

/// Moving a replica costs its prefix cache, so evening out the load waits until nothing else is happening.
const CALM_BEFORE_SPREADING: Duration = Duration::from_secs(60);
/// This many attempts outlast the lease of a worker that has died.
const FAILURES_BEFORE_MOVING: u32 = 7;

impl<'a> Round<'a> {
    /// Those that can be given a replica. One that is only heard, or only registered, cannot.
    pub fn available_coordinators(&self) -> impl Iterator<Item = &'a CoordinatorRecord> + use<'a> {
        let down = self.down;
        self.view.coordinators.values().filter(move |it| !it.draining && !down.contains(it))
    }

    pub fn is_available(&self, coordinator: &CoordinatorRecord, assignment: &Assignment) -> bool {
        self.available_coordinators().any(|it| it.is_same_process(coordinator) && shares_build(it, assignment))
    }

    pub fn least_busy_coordinator(&self, assignment: &Assignment) -> Option<&'a CoordinatorRecord> {
        let suitable = self.available_coordinators().filter(|it| shares_build(it, assignment));
        suitable.min_by_key(|coordinator| self.load(coordinator))
    }

    fn load(&self, coordinator: &CoordinatorRecord) -> usize {
        self.decision.assignments.values().filter(|it| it.coordinator.is_same_process(coordinator)).count()
    }

    /// A lost coordinator's replicas move at once, and a draining one's one at a time for each model. The workers
    /// stay as they are, so they keep their weights.
    pub fn replace_coordinators(&mut self) {
        for assignment in self.untouched() {
            let old = &assignment.coordinator;
            let is_draining =
                self.view.coordinators.get(&old.id).is_some_and(|it| it.is_same_process(old) && it.draining);
            let what_happened = if self.down.contains(old) {
                "was lost"
            } else if is_draining && (!self.serves(assignment) || self.is_steady(&assignment.model.name)) {
                "is draining"
            } else {
                self.try_another_coordinator(assignment);
                continue;
            };
            if self.least_busy_coordinator(assignment).is_some() {
                self.issue(assignment.clone(), format!("coordinator {} {what_happened}", old.id));
            }
        }
    }

    /// A worker that keeps its lease but is lost again and again may be out of reach of this coordinator alone.
    fn try_another_coordinator(&mut self, assignment: &Assignment) -> Option<()> {
        let failure = self.record(assignment)?.failure.as_ref()?;
        let worker = failure.suspects.first().filter(|id| self.view.workers.contains_key(*id))?;
        (failure.kind == FailureKind::Lost && failure.streak >= FAILURES_BEFORE_MOVING).then_some(())?;
        let old = &assignment.coordinator;
        let others = self.available_coordinators().filter(|it| it.id != old.id && shares_build(it, assignment));
        // Each in turn.
        let next = others.min_by_key(|it| (it.id < old.id, &it.id))?;
        let reason = format!("coordinator {} could not reach worker {worker}", old.id);
        self.issue(Assignment { coordinator: next.clone(), ..assignment.clone() }, reason);
        Some(())
    }
}

impl Policy {
    pub(super) fn spread(&mut self, round: &mut Round<'_>) {
        let (replicas, coordinators) = (round.untouched(), round.available_coordinators().count());
        let is_calm = std::mem::replace(&mut self.coordinators, coordinators) == coordinators
            && replicas.len() == round.decision.assignments.len()
            && replicas.iter().all(|replica| round.serves(replica));
        let calm_since = *self.calm_since.insert(self.calm_since.filter(|_| is_calm).unwrap_or(round.now));
        if coordinators < 2 {
            return;
        }
        let busiest = round.available_coordinators().max_by_key(|coordinator| round.load(coordinator));
        let is_busiest = |it: &&Assignment| busiest.is_some_and(|busiest| it.coordinator.is_same_process(busiest));
        let Some(crowded) = replicas.into_iter().rfind(is_busiest) else { return };
        if let Some(heir) = round.least_busy_coordinator(crowded)
            && round.load(heir) + 1 < round.load(&crowded.coordinator)
            && round.has_come(calm_since + CALM_BEFORE_SPREADING)
        {
            let moved = Assignment { coordinator: heir.clone(), ..crowded.clone() };
            round.issue(moved, format!("coordinator {} had fewer replicas", heir.id));
        }
    }
}

fn shares_build(coordinator: &CoordinatorRecord, assignment: &Assignment) -> bool {
    assignment.workers.iter().all(|worker| worker.build == coordinator.build)
}
