//! What the role commands do beyond their role: child processes, and a model among the flags.

use flotilla_tests::{Checkpoint, Cluster, MODEL, Process, Status, eventually};
use serde_json::Value;

/// Returns the parent's name and its children, once both serve one replica.
async fn with_two_devices() -> (Cluster, String, Vec<Process>) {
    let mut cluster = Cluster::new().await;
    cluster.add_router("").await;
    cluster.add_coordinator("").await;
    let parent = cluster.add_worker("--device cpu,cpu").await;
    cluster.add_model(MODEL, &Checkpoint::of("llama"), "--tp 2 --wait").await;
    cluster.await_ready().await;
    let children = cluster.node(&parent).process.children();
    assert_eq!(children.len(), 2);
    assert_eq!(cluster.status().await.only_replica().workers, [0, 1].map(|index| format!("{parent}-{index}")));
    (cluster, parent, children)
}

#[tokio::test]
async fn a_worker_of_two_devices_replaces_a_dead_child_and_drains_both() {
    let (mut cluster, parent, children) = with_two_devices().await;
    let before = cluster.status().await.epochs();
    children[0].signal(libc::SIGKILL);
    let formed_again = |status: &Status| status.serving(MODEL).len() == 1 && status.epochs() != before;
    cluster.await_status("the replica forms again", formed_again).await;
    cluster.assert_answers_of("llama").await;
    assert!(children[1].is_alive());

    let children = cluster.node(&parent).process.children();
    cluster.terminate(&parent).await;
    assert!(children.iter().all(|child| !child.is_alive()));
    assert!(cluster.status().await.workers.is_empty(), "a drained worker does not wait for its lease to end");
}

#[tokio::test]
async fn children_do_not_outlive_a_killed_parent_even_after_a_restart() {
    let (cluster, parent, children) = with_two_devices().await;
    let before = cluster.status().await.epochs();
    cluster.operate(&format!("restart {parent}-1")).await.success();
    let formed_again = |status: &Status| status.serving(MODEL).len() == 1 && status.epochs() != before;
    cluster.await_status("the replica forms again", formed_again).await;
    assert!(children.iter().all(|child| child.is_alive()));
    cluster.node(&parent).process.signal(libc::SIGKILL);
    eventually("the children exit", async || children.iter().all(|child| !child.is_alive())).await;
}

#[tokio::test]
async fn a_coordinators_model_flags_apply_when_they_change_and_only_then() {
    let (checkpoint, links) = (Checkpoint::of("llama"), tempfile::tempdir().unwrap());
    let folder = links.path().join("llama");
    std::os::unix::fs::symlink(checkpoint.path(), &folder).unwrap();
    let flags = |seqs: u32| format!("--model {} --served-model-name {MODEL} --max-num-seqs {seqs}", folder.display());
    let stored = async |cluster: &Cluster| {
        let models: Value = serde_json::from_str(&cluster.operate("model list --json").await.success()).unwrap();
        models[0]["options"]["max_num_seqs"].as_u64()
    };

    let mut cluster = Cluster::new().await;
    let first = cluster.add_coordinator(&flags(5)).await;
    eventually("the model is added", async || stored(&cluster).await == Some(5)).await;
    cluster.operate(&format!("model update {MODEL} --max-num-seqs 6")).await.success();
    cluster.terminate(&first).await;
    cluster.revive(&first).await;
    cluster.add_worker("").await;
    cluster.await_status("the model serves", |status| status.serving(MODEL).len() == 1).await;
    assert_eq!(stored(&cluster).await, Some(6));
    cluster.add_coordinator(&flags(7)).await;
    eventually("the new flags apply", async || stored(&cluster).await == Some(7)).await;
}

#[tokio::test]
async fn every_role_reports_whether_etcd_answers() {
    let mut cluster = Cluster::unstarted().await;
    let names = [cluster.add_router("").await, cluster.add_coordinator("").await, cluster.add_worker("").await];
    for name in &names {
        assert_eq!(cluster.node(name).metric("flotilla_etcd_connected").await, 0.0);
    }
    cluster.etcd.start().await;
    for name in &names {
        cluster.node(name).await_metric("flotilla_etcd_connected", 1.0).await;
    }
}
