use std::time::Instant;

use flotilla_cluster::{ModelOptions, ReplicaRecord};
use flotilla_proto::v1::{self, inference_client::InferenceClient};
use futures::future::join_all;
use tokio::{io::copy_bidirectional, net::TcpStream, task::JoinSet, time::sleep};
use tonic::Status;

use super::{
    failures::STREAMED,
    scripted::{Cue, update},
    *,
};

fn lost_after(updates: usize) -> Cue {
    Cue::Break(updates, Status::unavailable("a worker died"))
}

fn one_token_then_silence() -> Cue {
    Cue::Send(vec![Ok(update(&[97], None))])
}

async fn impatient() -> Stage {
    Stage::with(checkpoint(), Limits { resume_timeout: Duration::from_millis(400), ..Limits::default() }).await
}

fn without_identity(mut body: Value) -> Value {
    (body["id"], body["created"]) = (Value::Null, Value::Null);
    body
}

#[tokio::test]
async fn an_answer_is_the_same_wherever_it_is_cut() {
    // The cuts fall within the prompt's scores, a character, a near miss of the stop string, and the stop string.
    let body = json!({"prompt": "abc", "forced_token_ids": ids("€EN.END!"), "stop": "END", "echo": true, "logprobs": 2,
        "prompt_logprobs": 1, "return_token_ids": true, "stream_options": {"include_usage": true}});
    let mut unstreamed = body.clone();
    unstreamed["stream_options"].take();
    let cut = async |updates| {
        let stage = Stage::new().await;
        let whole = async || without_identity(stage.post(COMPLETE, unstreamed.clone()).await);
        let chunks = async || stage.stream(COMPLETE, body.clone()).await.into_iter().map(without_identity);
        let expected = (whole().await, chunks().await.collect::<Vec<_>>());
        assert_eq!(expected.0["choices"][0]["text"], "abc€EN.");
        stage.coordinator.cue(lost_after(updates));
        assert_eq!(whole().await, expected.0, "after {updates} updates");
        stage.coordinator.cue(lost_after(updates));
        assert_eq!(chunks().await.collect::<Vec<_>>(), expected.1, "after {updates} updates");
        assert_eq!(stage.metric("resumes_total").await, 2);

        let [.., first, second] = &stage.coordinator.calls()[..] else { panic!("too few calls") };
        assert_eq!(second.generated, ids("€EN.END")[..updates.saturating_sub(4)]);
        let (before, after) = (first.sampling.as_ref().unwrap(), second.sampling.as_ref().unwrap());
        assert_eq!((first.resumed, second.resumed, after.seed), (false, true, before.seed));
        assert_eq!(after.prompt_logprobs.is_some(), second.generated.is_empty());
    };
    join_all((1..13).map(cut)).await;
}

#[tokio::test]
async fn each_choice_of_a_grpc_stream_resumes_by_itself() {
    let stage = Stage::new().await;
    [2, 4, 3].into_iter().for_each(|updates| stage.coordinator.cue(lost_after(updates)));
    let options = v1::GenerationOptions { n: Some(2), max_tokens: Some(6), ..v1::GenerationOptions::default() };
    let prompts = vec![v1::Prompt { kind: Some(v1::prompt::Kind::Text("a".into())) }];
    let mut client = InferenceClient::connect(format!("http://{}", stage.grpc)).await.unwrap();
    let request = v1::CompleteRequest { prompts, options: Some(options), ..v1::CompleteRequest::default() };
    let mut replies = client.complete_stream(request).await.unwrap().into_inner();
    let (mut texts, mut usage) = ([String::new(), String::new()], None);
    while let Some(reply) = replies.message().await.unwrap() {
        reply.choices.iter().for_each(|choice| texts[choice.index as usize].push_str(&choice.text));
        usage = reply.usage;
    }
    assert_eq!((texts, usage.unwrap().completion_tokens), (["xxxxxx".to_owned(), "xxxxxx".to_owned()], 12));
    assert_eq!(stage.metric("resumes_total").await, 3);
}

#[tokio::test]
async fn a_replica_that_failed_is_avoided_while_it_is_still_reported_well() {
    let stage = Stage::new().await;
    let busy = ReplicaPulse { sequences: 100, context_length: 32, ..replica_of("b", &stage.spec) };
    stage.coordinator.report([stage.replica.clone(), busy]);
    eventually(async || stage.get("/v1/models").await.text().await.unwrap().contains(":32")).await;
    stage.coordinator.cue(lost_after(2));
    assert_eq!(stage.call_for(COMPLETE, json!({"prompt": "a"})).await.replica, "b");
    assert_eq!(stage.coordinator.calls().len(), 2);
    eventually(async || stage.call_for(COMPLETE, json!({"prompt": "a"})).await.replica == "a").await;
}

