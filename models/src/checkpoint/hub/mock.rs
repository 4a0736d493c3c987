//! A Hub on loopback that redirects as the real one does, and misbehaves on request.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use futures::{StreamExt, stream};
use serde_json::json;
use sha2::{Digest, Sha256};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// What happens to one download of a large file.
pub enum Mishap {
    ErrorPage,
    CutHalfway,
    Stall,
    RangeIgnored,
    Corrupted,
}

#[derive(Default)]
pub struct Repository {
    pub files: HashMap<String, Vec<u8>>,
    pub gate_token: Option<&'static str>,
    pub down: bool,
    pub mishaps: VecDeque<Mishap>,
    /// Each file that was sent, with the offset asked for.
    pub downloads: Vec<(String, usize)>,
}

#[derive(Clone)]
pub struct Hub {
    pub endpoint: String,
    repository: Arc<Mutex<Repository>>,
}

impl Hub {
    pub async fn start(files: &[(&str, &[u8])]) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let hub = Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), repository: Arc::default() };
        hub.repository().files = files.iter().map(|(name, content)| (name.to_string(), content.to_vec())).collect();
        let routes = axum::Router::new()
            .route("/acme/tiny/resolve/{revision}/{*file}", get(resolve))
            .route("/acme/tiny-GGUF/resolve/{revision}/{*file}", get(resolve))
            .route("/api/models/{owner}/{name}/revision/{revision}", get(list))
            .route("/storage/{*file}", get(storage))
            .with_state(hub.clone());
        tokio::spawn(async { axum::serve(listener, routes).await });
        hub
    }

    pub fn repository(&self) -> MutexGuard<'_, Repository> {
        self.repository.lock().unwrap()
    }
}

fn digest(content: &[u8]) -> String {
    Sha256::digest(content).iter().map(|byte| format!("{byte:02x}")).collect()
}

async fn resolve(
    State(hub): State<Hub>,
    Path((revision, file)): Path<(String, String)>,
    request: HeaderMap,
) -> Response {
    let repository = hub.repository();
    let refuse = |status: StatusCode, code| (status, [("x-error-code", code)]).into_response();
    if repository.down {
        return StatusCode::BAD_GATEWAY.into_response();
    }
    let authorization = request.get("authorization").map(|value| value.to_str().unwrap());
    if repository.gate_token.is_some_and(|token| authorization != Some(&format!("Bearer {token}"))) {
        return refuse(StatusCode::UNAUTHORIZED, "GatedRepo");
    }
    if !["main", "refs/pr/1", COMMIT].contains(&revision.as_str()) {
        return refuse(StatusCode::NOT_FOUND, "RevisionNotFound");
    }
    let Some(content) = repository.files.get(&file) else { return refuse(StatusCode::NOT_FOUND, "EntryNotFound") };
    let location = [("location", format!("/storage/{file}")), ("x-repo-commit", COMMIT.to_owned())];
    if !file.ends_with(".safetensors") {
        return (StatusCode::TEMPORARY_REDIRECT, location).into_response();
    }
    let linked = [
        ("x-linked-etag", format!("\"{}\"", digest(content))),
        ("x-linked-size", content.len().to_string()),
        // This Hub has no Xet storage behind the hash, as if a firewall stood in the way.
        ("x-xet-hash", digest(b"xet")),
    ];
    (StatusCode::FOUND, location, linked).into_response()
}

async fn list(State(hub): State<Hub>) -> String {
    let siblings: Vec<_> = hub.repository().files.keys().map(|name| json!({"rfilename": name})).collect();
    json!({"siblings": siblings}).to_string()
}

async fn storage(State(hub): State<Hub>, Path(file): Path<String>, method: Method, request: HeaderMap) -> Response {
    let mut repository = hub.repository();
    let mut content = repository.files[&file].clone();
    if method == Method::HEAD {
        return ([("etag", format!("W/\"{}\"", &digest(&content)[..40]))], content).into_response();
    }
    let range = request.get("range").map(|range| range.to_str().unwrap());
    let offset = range.map_or(0, |range| range.trim_start_matches("bytes=").trim_end_matches('-').parse().unwrap());
    let status = if offset > 0 { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK };
    repository.downloads.push((file.clone(), offset));

    match if file.ends_with(".safetensors") { repository.mishaps.pop_front() } else { None } {
        None => (status, content.split_off(offset)).into_response(),
        Some(Mishap::ErrorPage) => (StatusCode::SERVICE_UNAVAILABLE, "<h1>Busy</h1>").into_response(),
        Some(Mishap::RangeIgnored) => content.into_response(),
        Some(Mishap::Stall) => (status, Body::from_stream(stream::pending::<io::Result<Vec<u8>>>())).into_response(),
        Some(Mishap::Corrupted) => (status, vec![0; content.len() - offset]).into_response(),
        Some(Mishap::CutHalfway) => {
            let half = content[offset..][..(content.len() - offset) / 2].to_vec();
            let cut = async {
                tokio::time::sleep(Duration::from_millis(100)).await;
                Err(io::Error::other("cut"))
            };
            (status, Body::from_stream(stream::iter([Ok(half)]).chain(stream::once(cut)))).into_response()
        }
    }
}
