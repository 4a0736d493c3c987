//! Workers, coordinators and etcd fail under 32 streams, and every stream gets its undisturbed answer.

use std::time::Duration;

use flotilla_tests::{
    COMPLETIONS, Cluster, Lane, SEQUENCES, STREAMS, Server, Status, TOLERANCE, Wave, assert_names, under_load,
};
use serde_json::json;

use super::{assert_kept_weights, serve_watchfully};

/// Kills one rank of the only replica. A spare takes its place, and the other ranks keep what they hold.
async fn assert_survives_a_killed_rank(ranks: usize, layout: &str, rank: usize) {
    let cluster = Cluster::of(ranks + 1, &format!("{layout} --dp 1")).await;
    let before = cluster.await_replicas(1).await.only_replica().clone();
    let victim = &before.workers[rank];

    let wave = Wave::start(&cluster).await;
    cluster.node(victim).process.signal(libc::SIGKILL);
    wave.finish_resumed().await;

    let after = cluster.await_replicas(1).await.only_replica().clone();
    assert!(after.epoch > before.epoch);
    assert_names(after.reason.as_deref().unwrap(), &[victim]);
    let moved: Vec<usize> = (0..ranks).filter(|&rank| after.workers[rank] != before.workers[rank]).collect();
    assert_eq!(moved, [rank]);
    assert_kept_weights(&cluster, &after.workers);
}

#[tokio::test]
async fn a_middle_stage_is_killed() {
    assert_survives_a_killed_rank(3, "--tp 1 --pp 3", 1).await;
}

#[tokio::test]
async fn a_tensor_rank_is_killed() {
    assert_survives_a_killed_rank(2, "--tp 2 --pp 1", 1).await;
}

#[tokio::test]
async fn the_rank_that_samples_is_killed() {
    assert_survives_a_killed_rank(4, "--tp 2 --pp 2", 2).await;
}

#[tokio::test]
async fn streams_are_held_until_a_killed_worker_comes_back() {
    let mut cluster = Cluster::of(2, "--tp 1 --pp 2").await;
    let workers = cluster.await_replicas(1).await.only_replica().workers.clone();

    let wave = Wave::start(&cluster).await;
    cluster.node(&workers[1]).process.signal(libc::SIGKILL);
    cluster.await_metric("flotilla_router_held_sequences", SEQUENCES as f64).await;
    cluster.await_status("the worker has left", |status| status.worker(&workers[1]).is_none()).await;
    assert!(!cluster.is_ready().await);
    assert_eq!(cluster.get("/health").await.status, 200);
    assert_eq!(wave.in_flight(), STREAMS);

    cluster.revive(&workers[1]).await;
    wave.finish_resumed().await;
    assert_kept_weights(&cluster, &workers);
}

#[tokio::test]
async fn a_frozen_worker_wakes_and_is_fenced() {
    let cluster = Cluster::of(3, "--tp 1 --pp 2 --dp 1").await;
    let workers = cluster.await_replicas(1).await.only_replica().workers.clone();
    // The last stage, whose steps in flight would yield tokens that the streams already have.
    let sleeper = cluster.node(&workers[1]).process;

    let wave = Wave::start(&cluster).await;
    sleeper.signal(libc::SIGSTOP);
    wave.finish_resumed().await;
    let replaced = cluster.await_status("its lease has expired", |status| status.worker(&workers[1]).is_none()).await;
    assert!(!replaced.only_replica().has(&workers[1]));

    let wave = Wave::start(&cluster).await;
    sleeper.signal(libc::SIGCONT);
    assert_eq!(wave.finish().await.resumes, 0);
    let is_idle = |status: &Status| status.worker(&workers[1]).is_some_and(|worker| worker.state == "idle");
    assert_eq!(cluster.await_status("it is back", is_idle).await.epochs(), replaced.epochs());

    // It is fit for a later epoch.
    let wave = Wave::start(&cluster).await;
    cluster.node(&replaced.only_replica().workers[1]).process.signal(libc::SIGKILL);
    wave.finish_resumed().await;
    assert_eq!(cluster.await_replicas(1).await.only_replica().workers, workers);
    assert_kept_weights(&cluster, &workers);
}

