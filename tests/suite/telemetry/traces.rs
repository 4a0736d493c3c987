//! One trace follows a request through every role, and a receiver can do serving no harm.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use flotilla_tests::{
    COMPLETIONS, Checkpoint, Cluster, MODEL, Monitor, Receiver, Reply, Server, Span, assert_names, eventually, serve,
};
use futures::future::join_all;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::process::Command;

use super::complete_over_grpc;

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const CLIENT_SPAN: &str = "b7ad6b7169203331";
const ENDPOINT: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";
const PROTOCOL: &str = "OTEL_EXPORTER_OTLP_PROTOCOL";
const PROMPTLY: (&str, &str) = ("OTEL_BSP_SCHEDULE_DELAY", "50");
const TOKENS: u32 = 2000;

fn traceparent(trace: &str, flags: &str) -> String {
    format!("00-{trace}-{CLIENT_SPAN}-{flags}")
}

fn named<'a>(spans: &'a [Span], name: &str) -> Vec<&'a Span> {
    spans.iter().filter(|span| span.name == name).collect()
}

fn names_under<'a>(spans: &'a [Span], parent: &Span) -> Vec<&'a str> {
    let mut names: Vec<_> = spans.iter().filter(|span| span.parent == parent.id).map(|span| &*span.name).collect();
    names.sort_unstable();
    names
}

/// Kills a stage under a traced request, and checks the trace that `received` then gives.
async fn assert_traces_a_resume(url: &str, protocol: &str, received: impl AsyncFn() -> Vec<Span>) -> Vec<Span> {
    let mut cluster = Cluster::new().await;
    for (name, value) in [(ENDPOINT, url), (PROTOCOL, protocol), PROMPTLY] {
        cluster.set_variable(name, value);
    }
    cluster.populate(3, "--tp 1 --pp 2 --dp 1").await;
    let workers = cluster.await_replicas(1).await.only_replica().workers.clone();
    let body =
        json!({"prompt": vec![7; 40], "max_tokens": TOKENS, "ignore_eos": true, "temperature": 0.7, "stream": true});
    let request = cluster.request_with(COMPLETIONS, body).header("traceparent", traceparent(TRACE, "01"));
    let mut answer = request.send().await.unwrap();
    while !answer.chunk().await.unwrap().unwrap().starts_with(b"data:") {}
    cluster.node(&workers[1]).process.signal(libc::SIGKILL);
    assert!(answer.text().await.unwrap().ends_with("[DONE]\n\n"));

    let root_name = format!("text_completion {MODEL}");
    let is_whole = |spans: &[Span]| {
        let has_resumed = |call: &&Span| {
            let mut names = names_under(spans, call);
            let stages = names.iter().filter(|&&name| name == "decode").count();
            names.dedup();
            stages >= 2 && names == ["decode", "prefill", "queue", "run"]
        };
        !named(spans, &root_name).is_empty() && named(spans, "resume").iter().any(has_resumed)
    };
    eventually("the trace is whole", async || is_whole(&received().await)).await;
    let spans = received().await;
    let (root, call) = (named(&spans, &root_name)[0], named(&spans, "generate")[0]);
    assert_eq!((&*root.parent, &call.parent), (CLIENT_SPAN, &root.id));
    for span in &spans {
        let has_parent = span.id == root.id || spans.iter().any(|other| other.id == span.parent);
        assert!(span.trace == TRACE && has_parent, "{span:?} is not connected");
    }
    assert!(call.has_failed && !root.has_failed);
    assert!(names_under(&spans, call).ends_with(&["prefill", "queue", "run"]), "{spans:#?}");
    for (name, value) in [
        ("gen_ai.operation.name", json!("text_completion")),
        ("gen_ai.request.model", json!(MODEL)),
        ("gen_ai.request.temperature", json!(0.7)),
        ("gen_ai.response.finish_reasons", json!(["length"])),
        ("gen_ai.usage.input_tokens", json!(40)),
        ("gen_ai.usage.output_tokens", json!(TOKENS)),
    ] {
        assert_eq!(root.attributes[name], value, "{name}");
    }
    assert!(named(&spans, "resume").iter().all(|span| span.attributes["flotilla.generated_tokens"].as_u64() > Some(0)));
    assert_names(&cluster.node("router-1").log(), &[TRACE]);
    spans
}

#[tokio::test]
async fn one_trace_crosses_every_role_and_shows_a_resume() {
    let receiver = Receiver::start();
    let spans = assert_traces_a_resume(&receiver.url, "grpc", async || receiver.spans()).await;
    for (name, service, processes) in
        [("resume", "flotilla-router", 1), ("run", "flotilla-coordinator", 1), ("decode", "flotilla-worker", 2)]
    {
        let spans = named(&spans, name);
        assert!(spans.iter().all(|span| span.attributes["service.name"] == service), "{spans:#?}");
        let ids: BTreeSet<_> = spans.iter().map(|span| span.attributes["process.pid"].as_u64()).collect();
        assert_eq!(ids.len(), processes, "{name}");
    }
}

#[tokio::test]
#[ignore = "needs Phoenix: scripts/test-monitoring --phoenix runs it"]
async fn phoenix_shows_the_trace() {
    let phoenix = Monitor::phoenix().await;
    assert_traces_a_resume(&phoenix.api.url, "http/protobuf", async || phoenix.spans().await).await;
}

