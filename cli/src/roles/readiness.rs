//! When a worker is ready. A rollout that replaces the next worker only then disturbs one replica at a time.

use std::time::Duration;

use flotilla_cluster::{ReplicaState, View, WorkerRecord};

/// The leader waits a moment for more workers before it gives a new one a shard.
const PLANNING_TIME: Duration = Duration::from_secs(3);

/// Whom one answer speaks for.
#[derive(Clone, Copy)]
pub enum Scope {
    Itself,
    /// The workers of its host and pool, since a pod with several devices has only one probe.
    Siblings,
}

/// `Ok` if every worker in scope serves its shard, or is a spare. `age` is how long this one has been registered.
pub fn check(view: &View, own: &WorkerRecord, scope: Scope, age: Duration) -> Result<(), String> {
    let is_sibling = |other: &&WorkerRecord| {
        matches!(scope, Scope::Siblings) && other.id != own.id && (&other.host, &other.pool) == (&own.host, &own.pool)
    };
    let mut workers = [own].into_iter().chain(view.workers.values().filter(is_sibling));
    workers.try_for_each(|worker| obstacle(view, worker, age).map_or(Ok(()), |it| Err(format!("{} {it}", worker.id))))
}

fn obstacle(view: &View, worker: &WorkerRecord, age: Duration) -> Option<String> {
    if let Some(aside) = view.set_aside.get(&worker.id).filter(|aside| aside.instance == worker.instance) {
        return Some(format!("is set aside: {}", aside.cause));
    }
    let Some(assignment) = view.assignments.values().find(|assignment| assignment.uses(&worker.id)) else {
        return why_not_spare(view, worker, age);
    };
    if let Some(encoder) = assignment.encoders.iter().find(|encoder| encoder.worker.id == worker.id) {
        let record = view.replicas.get(&assignment.id).filter(|_| encoder.worker.is_same_process(worker));
        let role = format!("is an encoder of {}", assignment.id);
        return match record.and_then(|it| it.of_encoder(assignment, encoder)).map(|it| (it.state, &it.failure)) {
            Some((ReplicaState::Serving, _)) => None,
            Some((_, Some(failure))) => Some(format!("{role}, and is not serving: {}", failure.cause)),
            _ => Some(format!("{role}, and is loading")),
        };
    }
    let is_named = assignment.workers.iter().any(|member| member.is_same_process(worker));
    let record = view.replicas.get(&assignment.id).filter(|it| is_named && it.epoch.revision == assignment.revision);
    let replica = format!("holds a shard of {}", assignment.id);
    match record.map(|record| (record.state, record.failure.as_ref())) {
        Some((ReplicaState::Serving | ReplicaState::Draining | ReplicaState::Stopped, _)) => None,
        Some((_, Some(failure))) => Some(format!("{replica}, which is not serving: {}", failure.cause)),
        _ => Some(format!("{replica}, which is forming")),
    }
}

/// A worker that is too few for a replica counts as a spare, or the rollout would never bring it the others.
fn why_not_spare(view: &View, worker: &WorkerRecord, age: Duration) -> Option<String> {
    if !view.models.values().any(|model| model.pool == worker.pool) {
        None
    } else if !view.coordinators.values().any(|it| it.build == worker.build && !it.draining) {
        Some(format!("has no coordinator of its build, {}", worker.build))
    } else {
        (age < PLANNING_TIME).then(|| "has just arrived, and may be given a shard".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use flotilla_cluster::{Assignment, CoordinatorRecord, Epoch, ModelSpec, ReplicaRecord, SetAside};

    use super::*;

    fn worker(id: &str) -> WorkerRecord {
        WorkerRecord { id: id.into(), host: "pod".into(), instance: 1, ..WorkerRecord::default() }
    }

    /// `a` holds the one replica, and `b` holds nothing.
    fn cluster(state: ReplicaState) -> View {
        let mut view = View::default();
        view.models.insert("m".into(), ModelSpec::default());
        view.coordinators.insert("c".into(), CoordinatorRecord::default());
        view.workers.extend(["a", "b"].map(|id| (id.to_owned(), worker(id))));
        let assignment = Assignment { id: "r".into(), revision: 7, workers: vec![worker("a")], ..Default::default() };
        view.assignments.insert("r".into(), assignment);
        let epoch = Epoch { revision: 7, attempt: 0 };
        view.replicas.insert("r".into(), ReplicaRecord { state, epoch, ..ReplicaRecord::default() });
        view
    }

    fn settled(view: &View, worker: &WorkerRecord) -> Result<(), String> {
        check(view, worker, Scope::Itself, PLANNING_TIME)
    }

    #[test]
    fn a_worker_with_a_shard_follows_the_present_epoch_of_its_replica() {
        let forming = Err("a holds a shard of r, which is forming".to_owned());
        assert_eq!(settled(&cluster(ReplicaState::Forming), &worker("a")), forming);
        let mut view = cluster(ReplicaState::Serving);
        assert_eq!(check(&view, &worker("a"), Scope::Itself, Duration::ZERO), Ok(()));
        assert_eq!(settled(&view, &WorkerRecord { instance: 2, ..worker("a") }), forming);
        view.assignments.get_mut("r").unwrap().revision += 1;
        assert_eq!(settled(&view, &worker("a")), forming);
    }

    #[test]
    fn a_spare_is_ready_once_the_leader_has_passed_it_over() {
        let mut view = cluster(ReplicaState::Failed);
        assert!(check(&view, &worker("b"), Scope::Itself, Duration::ZERO).unwrap_err().contains("just arrived"));
        assert_eq!(settled(&view, &worker("b")), Ok(()));
        let unwanted = WorkerRecord { pool: "other".into(), ..worker("b") };
        assert_eq!(check(&view, &unwanted, Scope::Itself, Duration::ZERO), Ok(()));
        let stranded = WorkerRecord { build: "0.0.1".into(), ..worker("b") };
        assert_eq!(settled(&view, &stranded), Err("b has no coordinator of its build, 0.0.1".into()));
        view.set_aside.insert("b".into(), SetAside { worker: "b".into(), instance: 1, cause: "no disk".into() });
        assert_eq!(settled(&view, &worker("b")), Err("b is set aside: no disk".into()));
    }

    #[test]
    fn a_child_speaks_for_its_siblings_and_for_no_other_host() {
        let view = cluster(ReplicaState::Forming);
        assert!(check(&view, &worker("b"), Scope::Siblings, PLANNING_TIME).unwrap_err().starts_with("a holds"));
        let elsewhere = WorkerRecord { host: "another".into(), ..worker("z") };
        assert_eq!(check(&view, &elsewhere, Scope::Siblings, PLANNING_TIME), Ok(()));
    }
}
