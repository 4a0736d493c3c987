//! Several models in one cluster, added, changed and removed while it serves.

use flotilla_tests::{COMPLETIONS, Checkpoint, Cluster, MODEL, Status, assert_names, eventually, under_load};
use serde_json::{Value, json};

async fn await_counts(cluster: &Cluster, counts: &[(&str, usize)]) -> Status {
    let total: usize = counts.iter().map(|(_, count)| count).sum();
    let is_reached = |status: &Status| {
        status.replicas.len() == total && counts.iter().all(|&(model, count)| status.serving(model).len() == count)
    };
    cluster.await_status(&format!("the replicas are {counts:?}"), is_reached).await
}

async fn listed(cluster: &Cluster) -> Vec<Value> {
    cluster.get("/v1/models").await.ok()["data"].as_array().unwrap().clone()
}

#[tokio::test]
async fn a_second_model_is_added_changed_and_removed() {
    let mut cluster = Cluster::of(3, "").await;
    await_counts(&cluster, &[(MODEL, 3)]).await;

    under_load(cluster.api(), async {
        cluster.add_model("second", &Checkpoint::of("qwen2"), "--max-replicas 1").await;
        await_counts(&cluster, &[(MODEL, 2), ("second", 1)]).await;
        cluster.for_model("second").assert_answers_of("qwen2").await;
        assert_names(&cluster.operate("model list").await.success(), &[MODEL, "second"]);

        cluster.operate("model update second --min-replicas 2 --max-replicas 2 --max-model-len 1000").await.success();
        await_counts(&cluster, &[(MODEL, 1), ("second", 2)]).await;
        let is_changed = |model: &Value| model["id"] == "second" && model["max_model_len"] == 1000;
        eventually("the context is shorter", async || listed(&cluster).await.iter().any(is_changed)).await;
        cluster.for_model("second").assert_answers_of("qwen2").await;

        cluster.operate("model remove second").await.success();
        assert!(await_counts(&cluster, &[(MODEL, 3)]).await.model("second").is_none());
        eventually("it is no longer listed", async || listed(&cluster).await.len() == 1).await;
        cluster.post(COMPLETIONS, json!({"model": "second", "prompt": "Hi"})).await.assert_error(404, &["second"]);
    })
    .await;
}

#[tokio::test]
async fn a_new_model_never_takes_the_last_replica_of_another() {
    let mut cluster = Cluster::of(1, "").await;
    let before = cluster.await_replicas(1).await;

    let (crowded, resumes) = under_load(cluster.api(), async {
        cluster.add_model("another", &Checkpoint::of("qwen2"), "").await;
        cluster.await_status("it says why it waits", |status| status.model("another").unwrap().error.is_some()).await
    })
    .await;
    assert_eq!((resumes, crowded.epochs()), (0, before.epochs()));

    cluster.add_worker("").await;
    await_counts(&cluster, &[(MODEL, 1), ("another", 1)]).await;
    cluster.for_model("another").assert_answers_of("qwen2").await;
}

#[tokio::test]
async fn a_model_stays_in_its_pool() {
    let mut cluster = Cluster::of(2, "--max-replicas 1").await;
    cluster.add_model("pooled", &Checkpoint::of("qwen3"), "--pool big").await;
    let waiting =
        cluster.await_status("it says why it waits", |status| status.model("pooled").unwrap().error.is_some());
    assert_names(waiting.await.model("pooled").unwrap().error.as_ref().unwrap(), &["big"]);

    let worker = cluster.add_worker("--pool big").await;
    assert_eq!(await_counts(&cluster, &[(MODEL, 1), ("pooled", 1)]).await.serving("pooled")[0].workers, [worker]);
    cluster.for_model("pooled").assert_answers_of("qwen3").await;
    cluster.assert_answers_of("llama").await;
}

#[tokio::test]
async fn a_model_that_cannot_load_fails_with_the_cause_and_disturbs_no_other() {
    let mut cluster = Cluster::of(2, "--max-replicas 1").await;
    let before = cluster.await_replicas(1).await;
    let (broken, tensor) = (Checkpoint::of("llama"), "model.layers.3.mlp.up_proj.weight");
    broken.edit_tensors(|tensors| drop(tensors.remove(tensor)));

    cluster.add_model("broken", &broken, "").await;
    let status = cluster.await_status("it fails", |status| status.model("broken").unwrap().state == "failed").await;
    assert_names(status.model("broken").unwrap().error.as_ref().unwrap(), &[tensor]);
    assert!(status.epochs().contains(&before.epochs()[0]));
    cluster.assert_answers_of("llama").await;
    let request = json!({"model": "broken", "prompt": "Hi"});
    cluster.post(COMPLETIONS, request).await.assert_error(503, &[tensor]);
}

#[tokio::test]
async fn orders_that_cannot_be_carried_out_are_refused() {
    let mut cluster = Cluster::new().await;
    let checkpoint = Checkpoint::of("llama");
    cluster.add_model(MODEL, &checkpoint, "").await;

    for (options, causes) in [
        (&*format!("--served-model-name {MODEL} --pp 2"), &[MODEL][..]),
        ("--pp 5", &["5", "4"]),
        ("--min-replicas 3 --max-replicas 2", &["3", "2"]),
    ] {
        let mut command = cluster.command(&format!("model add {options}"));
        assert_names(&flotilla_tests::run(command.arg(checkpoint.path()), "").await.failure(), causes);
    }
    assert_names(&cluster.operate(&format!("model update {MODEL} --max-model-len 5000")).await.failure(), &["5000"]);
    for order in ["model update absent --pp 2", "model remove absent"] {
        assert_names(&cluster.operate(order).await.failure(), &["absent"]);
    }
    assert_eq!(cluster.status().await.models.len(), 1);
}
