//! When a draining worker may go.

use std::time::Duration;

use flotilla_cluster::{Assignment, Link, ReplicaState, View, ViewReceiver, WorkerRecord};
use tokio::time::{Instant, sleep};

use crate::pulse;

/// Long enough for the leader to begin a replacement, if it can.
const IDLE_TIME: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Waits until the worker holds no shard, or holds one that nothing needs and nothing is about to replace.
pub async fn released(worker: &WorkerRecord, view: ViewReceiver) {
    let mut changes = view.clone();
    tokio::select! {
        _ = changes.wait_for(|view| assignment_of(worker, view).is_none()) => {}
        () = idle(worker, view) => {}
    }
}

async fn idle(worker: &WorkerRecord, view: ViewReceiver) {
    let mut needed = Instant::now();
    while needed.elapsed() < IDLE_TIME {
        sleep(POLL_INTERVAL).await;
        let view = view.borrow().clone();
        if is_needed(worker, &view).await {
            needed = Instant::now();
        }
    }
}

async fn is_needed(worker: &WorkerRecord, view: &View) -> bool {
    let Some(own) = assignment_of(worker, view) else { return false };
    let Some(pulse) = pulse::take(&own.coordinator.address).await else {
        // Another coordinator could take the replica over, but not without etcd.
        return view.link != Link::Lost && view.coordinators.values().any(|coordinator| !coordinator.draining);
    };
    let replacement_forms = view.replicas.values().any(|replica| {
        replica.model == own.model.name && replica.id != own.id && replica.state == ReplicaState::Forming
    });
    replacement_forms || pulse.replicas.iter().any(|replica| replica.id == own.id && replica.sequences > 0)
}

fn assignment_of<'a>(worker: &WorkerRecord, view: &'a View) -> Option<&'a Assignment> {
    view.assignments.values().find(|assignment| assignment.members().any(|member| member.is_same_process(worker)))
}
