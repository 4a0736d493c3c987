//! Each model's status.

use std::collections::BTreeMap;

use flotilla_cluster::{ModelState, ModelStatus};

use super::{Policy, round::Round};
use crate::planner::Shortfall;

impl Policy {
    pub(super) fn describe_models(&self, round: &mut Round<'_>, shortfalls: &BTreeMap<String, Shortfall>) {
        for lineage in self.versions.lineages() {
            let spec = &lineage.wanted.spec;
            let failure = lineage.halt.as_ref().map(|halt| &halt.cause).or(lineage.wanted.check_failure());
            let replicas: Vec<_> = round.replicas_of(&spec.name).collect();
            let state = if failure.is_some() {
                ModelState::Failed
            } else if replicas.iter().any(|replica| !replica.model.runs_like(spec)) {
                ModelState::Updating
            } else if replicas.iter().any(|replica| round.serves(replica)) {
                ModelState::Serving
            } else {
                ModelState::Pending
            };
            let shortfall = shortfalls.get(&spec.name);
            let status = ModelStatus {
                name: spec.name.clone(),
                generation: spec.generation,
                state,
                error: failure
                    .cloned()
                    .or_else(|| Some(shortfall?.message.clone() + &unusable_builds(round, &spec.pool))),
                missing_bytes: shortfall.map(|shortfall| shortfall.missing_bytes),
                proven: lineage.proven().cloned(),
            };
            round.decision.model_status.insert(spec.name.clone(), status);
        }
    }
}

fn unusable_builds(round: &Round<'_>, pool: &str) -> String {
    let has_coordinator = |build: &String| round.view.coordinators.values().any(|it| it.build == *build);
    let stranded = round.view.workers.values().find(|worker| worker.pool == pool && !has_coordinator(&worker.build));
    stranded.map_or_else(String::new, |worker| {
        format!(". Worker {} is of build {:?}, and no coordinator is; run one build", worker.id, worker.build)
    })
}
