//! Fetching by URL, from servers that the test runs on loopback.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::body::Body;
use axum::extract::{Path, RawQuery};
use axum::response::{IntoResponse, Redirect};
use axum::routing::get;
use flotilla_tests::{CHAT, Checkpoint, Reference, Server, fixture_file, serve};
use futures::{StreamExt, stream};
use serde_json::json;
use tokio::net::TcpListener;

use super::{ask, at, text};

/// Gives `HOST:PORT`, and how often the picture has been sent.
async fn picture_host() -> (String, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, sent) = (listener.local_addr().unwrap().to_string(), Arc::new(AtomicUsize::new(0)));
    let counter = sent.clone();
    let picture = move || {
        counter.fetch_add(1, SeqCst);
        async { fixture_file("checkpoints/qwen2_vl/images/exact.png") }
    };
    let hops = async |Path(left): Path<u32>| {
        Redirect::temporary(&if left > 1 { (left - 1).to_string() } else { "/exact.png".to_owned() })
    };
    let chunks = || stream::repeat(Ok::<_, Infallible>(vec![0_u8; 4096]));
    let routes = axum::Router::new()
        .route("/exact.png", get(picture))
        .route("/hops/{left}", get(hops))
        .route("/leave", get(async |RawQuery(to): RawQuery| Redirect::temporary(&to.unwrap())))
        .route("/large", get(async || vec![0_u8; 200_000]))
        .route("/endless", get(async move || Body::from_stream(chunks())))
        .route("/stalled", get(async move || Body::from_stream(chunks().take(1).chain(stream::pending()))))
        .route("/page", get(async || "<html>Sign in</html>".into_response()));
    tokio::spawn(axum::serve(listener, routes).into_future());
    (address, sent)
}

#[tokio::test]
async fn only_listed_hosts_are_fetched_from_and_within_limits() {
    let ((listed, sent), (unlisted, sent_by_unlisted)) = (picture_host().await, picture_host().await);
    let checkpoint = Checkpoint::of("qwen2_vl");
    let start = async |flags: &str| Server::launch(serve(checkpoint.path(), flags).env("NO_PROXY", "*")).await;
    let refusal = async |server: &Server, url: &str, cause: &str| {
        let reply = server.post(CHAT, ask(&[text("See"), at(url)], json!({}))).await;
        reply.assert_error(400, &["messages[0].content[1]", cause]);
    };

    refusal(&start("").await, &format!("http://{listed}/exact.png"), "--allowed-media-domains").await;
    assert_eq!(sent.load(SeqCst), 0);

    let server =
        start(&format!("--allowed-media-domains {listed} --max-fetch-bytes 100KB --max-fetch-redirects 2")).await;
    let case = Reference::of("qwen2_vl").case("image_exact");
    for path in ["exact.png", "hops/2"] {
        let content = [at(&format!("http://{listed}/{path}")), text("What is in this picture?")];
        case.check(&server.choice(case.chat(json!({"messages": [{"role": "user", "content": content}]}))).await, path);
    }
    let local_file = format!("file://{}", checkpoint.file("config.json").display());
    for (url, cause) in [
        (format!("http://{unlisted}/exact.png"), "--allowed-media-domains"),
        (format!("http://{listed}@{unlisted}/exact.png"), "--allowed-media-domains"),
        (format!("http://{listed}/leave?http://{unlisted}/exact.png"), "redirects to the host"),
        (format!("http://{listed}/leave?{local_file}"), "scheme `file`"),
        (local_file, "scheme `file`"),
        (format!("http://{listed}/hops/3"), "--max-fetch-redirects"),
        (format!("http://{listed}/large"), "200000 bytes"),
        (format!("http://{listed}/endless"), "--max-fetch-bytes"),
        (format!("http://{listed}/missing"), "404"),
        (format!("http://{listed}/page"), "HTML"),
    ] {
        refusal(&server, &url, cause).await;
    }
    assert_eq!((sent.load(SeqCst), sent_by_unlisted.load(SeqCst)), (2, 0));

    let impatient = start(&format!("--allowed-media-domains {listed} --fetch-timeout 300ms")).await;
    refusal(&impatient, &format!("http://{listed}/stalled"), "--fetch-timeout").await;
}
