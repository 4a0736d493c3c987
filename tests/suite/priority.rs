//! Priorities and deadlines.

use flotilla_proto::v1;
use flotilla_tests::{COMPLETIONS, Checkpoint, Reply, Server, assert_names};
use serde_json::json;
use tokio::task::JoinSet;
use tonic::Code;

#[tokio::test]
async fn the_queue_is_served_by_priority_and_left_at_a_deadline() {
    let server = Server::start(&Checkpoint::with_long_context(), "--max-num-seqs 1").await;
    let running = server.endless_stream().await;
    let mut queued = JoinSet::new();
    for (place, priority) in [5, 0, -3, 0].into_iter().enumerate() {
        let request = json!({"prompt": "Hi", "priority": priority, "max_tokens": 100, "ignore_eos": true});
        let reply = Reply::to(server.request_with(COMPLETIONS, request));
        queued.spawn(async move { (place, reply.await.status) });
        server.await_metric("flotilla_requests_waiting", place as f64 + 1.0).await;
    }

    let late = server.post(COMPLETIONS, json!({"prompt": "Hi", "deadline_ms": 50, "priority": -9})).await;
    late.assert_error(504, &["deadline_ms", "50ms"]);
    let options = Some(v1::GenerationOptions { deadline_ms: Some(50), ..Default::default() });
    let prompts = vec![v1::Prompt { kind: Some(v1::prompt::Kind::Text("Hi".into())) }];
    let request = v1::CompleteRequest { prompts, options, ..Default::default() };
    assert_eq!(crate::grpc::connect(&server).await.complete(request).await.unwrap_err().code(), Code::DeadlineExceeded);

    drop(running);
    assert_eq!(queued.join_all().await, [2, 1, 3, 0].map(|place| (place, 200)));

    let endless = json!({"prompt": "Hi", "max_tokens": 120_000, "ignore_eos": true, "deadline_ms": 2000});
    assert_names(&server.stream(endless).await.error().await.unwrap(), &["deadline_ms"]);
    server.await_idle().await;
    server.post(COMPLETIONS, json!({"prompt": "Hi", "deadline_ms": 100_000})).await.ok();
}
