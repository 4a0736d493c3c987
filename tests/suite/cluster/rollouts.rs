//! What an orchestrator relies on when it replaces processes one by one.

use std::time::Duration;

use flotilla_tests::{Checkpoint, Cluster, Hub, MODEL, REPOSITORY, eventually};

#[tokio::test]
async fn a_worker_is_ready_only_while_its_replica_serves() {
    let (hub, cache) = (Hub::start().await, tempfile::tempdir().unwrap());
    hub.publish("main", &Checkpoint::of("llama"));
    hub.hold_weights(true);
    let mut cluster = Cluster::new().await;
    cluster.use_hub(&hub, cache.path());
    cluster.add_router("").await;
    cluster.add_coordinator("").await;
    let workers = cluster.add_workers(2, "").await;
    cluster.node(&workers[0]).await_ready().await;

    cluster.operate(&format!("model add {REPOSITORY} --served-model-name {MODEL} --pp 2 --dp 1")).await.success();
    for name in &workers {
        let is_loading = async || {
            let reply = cluster.node(name).get("/ready").await;
            reply.status == 503 && reply.text.starts_with(&format!("{name} holds a shard of replica-"))
        };
        eventually("it says why it is not ready", is_loading).await;
    }

    hub.hold_weights(false);
    cluster.node(&workers[0]).await_ready().await;
    cluster.assert_answers_of("llama").await;
    cluster.node(&workers[1]).process.signal(libc::SIGKILL);
    cluster.node(&workers[0]).await_unready().await;
}

#[tokio::test]
async fn a_router_serves_through_its_shutdown_delay_and_sends_clients_away() {
    let mut cluster = Cluster::of(1, "").await;
    cluster.await_replicas(1).await;
    let patient = cluster.add_router("--shutdown-delay 1h").await;
    let router = cluster.node(&patient);
    router.await_ready().await;
    assert_eq!(router.get("/v1/models").await.headers.get("connection"), None);

    router.process.signal(libc::SIGTERM);
    router.await_unready().await;
    assert_eq!(router.get("/v1/models").await.headers["connection"], "close");
    router.assert_answers_of("llama").await;
    cluster.terminate(&patient).await;

    let brief = cluster.add_router("--shutdown-delay 100ms --shutdown-timeout 1h").await;
    let router = cluster.node(&brief);
    router.await_ready().await;
    let unwarned = router.endless_stream().await;
    router.process.signal(libc::SIGTERM);
    router.await_unready().await;
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!(router.get("/v1/models").await.headers["connection"], "close", "that stream's client may ask again");
    drop(unwarned);
    cluster.await_drained(&brief).await;
}

#[tokio::test]
async fn a_coordinator_keeps_its_replicas_while_its_successor_is_of_another_build() {
    let mut cluster = Cluster::new().await;
    cluster.add_router("").await;
    let old = cluster.add_coordinator("--shutdown-timeout 1h").await;
    let worker = cluster.add_worker("").await;
    cluster.add_model(MODEL, &Checkpoint::of("llama"), "").await;
    let before = cluster.await_replicas(1).await.epochs();

    // A coordinator of another cluster answers as a live process does, and a copy of its record gives it another build.
    let successor = cluster.add_coordinator("--cluster next").await;
    cluster.node(&successor).await_ready().await;
    let key = |cluster: &str| format!("/flotilla/{cluster}/v1/coordinators/{successor}");
    let read = async || cluster.etcd.control(&["get", "--print-value-only", &key("next")]).await;
    eventually("it has registered", async || !read().await.trim().is_empty()).await;
    let mut record: serde_json::Value = serde_json::from_str(&read().await).unwrap();
    record["build"] = "999.0.0".into();
    cluster.etcd.control(&["put", &key("default"), &record.to_string()]).await;
    cluster.await_status("both are known", |status| status.coordinators.len() == 2).await;

    cluster.node(&old).process.signal(libc::SIGTERM);
    cluster.node(&old).await_unready().await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(cluster.node(&old).process.is_alive());
    cluster.assert_answers_of("llama").await;
    assert_eq!(cluster.status().await.epochs(), before);

    cluster.terminate(&worker).await;
    cluster.await_drained(&old).await;
}

#[tokio::test]
async fn a_cluster_that_is_torn_down_etcd_first_does_not_wait_out_its_timeouts() {
    let mut cluster = Cluster::new().await;
    let names = [
        cluster.add_coordinator("--shutdown-timeout 1h").await,
        cluster.add_worker("--shutdown-timeout 1h").await,
        cluster.add_router("--shutdown-timeout 1h").await,
    ];
    cluster.add_model(MODEL, &Checkpoint::of("llama"), "").await;
    cluster.await_replicas(1).await;
    cluster.etcd.kill().await;
    for name in &names {
        cluster.terminate(name).await;
    }
}