#[tokio::test]
async fn strikes_travel_with_the_request_and_a_resume_is_never_refused() {
    let stage = Stage::new().await;
    let struck = || Cue::Break(2, Status::aborted("a worker panicked"));
    for cue in [struck(), lost_after(1), Cue::Refuse(Status::resource_exhausted("full")), struck()] {
        stage.coordinator.cue(cue);
    }
    stage.post(COMPLETE, json!({"prompt": "a"})).await;
    assert_eq!(stage.coordinator.calls().iter().map(|call| call.strikes).collect::<Vec<_>>(), [0, 1, 1, 2]);
}

#[tokio::test]
async fn a_resume_that_finds_no_room_for_its_adapter_goes_on_looking_and_holds_nobody_up() {
    let refusal = || Cue::Refuse(Status::resource_exhausted("no room for `sql`"));
    let stage = Stage::new().await;
    let others = ["b", "c", "d", "e", "f"].map(|id| ReplicaPulse { context_length: 32, ..replica_of(id, &stage.spec) });
    stage.coordinator.report(others);
    eventually(async || stage.get("/v1/models").await.text().await.unwrap().contains(":32")).await;
    stage.coordinator.cue(lost_after(2));
    (0..7).for_each(|_| stage.coordinator.cue(refusal()));
    assert_eq!(stage.post(COMPLETE, json!({"prompt": "a", "max_tokens": 4})).await["choices"][0]["text"], "xxxx");
    assert_eq!(stage.metric("resumes_total").await, 1);

    let stage = Stage::with(checkpoint(), Limits { resume_timeout: Duration::from_secs(1), ..Limits::default() }).await;
    stage.coordinator.cue(lost_after(1));
    (0..100).for_each(|_| stage.coordinator.cue(refusal()));
    let error = error_of(stage.send(COMPLETE, json!({"prompt": "a"}).to_string()).await, 503).await;
    assert_eq!(error["message"], "no room for `sql`. The request waited 1s (--resume-timeout)");
    assert_eq!(stage.get("/ready").await.status(), 200, "the replica is still good for other requests");
}

#[tokio::test]
async fn a_stream_leaves_a_silent_coordinator_within_three_seconds_but_not_a_slow_one() {
    let stage = Stage::new().await;
    stage.coordinator.cue(one_token_then_silence());
    let (answer, silent_since) = tokio::join!(stage.post(COMPLETE, json!({"prompt": "a", "max_tokens": 3})), async {
        stage.await_metric("completion_tokens_total", 1).await;
        add_coordinator(&stage.cluster, &replica_of("b", &stage.spec)).await;
        // The router is held up for longer than its patience, together with everything else on this thread.
        std::thread::sleep(Duration::from_secs(3));
        sleep(Duration::from_secs(3)).await;
        assert_eq!(stage.metric("resumes_total").await, 0);
        stage.coordinator.fall_silent();
        Instant::now()
    });
    assert_eq!(answer["choices"][0]["text"], "axx");
    assert!(silent_since.elapsed() < Duration::from_secs(5), "{:?}", silent_since.elapsed());
    eventually(async || stage.coordinator.open_streams() == 0).await;
}

