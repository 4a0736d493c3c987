//! TLS on the router's two ports, and the age of gRPC connections.

use std::time::Duration;

use flotilla_proto::v1::{self, inference_client::InferenceClient, prompt};
use flotilla_tests::{Checkpoint, Reference, Reply, Server, assert_names, eventually, flotilla, in_time, run, serve};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{files::Files, grpcurl, trusting};

const LOOPBACK: &str = "IP:127.0.0.1";

/// Whether HTTP and gRPC each answer a client that trusts only this authority.
async fn answers(server: &Server, authority: &str) -> [bool; 2] {
    let http = trusting(authority).build().unwrap().get(format!("{}/health", server.url)).send().await;
    let grpc = grpcurl(&["-cacert", authority, &server.grpc_address, "flotilla.v1.Inference/ListModels"]).await;
    assert!(grpc.status.success() || grpc.stderr.contains("certificate"), "{grpc:?}");
    [http.is_ok_and(|reply| reply.status() == 200), grpc.status.success()]
}

#[tokio::test]
async fn both_ports_speak_only_tls_and_follow_their_certificate() {
    let files = Files::with_authorities().await;
    files.issue("first", "ca", LOOPBACK).await;
    files.issue("second", "other-ca", LOOPBACK).await;
    let mount = |certificate, key| files.mount(&[("tls.crt", &files.read(certificate)), ("tls.key", &files.read(key))]);
    mount("first.crt", "first.key");
    let [ca, other_ca, certificate, key] =
        ["ca.crt", "other-ca.crt", "mount/tls.crt", "mount/tls.key"].map(|name| files.path(name));
    let server = Server::of("qwen2", &format!("--ssl-certfile {certificate} --ssl-keyfile {key}")).await;
    let http_address = server.url.strip_prefix("https://").unwrap();
    let _silent = [TcpStream::connect(http_address).await, TcpStream::connect(&server.grpc_address).await];

    assert_eq!([answers(&server, &ca).await, answers(&server, &other_ca).await], [[true; 2], [false; 2]]);
    let plain = Reply::to(trusting(&ca).build().unwrap().get(format!("http://{http_address}/v1/models"))).await;
    assert_eq!((plain.status, plain.text.as_str()), (400, "This port speaks TLS; use https://\n"));
    let mut plain = InferenceClient::connect(format!("http://{}", server.grpc_address)).await.unwrap();
    assert!(plain.list_models(v1::ListModelsRequest::default()).await.is_err());

    let case = Reference::of("qwen2").case("chat");
    let chat = json!({"messages": case.messages, "temperature": 0, "max_tokens": 24});
    let request = trusting(&ca).build().unwrap().post(format!("{}/v1/chat/completions", server.url)).json(&chat);
    assert_eq!(Reply::to(request).await.ok()["choices"][0]["message"]["content"], case.greedy_text);

    mount("second.crt", "first.key");
    eventually("the mismatch is reported", async || server.log().contains("is not the key of")).await;
    assert_eq!(answers(&server, &ca).await, [true; 2]);
    mount("second.crt", "second.key");
    eventually("the new certificate is served", async || answers(&server, &other_ca).await == [true; 2]).await;
    assert_eq!(answers(&server, &ca).await, [false; 2]);
}

