//! A Hugging Face Hub on loopback, with one repository.

use std::collections::HashMap;
use std::fs;
use std::sync::{Arc, Mutex};

use axum::body::{Body, Bytes};
use axum::extract::{Path, State};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::Checkpoint;
use crate::weights::sha256;

pub const REPOSITORY: &str = "acme/tiny";

#[derive(Clone)]
pub struct Hub {
    pub endpoint: String,
    content: Arc<Mutex<Content>>,
    /// While it is true, weights stop halfway.
    is_holding: watch::Sender<bool>,
}

#[derive(Default)]
struct Content {
    revisions: Vec<Revision>,
    /// The commit and name of each file that was sent.
    downloads: Vec<(String, String)>,
}

struct Revision {
    name: String,
    commit: String,
    files: HashMap<String, Bytes>,
}

impl Hub {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let hub = Self { endpoint, content: Arc::default(), is_holding: watch::Sender::new(false) };
        let route = format!("/{REPOSITORY}/resolve/{{revision}}/{{*file}}");
        let routes = axum::Router::new().route(&route, axum::routing::get(resolve)).with_state(hub.clone());
        tokio::spawn(axum::serve(listener, routes).into_future());
        hub
    }

    /// Makes `checkpoint` the revision `name`, in place of any earlier one, and returns its commit.
    pub fn publish(&self, name: &str, checkpoint: &Checkpoint) -> String {
        let files = fs::read_dir(checkpoint.path()).unwrap().map(|entry| {
            let file = entry.unwrap().file_name().into_string().unwrap();
            (file.clone(), checkpoint.read(&file).into())
        });
        let revisions = &mut self.content.lock().unwrap().revisions;
        let commit = sha256(format!("{name} {}", revisions.len()).as_bytes())[..40].to_owned();
        let revision = Revision { name: name.to_owned(), commit: commit.clone(), files: files.collect() };
        revisions.insert(0, revision);
        commit
    }

    pub fn hold_weights(&self, is_holding: bool) {
        self.is_holding.send_replace(is_holding);
    }

    /// How often a file of a commit was sent.
    pub fn downloads(&self, commit: &str, file: &str) -> usize {
        self.content.lock().unwrap().downloads.iter().filter(|sent| (&*sent.0, &*sent.1) == (commit, file)).count()
    }
}

async fn resolve(State(hub): State<Hub>, Path((name, file)): Path<(String, String)>, method: Method) -> Response {
    let Content { revisions, downloads } = &mut *hub.content.lock().unwrap();
    let absent = |code| (StatusCode::NOT_FOUND, [("x-error-code", code)]).into_response();
    let Some(revision) = revisions.iter().find(|revision| [&revision.name, &revision.commit].contains(&&name)) else {
        return absent("RevisionNotFound");
    };
    let Some(mut bytes) = revision.files.get(&file).cloned() else { return absent("EntryNotFound") };
    if method == Method::GET {
        downloads.push((revision.commit.clone(), file.clone()));
    }

    let mut headers = HeaderMap::new();
    headers.insert("x-repo-commit", revision.commit.parse().unwrap());
    headers.insert("x-linked-etag", sha256(&bytes).parse().unwrap());
    headers.insert("content-length", bytes.len().into());
    let first_half = bytes.split_to(bytes.len() / 2);
    let mut is_holding = hub.is_holding.subscribe();
    let second_half = async move {
        is_holding.wait_for(|&is_holding| !is_holding || !file.ends_with(".safetensors")).await.map(|_| bytes)
    };
    (headers, Body::from_stream(stream::iter([Ok(first_half)]).chain(stream::once(second_half)))).into_response()
}
