//! A client that leaves or stalls frees its pages and holds nobody up.
//!
//! The abandoned requests would take far longer than a test's patience, so a server that goes idle has cancelled them.

use flotilla_tests::{CHAT, COMPLETIONS, Checkpoint, Reply, Server, eventually};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpSocket;

async fn start(flags: &str) -> Server {
    Server::start(&Checkpoint::with_long_context(), flags).await
}

async fn await_pages_in_use(server: &Server) {
    eventually("pages are in use", async || server.metric("flotilla_kv_pages_used").await > 0.0).await;
}

#[tokio::test]
async fn leaving_during_decode_frees_the_pages() {
    for flags in ["", "--tp 2 --pp 2"] {
        let server = start(flags).await;
        let stream = server.endless_stream().await;
        let request = json!({"prompt": "Hi", "n": 3, "max_tokens": 120_000, "ignore_eos": true});
        let whole = tokio::spawn(Reply::to(server.request_with(COMPLETIONS, request)));
        eventually("both are running", async || server.metric("flotilla_requests_running").await > 1.0).await;
        await_pages_in_use(&server).await;

        drop(stream);
        whole.abort();
        server.await_idle().await;
        server.assert_answers_of("llama").await;
    }
}

#[tokio::test]
async fn a_long_prefill_lets_short_requests_by_and_can_be_abandoned() {
    let server = start("--pp 2 --max-num-batched-tokens 32 --max-num-seqs 8").await;
    let long = tokio::spawn(Reply::to(server.request_with(COMPLETIONS, json!({"prompt": vec![7; 120_000]}))));
    await_pages_in_use(&server).await;
    server.assert_answers_of("llama").await;
    assert!(!long.is_finished());

    long.abort();
    server.await_idle().await;
    server.assert_answers_of("llama").await;
}

#[tokio::test]
async fn leaving_the_queue_frees_the_place() {
    let server = start("--max-num-seqs 1").await;
    let mut running = server.endless_stream().await;
    let queued = tokio::spawn(Reply::to(server.request_with(COMPLETIONS, json!({"prompt": "Hi"}))));
    server.await_metric("flotilla_requests_waiting", 1.0).await;

    queued.abort();
    server.await_metric("flotilla_requests_waiting", 0.0).await;
    assert_eq!(server.metric("flotilla_requests_running").await, 1.0);
    running.next().await.unwrap();
}

#[tokio::test]
async fn a_stop_string_frees_the_pages() {
    let server = start("").await;
    let request =
        json!({"prompt": "Hi", "forced_token_ids": [32], "stop": "A", "max_tokens": 120_000, "ignore_eos": true});
    assert_eq!(server.choice(request).await.finish_reason, "stop");
    server.await_idle().await;
}

#[tokio::test]
async fn a_client_that_stops_reading_holds_nobody_up_and_is_dropped() {
    let server = start("--stalled-reader-timeout 1").await;
    // Twenty alternatives a token soon fill the socket's buffers.
    let body = json!({
        "messages": [{"role": "user", "content": "Hi"}],
        "stream": true, "n": 8, "ignore_eos": true, "logprobs": true, "top_logprobs": 20,
    })
    .to_string();
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(1024).unwrap();
    let mut stalled = socket.connect(server.url.trim_start_matches("http://").parse().unwrap()).await.unwrap();
    let request = format!("POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    stalled.write_all(request.as_bytes()).await.unwrap();
    await_pages_in_use(&server).await;

    server.assert_answers_of("llama").await;
    server.await_idle().await;
    server.assert_answers_of("llama").await;
    drop(stalled);
}
