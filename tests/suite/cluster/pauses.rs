//! How long the clients of a lost worker wait. `--show-output` shows the figures.

use std::time::{Duration, Instant};

use flotilla_tests::{Cluster, Wave, assert_names};

const HEARTBEAT: Duration = Duration::from_secs(3);
/// How often a coordinator tells routers of its replicas.
const PULSE: Duration = Duration::from_millis(250);
/// The fixture's shards load in milliseconds, so the limits make no allowance for that.
const WITH_A_SECOND_REPLICA: Duration = Duration::from_secs(1);
const WITH_A_SPARE: Duration = Duration::from_secs(3);
const LEAST_ROUNDS: usize = 3;
/// More rounds follow while the median misses, so that a busy spell of the machine is outvoted.
/// Beyond this many, the back-off of a worker that keeps dying would outlast the test's patience.
const MOST_ROUNDS: usize = 7;

async fn assert_median(what: &str, limit: Duration, mut measure: impl AsyncFnMut() -> Duration) {
    let mut times = Vec::new();
    while times.len() < LEAST_ROUNDS || times.len() < MOST_ROUNDS && times[times.len() / 2] >= limit {
        times.push(measure().await);
        times.sort();
    }
    let report = format!("{what}: {times:.2?}; the median must be under {limit:?}");
    println!("{report}");
    assert!(times[times.len() / 2] < limit, "{report}");
}

/// In each round a process gets `signal`, and the pause is the longest that any of 32 clients waits for a token.
async fn assert_pause(what: &str, workers: usize, replicas: usize, signal: i32, limit: Duration) {
    let mut cluster = Cluster::alone().await;
    cluster.populate(workers, &format!("--tp 1 --pp 2 --dp {replicas}")).await;
    let round = async || {
        let victim = cluster.await_replicas(replicas).await.replicas[0].workers[1].clone();
        let wave = Wave::start(&cluster).await;
        cluster.node(&victim).process.signal(signal);
        let outcome = wave.finish().await;
        assert!(outcome.resumes > 0);

        cluster.node(&victim).process.signal(libc::SIGKILL);
        cluster.revive(&victim).await;
        cluster.node(&victim).await_ready().await;
        outcome.pause
    };
    assert_median(&format!("pause after {what}"), limit, round).await;
}

#[tokio::test]
async fn ready_and_status_tell_of_a_frozen_rank_within_the_heartbeat() {
    let cluster = Cluster::of(2, "--tp 1 --pp 2").await;
    let round = async || {
        let victim = cluster.await_replicas(1).await.only_replica().workers[1].clone();
        let (process, frozen_at) = (cluster.node(&victim).process, Instant::now());
        process.signal(libc::SIGSTOP);
        cluster.await_unready().await;
        let noticed_after = frozen_at.elapsed();
        assert!(!cluster.status().await.only_replica().is_serving());
        assert_names(&cluster.get("/ready").await.text, &[&victim]);
        process.signal(libc::SIGCONT);
        noticed_after
    };
    assert_median("time until /ready fails", HEARTBEAT + PULSE, round).await;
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
