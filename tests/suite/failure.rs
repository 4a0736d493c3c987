//! Workers that die or freeze, and servers that are told to go.

use std::fs;
use std::process::Stdio;
use std::time::{Duration, Instant};

use flotilla_tests::{COMPLETIONS, Checkpoint, Choice, Process, Reference, Reply, Server, eventually, in_time, serve};
use serde_json::json;

/// Far above the 3 s heartbeat, for busy machines, and far below any other deadline.
const NOTICE: Duration = Duration::from_secs(20);

async fn await_readiness(server: &Server, status: u16) {
    eventually(&format!("/ready gives {status}"), async || server.get("/ready").await.status == status).await;
}

/// The clients of a lost worker get errors, and those who come after its replacement get answers.
async fn assert_clients_get_errors(flags: &str, victim: usize, signal: i32) {
    let mut server = Server::start(&Checkpoint::with_long_context(), flags).await;
    let stream = server.endless_stream().await;
    let request = json!({"prompt": "Hi", "max_tokens": 120_000, "ignore_eos": true});
    let whole = tokio::spawn(Reply::to(server.request_with(COMPLETIONS, request)));
    server.await_metric("flotilla_requests_running", 2.0).await;

    let start = Instant::now();
    server.workers[victim].signal(signal);
    assert!(stream.error().await.is_some(), "{flags}: the stream ended with no error");
    whole.await.unwrap().assert_error(503, &["worker"]);
    assert!(start.elapsed() < NOTICE, "{flags}: the errors took {:?}", start.elapsed());

    let request = json!({"prompt": "Hi", "max_tokens": 1});
    eventually("it answers again", async || server.post(COMPLETIONS, request.clone()).await.status == 200).await;
    let case = Reference::of("llama").case("tokens_70");
    case.check(&server.choice(case.completion(json!({}))).await, "after a restart");

    server.workers = server.process.children();
    server.process.signal(libc::SIGTERM);
    server.ended().await;
}

#[tokio::test]
async fn a_killed_worker_gives_its_clients_an_error() {
    for (flags, victim) in [("", 0), ("--pp 3", 0), ("--pp 3", 1), ("--pp 3", 2), ("--tp 2", 0), ("--tp 2 --pp 2", 3)] {
        assert_clients_get_errors(flags, victim, libc::SIGKILL).await;
    }
}

#[tokio::test]
async fn a_frozen_worker_gives_its_clients_an_error() {
    tokio::join!(
        assert_clients_get_errors("", 0, libc::SIGSTOP),
        assert_clients_get_errors("--tp 2", 1, libc::SIGSTOP),
        assert_clients_get_errors("--pp 2", 0, libc::SIGSTOP),
    );
}

#[tokio::test]
async fn a_server_is_not_ready_until_a_lost_worker_is_replaced() {
    let checkpoint = Checkpoint::of("llama");
    let server = Server::start(&checkpoint, "--pp 2").await;
    // Without its weights the replacement cannot load, which keeps the outage open.
    let (weights, hidden) = (checkpoint.file("model.safetensors"), checkpoint.file("hidden"));
    fs::rename(&weights, &hidden).unwrap();

    server.workers[1].signal(libc::SIGSTOP);
    await_readiness(&server, 503).await;
    assert_eq!(server.get("/health").await.status, 200);
    server.post(COMPLETIONS, json!({"prompt": "Hi"})).await.assert_error(503, &[]);

    fs::rename(&hidden, &weights).unwrap();
    await_readiness(&server, 200).await;
    server.assert_answers_of("llama").await;
    assert!(server.workers[0].is_alive() && !server.workers[1].is_alive());
}

#[tokio::test]
async fn two_replicas_share_the_load_and_one_outlives_the_other() {
    let server = Server::start(&Checkpoint::with_long_context(), "--dp 2 --max-num-seqs 1").await;
    // A replica runs one request, so these are on different ones.
    let streams = [server.endless_stream().await, server.endless_stream().await];

    server.workers[0].signal(libc::SIGKILL);
    let (error, _, survivor) = futures::future::select_all(streams.map(|stream| Box::pin(stream.error()))).await;
    assert!(error.is_some());
    server.await_metric("flotilla_requests_running", 1.0).await;
    drop(survivor);

    assert_eq!(server.get("/ready").await.status, 200);
    server.assert_answers_of("llama").await;
}

#[tokio::test]
async fn ctrl_c_leaves_no_process_behind() {
    for is_busy in [false, true] {
        let mut server = Server::start(&Checkpoint::with_long_context(), "--tp 2 --pp 2").await;
        let reader = if is_busy { Some(tokio::spawn(server.endless_stream().await.error())) } else { None };
        server.process.signal_group(libc::SIGINT);
        let status = server.ended().await;
        assert!(matches!(status.code(), Some(0 | 130)), "{status}");
        if let Some(reader) = reader {
            reader.await.unwrap();
        }
    }
}

#[tokio::test]
async fn ctrl_c_while_starting_leaves_no_process_behind() {
    let checkpoint = Checkpoint::of("llama");
    let mut command = serve(checkpoint.path(), "--tp 4 --pp 2");
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let process = Process::with_id(child.id().unwrap()).unwrap();
    eventually("a worker has started", async || !process.children().is_empty()).await;
    let workers = process.children();

    process.signal_group(libc::SIGINT);
    in_time("serve to exit", child.wait()).await.unwrap();
    eventually("the workers are gone", async || !workers.iter().any(|worker| worker.is_alive())).await;
}

#[tokio::test]
async fn sigterm_lets_requests_finish() {
    let mut server = Server::of("llama", "--pp 2 --shutdown-timeout 150s").await;
    let request = json!({"prompt": "Hi", "max_tokens": 500, "ignore_eos": true, "return_token_ids": true});
    let mut stream = server.stream(request).await;
    let mut chunks = vec![stream.next().await.unwrap()];

    server.process.signal(libc::SIGTERM);
    chunks.extend(stream.rest().await);
    assert_eq!(Choice::all_in(&chunks)[0].ids.len(), 500);
    assert!(server.ended().await.success());
}

#[tokio::test]
async fn workers_do_not_outlive_a_killed_server() {
    let mut server = Server::start(&Checkpoint::with_long_context(), "--tp 2 --pp 2").await;
    let _stream = server.endless_stream().await;
    assert_eq!(server.workers.len(), 4);
    server.process.signal(libc::SIGKILL);
    server.ended().await;
}
