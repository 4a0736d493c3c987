//! The cluster as a whole. Only the leader shows it, so that sums over coordinators are right.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use flotilla_cluster::{
    Assignment, ModelSpec, ModelState, ReplicaState, View, WorkerRecord,
    monitoring::{Rows, Scrape},
};

const WORKER_STATES: [&str; 5] = ["idle", "assigned", "cordoned", "draining", "set_aside"];
const REPLICA_STATES: [&str; 4] = ["forming", "serving", "draining", "failed"];

pub fn scrape(scrape: &mut Scrape, own_id: &str, view: &View) -> fmt::Result {
    let (own, leads) = (Rows::single(()), view.leader.as_deref() == Some(own_id));
    scrape.gauge(&own, "flotilla_leader", "1 while this coordinator leads", |()| leads.into())?;
    if !leads {
        return Ok(());
    }
    scrape.gauge(&own, "flotilla_coordinators", "Registered coordinators", |()| view.coordinators.len() as f64)?;

    let members = view.assignments.values().flat_map(Assignment::members);
    let assigned: BTreeSet<_> = members.map(|worker| worker.id.as_str()).collect();
    let pools = view.models.values().map(|it| &it.pool).chain(view.workers.values().map(|it| &it.pool));
    let workers = view.workers.values().map(|worker| (&worker.pool, worker_state(worker, view, &assigned)));
    let workers = tally("pool", pools, &WORKER_STATES, workers);
    scrape.gauge(&workers, "flotilla_workers", "Registered workers", |&count| count)?;

    let replicas = view.assignments.values().map(|it| (&it.model.name, replica_state(it, view)));
    let replicas = tally("model", view.models.keys(), &REPLICA_STATES, replicas);
    scrape.gauge(&replicas, "flotilla_model_replicas", "Replicas that the leader has assigned", |&count| count)?;

    let models: Rows<_> = view.models.values().map(|spec| ([("model", &spec.name)], spec)).collect();
    let least = |spec: &&ModelSpec| (*spec.replicas().start()).into();
    scrape.gauge(&models, "flotilla_model_min_replicas", "The fewest replicas that the model should have", least)?;
    scrape.gauge(&models, "flotilla_model_failed", "1 while the model's newest version cannot load", |spec| {
        let status = view.model_status.get(&spec.name).filter(|status| status.generation == spec.generation);
        status.is_some_and(|status| status.state == ModelState::Failed).into()
    })
}

/// Counts `things` by group and state, with a zero wherever a group has none.
fn tally<'a>(
    label: &'static str,
    groups: impl Iterator<Item = &'a String>,
    states: &[&'static str],
    things: impl Iterator<Item = (&'a String, &'static str)>,
) -> Rows<f64> {
    let mut counts: BTreeMap<_, _> =
        groups.flat_map(|group| states.iter().map(move |&state| ((group, state), 0.0))).collect();
    things.for_each(|thing| *counts.entry(thing).or_default() += 1.0);
    counts.into_iter().map(|((group, state), count)| ([(label, group.as_str()), ("state", state)], count)).collect()
}

fn worker_state(worker: &WorkerRecord, view: &View, assigned: &BTreeSet<&str>) -> &'static str {
    match view.set_aside.get(&worker.id) {
        _ if worker.draining => "draining",
        _ if view.cordons.contains_key(&worker.id) => "cordoned",
        Some(set_aside) if set_aside.instance == worker.instance => "set_aside",
        _ if assigned.contains(worker.id.as_str()) => "assigned",
        _ => "idle",
    }
}

fn replica_state(assignment: &Assignment, view: &View) -> &'static str {
    let record = view.replicas.get(&assignment.id).filter(|record| record.epoch.revision >= assignment.revision);
    match record.map(|record| record.state).unwrap_or_default() {
        ReplicaState::Forming => "forming",
        ReplicaState::Serving => "serving",
        ReplicaState::Draining | ReplicaState::Stopped => "draining",
        ReplicaState::Failed => "failed",
    }
}
