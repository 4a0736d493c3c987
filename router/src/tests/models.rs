use flotilla_cluster::{ModelState, ModelStatus};
use tonic::Status;

use super::{failures::STREAMED, scripted::Cue, *};

/// Its template renders every chat as `new`.
fn second_version() -> TempDir {
    let folder = checkpoint();
    fs::write(folder.path().join("chat_template.jinja"), "new").unwrap();
    folder
}

fn chat() -> Value {
    json!({"model": MODEL, "messages": user("hi"), "max_tokens": 4})
}

#[tokio::test]
async fn models_come_and_go_and_a_broken_one_harms_no_other() {
    let (stage, folder) = (Stage::new().await, checkpoint());
    let (other, request) = (spec_of("other", &folder), json!({"model": "other", "prompt": "a"}).to_string());
    let status = async || stage.send(COMPLETE, request.clone()).await.status();
    assert_eq!(status().await, 404);
    fs::write(folder.path().join("tokenizer.json"), "{}").unwrap();
    stage.coordinator.report([stage.replica.clone(), replica_of("b", &other)]);
    stage.cluster.put(&other).await.unwrap();
    eventually(async || status().await != 404).await;
    let error = error_of(stage.send(COMPLETE, request.clone()).await, 503).await;
    assert!(error["message"].as_str().unwrap().contains("tokenizer.json"), "{error}");
    assert_eq!(stage.call_for(CHAT, chat()).await.replica, "a");
    assert_eq!(stage.get("/ready").await.status(), 200);

    fs::write(folder.path().join("tokenizer.json"), samples::byte_level_json().to_string()).unwrap();
    eventually(async || status().await == 200).await;
    assert_eq!(stage.coordinator.calls().pop().unwrap().replica, "b");

    stage.go_down().await;
    let (held, ()) = tokio::join!(stage.send(CHAT, chat().to_string()), async {
        stage.await_metric("held_sequences", 1).await;
        stage.cluster.delete::<ModelSpec>(MODEL).await.unwrap();
    });
    error_of(held, 404).await;
    assert!(!stage.get("/metrics").await.text().await.unwrap().contains(MODEL));
}

#[tokio::test]
async fn in_a_rollout_each_version_has_its_own_template_and_keeps_its_own_streams() {
    let (stage, folder) = (Stage::new().await, second_version());
    let (new, old_prompt) = (spec_of(MODEL, &folder), stage.call_for(CHAT, chat()).await.prompt);
    stage.cluster.put(&new).await.unwrap();
    assert_eq!(stage.call_for(CHAT, chat()).await.prompt, old_prompt);
    let goes_to =
        async |replica: &str| eventually(async || stage.call_for(CHAT, chat()).await.replica == replica).await;
    stage.coordinator.report([stage.replica.clone(), replica_of("b", &new)]);
    goes_to("b").await;
    stage.coordinator.report([stage.replica.clone(), ReplicaPulse { sequences: 50, ..replica_of("b", &new) }]);
    goes_to("a").await;
    stage.coordinator.cue(Cue::Break(10, Status::unavailable("lost")));
    let resumed = stage.call_for(CHAT, merged(chat(), json!({"max_tokens": 20}))).await;
    assert!(resumed.resumed && resumed.replica == "a");
    for call in stage.coordinator.calls() {
        assert_eq!(call.prompt, if call.replica == "a" { old_prompt.clone() } else { ids("new") });
    }

    (0..100).for_each(|_| stage.coordinator.cue(Cue::Break(1, Status::unavailable("lost"))));
    let (stranded, ()) = tokio::join!(stage.send(CHAT, chat().to_string()), async {
        stage.await_metric("held_sequences", 1).await;
        stage.coordinator.report([replica_of("b", &new)]);
    });
    assert!(error_of(stranded, 503).await["message"].as_str().unwrap().contains("no longer runs"));
}

#[tokio::test]
async fn a_request_held_across_a_rollout_is_tokenised_again() {
    let (stage, folder) = (Stage::new().await, second_version());
    let new = spec_of(MODEL, &folder);
    stage.go_down().await;
    let (call, ()) = tokio::join!(stage.call_for(CHAT, chat()), async {
        stage.await_metric("held_sequences", 1).await;
        stage.cluster.put(&new).await.unwrap();
        stage.coordinator.report([replica_of("b", &new)]);
    });
    assert_eq!(call.prompt, ids("new"));
}

#[tokio::test]
async fn a_model_that_the_cluster_has_given_up_on_fails_at_once_with_the_cause() {
    let stage = Stage::new().await;
    stage.go_down().await;
    let (held, ()) = tokio::join!(stage.send(COMPLETE, STREAMED), async {
        stage.await_metric("held_sequences", 1).await;
        let (name, error) = (MODEL.into(), Some("the disk is full".into()));
        stage.cluster.put(&ModelStatus { name, state: ModelState::Failed, error, ..Default::default() }).await.unwrap();
    });
    assert!(error_of(held, 503).await["message"].as_str().unwrap().contains("the disk is full"));
}

#[tokio::test]
async fn a_coordinator_whose_record_is_gone_keeps_serving() {
    let stage = Stage::new().await;
    for id in stage.cluster.snapshot().await.unwrap().coordinators.keys() {
        stage.cluster.delete::<CoordinatorRecord>(id).await.unwrap();
    }
    stage.cluster.put(&ModelSpec { aliases: vec!["alias".into()], ..stage.spec.clone() }).await.unwrap();
    eventually(async || stage.get("/v1/models/alias").await.status() == 200).await;
    stage.post(COMPLETE, json!({"prompt": "a"})).await;
}
