//! What a replica's failure says about its workers, or about its model.

use flotilla_cluster::{Assignment, Failure, FailureKind};

use super::{Policy, round::Round};

/// How many epochs in a row must fail before the leader steps in. Until then the coordinator tries again by itself.
pub fn patience(kind: FailureKind) -> u32 {
    match kind {
        FailureKind::Lost | FailureKind::Stuck => 1,
        FailureKind::Cut => 2,
        FailureKind::Load | FailureKind::Refused => 3,
        // One bad request takes three epochs to find.
        FailureKind::Crash => 4,
    }
}

impl Policy {
    pub(super) fn judge_failures(&mut self, round: &mut Round<'_>) {
        let view = round.view;
        self.judged.retain(|id, _| view.assignments.contains_key(id));
        for assignment in view.assignments.values() {
            let failure = round.record(assignment).and_then(|record| record.failure.as_ref());
            match failure.filter(|failure| failure.streak >= patience(failure.kind)) {
                Some(failure) => self.judge(round, assignment, failure),
                None if round.serves(assignment) => {
                    assignment.workers.iter().for_each(|worker| self.bench.acquit(&worker.id, round.now));
                    self.cuts.heal(assignment);
                }
                None => {}
            }
        }
    }

    fn judge(&mut self, round: &mut Round<'_>, assignment: &Assignment, failure: &Failure) {
        let is_news = self.judged.insert(assignment.id.clone(), failure.epoch) != Some(failure.epoch);
        let is_on_trial = self.versions.is_on_trial(&assignment.model);
        let cannot_run = failure.kind == FailureKind::Load || failure.kind == FailureKind::Crash && is_on_trial;
        if cannot_run {
            round.decision.assignments.remove(&assignment.id);
        }
        if !is_news {
            return;
        }
        match (failure.kind, &failure.suspects[..]) {
            (FailureKind::Cut, [one, other]) => self.cuts.note([one.clone(), other.clone()], round.now),
            _ if cannot_run && !self.versions.failed_to_load(round, assignment, &failure.cause) => {}
            _ => self.bench.accuse(failure, &assignment.workers, round.now),
        }
    }
}
