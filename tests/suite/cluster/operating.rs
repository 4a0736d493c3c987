//! Starting a cluster, looking at it and giving it orders.

use flotilla_tests::{COMPLETIONS, Checkpoint, Cluster, MODEL, Status, Wave, assert_names, eventually, under_load};
use serde_json::json;

use super::assert_kept_weights;

#[tokio::test]
async fn roles_start_in_any_order() {
    // A folder whose name has no space, so that it can be among the flags.
    let checkpoint = Checkpoint::of("llama");
    let links = tempfile::tempdir().unwrap();
    let folder = links.path().join("llama");
    std::os::unix::fs::symlink(checkpoint.path(), &folder).unwrap();
    let model = format!("--model {} --served-model-name {MODEL}", folder.display());

    for order in [
        ["router", "worker", "coordinator", "etcd"],
        ["coordinator", "etcd", "router", "worker"],
        ["worker", "router", "etcd", "coordinator"],
        ["etcd", "coordinator", "worker", "router"],
    ] {
        let mut cluster = Cluster::unstarted().await;
        for (position, role) in order.into_iter().enumerate() {
            let name = match role {
                "router" => cluster.add_router("").await,
                "coordinator" => cluster.add_coordinator(&model).await,
                "worker" => cluster.add_worker("").await,
                _ => {
                    cluster.etcd.start().await;
                    continue;
                }
            };
            let node = cluster.node(&name);
            for path in ["/health", "/metrics"] {
                assert_eq!(node.get(path).await.status, 200, "{path} of {name} in {order:?}");
            }
            if !order[..position].contains(&"etcd") {
                assert_eq!(node.get("/ready").await.status, 503, "{name} in {order:?}");
            }
        }
        for name in ["router-1", "coordinator-1", "worker-1"] {
            cluster.node(name).await_ready().await;
        }
        cluster.assert_answers_of("llama").await;
    }
}

#[tokio::test]
async fn status_shows_workers_shards_and_replicas() {
    let cluster = Cluster::of(5, "--tp 2 --pp 2").await;
    cluster.await_replicas(1).await;
    cluster.assert_answers_of("llama").await;

    let has_stepped = |status: &Status| status.only_replica().ranks.iter().all(|rank| rank.last_step > Some(0));
    let status = cluster.await_status("every rank reports a step", has_stepped).await;
    let replica = status.only_replica();
    assert_eq!((&*replica.model, replica.tp, replica.pp), (MODEL, 2, 2));
    assert_eq!((status.leader.as_deref(), &*replica.coordinator), (Some("coordinator-1"), "coordinator-1"));
    assert_eq!(status.model(MODEL).unwrap().state, "serving");
    assert_eq!(replica.ranks.iter().map(|rank| rank.layers).collect::<Vec<_>>(), [[0, 2], [0, 2], [2, 4], [2, 4]]);
    for (rank, worker) in replica.ranks.iter().zip(&replica.workers) {
        assert_eq!((&rank.worker, rank.phase.as_deref()), (worker, Some("serving")));
    }
    assert_eq!(status.workers.len(), 5);
    for worker in &status.workers {
        let expected = if replica.has(&worker.id) { ("assigned", Some(&replica.id)) } else { ("idle", None) };
        assert_eq!((&*worker.state, worker.replica.as_ref()), expected);
    }

    let drawing = cluster.operate("status").await.success();
    assert_names(&drawing, &[MODEL, &replica.id, "serving", "idle", "coordinator-1"]);
    assert_names(&drawing, &status.workers.iter().map(|worker| &*worker.id).collect::<Vec<_>>());

    let elsewhere = cluster.operate("status --json --cluster other").await.success();
    assert!(!elsewhere.contains("worker-1"), "{elsewhere}");
}

