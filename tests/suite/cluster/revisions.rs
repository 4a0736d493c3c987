//! Models from a Hub: downloads, and rollouts of a new revision.

use std::fs;

use flotilla_tests::{Checkpoint, Cluster, Hub, MODEL, REPOSITORY, Status, Wave, assert_names, under_load};
use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

const WEIGHTS: &str = "model.safetensors";

struct Published {
    cluster: Cluster,
    hub: Hub,
    /// That of `llama`, as the revision `main`.
    commit: String,
    cache: TempDir,
}

/// Two workers that share a cache, and a Hub whose model the cluster is yet to be told of.
async fn published() -> Published {
    let (hub, cache) = (Hub::start().await, tempfile::tempdir().unwrap());
    let commit = hub.publish("main", &Checkpoint::of("llama"));
    let mut cluster = Cluster::new().await;
    cluster.use_hub(&hub, cache.path());
    cluster.add_router("").await;
    cluster.add_coordinator("").await;
    cluster.add_workers(2, "").await;
    Published { cluster, hub, commit, cache }
}

async fn add(cluster: &Cluster) {
    cluster.operate(&format!("model add {REPOSITORY} --served-model-name {MODEL}")).await.success();
}

fn serving_on(status: &Status, commit: &str) -> usize {
    status.serving(MODEL).iter().filter(|replica| replica.commit.as_deref() == Some(commit)).count()
}

#[tokio::test]
async fn a_slow_download_is_shown_and_happens_once() {
    let Published { cluster, hub, commit, .. } = &published().await;
    hub.hold_weights(true);
    add(cluster).await;

    let is_downloading = |status: &Status| {
        let mut ranks = status.replicas.iter().flat_map(|replica| &replica.ranks);
        ranks.any(|rank| rank.phase.as_deref() == Some("downloading") && rank.done_bytes > Some(0))
    };
    cluster.await_status("a rank shows its progress", is_downloading).await;
    assert_names(&cluster.operate("status").await.success(), &["downloading"]);
    assert_eq!(cluster.node("worker-1").get("/health").await.status, 200);
    assert!(!cluster.is_ready().await);

    hub.hold_weights(false);
    assert_eq!(serving_on(&cluster.await_replicas(2).await, commit), 2);
    cluster.assert_answers_of("llama").await;
    assert_eq!([WEIGHTS, "tokenizer.json"].map(|file| hub.downloads(commit, file)), [1, 1]);
}

#[tokio::test]
async fn a_new_revision_rolls_out_one_replica_at_a_time() {
    let Published { cluster, hub, commit: old, .. } = &published().await;
    add(cluster).await;
    cluster.await_replicas(2).await;
    // Another family with another tokenizer, so that a stream that strayed to it would show.
    let new = hub.publish("v2", &Checkpoint::of("qwen2"));

    let wave = Wave::start(cluster).await;
    cluster.operate(&format!("model update {MODEL} --revision v2")).await.success();
    assert!(wave.in_flight() > 0);
    let rollout = cluster.await_status("the rollout is over", |status| {
        assert!(!status.serving(MODEL).is_empty(), "no replica serves: {status:#?}");
        serving_on(status, &new) == 2 && status.model(MODEL).unwrap().state == "serving"
    });
    let reference = flotilla_tests::Server::of("llama", "").await;
    let (_, status) = tokio::join!(wave.finish_with(&reference), rollout);

    assert_eq!((serving_on(&status, old), status.model(MODEL).unwrap().commit.as_ref()), (0, Some(&new)));
    cluster.assert_answers_of("qwen2").await;
    assert_eq!(hub.downloads(&new, WEIGHTS), 1);
}

#[tokio::test]
async fn a_revision_that_cannot_work_is_refused_or_halts() {
    let Published { cluster, hub, commit, .. } = &published().await;
    add(cluster).await;
    let before = cluster.await_replicas(2).await;

    let unsupported = Checkpoint::of("llama");
    unsupported.set("config.json", json!({"hidden_act": "gelu"}));
    hub.publish("unsupported", &unsupported);
    for (revision, cause) in [("unsupported", "gelu"), ("absent", "absent")] {
        assert_names(
            &cluster.operate(&format!("model update {MODEL} --revision {revision}")).await.failure(),
            &[cause],
        );
    }
    assert_eq!(cluster.status().await.epochs(), before.epochs());

    let (incomplete, tensor) = (Checkpoint::of("llama"), "model.layers.3.mlp.up_proj.weight");
    incomplete.edit_tensors(|tensors| drop(tensors.remove(tensor)));
    hub.publish("incomplete", &incomplete);
    let (halted, _) = under_load(cluster.api(), async {
        cluster.operate(&format!("model update {MODEL} --revision incomplete")).await.success();
        let has_halted = |status: &Status| {
            assert!(serving_on(status, commit) > 0, "no replica serves: {status:#?}");
            status.model(MODEL).unwrap().state == "failed" && serving_on(status, commit) == 2
        };
        cluster.await_status("the rollout has halted and both replicas are back", has_halted).await
    })
    .await;
    assert_names(halted.model(MODEL).unwrap().error.as_ref().unwrap(), &[tensor]);
    assert!(before.epochs().iter().any(|epoch| halted.epochs().contains(epoch)), "it went on to the second replica");

    cluster.operate(&format!("model update {MODEL} --revision main")).await.success();
    cluster.await_status("it is well again", |status| status.model(MODEL).unwrap().state == "serving").await;
    cluster.assert_answers_of("llama").await;
}

#[tokio::test]
async fn a_cache_that_cannot_take_the_weights_fails_the_model_with_the_cause() {
    let Published { cluster, cache, .. } = &published().await;
    // A folder in the download's way fails it as a full disk does, and needs no root.
    let digest: String =
        Sha256::digest(Checkpoint::of("llama").read(WEIGHTS)).iter().map(|byte| format!("{byte:02x}")).collect();
    let obstacle = cache.path().join(format!("hub/models--acme--tiny/blobs/{digest}.incomplete"));
    fs::create_dir_all(&obstacle).unwrap();

    let order = format!("model add {REPOSITORY} --served-model-name {MODEL} --wait");
    assert_names(&cluster.operate(&order).await.failure(), &[&digest, "cannot be written", "make room"]);
    assert_eq!(cluster.status().await.model(MODEL).unwrap().state, "failed");

    fs::remove_dir(&obstacle).unwrap();
    cluster.operate(&format!("model update {MODEL} --wait")).await.success();
    cluster.await_ready().await;
    cluster.assert_answers_of("llama").await;
}
