//! A real router in front of a scripted coordinator, which can do on cue what a model seldom does.

mod answers;
mod failures;
mod grpc;
mod manual;
mod metrics;
mod models;
mod refusals;
mod responses;
mod resuming;
mod scripted;
mod sglang;
pub mod tools;

use std::{fs, net::SocketAddr, time::Duration};

use flotilla_cluster::{Cluster, CoordinatorRecord, ModelSpec, monitoring::Metrics, rpc};
use flotilla_proto::internal::{Accepts, Epoch, GenerateRequest, ReplicaPulse};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{net::TcpListener, task::JoinHandle};
use tokio_util::sync::CancellationToken;

use self::scripted::Scripted;
use crate::{Error, Limits, Listeners, Router, text::samples};

const MODEL: &str = "org/tiny";
const CONTEXT: u32 = 64;
const CHAT: &str = "/v1/chat/completions";
const COMPLETE: &str = "/v1/completions";
const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\
    {% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %};{% endfor %}\
    {% if add_generation_prompt %}{{ cue | default('>') }}{% endif %}";

struct Stage {
    http: SocketAddr,
    grpc: SocketAddr,
    cluster: Cluster,
    coordinator: Scripted,
    replica: ReplicaPulse,
    spec: ModelSpec,
    router: Router,
    shutdown: CancellationToken,
    served: JoinHandle<Result<(), Error>>,
    client: reqwest::Client,
    _checkpoint: TempDir,
}

fn checkpoint() -> TempDir {
    let folder = TempDir::new().unwrap();
    let config = json!({"model_type": "llama", "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1,
        "num_attention_heads": 2, "vocab_size": samples::MODEL_VOCABULARY, "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5, "rope_theta": 1e4});
    for (name, content) in [
        ("config.json", config),
        ("generation_config.json", json!({"do_sample": true, "temperature": 0.5, "top_k": 7})),
        ("tokenizer.json", samples::byte_level_json()),
        ("tokenizer_config.json", json!({"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE})),
    ] {
        fs::write(folder.path().join(name), content.to_string()).unwrap();
    }
    folder
}

fn spec_of(name: &str, checkpoint: &TempDir) -> ModelSpec {
    ModelSpec { name: name.into(), source: checkpoint.path().to_str().unwrap().into(), ..ModelSpec::default() }
}

fn replica_of(id: &str, spec: &ModelSpec) -> ReplicaPulse {
    let (id, model, source) = (id.into(), spec.name.clone(), spec.source.clone());
    ReplicaPulse { id, model, source, accepts: Accepts::All.into(), context_length: CONTEXT, ..ReplicaPulse::default() }
}

async fn add_coordinator(cluster: &Cluster, replica: &ReplicaPulse) -> Scripted {
    let (coordinator, listener) = (Scripted::default(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    coordinator.report([replica.clone()]);
    register(cluster, listener.local_addr().unwrap()).await;
    tokio::spawn(rpc::serve_coordinator(listener, coordinator.clone()));
    coordinator
}

async fn register(cluster: &Cluster, address: SocketAddr) {
    let (id, address) = (address.port().to_string(), address.to_string());
    cluster.put(&CoordinatorRecord { id, address, ..CoordinatorRecord::default() }).await.unwrap();
}

impl Stage {
    async fn new() -> Self {
        Self::with(checkpoint(), Limits::default()).await
    }

    async fn with(checkpoint: TempDir, limits: Limits) -> Self {
        let (cluster, spec) = (Cluster::in_process(), spec_of(MODEL, &checkpoint));
        let replica = replica_of("a", &spec);
        let coordinator = add_coordinator(&cluster, &replica).await;
        cluster.put(&spec).await.unwrap();

        let listeners = Listeners::bind("127.0.0.1", 0, 0).await.unwrap();
        let (http, grpc) = (listeners.http_address(), listeners.grpc_address());
        let router = Router::new(cluster.clone(), limits, Metrics::default());
        let shutdown = CancellationToken::new();
        let served = tokio::spawn(router.clone().serve(listeners, shutdown.clone()));
        router.ready(MODEL).await.unwrap();
        let client = reqwest::Client::builder().no_proxy().timeout(Duration::from_secs(60)).build().unwrap();
        Self {
            http,
            grpc,
            cluster,
            coordinator,
            replica,
            spec,
            router,
            shutdown,
            served,
            client,
            _checkpoint: checkpoint,
        }
    }

    async fn get(&self, path: &str) -> reqwest::Response {
        self.client.get(format!("http://{}{path}", self.http)).send().await.unwrap()
    }

    async fn metric(&self, name: &str) -> usize {
        let text = self.get("/metrics").await.text().await.unwrap();
        let series = format!("flotilla_router_{name}{{model=\"{MODEL}\"}} ");
        text.lines().find_map(|line| line.strip_prefix(&series)?.parse().ok()).unwrap_or_else(|| panic!("{text}"))
    }

    async fn await_metric(&self, name: &str, value: usize) {
        eventually(async || self.metric(name).await == value).await;
    }

    /// Reports no replica, and waits until the router knows.
    async fn go_down(&self) {
        self.coordinator.report([]);
        eventually(async || self.get("/ready").await.status() == 503).await;
    }

    /// The first replica, in a later epoch.
    fn formed_again(&self, attempt: u64) -> ReplicaPulse {
        ReplicaPulse { epoch: Some(Epoch { revision: 1, attempt }), ..self.replica.clone() }
    }

    async fn send(&self, path: &str, body: impl Into<reqwest::Body>) -> reqwest::Response {
        self.client.post(format!("http://{}{path}", self.http)).body(body).send().await.unwrap()
    }

    async fn post(&self, path: &str, body: Value) -> Value {
        let response = self.send(path, body.to_string()).await;
        assert_eq!(response.status(), 200, "{}", response.text().await.unwrap());
        response.json().await.unwrap()
    }

    /// The chunks before `[DONE]`.
    async fn stream(&self, path: &str, mut body: Value) -> Vec<Value> {
        body["stream"] = json!(true);
        let text = self.send(path, body.to_string()).await.text().await.unwrap();
        let events = text.strip_suffix("data: [DONE]\n\n").unwrap_or_else(|| panic!("no end in {text}"));
        events.lines().filter_map(|line| line.strip_prefix("data: ")).map(|data| data.parse().unwrap()).collect()
    }

    /// What the coordinator is asked for this body.
    async fn call_for(&self, path: &str, body: Value) -> GenerateRequest {
        self.post(path, body).await;
        self.coordinator.calls().pop().unwrap()
    }
}

/// Checks the status and OpenAI's shape, and returns the error.
async fn error_of(response: reqwest::Response, status: u16) -> Value {
    let actual = response.status();
    let error = response.json::<Value>().await.unwrap()["error"].take();
    assert_eq!(actual, status, "{error}");
    assert_eq!(error.as_object().unwrap().keys().collect::<Vec<_>>(), ["message", "type", "param", "code"]);
    error
}

async fn eventually(mut condition: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), poll).await.expect("the condition never held");
}

fn ids(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

fn user(content: &str) -> Value {
    json!([{"role": "user", "content": content}])
}

fn merged(mut base: Value, extra: Value) -> Value {
    base.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    base
}
