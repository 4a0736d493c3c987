//! `serve` with workers that die or freeze, and when it is told to go.

use std::fs;
use std::process::Stdio;

use flotilla_tests::{
    COMPLETIONS, Checkpoint, Choice, Lane, Process, Reply, SEQUENCES, Server, Wave, eventually, in_time, merged, serve,
};
use serde_json::json;

/// A lost worker is replaced, the others keep their weights, and every client gets its undisturbed answer.
async fn assert_streams_resume(flags: &str, victim: usize, signal: i32) {
    let mut server = Server::of("llama", flags).await;
    let wave = Wave::start(&server).await;
    server.workers[victim].signal(signal);
    wave.finish_resumed().await;

    let alive: Vec<bool> = server.workers.iter().map(|worker| worker.is_alive()).collect();
    assert_eq!(alive, (0..alive.len()).map(|worker| worker != victim).collect::<Vec<_>>(), "{flags}");
    assert_eq!(server.shard_loads(), alive.len() + 1, "{flags}");

    server.workers = server.process.children();
    server.process.signal(libc::SIGTERM);
    assert!(server.ended().await.success());
}

#[tokio::test]
async fn streams_outlive_a_killed_worker() {
    for (flags, victim) in [("", 0), ("--pp 3", 0), ("--pp 3", 2), ("--tp 2", 0), ("--tp 2 --pp 2", 3)] {
        assert_streams_resume(flags, victim, libc::SIGKILL).await;
    }
}

#[tokio::test]
async fn streams_outlive_a_frozen_worker() {
    for (flags, victim) in [("", 0), ("--tp 2", 1), ("--pp 2", 0)] {
        assert_streams_resume(flags, victim, libc::SIGSTOP).await;
    }
}

#[tokio::test]
async fn a_request_that_is_not_streamed_outlives_a_killed_worker() {
    let server = Server::of("llama", "--pp 2").await;
    let (lane, longer) = (Lane(1), json!({"max_tokens": 1000}));
    let request = merged(lane.request(), longer);
    let undisturbed = server.choice(request.clone()).await;
    server.await_idle().await;

    let whole = tokio::spawn(Reply::to(server.request_with(COMPLETIONS, request)));
    eventually("it is decoding", async || server.metric("flotilla_kv_pages_used").await > 2.0).await;
    server.workers[0].signal(libc::SIGKILL);
    lane.check(&server, &Choice::all_in(&[whole.await.unwrap().ok()]), &[undisturbed]).await;
    assert_eq!(server.resumes().await, 1);
}

#[tokio::test]
async fn a_server_is_not_ready_until_a_lost_worker_is_replaced() {
    let checkpoint = Checkpoint::of("llama");
    let server = Server::start(&checkpoint, "--pp 2 --resume-timeout 1s").await;
    // Without its weights the replacement cannot load, which keeps the outage open.
    let (weights, hidden) = (checkpoint.file("model.safetensors"), checkpoint.file("hidden"));
    fs::rename(&weights, &hidden).unwrap();

    server.workers[1].signal(libc::SIGSTOP);
    server.await_unready().await;
    assert_eq!(server.get("/health").await.status, 200);
    server.post(COMPLETIONS, json!({"prompt": "Hi"})).await.assert_error(503, &[]);

    fs::rename(&hidden, &weights).unwrap();
    server.await_ready().await;
    server.assert_answers_of("llama").await;
    assert!(server.workers[0].is_alive() && !server.workers[1].is_alive());
}

#[tokio::test]
async fn two_replicas_share_the_load_and_one_takes_over_from_the_other() {
    let server = Server::of("llama", "--dp 2").await;
    let wave = Wave::start(&server).await;
    server.workers[0].signal(libc::SIGKILL);
    let resumes = wave.finish().await.resumes;
    assert!((1..SEQUENCES).contains(&resumes), "{resumes} sequences were resumed");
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
