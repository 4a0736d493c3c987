//! Tells the planner how things stand, and turns its steps into assignments.

use std::collections::{BTreeMap, BTreeSet};

use flotilla_cluster::{Assignment, ReplicaState, WorkerRecord};

use super::{
    Policy,
    round::{Round, can_resume},
    versions::Target,
};
use crate::planner::{self, Change, Hardware, Layout, Phase, Placement, Reason, Shortfall};

/// A worker with no lease is trusted for as long as its replica works. This many failures in a row end that.
const FAILURES_THAT_END_TRUST: u32 = 4;

/// The workers that may hold shards, by id.
type Members<'a> = BTreeMap<&'a str, &'a WorkerRecord>;

impl Policy {
    pub(super) fn follow_plan(&mut self, round: &mut Round<'_>) -> BTreeMap<String, Shortfall> {
        let targets = self.versions.targets(round);
        let newcomers = self.arrivals.newcomers(round).clone();
        let mut members = members(round, &newcomers);
        let mut replicas = Vec::new();
        for assignment in round.decision.assignments.values() {
            let target = targets.get(&assignment.model.name);
            if target.is_some() || !round.view.models.contains_key(&assignment.model.name) {
                replicas.push(replica(round, assignment, target));
            } else {
                assignment.members().for_each(|worker| _ = members.remove(worker.id.as_str()));
            }
        }
        let models: Vec<_> = targets.values().map(|target| model(round, target)).collect();
        let mut apart = self.cuts.in_force(round);
        let describe = |record: &&WorkerRecord| worker(round, record, apart.remove(&record.id).unwrap_or_default());
        let workers: Vec<_> = members.values().map(describe).collect();
        let mut plan = planner::plan(&models, &workers, &replicas);

        if !newcomers.is_empty() {
            plan.shortfalls.clear();
        } else if plan.changes.is_empty() {
            retire_stranded(round, &targets);
        }
        for change in plan.changes {
            self.apply(round, change, &targets, &members);
        }
        plan.shortfalls
    }

    /// A change that has to wait is dropped, and the planner will ask for it again.
    fn apply(
        &mut self,
        round: &mut Round<'_>,
        change: Change,
        targets: &BTreeMap<String, Target>,
        members: &Members<'_>,
    ) -> Option<()> {
        let records =
            |ids: &[String]| ids.iter().map(|id| Some((*members.get(id.as_str())?).clone())).collect::<Option<_>>();
        match change {
            Change::Remove { replica, reason } => round.retire(&replica, reason.to_string()),
            Change::Staff { replica, encoders } => round.staff(&replica, records(&encoders)?)?,
            Change::Add { model, placement } => {
                let mut new = draft(targets.get(&model)?, placement.layout, records(&placement.workers)?);
                can_form(round, &new).then_some(())?;
                new.id = self.name_replica(round.view);
                round.issue(new, "it is new".to_owned());
            }
            Change::Substitute { replica, workers, reason } => {
                let old = round.decision.assignments.get(&replica)?;
                let (reason, new) =
                    (explain(round, old, &reason), Assignment { workers: records(&workers)?, ..old.clone() });
                can_form(round, &new).then(|| round.issue(new, reason));
            }
            Change::Reshape { replica, placement, reason } => {
                let old = round.decision.assignments.get(&replica)?.clone();
                let new = draft(targets.get(&old.model.name)?, placement.layout, records(&placement.workers)?);
                let encoders = if new.model.options.encoders > 0 { old.encoders.clone() } else { Vec::new() };
                let new = Assignment { id: replica, coordinator: old.coordinator.clone(), encoders, ..new };
                self.reshape(round, &old, new, &reason);
            }
        }
        Some(())
    }

    fn reshape(&mut self, round: &mut Round<'_>, old: &Assignment, mut new: Assignment, reason: &Reason) {
        // A replica that could go on serving does so while its workers download.
        let can_wait = round.serves(old) && matches!(reason, Reason::Outdated | Reason::MoreRoom);
        if can_wait && !self.versions.is_fetched(round, &new.model, &new.workers) || !can_form(round, &new) {
            return;
        }
        let reason = explain(round, old, reason);
        if !can_resume(old, &new.model, new.max_model_len) {
            round.retire(&old.id, reason.clone());
            if round.decision.assignments.contains_key(&old.id) {
                return;
            }
            // Routers know a replica's checkpoint by its id.
            new.id = self.name_replica(round.view);
        }
        round.issue(new, reason);
    }
}

/// A worker whose lease has expired stays a member, until its replica loses it or another has its address.
fn members<'a>(round: &Round<'a>, newcomers: &BTreeSet<String>) -> Members<'a> {
    let view = round.view;
    let is_trusted = |assignment: &&Assignment| {
        let failure = round.record(assignment).and_then(|record| record.failure.as_ref());
        round.decision.assignments.contains_key(&assignment.id)
            && !assignment.retiring
            && failure.is_none_or(|failure| failure.streak < FAILURES_THAT_END_TRUST)
    };
    let assigned = view.assignments.values().filter(is_trusted).flat_map(Assignment::members);
    let addresses: BTreeSet<_> = view.workers.values().map(|worker| &worker.address).collect();
    let is_displaced = |it: &&WorkerRecord| !view.workers.contains_key(&it.id) && addresses.contains(&it.address);
    let assigned = assigned.filter(|worker| !is_displaced(worker));
    let builds: BTreeSet<_> = round.available_coordinators().map(|coordinator| &coordinator.build).collect();
    let arrived = view.workers.values().filter(|it| builds.contains(&it.build) && !newcomers.contains(&it.id));
    let current = |worker: &'a WorkerRecord| (worker.id.as_str(), view.workers.get(&worker.id).unwrap_or(worker));
    assigned.chain(arrived).filter(|worker| !round.decision.set_aside.contains_key(&worker.id)).map(current).collect()
}

