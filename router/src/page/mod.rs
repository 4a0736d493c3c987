//! The status page: its files, which are built into the binary, and the `/status` that it draws.

mod throughput;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::State,
    http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS},
    response::IntoResponse,
    routing::{MethodRouter, get},
};
use flotilla_cluster::{Cluster, Link, report::Report};
use flotilla_proto::internal::Pulse;
use serde_json::{Value, json};

use self::throughput::Throughput;
use crate::service::Service;

/// Nothing inline, nothing from elsewhere, and no way for a script to turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";
/// What `flotilla status` tells an operator, and a client has no use for.
const WITHHELD: [(&str, &str); 3] = [("coordinators", "address"), ("workers", "address"), ("models", "source")];

macro_rules! files {
    ($($media_type:literal: $($name:literal),+;)+) => {
        [$($((concat!("/page/", $name), $media_type, include_str!(concat!("files/", $name)))),+),+]
    };
}

/// The routes of the page's files. They hold nothing about the cluster.
pub fn files() -> Router {
    let files = files! {
        "text/javascript; charset=utf-8":
            "api.js", "chart.js", "chat.js", "dom.js", "experts.js", "key.js", "main.js", "models.js", "pictures.js",
            "summary.js", "workers.js";
        "text/css; charset=utf-8": "base.css", "chat.css", "cluster.css";
        "image/svg+xml": "icon.svg";
    };
    let index = Router::new().route("/", file("text/html; charset=utf-8", include_str!("files/index.html")));
    files.into_iter().fold(index, |routes, (path, media_type, text)| routes.route(path, file(media_type, text)))
}

fn file(media_type: &'static str, text: &'static str) -> MethodRouter {
    let headers = [
        (CONTENT_TYPE, media_type),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        (CACHE_CONTROL, "no-cache"),
    ];
    get(async move || (headers, text))
}

/// What the page shows.
#[derive(Clone)]
pub struct Overview {
    cluster: Cluster,
    service: Arc<Service>,
    throughput: Arc<Throughput>,
}

impl Overview {
    pub fn new(cluster: Cluster, service: Arc<Service>) -> Self {
        Self { cluster, throughput: Throughput::follow(service.catalog.subscribe()), service }
    }

    pub fn route(self) -> Router {
        Router::new().route("/status", get(status)).with_state(self)
    }

    fn describe(&self) -> Value {
        let news = self.service.catalog.borrow().news.clone();
        let pulses: Vec<_> =
            news.iter().map(|it| Pulse { instance: it.instance, replicas: it.replicas.clone() }).collect();
        let (report, link) = {
            let view = self.cluster.view();
            let view = view.borrow();
            (Report::new(self.cluster.name(), &view, &pulses), view.link)
        };
        let mut status = json!(report);
        for (list, field) in WITHHELD {
            let items = status[list].as_array_mut().into_iter().flatten();
            items.filter_map(Value::as_object_mut).for_each(|item| drop(item.shift_remove(field)));
        }
        status["store_connected"] = json!(matches!(link, Link::Live | Link::Settling));
        status["output_tokens_per_second"] = json!(self.throughput.history());
        status
    }
}

async fn status(State(overview): State<Overview>) -> impl IntoResponse {
    ([(CACHE_CONTROL, "no-store")], Json(overview.describe()))
}