#[tokio::test]
async fn a_cordoned_worker_gives_up_its_shard_until_it_is_uncordoned() {
    let cluster = Cluster::of(2, "").await;
    cluster.await_replicas(2).await;

    under_load(cluster.api(), async {
        cluster.operate("cordon worker-1").await.success();
        let status = cluster.await_replicas(1).await;
        assert_eq!(status.only_replica().workers, ["worker-2"]);
        assert_eq!(status.worker("worker-1").unwrap().state, "cordoned");

        cluster.operate("uncordon worker-1").await.success();
        cluster.await_replicas(2).await;
    })
    .await;
    for order in ["cordon", "uncordon", "restart"] {
        assert_names(&cluster.operate(&format!("{order} worker-9")).await.failure(), &["worker-9"]);
    }
}

#[tokio::test]
async fn a_cordoned_replica_finishes_its_streams_and_gets_no_more() {
    let cluster = Cluster::of(2, "").await;
    let before = cluster.await_replicas(2).await;
    let cordoned = &before.replicas[0].id;

    let wave = Wave::start(&cluster).await;
    cluster.operate(&format!("cordon {cordoned}")).await.success();
    assert_eq!(wave.finish().await.resumes, 0);
    cluster.await_status("it drains", |status| status.replicas[0].state == "draining").await;
    let wave = Wave::start(&cluster).await;
    assert_eq!(cluster.node("coordinator-1").running_on(cordoned).await, 0);
    wave.finish().await;

    cluster.operate(&format!("uncordon {cordoned}")).await.success();
    assert_eq!(cluster.await_replicas(2).await.epochs(), before.epochs());
    let wave = Wave::start(&cluster).await;
    assert!(cluster.node("coordinator-1").running_on(cordoned).await > 0);
    wave.finish().await;
}

#[tokio::test]
async fn a_replica_and_a_worker_are_restarted_on_request() {
    let cluster = Cluster::of(2, "--tp 1 --pp 2").await;
    let mut replica = cluster.await_replicas(1).await.only_replica().clone();
    let workers = replica.workers.clone();

    for is_worker in [false, true] {
        let (restarted, _) = under_load(cluster.api(), async {
            cluster.operate(&format!("restart {}", if is_worker { &workers[1] } else { &replica.id })).await.success();
            let is_new = |status: &Status| status.serving(MODEL).iter().any(|found| found.epoch > replica.epoch);
            cluster.await_status("the replica has formed again", is_new).await
        })
        .await;
        replica = restarted.only_replica().clone();
        if !is_worker {
            assert_names(replica.reason.as_ref().unwrap(), &["restart"]);
            assert_kept_weights(&cluster, &workers);
        }
    }
    assert_kept_weights(&cluster, &workers[..1]);
    assert_eq!(cluster.node(&workers[1]).shard_loads(), 2);
}

#[tokio::test]
async fn a_full_queue_gives_429_until_there_is_room() {
    let cluster = Cluster::of(1, "--max-num-seqs 1 --max-waiting-requests 1").await;
    cluster.await_replicas(1).await;
    let running = cluster.endless_stream().await;
    let waiting = cluster.stream(json!({"prompt": "Hi"})).await;

    let refused = cluster.post(COMPLETIONS, json!({"prompt": "Hi"})).await;
    refused.assert_error(429, &[]);
    assert!(refused.headers["retry-after"].to_str().unwrap().parse::<u32>().is_ok());

    drop(running);
    waiting.rest().await;
    eventually("there is room", async || cluster.post(COMPLETIONS, json!({"prompt": "Hi"})).await.status == 200).await;
}

#[tokio::test]
async fn a_stream_that_no_replica_takes_ends_with_an_error_at_the_deadline() {
    let mut cluster = Cluster::of(1, "").await;
    let impatient = cluster.add_router("--resume-timeout 1s").await;
    let router = cluster.node(&impatient);
    router.await_ready().await;

    let stream = router.endless_stream().await;
    cluster.node("worker-1").process.signal(libc::SIGKILL);
    assert_names(&stream.error().await.expect("the stream ended with no error"), &["replica"]);
    assert!(!router.is_ready().await);
    router.post(COMPLETIONS, json!({"prompt": "Hi"})).await.assert_error(503, &[MODEL]);
}
