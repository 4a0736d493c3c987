//! Each request logs one usage record, however it ends.

use flotilla_tests::{CHAT, COMPLETIONS, Checkpoint, MODEL, Reply, Server, eventually, merged, serve};
use serde_json::{Value, json};

use super::complete_over_grpc;

const KEY: &str = "sk-a-key-that-no-log-may-show";
const PRIVATE: &str = "xyzzy";

/// Every line must be JSON.
fn usage_records(server: &Server) -> Vec<Value> {
    let log = server.log();
    let whole_lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    let lines = whole_lines.map(|line| serde_json::from_str::<Value>(line).unwrap_or_else(|_| panic!("{line}")));
    lines.filter(|line| line["message"] == "usage").collect()
}

async fn await_records(server: &Server, count: usize) -> Vec<Value> {
    eventually(&format!("{count} usage records"), async || usage_records(server).len() >= count).await;
    usage_records(server)
}

#[track_caller]
fn assert_has(record: &Value, fields: Value) {
    assert_eq!(*record, merged(record.clone(), fields));
}

#[tokio::test]
async fn a_record_has_the_usage_that_the_client_saw_and_none_of_its_secrets() {
    let (checkpoint, keys) = (Checkpoint::of("qwen2"), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&keys, format!("team-a: {KEY}\n")).unwrap();
    let mut command = serve(checkpoint.path(), "--log-format json --log-level trace");
    let server = Server::launch(command.arg("--api-keys-file").arg(keys.path())).await;
    let send = async |id: &str, body| {
        Reply::to(server.request_with(CHAT, body).bearer_auth(KEY).header("x-request-id", id)).await
    };
    let chat = json!({"messages": [{"role": "user", "content": PRIVATE.repeat(10)}], "max_tokens": 7, "n": 2, "ignore_eos": true});

    for (turn, id) in ["first", "from-the-cache"].into_iter().enumerate() {
        let reply = send(id, chat.clone()).await;
        let (answer, record) = (reply.ok(), await_records(&server, turn + 1).await.remove(turn));
        assert_eq!(reply.headers["x-request-id"], id);
        let (usage, cached) = (&answer["usage"], &answer["usage"]["prompt_tokens_details"]["cached_tokens"]);
        assert_has(
            &record,
            json!({"request_id": id, "response_id": answer["id"], "key_name": "team-a", "model": MODEL}),
        );
        assert_has(
            &record,
            json!({"prompt_tokens": usage["prompt_tokens"], "cached_tokens": cached, "output_tokens": 14}),
        );
        assert_has(&record, json!({"outcome": "completed", "protocol": "http"}));
        assert_eq!(cached.as_u64() > Some(0), turn == 1);
    }

    let refused = send(&format!("{PRIVATE} \"quoted\""), merged(chat, json!({"model": PRIVATE}))).await;
    refused.assert_error(404, &[PRIVATE]);
    let own_id = refused.headers["x-request-id"].to_str().unwrap();
    let expected = json!({"request_id": own_id, "outcome": "refused", "error": "model_not_found", "prompt_tokens": 0});
    assert_has(&await_records(&server, 3).await[2], expected);

    let id = complete_over_grpc(&server, &[("authorization", &format!("Bearer {KEY}"))]).await;
    let expected = json!({"request_id": id, "protocol": "grpc", "key_name": "team-a", "output_tokens": 5});
    assert_has(&await_records(&server, 4).await[3], expected);

    assert_eq!(usage_records(&server).len(), 4);
    let said = server.log() + &server.get("/metrics").await.text;
    assert!(said.contains("loaded the shard") && !said.contains(PRIVATE) && !said.contains(KEY), "{said}");
}

#[tokio::test]
async fn a_request_that_is_resumed_cancelled_or_cut_off_has_one_record() {
    let mut server = Server::start(&Checkpoint::with_long_context(), "--log-format json").await;
    let long = json!({"prompt": vec![7; 40], "max_tokens": 2000, "ignore_eos": true});
    let mut stream = server.stream(long).await;
    stream.next().await.unwrap();
    server.workers[0].signal(libc::SIGKILL);
    stream.rest().await;
    let expected =
        json!({"outcome": "completed", "resumes": 1, "prompt_tokens": 40, "cached_tokens": 0, "output_tokens": 2000});
    assert_has(&await_records(&server, 1).await[0], expected);
    assert_eq!(server.metric("flotilla_router_completion_tokens_total").await, 2000.0);
    assert_eq!(server.metric("flotilla_epochs_total").await, 2.0);
    assert!(server.metric("flotilla_replica_failures_total").await >= 1.0);

    drop(server.endless_stream().await);
    let cancelled = await_records(&server, 2).await.remove(1);
    assert_has(&cancelled, json!({"outcome": "cancelled", "prompt_tokens": 3}));
    assert!(cancelled["output_tokens"].as_u64() > Some(0));
    assert_eq!(server.metric("flotilla_router_cancellations_total").await, 1.0);

    server.await_idle().await;
    let endless = json!({"prompt": [1], "max_tokens": 120_000, "ignore_eos": true});
    let _cut_off = tokio::spawn(server.request_with(COMPLETIONS, endless).send());
    server.await_metric("flotilla_router_requests_total", 3.0).await;
    server.process.signal(libc::SIGINT);
    server.ended().await;
    let [_, _, last] = usage_records(&server).try_into().unwrap();
    assert_has(&last, json!({"outcome": "failed", "error": "unavailable", "prompt_tokens": 1}));
}
