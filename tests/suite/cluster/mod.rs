//! Routers, coordinators and workers as separate processes around a real etcd.

mod chaos;
mod elasticity;
mod encoders;
mod experts;
mod faults;
mod granite;
mod models;
mod models_file;
mod operating;
mod partitions;
mod pauses;
mod processes;
mod revisions;
mod rollouts;

use flotilla_tests::{Checkpoint, Cluster, MODEL};

/// Short, so that a stuck step is soon noticed, yet far longer than a step of a fixture on a busy machine.
const STEP_TIMEOUT: &str = "--step-timeout 5s";

/// Asserts that each of `workers` is still the process that the test started, and has read weights only once.
#[track_caller]
fn assert_kept_weights<'a>(cluster: &Cluster, workers: impl IntoIterator<Item = &'a String>) {
    for name in workers {
        assert!(cluster.node(name).process.is_alive(), "{name} has ended");
        assert_eq!(cluster.node(name).shard_loads(), 1, "the shards that {name} has loaded");
    }
}

/// Starts a router and a coordinator that soon notices a stuck step, and adds `llama` for the workers already there.
async fn serve_watchfully(cluster: &mut Cluster, options: &str) {
    cluster.add_router("").await;
    cluster.add_coordinator(STEP_TIMEOUT).await;
    cluster.add_model(MODEL, &Checkpoint::of("llama"), options).await;
}
