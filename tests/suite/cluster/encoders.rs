//! Separate encoders, and the cache of what towers have encoded.

use flotilla_tests::{
    CHAT, Case, Checkpoint, Choice, Cluster, MODEL, Reference, Server, Status, TOLERANCE, assert_names, flotilla, run,
    serve,
};
use serde_json::{Value, json};

/// Its later stages read features too.
const FIXTURE: &str = "qwen3_vl";

fn case() -> Case {
    Reference::of(FIXTURE).case("image_exact")
}

/// Nothing of it is in any cache.
fn fresh(salt: &str) -> Value {
    case().chat(json!({"cache_salt": salt}))
}

async fn await_encoders(cluster: &Cluster, count: usize) -> Status {
    let is_staffed = |status: &Status| {
        let encoders = status.replicas.iter().filter(|replica| replica.is_serving()).flat_map(|it| &it.encoders);
        let are_fit: Vec<_> =
            encoders.map(|it| it.state == "serving" && cluster.node(&it.worker).process.is_alive()).collect();
        are_fit == vec![true; count]
    };
    cluster.await_status(&format!("{count} encoders serve"), is_staffed).await
}

#[tokio::test]
async fn encoders_scale_and_fail_without_their_replica_and_a_stream_outlives_both() {
    let mut cluster = Cluster::new().await;
    cluster.add_router("").await;
    let coordinator = cluster.add_coordinator("").await;
    cluster.add_workers(5, "").await;
    cluster.add_model(MODEL, &Checkpoint::of(FIXTURE), "--pp 2 --tp 1 --dp 1 --encoders 1").await;
    let first = await_encoders(&cluster, 1).await;
    cluster.await_ready().await;
    let (stage, encoder) = (&first.only_replica().workers[0], &first.only_replica().encoders[0].worker);
    assert_names(&cluster.operate("status").await.success(), &[&format!("encoder     ─ {encoder}")]);
    cluster.node(encoder).await_ready().await;

    // The encoder dies with a picture in its hands, and a spare takes over.
    cluster.node(encoder).process.signal(libc::SIGSTOP);
    let death = async {
        cluster.node(&coordinator).await_metric("flotilla_media_uploads_total", 1.0).await;
        cluster.node(encoder).process.signal(libc::SIGKILL);
    };
    let (choice, ()) = tokio::join!(cluster.choice(case().chat(json!({"stream": true}))), death);
    case().check(&choice, "on a second encoder");

    for count in [2, 1] {
        cluster.operate(&format!("model update {MODEL} --encoders {count}")).await.success();
        assert_eq!(await_encoders(&cluster, count).await.epochs(), first.epochs());
        cluster.node(&coordinator).await_metric("flotilla_encoders_serving", count as f64).await;
        case().check(&cluster.choice(fresh(&count.to_string())).await, "after scaling");
    }
    assert_eq!(cluster.resumes().await, 0);

    let encoder = cluster.status().await.only_replica().encoders[0].worker.clone();
    cluster.add_worker("").await;
    let request = case().chat(json!({"forced_token_ids": (0..400).collect::<Vec<_>>(), "max_tokens": 400}));
    let undisturbed = cluster.choice(request.clone()).await;
    let mut events = cluster.stream(request).await;
    let mut chunks = vec![events.next().await.unwrap(), events.next().await.unwrap()];
    [stage, &encoder].iter().for_each(|worker| cluster.node(worker).process.signal(libc::SIGKILL));
    chunks.extend(events.rest().await);
    let resumed = Choice::all_in(&chunks).remove(0);
    assert_eq!((cluster.resumes().await, &resumed.ids, resumed.logprobs.len()), (1, &undisturbed.ids, 400));
    let mut pairs = resumed.logprobs.iter().zip(&undisturbed.logprobs);
    assert!(pairs.all(|(one, other)| (one.logprob - other.logprob).abs() <= TOLERANCE));
}