#[tokio::test]
async fn chat_and_bench_trust_a_self_signed_certificate_only_when_told_to() {
    let files = Files::with_authorities().await;
    files.openssl("genrsa -traditional -out own.key 2048").await;
    files
        .openssl(&format!("req -x509 -key own.key -subj /CN=own -out own.crt -addext subjectAltName={LOOPBACK}"))
        .await;
    let saved = format!("\u{feff}{}# and its key\n{}", files.read("own.crt"), files.read("own.key"));
    let both = files.write("both.pem", &saved.replace('\n', "\r\n"));
    let server = Server::of("qwen2", &format!("--tls-cert-file {both} --api-key sk-right")).await;
    let workloads = files.write("workloads.json", r#"{"small": {"temperature": 0, "requests": [[4, 4]]}}"#);

    for command in ["chat -q Hi --max-tokens 2", &format!("bench --runs 1 --workloads {workloads}")] {
        let call = async |url: &str, authority| {
            let flags = format!("{command} --url {url} --api-key sk-right --ca-file {}", files.path(authority));
            run(&mut flotilla(&flags), "").await
        };
        call(&server.url, "own.crt").await.success();
        assert_names(&call(&server.url, "ca.crt").await.failure(), &["certificate", "--ca-file"]);
        let by_another_name = server.url.replace("127.0.0.1", "localhost");
        assert_names(&call(&by_another_name, "own.crt").await.failure(), &["certificate", "localhost"]);
    }
}

#[tokio::test]
async fn a_server_does_not_start_with_guards_that_cannot_work() {
    let (files, checkpoint) = (Files::with_authorities().await, Checkpoint::of("qwen2"));
    files.openssl("pkey -in ca.key -aes128 -passout pass:phrase -out locked.key").await;
    let [certificate, key, other, locked, absent] =
        ["ca.crt", "ca.key", "other-ca.key", "locked.key", "absent"].map(|name| files.path(name));
    for (flags, causes) in [
        (format!("--tls-cert-file {certificate} --tls-key-file {other}"), [&other, "is not the key"]),
        (format!("--tls-cert-file {certificate} --tls-key-file {locked}"), [&locked, "passphrase"]),
        (format!("--tls-cert-file {certificate}"), [&certificate, "no private key"]),
        (format!("--tls-cert-file {key}"), [&key, "not a certificate"]),
        (format!("--tls-key-file {key}"), ["--tls-cert-file", "required"]),
        (format!("--api-keys-file {absent}"), [&absent, "cannot be read"]),
        ("--api-key --enforce-eager".to_owned(), ["--api-key", "missing"]),
        ("--api-key=".to_owned(), ["--api-key", "empty"]),
    ] {
        assert_names(&Server::refusal(&mut serve(checkpoint.path(), &flags)).await, &causes);
    }
    let unset = Server::refusal(serve(checkpoint.path(), "").env("FLOTILLA_API_KEY", "")).await;
    assert_names(&unset, &["--api-key", "empty"]);
}

#[tokio::test]
async fn an_old_grpc_connection_is_sent_away_and_its_calls_go_on() {
    const GO_AWAY: u8 = 7;
    let server = Server::start(&Checkpoint::with_long_context(), "--grpc-max-connection-age 300ms").await;
    let mut client = InferenceClient::connect(format!("http://{}", server.grpc_address)).await.unwrap();
    let request = v1::CompleteRequest {
        prompts: vec![v1::Prompt { kind: Some(prompt::Kind::TokenIds(v1::TokenIds { ids: vec![1, 2, 3] })) }],
        options: Some(v1::GenerationOptions { max_tokens: Some(120_000), ignore_eos: true, ..Default::default() }),
        ..Default::default()
    };
    let mut stream = client.complete_stream(request).await.unwrap().into_inner();

    let mut younger = TcpStream::connect(&server.grpc_address).await.unwrap();
    younger.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").await.unwrap();
    let mut header = [0; 9];
    while header[3] != GO_AWAY {
        in_time("a frame", younger.read_exact(&mut header)).await.unwrap();
        younger.read_exact(&mut vec![0; header[2].into()]).await.unwrap();
    }
    let reading = async { while stream.message().await.unwrap().is_some() {} };
    tokio::time::timeout(Duration::from_millis(500), reading).await.expect_err("the stream ended");
    // tonic's client learns of the farewell only from a call, which it gives up unsent.
    if let Err(status) = client.list_models(v1::ListModelsRequest::default()).await {
        assert_eq!(status.code(), tonic::Code::Cancelled);
        client.list_models(v1::ListModelsRequest::default()).await.unwrap();
    }
}