#[tokio::test]
async fn a_worker_heartbeats_but_never_finishes_a_step() {
    let mut cluster = Cluster::new().await;
    let (stuck, proxy) = cluster.add_worker_behind_proxy().await;
    let healthy = cluster.add_worker("").await;
    serve_watchfully(&mut cluster, "--tp 1 --pp 2 --dp 1").await;
    cluster.await_replicas(1).await;
    let spare = cluster.add_worker("").await;

    let wave = Wave::start(&cluster).await;
    proxy.swallow_steps(true);
    wave.finish_resumed().await;

    let status = cluster.await_replicas(1).await;
    assert!(proxy.swallowed() > 0 && status.worker(&stuck).is_some() && !status.only_replica().has(&stuck));
    assert_kept_weights(&cluster, [&healthy, &spare]);
}

/// Two replicas, one on each of two coordinators. Returns the leader's name too.
async fn with_two_coordinators() -> (Cluster, String, Status) {
    let mut cluster = Cluster::new().await;
    cluster.add_coordinator("").await;
    cluster.populate(4, "--tp 1 --pp 2 --dp 2").await;
    let status = cluster.await_replicas(2).await;
    let leader = status.leader.clone().unwrap();
    assert!(status.replicas.iter().any(|replica| replica.coordinator == leader), "{status:#?}");
    for coordinator in &status.coordinators {
        assert!(cluster.node(&coordinator.id).is_ready().await, "{} is not ready", coordinator.id);
    }
    (cluster, leader, status)
}

/// Waits until the other coordinator leads, and runs both replicas on the workers and weights that they had.
async fn await_adoption(cluster: &Cluster, lost: &str, before: &Status) -> Status {
    let after = cluster
        .await_status("the replicas are adopted", |status| {
            status.leader.as_ref().is_some_and(|leader| leader != lost)
                && status.replicas.iter().all(|replica| replica.is_serving() && replica.coordinator != lost)
        })
        .await;
    assert_eq!(after.replicas.len(), 2);
    for (before, after) in before.replicas.iter().zip(&after.replicas) {
        assert_eq!(before.workers, after.workers);
        assert_kept_weights(cluster, &after.workers);
    }
    after
}

#[tokio::test]
async fn the_leading_coordinator_is_killed() {
    let (cluster, leader, before) = with_two_coordinators().await;
    let wave = Wave::start(&cluster).await;
    cluster.node(&leader).process.signal(libc::SIGKILL);
    assert!(wave.finish().await.resumes > 0);

    await_adoption(&cluster, &leader, &before).await;
    Wave::start(&cluster).await.finish().await;
}

#[tokio::test]
async fn the_leading_coordinator_freezes_then_wakes_and_is_fenced() {
    let (cluster, leader, before) = with_two_coordinators().await;
    let wave = Wave::start(&cluster).await;
    cluster.node(&leader).process.signal(libc::SIGSTOP);
    assert!(wave.finish().await.resumes > 0);
    let adopted = await_adoption(&cluster, &leader, &before).await;
    cluster.await_status("its lease has expired", |status| status.coordinators.len() == 1).await;

    let (woken, resumes) = under_load(cluster.api(), async {
        cluster.node(&leader).process.signal(libc::SIGCONT);
        cluster.await_status("it is back", |status| status.coordinators.len() == 2).await
    })
    .await;
    assert_eq!((resumes, &woken.leader), (0, &adopted.leader));
    assert_eq!(cluster.status().await.epochs(), adopted.epochs());
}

#[tokio::test]
async fn the_only_coordinator_is_killed_and_comes_back() {
    let mut cluster = Cluster::of(2, "--tp 2 --pp 1").await;
    let workers = cluster.await_replicas(1).await.only_replica().workers.clone();

    let wave = Wave::start(&cluster).await;
    cluster.node("coordinator-1").process.signal(libc::SIGKILL);
    cluster.await_unready().await;
    cluster.revive("coordinator-1").await;
    wave.finish_resumed().await;
    assert_kept_weights(&cluster, &workers);
}

#[tokio::test]
async fn one_of_two_saturated_replicas_is_killed() {
    // Each replica has places for half of the sequences, so the survivor's queue is full when the resumes arrive.
    let (running, waiting) = (8, SEQUENCES / 2 - 8);
    let options = format!("--tp 1 --pp 1 --dp 2 --max-num-seqs {running} --max-waiting-requests {waiting}");
    let mut cluster = Cluster::new().await;
    let (victim, victims_proxy) = cluster.add_worker_behind_proxy().await;
    let (_, survivors_proxy) = cluster.add_worker_behind_proxy().await;
    cluster.populate(0, &options).await;
    cluster.await_replicas(2).await;
    let is_full = async || cluster.post(COMPLETIONS, json!({"prompt": "Hi"})).await.status == 429;
    let hold_after = |step| [&victims_proxy, &survivors_proxy].map(|proxy| proxy.hold_steps_after(Some(step)));

    // No sequence can end in so few steps, so both queues stay full however slowly this test runs.
    hold_after(0);
    let wave = Wave::open(&cluster).await;
    hold_after(24);
    wave.await_under_way(running).await;
    assert!(is_full().await, "the replicas are not saturated");
    cluster.node(&victim).process.signal(libc::SIGKILL);
    cluster.await_metric("flotilla_router_resumes_total", (SEQUENCES / 2) as f64).await;
    survivors_proxy.hold_steps_after(None);
    assert_eq!(wave.finish().await.resumes, SEQUENCES / 2);
    assert!(!is_full().await);
}