fn serve_llama(checkpoint: &Checkpoint, variables: &[(&str, &str)]) -> Command {
    let mut command = serve(checkpoint.path(), "");
    command.envs(variables.iter().copied()).env("NO_PROXY", "*");
    command
}

#[tokio::test]
async fn the_client_decides_what_is_traced_in_either_protocol() {
    let (receiver, checkpoint) = (Receiver::start(), Checkpoint::of("llama"));
    let variables = [(ENDPOINT, &*receiver.url), PROMPTLY, ("OTEL_RESOURCE_ATTRIBUTES", "service.name=mine,site=b")];
    let server = Server::launch(&mut serve_llama(&checkpoint, &variables)).await;
    let body = json!({"prompt": "xyzzy", "max_tokens": 5, "ignore_eos": true});
    for header in [traceparent(&"1".repeat(32), "00"), "00-nonsense".to_owned()] {
        Reply::to(server.request_with(COMPLETIONS, body.clone()).header("traceparent", header)).await.ok();
    }
    let id = complete_over_grpc(&server, &[("traceparent", &traceparent(TRACE, "01"))]).await;

    // Two traces, each with the request, its call, and two spans from the coordinator and from the worker.
    eventually("two traces are whole", async || receiver.spans().len() >= 12).await;
    let spans = receiver.spans();
    let (followed, begun): (Vec<_>, Vec<_>) = spans.iter().cloned().partition(|span| span.trace == TRACE);
    for (spans, parent) in [(&followed, CLIENT_SPAN), (&begun, "")] {
        assert_eq!(named(spans, &format!("text_completion {MODEL}"))[0].parent, parent);
        assert_eq!(names_under(spans, named(spans, "generate")[0]), ["decode", "prefill", "queue", "run"]);
        assert_eq!(spans.len(), 6);
    }
    assert!(followed.iter().any(|span| span.attributes.get("flotilla.request_id") == Some(&json!(id))));
    assert_eq!(named(&followed, "prefill")[0].attributes["flotilla.tokens"], 3);
    assert_eq!(named(&followed, "decode")[0].attributes["flotilla.tokens"], 4);
    assert!(spans.iter().all(|span| span.attributes["service.name"] == "mine" && span.attributes["site"] == "b"));
    assert!(!format!("{spans:?}").contains("xyzzy"));
}

#[tokio::test]
async fn the_last_spans_are_sent_at_the_exit() {
    let (receiver, checkpoint) = (Receiver::start(), Checkpoint::of("llama"));
    let variables = [(ENDPOINT, &*receiver.url), ("OTEL_BSP_SCHEDULE_DELAY", "600000")];
    let mut server = Server::launch(&mut serve_llama(&checkpoint, &variables)).await;
    complete_over_grpc(&server, &[]).await;
    server.process.signal(libc::SIGTERM);
    server.ended().await;
    eventually("the request's span has come", async || !named(&receiver.spans(), "generate").is_empty()).await;
}

/// An export to this receiver lasts far beyond the test's patience, so whatever waited for one would hang.
#[tokio::test]
async fn a_receiver_that_never_answers_holds_up_no_request_and_no_exit() {
    let checkpoint = Checkpoint::of("llama");
    for protocol in ["grpc", "http/protobuf"] {
        let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", silent.local_addr().unwrap());
        let small_queue = [("OTEL_BSP_MAX_QUEUE_SIZE", "16"), ("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "4")];
        let variables = [(ENDPOINT, &*url), (PROTOCOL, protocol), ("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000"), PROMPTLY];
        let mut server = Server::launch(serve_llama(&checkpoint, &variables).envs(small_queue)).await;
        complete_over_grpc(&server, &[]).await;
        let _exporting = flotilla_tests::in_time("an export", silent.accept()).await;
        join_all((0..100).map(|_| complete_over_grpc(&server, &[]))).await;

        let stopping = Instant::now();
        server.process.signal(libc::SIGTERM);
        assert!(server.ended().await.success());
        assert!(stopping.elapsed() < Duration::from_secs(20), "{:?}", stopping.elapsed());
    }
}

#[tokio::test]
async fn a_receiver_that_is_gone_is_reported_once() {
    let (checkpoint, closed) = (Checkpoint::of("llama"), tokio::net::TcpSocket::new_v4().unwrap());
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", closed.local_addr().unwrap());
    let server = Server::launch(&mut serve_llama(&checkpoint, &[(ENDPOINT, &url), PROMPTLY])).await;
    let warnings = || server.log().matches("spans are dropped").count();
    eventually("serve and its worker have warned", async || {
        complete_over_grpc(&server, &[]).await;
        warnings() >= 2
    })
    .await;
    server.assert_answers_of("llama").await;
    assert_eq!(warnings(), 2);
}

#[tokio::test]
async fn a_setting_that_cannot_work_is_refused_by_name() {
    let (checkpoint, receiver) = (Checkpoint::of("llama"), Receiver::start());
    for (name, value) in [
        (PROTOCOL, "thrift"),
        (ENDPOINT, "no-scheme:4318"),
        ("OTEL_TRACES_EXPORTER", "zipkin"),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "missing.pem"),
    ] {
        let mut command = serve_llama(&checkpoint, &[(ENDPOINT, &receiver.url), (name, value)]);
        assert_names(&Server::refusal(&mut command).await, &[name, value]);
    }
}
