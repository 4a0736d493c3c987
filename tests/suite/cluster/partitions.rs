//! Packets vanish between network namespaces. `scripts/test-partitions` runs these, as root.

use flotilla_tests::{Cluster, Network, Wave, under_load};

use super::{assert_kept_weights, serve_watchfully};

/// One replica of two workers, and a spare. Each worker has its own host, and all else is on the hub.
async fn spread_over(network: &mut Network, layout: &str) -> (Cluster, Vec<String>) {
    let mut cluster = Cluster::on(network.hub.clone()).await;
    for _ in 0..3 {
        cluster.add_worker_on(network.add_host().await, "").await;
    }
    serve_watchfully(&mut cluster, &format!("{layout} --dp 1")).await;
    let workers = cluster.await_replicas(1).await.only_replica().workers.clone();
    (cluster, workers)
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_worker_is_cut_off() {
    let mut network = Network::new().await;
    let (cluster, workers) = spread_over(&mut network, "--tp 1 --pp 2").await;

    let wave = Wave::start(&cluster).await;
    network.isolate(&cluster.node(&workers[0]).host).await;
    wave.finish_resumed().await;
    let replaced = cluster.await_status("its lease has expired", |status| status.worker(&workers[0]).is_none()).await;
    assert!(!replaced.only_replica().has(&workers[0]));

    let (healed, resumes) = under_load(cluster.api(), async {
        network.heal().await;
        cluster.await_status("it is back", |status| status.worker(&workers[0]).is_some()).await
    })
    .await;
    assert_eq!((resumes, healed.epochs()), (0, replaced.epochs()));
    assert_kept_weights(&cluster, &workers);
}

async fn assert_survives_a_cut_between_ranks(layout: &str) {
    let mut network = Network::new().await;
    let (cluster, workers) = spread_over(&mut network, layout).await;

    let wave = Wave::start(&cluster).await;
    network.cut(&cluster.node(&workers[0]).host, &cluster.node(&workers[1]).host).await;
    wave.finish_resumed().await;

    // Both still reach the coordinator and etcd, so only the replica's own traffic can have shown the cut.
    let status = cluster.await_replicas(1).await;
    assert_eq!(status.workers.len(), 3);
    let kept: Vec<&String> = workers.iter().filter(|worker| status.only_replica().has(worker)).collect();
    assert_eq!(kept.len(), 1, "{status:#?}");
    assert_kept_weights(&cluster, kept);
}

#[tokio::test]
#[ignore = "needs root"]
async fn only_two_tensor_ranks_are_cut_apart() {
    assert_survives_a_cut_between_ranks("--tp 2 --pp 1").await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn only_two_stages_are_cut_apart() {
    assert_survives_a_cut_between_ranks("--tp 1 --pp 2").await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn chaos() {
    super::chaos::run(Some(Network::new().await)).await;
}
