//! Turns a decision into the writes that make the store agree with it.

use std::collections::BTreeMap;

use flotilla_cluster::{Assignment, Batch, Cordon, Record, ReplicaRecord, Restart, View};

use super::policy::Decision;

/// In order: a worker leaves one replica no later than it joins another.
pub fn between(view: &View, decision: &Decision) -> Vec<Batch> {
    let mut writes = Writes { view, batches: Vec::new() };
    writes.agree(&view.model_status, &decision.model_status);
    writes.agree(&view.set_aside, &decision.set_aside);
    for (id, old) in &view.assignments {
        match decision.assignments.get(id) {
            None => tracing::info!(replica = %id, model = old.model.name, "removing the replica"),
            Some(new) if new.retiring && !old.retiring => tracing::info!(replica = %id, "retiring: {}", new.reason),
            Some(new) if new.encoders != old.encoders => {
                let encoders: Vec<_> = new.encoders.iter().map(|encoder| &encoder.worker.id).collect();
                tracing::info!(replica = %id, ?encoders, "assigning encoders");
            }
            Some(_) => {}
        }
    }
    for new in decision.assignments.values() {
        if view.assignments.get(&new.id).is_none_or(|old| old.revision != new.revision) {
            announce(new);
        }
    }
    writes.agree(&view.assignments, &decision.assignments);
    for id in view.replicas.keys().filter(|id| !decision.assignments.contains_key(*id)) {
        writes.batch::<ReplicaRecord>(id).delete::<ReplicaRecord>(id);
    }
    for id in &decision.spent_restarts {
        writes.batch::<Restart>(id).delete::<Restart>(id);
    }
    for id in &decision.spent_cordons {
        writes.batch::<Cordon>(id).delete::<Cordon>(id);
    }
    writes.batches
}

fn announce(assignment @ Assignment { id, model, tp, stages, coordinator, reason, .. }: &Assignment) {
    let workers: Vec<_> = assignment.workers.iter().map(|worker| &worker.id).collect();
    let (model, pp, coordinator) = (&model.name, assignment.pp(), &coordinator.id);
    let (ep, attention_groups) = assignment.experts.as_ref().map(|it| (it.ep, it.attention_groups)).unzip();
    tracing::info!(replica = %id, model, tp, pp, ep, attention_groups, layers = ?stages, ?workers, coordinator, "assigning: {reason}");
}

struct Writes<'a> {
    view: &'a View,
    batches: Vec<Batch>,
}

impl Writes<'_> {
    fn agree<R: Record + PartialEq>(&mut self, old: &BTreeMap<String, R>, new: &BTreeMap<String, R>) {
        for name in old.keys().filter(|name| !new.contains_key(*name)) {
            self.batch::<R>(name).delete::<R>(name);
        }
        for (name, record) in new.iter().filter(|&(name, record)| old.get(name) != Some(record)) {
            self.batch::<R>(name).put(record);
        }
    }

    /// A batch with room for a write to this record. A write that timed out may have happened all the same, so an
    /// assignment changes only if it is still as the view shows it.
    fn batch<R: Record>(&mut self, name: &str) -> &mut Batch {
        if self.batches.last().is_none_or(|batch| batch.len() >= Batch::MOST / 2) {
            self.batches.push(Batch::default());
        }
        let last = self.batches.len() - 1;
        let batch = &mut self.batches[last];
        if R::KIND == Assignment::KIND {
            batch.require::<R>(name, self.view.revision_of::<R>(name));
        }
        batch
    }
}