#[tokio::test]
async fn without_a_worker_for_its_encoder_a_model_serves_text_and_says_why_not_pictures() {
    let mut cluster = Cluster::new().await;
    cluster.add_router("--resume-timeout 1s").await;
    cluster.add_coordinator("").await;
    cluster.add_worker("").await;
    cluster.add_model(MODEL, &Checkpoint::of(FIXTURE), "--encoders 1").await;
    let status = cluster.await_replicas(1).await;
    assert_names(status.model(MODEL).unwrap().error.as_ref().unwrap(), &["1 of its encoders has no worker"]);
    let text = Reference::of(FIXTURE).case("chat");
    text.check(&cluster.choice(text.chat(json!({}))).await, "without an encoder");
    cluster.post(CHAT, fresh("early")).await.assert_error(503, &["no encoder", "add workers"]);

    cluster.add_worker("").await;
    assert_eq!(await_encoders(&cluster, 1).await.epochs(), status.epochs());
    case().check(&cluster.choice(fresh("early")).await, "once it has one");
}

#[tokio::test]
async fn serve_restarts_its_encoder_and_leaves_the_replica_alone() {
    let server = Server::of(FIXTURE, "--encoders 1").await;
    assert_eq!(server.workers.len(), 2);
    server.workers[1].signal(libc::SIGKILL);
    case().check(&server.choice(fresh("after")).await, "on a restarted encoder");
    assert_eq!((server.shard_loads(), server.log().matches("loaded the vision tower").count()), (1, 2));
    assert_eq!(server.metric("flotilla_epochs_total").await, 1.0);
    server.await_metric("flotilla_tower_seconds_count", 1.0).await;
}

#[tokio::test]
async fn a_picture_is_uploaded_and_encoded_only_where_no_cache_has_it() {
    // The first has only the cache of features, the second only the prefix cache, and the third neither.
    let neither = "--media-cache-memory 0 --no-enable-prefix-caching";
    for (flags, uploads) in [("--no-enable-prefix-caching", 1.0), ("--media-cache-memory 0", 1.0), (neither, 2.0)] {
        let server = Server::of(FIXTURE, flags).await;
        let mut request = case().chat(json!({}));
        let text = json!({"type": "text", "text": "Take your time over it, and then say what is in it."});
        request["messages"].as_array_mut().unwrap().last_mut().unwrap()["content"].as_array_mut().unwrap().push(text);
        assert_eq!(server.choice(request.clone()).await.ids, server.choice(request).await.ids, "{flags}");
        assert_eq!(server.metric("flotilla_media_uploads_total").await, uploads, "{flags}");
        server.await_metric("flotilla_tower_seconds_count", uploads).await;
        assert_eq!(server.metric("flotilla_media_cache_bytes").await == 0.0, flags.contains("memory 0"), "{flags}");
    }
}

#[tokio::test]
async fn language_only_needs_no_tower_and_refuses_pictures() {
    let checkpoint = Checkpoint::of(FIXTURE);
    checkpoint.edit_tensors(|tensors| tensors.retain(|name, _| !name.contains("visual")));
    let server = Server::start(&checkpoint, "--language-only").await;
    let text = Reference::of(FIXTURE).case("chat");
    text.check(&server.choice(text.chat(json!({}))).await, "without its tower");
    server.post(CHAT, case().chat(json!({}))).await.assert_error(400, &["--language-only"]);
    let refusal = Server::refusal(&mut serve(checkpoint.path(), "--language-only --encoders 1")).await;
    assert_names(&refusal, &["--encoders 1", "--language-only"]);
}

#[tokio::test]
async fn plan_shows_each_replicas_encoders() {
    let checkpoint = Checkpoint::of(FIXTURE);
    let plan =
        async |flags: &str| run(flotilla(&format!("plan --encoders 2 {flags}")).arg(checkpoint.path()), "").await;
    let report: Value = serde_json::from_str(&plan("--json --workers 7x80GiB").await.success()).unwrap();
    let encoders = report["replicas"].as_array().unwrap().iter().map(|it| it["encoders"].as_array().unwrap().len());
    assert_eq!((encoders.collect::<Vec<_>>(), &report["idle_workers"]), (vec![2, 2], &json!(1)));
    assert_names(&plan("--workers 3x80GiB").await.success(), &["on 3 of 3 workers", "encoders", "host1-2 host1-1"]);
    assert_names(&plan("--workers 2x80GiB").await.failure(), &["1 of its encoders has no worker"]);
}
