//! Encoders come, fail and go while their replica keeps its revision.

use flotilla_cluster::{Encoder, ModelSpec, ReplicaState, WorkerRecord};

use super::{Policy, failures::patience, round::Round};

impl Policy {
    pub(super) fn judge_encoders(&mut self, round: &mut Round<'_>) {
        let view = round.view;
        let is_encoder =
            |id: &String| view.assignments.values().flat_map(|it| &it.encoders).any(|it| it.worker.id == *id);
        self.judged_encoders.retain(|id, _| is_encoder(id));
        for assignment in view.assignments.values() {
            for encoder @ Encoder { worker, .. } in &assignment.encoders {
                let Some(record) = round.record(assignment).and_then(|it| it.of_encoder(assignment, encoder)) else {
                    continue;
                };
                if record.state == ReplicaState::Serving {
                    self.bench.acquit(&worker.id, round.now);
                } else if let Some(failure) = record.failure.as_ref().filter(|it| it.streak >= patience(it.kind))
                    && self.judged_encoders.insert(worker.id.clone(), failure.epoch) != Some(failure.epoch)
                {
                    self.bench.accuse(failure, std::slice::from_ref(worker), round.now);
                }
            }
        }
    }
}

impl Round<'_> {
    /// An encoder that stays the same process keeps its epoch.
    pub fn staff(&mut self, replica: &str, workers: Vec<WorkerRecord>) -> Option<()> {
        let others = || self.decision.assignments.values().filter(|other| other.id != replica);
        let old = self.decision.assignments.get(replica)?;
        let encoder = |worker: WorkerRecord| {
            let kept = old.encoders.iter().find(|it| it.worker.is_same_process(&worker)).cloned();
            kept.unwrap_or(Encoder { worker, revision: self.view.revision.0 + 1 })
        };
        let free = workers.into_iter().filter(|worker| !others().any(|other| other.uses(&worker.id)));
        let encoders = free.map(encoder).collect();
        self.decision.assignments.get_mut(replica)?.encoders = encoders;
        Some(())
    }

    /// For those that have come back as new processes.
    pub fn renew_encoders(&mut self) {
        let view = self.view;
        for encoder in self.decision.assignments.values_mut().flat_map(|it| &mut it.encoders) {
            if let Some(new) = view.workers.get(&encoder.worker.id).filter(|it| !it.is_same_process(&encoder.worker)) {
                *encoder = Encoder { worker: new.clone(), revision: view.revision.0 + 1 };
            }
        }
    }

    /// Their number is as last asked for, unless this version differs in having any.
    pub fn wanted_encoders(&self, version: &ModelSpec) -> u32 {
        let own = version.options.encoders;
        let asked = self.view.models.get(&version.name).map_or(0, |spec| spec.options.encoders);
        if own > 0 && asked > 0 { asked } else { own }
    }
}