#[tokio::test]
async fn a_stream_survives_its_connection_and_follows_its_replica_to_another_coordinator() {
    let stage = Stage::new().await;
    stage.go_down().await;
    let (doomed, port) = (Scripted::default(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let (behind, relay) = (port.local_addr().unwrap(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    doomed.report([stage.formed_again(1)]);
    doomed.cue(one_token_then_silence());
    tokio::spawn(rpc::serve_coordinator(port, doomed));
    register(&stage.cluster, relay.local_addr().unwrap()).await;
    let relay = tokio::spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((mut near, _)) = relay.accept().await {
            connections
                .spawn(async move { copy_bidirectional(&mut near, &mut TcpStream::connect(behind).await?).await });
        }
    });
    let (answer, ()) = tokio::join!(stage.post(COMPLETE, json!({"prompt": "a", "max_tokens": 3})), async {
        stage.await_metric("completion_tokens_total", 1).await;
        relay.abort();
        stage.await_metric("held_sequences", 1).await;
        stage.coordinator.report([stage.formed_again(2)]);
    });
    assert_eq!(answer["choices"][0]["text"], "axx");
}

#[tokio::test]
async fn resumes_are_paced_and_go_before_new_work() {
    let stage = Stage::new().await;
    stage.go_down().await;
    let first = add_coordinator(&stage.cluster, &replica_of("b", &stage.spec)).await;
    for _ in 0..300 {
        first.cue(one_token_then_silence());
        stage.coordinator.cue(Cue::Send(vec![Ok(update(&[], None))]));
    }
    let old_work = stage.send(COMPLETE, json!({"prompt": ["a", "b", "c"], "n": 100, "stream": true}).to_string()).await;
    stage.await_metric("completion_tokens_total", 300).await;
    first.fall_silent();
    stage.await_metric("held_sequences", 300).await;
    let (answer, ()) = tokio::join!(stage.post(COMPLETE, json!({"prompt": "a", "max_tokens": 1})), async {
        stage.await_metric("held_sequences", 301).await;
        stage.coordinator.report([stage.formed_again(1)]);
        stage.await_metric("resumes_total", 256).await;
        sleep(Duration::from_millis(200)).await;
        assert_eq!((stage.coordinator.calls().len(), stage.metric("held_sequences").await), (256, 45));
        assert!(stage.coordinator.calls().iter().all(|call| call.resumed));
        stage.coordinator.forget_cues();
        drop(old_work);
    });
    assert_eq!(answer["choices"][0]["text"], "x");
    stage.await_metric("sequences", 0).await;
}

#[tokio::test]
async fn new_requests_are_held_with_keep_alives_up_to_a_bound() {
    let stage = Stage::new().await;
    let options = ModelOptions { max_num_seqs: 1, max_waiting_requests: 1, ..ModelOptions::default() };
    stage.cluster.put(&ModelSpec { options, ..stage.spec.clone() }).await.unwrap();
    stage.go_down().await;
    error_of(stage.send(COMPLETE, r#"{"prompt": "a", "n": 0}"#).await, 400).await;
    let (mut streamed, leaver) = tokio::join!(stage.send(COMPLETE, STREAMED), stage.send(COMPLETE, STREAMED));
    assert_eq!(streamed.chunk().await.unwrap().unwrap(), ": keep-alive\n\n");
    let refused = stage.send(COMPLETE, STREAMED).await;
    assert_eq!(refused.headers()["retry-after"], "1");
    error_of(refused, 429).await;
    drop(leaver);
    stage.await_metric("held_sequences", 1).await;
    stage.coordinator.report([stage.formed_again(1)]);
    assert!(streamed.text().await.unwrap().contains(r#""finish_reason":"length""#));
    assert_eq!((stage.coordinator.calls().len(), stage.metric("resumes_total").await), (1, 0));
}

#[tokio::test]
async fn past_the_deadline_a_request_fails_with_the_cause() {
    let stage = impatient().await;
    stage.coordinator.cue(one_token_then_silence());
    let failure = json!({"kind": "lost", "suspects": [], "cause": "it died", "streak": 1, "epoch": {"revision": 1, "attempt": 0}});
    let failure = Some(serde_json::from_value(failure).unwrap());
    let (model, source) = (MODEL.into(), stage.spec.source.clone());
    stage.cluster.put(&ReplicaRecord { id: "a".into(), model, source, failure, ..Default::default() }).await.unwrap();
    let (chunks, ()) = tokio::join!(stage.stream(COMPLETE, json!({"prompt": "a"})), async {
        stage.await_metric("completion_tokens_total", 1).await;
        stage.coordinator.fall_silent();
    });
    let started = Instant::now();
    for error in [&chunks[1]["error"], &error_of(stage.send(COMPLETE, STREAMED).await, 503).await] {
        let message = error["message"].as_str().unwrap();
        assert!(message.contains("it died") && message.contains("--resume-timeout"), "{message}");
    }
    assert!(started.elapsed() >= Duration::from_millis(400));
}

#[tokio::test]
async fn losses_without_a_token_come_to_an_end_and_losses_with_one_do_not() {
    let stage = Stage::with(checkpoint(), Limits { resume_timeout: Duration::from_secs(2), ..Limits::default() }).await;
    (0..10).for_each(|_| stage.coordinator.cue(lost_after(2)));
    assert_eq!(stage.post(COMPLETE, json!({"prompt": "a"})).await["usage"]["completion_tokens"], 16);
    (0..100).for_each(|_| stage.coordinator.cue(lost_after(1)));
    let error = error_of(stage.send(COMPLETE, STREAMED).await, 503).await;
    assert!(error["message"].as_str().unwrap().contains("times in a row"), "{error}");
    assert!(stage.coordinator.calls().len() < 25);
}

#[tokio::test]
async fn an_answer_ends_at_the_context_of_a_replica_that_formed_again_smaller() {
    let stage = Stage::new().await;
    for context_length in [10, 2] {
        stage.go_down().await;
        let body = json!({"prompt": "abc", "max_tokens": 40}).to_string();
        let (response, ()) = tokio::join!(stage.send(COMPLETE, body), async {
            stage.await_metric("held_sequences", 1).await;
            stage.coordinator.report([ReplicaPulse { context_length, ..stage.formed_again(1) }]);
        });
        if context_length == 2 {
            assert_eq!(error_of(response, 400).await["code"], "context_length_exceeded");
        } else {
            assert_eq!(response.json::<Value>().await.unwrap()["usage"]["total_tokens"], 10);
        }
    }
}