fn hardware(worker: &WorkerRecord) -> Hardware {
    if worker.is_cpu() { Hardware::Cpu } else { Hardware::Cuda }
}

fn worker(round: &Round<'_>, record: &WorkerRecord, apart_from: Vec<String>) -> planner::Worker {
    planner::Worker {
        id: record.id.clone(),
        host: record.host.clone(),
        pool: record.pool.clone(),
        build: record.build.clone(),
        hardware: hardware(record),
        memory: record.memory_bytes,
        memory_cap: record.memory_cap,
        speed: record.speed,
        leaving: record.draining || round.view.cordons.contains_key(&record.id),
        apart_from,
    }
}

/// The pool and the number of replicas are as last asked for, whichever version runs.
fn model(round: &Round<'_>, target: &Target) -> planner::Model {
    let asked = &round.view.models[&target.spec.name];
    let (least, most) = asked.replicas().into_inner();
    planner::Model {
        name: asked.name.clone(),
        pool: asked.pool.clone(),
        demand: target.demand.clone(),
        least_replicas: least,
        most_replicas: (most < u32::MAX).then_some(most),
        encoders: round.wanted_encoders(&target.spec),
        halted: target.is_halted,
    }
}

fn replica(round: &Round<'_>, assignment: &Assignment, target: Option<&Target>) -> planner::Replica {
    let is_current = |target: &Target| {
        assignment.model.runs_like(&target.spec)
            || target.is_fallback && assignment.model.runs_like(&round.view.models[&target.spec.name])
    };
    let has_room = |target: &&Target| {
        assignment.pixel_room.is_none_or(|room| target.demand.pixel_room().is_some_and(|needed| needed <= room))
    };
    planner::Replica {
        id: assignment.id.clone(),
        model: assignment.model.name.clone(),
        placement: Placement {
            layout: Layout { split: assignment.split(), stages: assignment.stages.clone() },
            workers: assignment.workers.iter().map(|worker| worker.id.clone()).collect(),
        },
        phase: match round.serves(assignment) {
            _ if assignment.retiring => Phase::Draining,
            true => Phase::Serving,
            false => Phase::Forming,
        },
        outdated: !target.filter(has_room).is_some_and(is_current),
        encoders: assignment.encoders.iter().map(|encoder| encoder.worker.id.clone()).collect(),
        wanted_encoders: round.wanted_encoders(&assignment.model),
    }
}

fn draft(target: &Target, layout: Layout, workers: Vec<WorkerRecord>) -> Assignment {
    Assignment {
        model: target.spec.clone(),
        max_model_len: target.demand.max_model_len(),
        max_step_tokens: target.demand.max_step_tokens(workers.first().map_or(Hardware::Cpu, hardware), layout.split),
        vocabulary: target.demand.vocabulary(),
        input_only_tokens: target.demand.input_only_tokens(),
        pixel_room: target.demand.pixel_room(),
        tp: layout.split.tp,
        experts: target.demand.expert_layout(layout.split),
        stages: layout.stages,
        workers,
        ..Assignment::default()
    }
}

/// Its workers may still be held by a replica that is retiring, or whose own change had to wait.
fn can_form(round: &Round<'_>, new: &Assignment) -> bool {
    let wanted: BTreeSet<_> = new.workers.iter().map(|worker| &worker.id).collect();
    let mut held = round.decision.assignments.values().filter(|other| other.id != new.id).flat_map(Assignment::members);
    !held.any(|worker| wanted.contains(&worker.id)) && round.least_busy_coordinator(new).is_some()
}

fn explain(round: &Round<'_>, old: &Assignment, reason: &Reason) -> String {
    match (reason, round.record(old).and_then(|record| record.failure.as_ref())) {
        (Reason::WorkerLost(_), Some(failure)) => format!("{reason}: {}", failure.cause),
        _ => reason.to_string(),
    }
}

/// A draining worker is going whether or not it can be replaced, so its streams had better end first.
fn retire_stranded(round: &mut Round<'_>, targets: &BTreeMap<String, Target>) {
    let view = round.view;
    for assignment in round.untouched() {
        let model = &assignment.model.name;
        let draining = assignment.workers.iter().find(|old| view.workers.get(&old.id).is_some_and(|it| it.draining));
        let awaits_another = round
            .replicas_of(model)
            .any(|other| other.id != assignment.id && (other.retiring || round.state(other) == ReplicaState::Forming));
        if let Some(worker) = draining.filter(|_| targets.contains_key(model) && !awaits_another) {
            round.retire(&assignment.id, Reason::WorkerLeaving(worker.id.clone()).to_string());
        }
    }
}
