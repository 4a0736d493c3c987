//! `coordinator --models-file`.

use std::fs;

use flotilla_tests::{COMPLETIONS, Checkpoint, Cluster, Hub, MODEL, REPOSITORY, Status, assert_names, eventually};
use serde_json::json;

async fn await_models(cluster: &Cluster, names: &[&str]) -> Status {
    let is_reached = |status: &Status| {
        status.models.len() == names.len() && names.iter().all(|name| !status.serving(name).is_empty())
    };
    cluster.await_status(&format!("the models are {names:?}"), is_reached).await
}

#[tokio::test]
async fn the_cluster_follows_the_file_and_leaves_other_models_alone() {
    let (llama, qwen2, folder) = (Checkpoint::of("llama"), Checkpoint::of("qwen2"), tempfile::tempdir().unwrap());
    let file = folder.path().join("models");
    let line = |checkpoint: &Checkpoint, name: &str, alias: &str| {
        format!("'{}' --served-model-name {name} --served-model-name {alias}\n", checkpoint.path().display())
    };
    fs::write(&file, line(&llama, "a", "live") + &line(&qwen2, "b", "trial")).unwrap();
    let mut cluster = Cluster::new().await;
    cluster.add_router("").await;
    let coordinator = cluster.add_coordinator(&format!("--models-file {}", file.display())).await;
    cluster.add_workers(3, "").await;
    cluster.add_model("manual", &llama, "").await;
    await_models(&cluster, &["a", "b", "manual"]).await;
    cluster.for_model("trial").assert_answers_of("qwen2").await;

    fs::write(&file, "a --tp none").unwrap();
    let is_reported = async || cluster.node(&coordinator).log().contains("line 1: invalid value 'none'");
    eventually("the mistake is logged", is_reported).await;
    assert_eq!(cluster.status().await.models.len(), 3);

    fs::write(&file, line(&qwen2, "b", "live")).unwrap();
    await_models(&cluster, &["b", "manual"]).await;
    eventually("the router follows", async || cluster.get("/v1/models/trial").await.status == 404).await;
    cluster.for_model("live").assert_answers_of("qwen2").await;

    // Its successor's file counts only once that leads.
    let empty = folder.path().join("empty");
    fs::write(&empty, "# Nothing\n").unwrap();
    let successor = cluster.add_coordinator(&format!("--models-file {}", empty.display())).await;
    cluster.node(&successor).await_ready().await;
    cluster.for_model("b").assert_answers_of("qwen2").await;
    assert_eq!(cluster.status().await.models.len(), 2);
    cluster.terminate(&coordinator).await;
    await_models(&cluster, &["manual"]).await;
}

#[tokio::test]
async fn a_checkpoint_that_cannot_be_read_fails_alone_and_the_earlier_version_serves() {
    let (hub, folder) = (Hub::start().await, tempfile::tempdir().unwrap());
    let commit = hub.publish("main", &Checkpoint::of("llama"));
    let file = folder.path().join("models");
    let good = format!("{REPOSITORY} --served-model-name {MODEL}");
    fs::write(&file, format!("{good}\n/no/such/folder --served-model-name lost\n")).unwrap();
    let mut cluster = Cluster::new().await;
    cluster.use_hub(&hub, folder.path());
    cluster.add_router("").await;
    cluster.add_coordinator(&format!("--models-file {}", file.display())).await;
    cluster.add_worker("").await;
    let await_state = async |name: &str, state: &str| {
        let has_state = |status: &Status| status.model(name).is_some_and(|model| model.state == state);
        cluster.await_status(&format!("{name} is {state}"), has_state).await
    };
    let before = cluster.await_replicas(1).await.epochs();
    let status = await_state("lost", "failed").await;
    assert_names(status.model("lost").unwrap().error.as_ref().unwrap(), &["/no/such/folder"]);
    cluster.post(COMPLETIONS, json!({"model": "lost", "prompt": "Hi"})).await.assert_error(503, &["/no/such/folder"]);

    fs::write(&file, format!("{good} --revision mistyped")).unwrap();
    assert_names(await_state(MODEL, "failed").await.model(MODEL).unwrap().error.as_ref().unwrap(), &["mistyped"]);
    cluster.assert_answers_of("llama").await;

    hub.publish("main", &Checkpoint::of("qwen2"));
    fs::write(&file, good).unwrap();
    let status = await_state(MODEL, "serving").await;
    assert_eq!((status.model(MODEL).unwrap().commit.as_ref(), status.epochs()), (Some(&commit), before));
}

#[tokio::test]
async fn a_coordinator_does_not_start_with_a_bad_file() {
    let (cluster, folder) = (Cluster::unstarted().await, tempfile::tempdir().unwrap());
    let file = folder.path().join("models");
    let start = async || cluster.operate(&format!("coordinator --models-file {}", file.display())).await.failure();
    assert_names(&start().await, &["cannot read --models-file", file.to_str().unwrap()]);
    fs::write(&file, "org/a\norg/b --pp 0\n").unwrap();
    assert_names(&start().await, &["line 2", "--pp"]);
}
