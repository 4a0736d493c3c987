//! How long the clients of a lost worker wait. `--show-output` shows the figures.

use std::time::Duration;

use flotilla_tests::{Cluster, Wave};

const HEARTBEAT: Duration = Duration::from_secs(3);
/// The fixture's shards load in milliseconds, so the limits make no allowance for that.
const WITH_A_SECOND_REPLICA: Duration = Duration::from_secs(1);
const WITH_A_SPARE: Duration = Duration::from_secs(3);
const ROUNDS: usize = 3;

/// In each round a process gets `signal`, and the pause is the longest that any of 32 clients waits for a token.
async fn assert_pause(what: &str, workers: usize, replicas: usize, signal: i32, limit: Duration) {
    let mut cluster = Cluster::alone().await;
    cluster.populate(workers, &format!("--tp 1 --pp 2 --dp {replicas}")).await;
    let mut pauses = Vec::new();
    for _ in 0..ROUNDS {
        let victim = cluster.await_replicas(replicas).await.replicas[0].workers[1].clone();
        let wave = Wave::start(&cluster).await;
        cluster.node(&victim).process.signal(signal);
        let outcome = wave.finish().await;
        assert!(outcome.resumes > 0);
        pauses.push(outcome.pause);

        cluster.node(&victim).process.signal(libc::SIGKILL);
        cluster.revive(&victim).await;
        cluster.node(&victim).await_ready().await;
    }
    pauses.sort();
    let report = format!("pause after {what}: {pauses:.2?}; the median must be under {limit:?}");
    println!("{report}");
    assert!(pauses[ROUNDS / 2] < limit, "{report}");
}

#[tokio::test]
async fn after_sigkill_with_a_second_replica() {
    assert_pause("SIGKILL, with a second replica", 4, 2, libc::SIGKILL, WITH_A_SECOND_REPLICA).await;
}

#[tokio::test]
async fn after_sigkill_without_one() {
    assert_pause("SIGKILL, with a spare worker", 3, 1, libc::SIGKILL, WITH_A_SPARE).await;
}

#[tokio::test]
async fn after_sigstop_with_a_second_replica() {
    assert_pause("SIGSTOP, with a second replica", 4, 2, libc::SIGSTOP, HEARTBEAT + WITH_A_SECOND_REPLICA).await;
}

#[tokio::test]
async fn after_sigstop_without_one() {
    assert_pause("SIGSTOP, with a spare worker", 3, 1, libc::SIGSTOP, HEARTBEAT + WITH_A_SPARE).await;
}
