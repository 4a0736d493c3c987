//! The harness of the black-box tests: it lays out checkpoints, runs the `flotilla` binary and reads its answers.
//!
//! Everything here panics on failure, with what a reader needs to find the cause.

mod answer;
mod binary;
mod checkpoint;
mod cluster;
mod http;
mod hub;
mod instant;
mod meter;
mod metrics;
mod monitors;
mod otlp;
mod process;
mod reference;
mod server;
mod wave;
mod weights;

use std::time::{Duration, Instant};

pub use answer::{Choice, Logprobs, TOLERANCE, merged};
pub use checkpoint::Checkpoint;
pub use cluster::{Cluster, Host, Network, Node, Status, StepProxy};
pub use http::{Api, CHAT, COMPLETIONS, Events, Reply};
pub use hub::{Hub, REPOSITORY};
pub use instant::InstantWorker;
pub use meter::allow_open_files;
pub use monitors::Monitor;
pub use otlp::{Receiver, Span};
pub use process::{Finished, Process, flotilla, run};
pub use reference::{Bf16Figures, Case, GRANITE, Reference, SMOLLM2, Step, data_url, fixture_file};
pub use server::{MODEL, Server, serve};
pub use wave::{Lane, SEQUENCES, STREAMS, Wave, under_load, under_load_of};
pub use weights::Tensor;

/// How long anything may take before it counts as a hang. Generous, so that a busy machine fails no test.
pub const PATIENCE: Duration = Duration::from_secs(180);

/// Sequences that are sent together may still miss each other on a busy machine. A test that needs them to overlap
/// sends them up to this many times.
const OVERLAP_TRIES: usize = 10;

/// Polls until `condition` holds.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !condition().await {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Awaits `future`, and fails in place of hanging.
pub async fn in_time<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// How often the workers that wrote `log` have read weights.
fn shard_loads(log: &str) -> usize {
    log.matches("loaded the shard").count()
}

/// Asserts that a message names each of `causes`, in any case.
#[track_caller]
pub fn assert_names(message: &str, causes: &[&str]) {
    for cause in causes {
        assert!(message.to_lowercase().contains(&cause.to_lowercase()), "{cause:?} is not named in: {message}");
    }
}
