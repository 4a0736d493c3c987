//! Adapters that come, change and go while a cluster serves.

use flotilla_tests::{COMPLETIONS, Checkpoint, Cluster, Hub, MODEL, REPOSITORY, Reference};
use flotilla_tests::{assert_names, eventually, run};
use serde_json::{Value, json};

use super::{CONFIG, TUNED, assert_answers, idle, named, tuned};

async fn add(cluster: &Cluster, name: &str, adapter: &Checkpoint, flags: &str) -> flotilla_tests::Finished {
    run(cluster.command(&format!("adapter add {flags}")).arg(named(name, adapter)), "").await
}

async fn await_listed(cluster: &Cluster, name: &str, is_listed: bool) {
    let path = format!("/v1/models/{name}");
    eventually("the router follows", async || (cluster.get(&path).await.status == 200) == is_listed).await;
}

#[tokio::test]
async fn adapters_are_added_replaced_and_removed_without_forming_again() {
    let (hub, cache, adapter) = (Hub::start().await, tempfile::tempdir().unwrap(), tuned());
    let commit = hub.publish("v1", &adapter);
    let mut cluster = Cluster::new().await;
    cluster.use_hub(&hub, cache.path());
    cluster.populate(2, "--pp 2 --enable-lora").await;
    let before = cluster.await_replicas(1).await;

    add(&cluster, "mine", &adapter, "").await.success();
    cluster.operate(&format!("adapter add theirs={REPOSITORY}@v1")).await.success();
    assert_names(&add(&cluster, "mine", &adapter, "").await.failure(), &["mine", "--replace"]);
    assert_names(&add(&cluster, MODEL, &adapter, "").await.failure(), &["taken"]);
    assert_names(&cluster.operate("model remove mine").await.failure(), &["no model"]);
    let listed: Value = serde_json::from_str(&cluster.operate("adapter list --json").await.success()).unwrap();
    assert_eq!((&listed["adapters"][0]["rank"], &listed["adapters"][1]["commit"]), (&json!(8), &json!(commit)));
    assert_names(&cluster.operate("adapter list").await.success(), &["mine", "theirs", REPOSITORY]);
    // A worker downloads what it lacks.
    std::fs::remove_dir_all(cache.path()).unwrap();
    await_listed(&cluster, "theirs", true).await;
    assert_answers(&cluster, &[("theirs", TUNED)]).await;
    assert_answers(&cluster, &[("mine", TUNED), (MODEL, "llama")]).await;

    // The same name and folder, with other content. Routers learn of changes in order.
    adapter.set(CONFIG, json!({"lora_alpha": 0}));
    add(&cluster, "mine", &adapter, "--replace").await.success();
    cluster.operate("adapter remove theirs").await.success();
    await_listed(&cluster, "theirs", false).await;
    assert_answers(&cluster, &[("mine", "llama")]).await;
    assert_names(&cluster.operate("adapter remove theirs").await.failure(), &["no adapter", "mine"]);

    // Files that change behind the cluster's back fail their own requests, until they are right again.
    adapter.set(CONFIG, json!({"lora_alpha": 16.0}));
    add(&cluster, "changed", &adapter, "").await.success();
    adapter.set(CONFIG, json!({"lora_alpha": 3}));
    await_listed(&cluster, "changed", true).await;
    let reply = cluster.post(COMPLETIONS, json!({"model": "changed", "prompt": "Hi"})).await;
    reply.assert_error(503, &["`changed` cannot be loaded", "not those that were added"]);
    adapter.set(CONFIG, json!({"lora_alpha": 16.0}));
    assert_answers(&cluster, &[("changed", TUNED), (MODEL, "llama")]).await;
    assert_eq!(cluster.status().await.epochs(), before.epochs());
}

#[tokio::test]
async fn an_answer_resumes_with_the_adapter_that_it_began_with() {
    let (mut cluster, adapter, other) = (Cluster::of(2, "--pp 2 --enable-lora").await, tuned(), idle());
    let victim = cluster.await_replicas(1).await.only_replica().workers[1].clone();
    add(&cluster, "mine", &adapter, "").await.success();
    await_listed(&cluster, "mine", true).await;
    let (case, mine) = (&Reference::of(TUNED).cases[1], cluster.for_model("mine"));

    // No token can come before the worker has been replaced, and the adapter too.
    cluster.node(&victim).process.signal(libc::SIGSTOP);
    let events = mine.stream(case.completion(json!({"stream": true}))).await;
    add(&cluster, "mine", &other, "--replace").await.success();
    add(&cluster, "later", &other, "").await.success();
    await_listed(&cluster, "later", true).await;
    cluster.node(&victim).process.signal(libc::SIGKILL);
    cluster.add_worker("").await;
    let events = events.rest().await;
    let ids = events.iter().filter_map(|event| event["choices"][0]["token_ids"].as_array()).flatten();
    assert_eq!(json!(ids.collect::<Vec<_>>()), json!(case.greedy_ids()));
    assert_answers(&cluster, &[("mine", "llama")]).await;
}
