//! Each limit at ten times its value, against a server whose memory is capped. `--nocapture` shows the times.

use std::convert::Infallible;
use std::future::poll_fn;
use std::iter;
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::http::Request;
use base64::{Engine, prelude::BASE64_STANDARD};
use flotilla_proto::v1::inference_server::SERVICE_NAME;
use flotilla_tests::{CHAT, COMPLETIONS, Checkpoint, Reply, Server, in_time, merged};
use futures::stream;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tonic::{client::GrpcService, transport::Endpoint};

const SECOND: Duration = Duration::from_secs(1);
const MIB: usize = 1 << 20;
const BODY_BYTES: usize = 32 * MIB;
/// Less than one body at ten times the limit.
const ROOM_BYTES: usize = 256 * MIB;

/// A busy machine may hold up any one try.
async fn assert_quick(what: &str, mut refusal: impl AsyncFnMut()) {
    for _ in 0..10 {
        let began = Instant::now();
        refusal().await;
        println!("{what}: refused in {:.1?}", began.elapsed());
        if began.elapsed() < SECOND {
            return;
        }
    }
    panic!("{what} was never refused within a second");
}

fn assert_mostly_quick(what: &str, mut times: Vec<Duration>) {
    times.sort();
    println!("{what}: {} refusals, the slowest in {:.1?}", times.len(), times.last().unwrap());
    assert!(times[times.len() * 9 / 10] < SECOND, "{what}: {times:?}");
}

/// Sends so many mebibytes of spaces as a body that never ends. Returns the status if that comes first, or else within
/// `patience`, and the connection.
async fn upload(
    server: &Server,
    length: Option<usize>,
    mebibytes: usize,
    patience: Duration,
) -> (Option<u16>, TcpStream) {
    let mut connection = TcpStream::connect(server.url.trim_start_matches("http://")).await.unwrap();
    let (framing, chunk) = match length {
        Some(length) => (format!("Content-Length: {length}"), vec![b' '; MIB]),
        None => ("Transfer-Encoding: chunked".into(), [&b"100000\r\n"[..], &vec![b' '; MIB], b"\r\n"].concat()),
    };
    let (mut reader, mut writer) = connection.split();
    let send = async {
        writer.write_all(format!("POST {COMPLETIONS} HTTP/1.1\r\nHost: test\r\n{framing}\r\n\r\n").as_bytes()).await?;
        for _ in 0..mebibytes {
            writer.write_all(&chunk).await?;
        }
        tokio::time::sleep(patience).await;
        std::io::Result::Ok(())
    };
    let mut line = [0; "HTTP/1.1 200".len()];
    let status = tokio::select! {
        biased;
        read = reader.read_exact(&mut line) => read.ok().and_then(|_| str::from_utf8(&line[9..]).ok()?.parse().ok()),
        Ok(()) = send => None,
    };
    (status, connection)
}

/// Sends so many mebibytes of zeros as one gRPC message. A generated client would first encode it whole, which takes far
/// longer than the refusal.
async fn upload_message(server: &Server, mebibytes: usize) -> tonic::Status {
    let prefix = Bytes::from([&[0][..], &((mebibytes * MIB) as u32).to_be_bytes()].concat());
    let chunks = iter::once(prefix).chain(iter::repeat_n(Bytes::from(vec![0; MIB]), mebibytes));
    let body = tonic::body::Body::new(Body::from_stream(stream::iter(chunks.map(Ok::<_, Infallible>))));
    let request = Request::post(format!("/{SERVICE_NAME}/Tokenize")).header("content-type", "application/grpc");
    let mut channel = Endpoint::new(format!("http://{}", server.grpc_address)).unwrap().connect().await.unwrap();
    poll_fn(|context| channel.poll_ready(context)).await.unwrap();
    let response = channel.call(request.body(body).unwrap()).await.unwrap();
    tonic::Status::from_header_map(response.headers()).expect("the message was not refused")
}

/// A PNG's signature and header, which claim a square of this side.
fn png_header(side: u32) -> String {
    let chunk = |content: &[u8]| {
        let shift = |crc: u32, _| (crc >> 1) ^ (0xEDB8_8320 * (crc & 1));
        let crc = !content.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift));
        [&(content.len() as u32 - 4).to_be_bytes(), content, &crc.to_be_bytes()].concat()
    };
    let header = [&b"IHDR"[..], &side.to_be_bytes(), &side.to_be_bytes(), &[8, 2, 0, 0, 0]].concat();
    let file = [b"\x89PNG\r\n\x1a\n".to_vec(), chunk(&header), chunk(b"IDAT\x78\x01"), chunk(b"IEND")].concat();
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(file))
}