/// Asserts that the cluster still takes orders and mends itself.
async fn assert_plans_again(cluster: &Cluster, before: &Status) {
    let workers = &before.only_replica().workers;
    let wave = Wave::start(cluster).await;
    cluster.node(&workers[0]).process.signal(libc::SIGKILL);
    wave.finish_resumed().await;
    assert_kept_weights(cluster, &workers[1..]);
}

/// Waits until every process has registered again, and shows that the replica never noticed.
async fn await_unchanged(cluster: &Cluster, before: &Status) {
    let after = cluster
        .await_status("all are registered again", |status| {
            status.workers.len() == before.workers.len() && status.leader.is_some() && !status.replicas.is_empty()
        })
        .await;
    assert_eq!(after.epochs(), before.epochs());
}

#[tokio::test]
async fn etcd_is_stopped_for_30_seconds() {
    let mut cluster = Cluster::of(3, "--tp 1 --pp 2 --dp 1").await;
    let before = cluster.await_replicas(1).await;

    let ((), resumes) = under_load(cluster.api(), async {
        cluster.etcd.kill().await;
        let outage = tokio::time::sleep(Duration::from_secs(30));
        assert_names(&cluster.operate("status").await.failure(), &["etcd"]);
        outage.await;
        assert!(cluster.is_ready().await);
        cluster.etcd.start().await;
        await_unchanged(&cluster, &before).await;
    })
    .await;
    assert_eq!(resumes, 0);
    assert_plans_again(&cluster, &before).await;
}

#[tokio::test]
async fn etcd_freezes_until_every_lease_has_expired() {
    let cluster = Cluster::of(3, "--tp 1 --pp 2 --dp 1").await;
    let before = cluster.await_replicas(1).await;

    let ((), resumes) = under_load(cluster.api(), async {
        cluster.etcd.process().signal(libc::SIGSTOP);
        tokio::time::sleep(Duration::from_secs(8)).await;
        cluster.etcd.process().signal(libc::SIGCONT);
        await_unchanged(&cluster, &before).await;
    })
    .await;
    assert_eq!(resumes, 0);
    assert_plans_again(&cluster, &before).await;
}

#[tokio::test]
async fn etcd_is_wiped() {
    let mut cluster = Cluster::of(3, "--tp 1 --pp 2 --dp 1").await;
    let before = cluster.await_replicas(1).await;

    let ((), resumes) = under_load(cluster.api(), async {
        cluster.etcd.wipe().await;
        cluster.etcd.start().await;
        await_unchanged(&cluster, &before).await;
    })
    .await;
    assert_eq!(resumes, 0);
    assert_plans_again(&cluster, &before).await;
}

#[tokio::test]
async fn a_replica_forms_again_without_etcd() {
    let mut cluster = Cluster::of(2, "--tp 2 --pp 1").await;
    let workers = cluster.await_replicas(1).await.only_replica().workers.clone();
    cluster.etcd.kill().await;

    let wave = Wave::start(&cluster).await;
    cluster.node(&workers[0]).process.signal(libc::SIGSTOP);
    cluster.await_unready().await;
    cluster.node(&workers[0]).process.signal(libc::SIGCONT);
    wave.finish_resumed().await;
    assert_kept_weights(&cluster, &workers);
}

/// The rule that excuses a near-tie must not excuse anything else.
#[tokio::test]
async fn another_token_does_not_count_as_the_same_answer() {
    let server = Server::of("llama", "").await;
    for lane in (0..4).map(Lane) {
        for (choice, answer) in server.choices(lane.request()).await.iter().enumerate() {
            for position in [0, 9, 100] {
                let mut changed = answer.ids.clone();
                changed[position] = (changed[position] + 1) % 500;
                let shortfall = lane.shortfall(&server, choice, &changed, &answer.ids).await;
                assert!(shortfall > 2.0 * TOLERANCE, "lane {}, token {position}: {shortfall}", lane.0);
            }
        }
    }
}