#[tokio::test]
async fn one_request_far_past_a_limit_is_refused_at_once() {
    let checkpoint = Checkpoint::of("qwen2_vl");
    let server = Server::start(&checkpoint, "--max-model-len 512").await;
    server.process.cap_growth(ROOM_BYTES);
    let nested = (0..640).fold("{}".to_owned(), |inner, _| format!(r#"{{"items": {inner}}}"#));
    let pictures = |count: usize, side| {
        let parts = vec![json!({"type": "image_url", "image_url": {"url": png_header(side)}}); count];
        json!({"messages": [{"role": "user", "content": parts}]}).to_string()
    };
    let with = |fields: Value| merged(json!({"prompt": "Hi"}), fields).to_string();
    for (what, route, body, cause) in [
        ("JSON nesting", COMPLETIONS, format!(r#"{{"prompt": "Hi", "guided_json": {nested}}}"#), "--max-json-depth"),
        ("schema nesting", COMPLETIONS, with(json!({"guided_json": nested})), "guided_json"),
        ("prompt of ids", COMPLETIONS, with(json!({"prompt": vec![7; 5120]})), "512"),
        ("prompt of text", COMPLETIONS, with(json!({"prompt": "7".repeat(5120)})), "512"),
        ("output", COMPLETIONS, with(json!({"max_tokens": 5120})), "512"),
        ("n", COMPLETIONS, with(json!({"n": 1280})), "--max-n"),
        ("stop strings", COMPLETIONS, with(json!({"stop": vec!["a"; 320]})), "32"),
        ("logprobs", COMPLETIONS, with(json!({"logprobs": 200})), "--max-logprobs"),
        ("grammar", COMPLETIONS, with(json!({"regex": "a".repeat(5 * MIB)})), "the limit is"),
        ("pictures", CHAT, pictures(320, 8), "32"),
        ("pixels", CHAT, pictures(1, 31_623), "pixels"),
    ] {
        let post = || Reply::to(server.request(route).body(body.clone()));
        assert_quick(what, async || post().await.assert_error(400, &[cause])).await;
    }
    for (what, length) in [("body", Some(10 * BODY_BYTES)), ("chunked body", None)] {
        let send = || in_time(what, upload(&server, length, 10 * BODY_BYTES / MIB, 60 * SECOND));
        assert_quick(what, async || assert_eq!(send().await.0, Some(413))).await;
    }
    assert_quick("gRPC message", async || {
        let refusal = in_time("gRPC message", upload_message(&server, 10 * BODY_BYTES / MIB)).await;
        assert_eq!(refusal.code(), tonic::Code::OutOfRange, "{refusal}");
    })
    .await;
    server.post(COMPLETIONS, json!({"prompt": "Hi"})).await.ok();
}

/// Each request has `n` choices, so that a long queue takes few connections.
async fn check_waiting_requests(limit: usize, n: usize) {
    let flags = format!("--max-num-seqs 1 --max-waiting-requests {limit}");
    let server = Server::start(&Checkpoint::with_long_context(), &flags).await;
    server.process.cap_growth(ROOM_BYTES);
    let _running = server.endless_stream().await;
    let request = || server.request_with(COMPLETIONS, json!({"prompt": "Hi", "n": n}));
    let _queued: JoinSet<_> = (0..limit / n).map(|_| request().send()).collect();
    server.await_metric("flotilla_requests_waiting", limit as f64).await;
    let mut times = Vec::new();
    for _ in 0..9 * limit / n {
        let began = Instant::now();
        Reply::to(request()).await.assert_error(429, &[]);
        times.push(began.elapsed());
    }
    assert_mostly_quick("waiting requests", times);
}

/// Bodies that are all but complete stay with the router for as long as their connections do.
async fn check_waiting_bytes(limit: usize, mebibytes: usize) {
    let server = Server::of("llama", &format!("--max-waiting-bytes {limit} --stalled-reader-timeout 1h")).await;
    // A buffer that doubles as it grows has up to twice its bytes.
    server.process.cap_growth(2 * limit + ROOM_BYTES);
    let (mut held, mut times) = (Vec::new(), Vec::new());
    for _ in 0..10 * limit / (mebibytes * MIB) {
        let (began, is_full) = (Instant::now(), (held.len() + 1) * mebibytes * MIB > limit);
        let patience = if is_full { 60 * SECOND } else { Duration::ZERO };
        let (status, connection) = upload(&server, Some(BODY_BYTES), mebibytes, patience).await;
        assert_eq!(status, is_full.then_some(429), "with {} bodies waiting", held.len());
        if is_full {
            times.push(began.elapsed());
        } else {
            held.push(connection);
            let bytes = (held.len() * mebibytes * MIB) as f64;
            server.await_metric("flotilla_router_waiting_bytes", bytes).await;
        }
    }
    assert_mostly_quick("waiting bytes", times);
    drop(held);
    server.await_metric("flotilla_router_waiting_bytes", 0.0).await;
    server.assert_answers_of("llama").await;
}

#[tokio::test]
async fn ten_times_a_small_queue_is_refused_at_once() {
    check_waiting_requests(8, 2).await;
    check_waiting_bytes(8 * MIB, 3).await;
}

#[tokio::test]
#[ignore = "it takes minutes"]
async fn ten_times_the_default_waiting_requests_are_refused_at_once() {
    check_waiting_requests(4096, 16).await;
}

#[tokio::test]
#[ignore = "it takes 2 GiB of memory"]
async fn ten_times_the_default_waiting_bytes_are_refused_at_once() {
    check_waiting_bytes(2048 * MIB, 31).await;
}
