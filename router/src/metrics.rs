//! What the router counts.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use flotilla_cluster::monitoring::{Histogram, Metrics, REQUEST_TIMES, Rows, STEP_TIMES, Scrape};
use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};
use tokio::sync::watch;

use crate::{catalog::Catalog, error::ErrorKind, pool::Load};

/// Alerts watch these, and would miss the rise of a series that began at 1.
const ERRORS_FROM_ZERO: [ErrorKind; 3] = [ErrorKind::Overloaded, ErrorKind::Unavailable, ErrorKind::Internal];

type Models = Mutex<BTreeMap<String, Arc<ModelMetrics>>>;

pub struct RouterMetrics {
    errors: Family<[(&'static str, &'static str); 1], Counter>,
    models: Arc<Models>,
}

/// One model's series. Counting a token takes no lock and looks nothing up.
pub struct ModelMetrics {
    pub requests: Counter,
    pub cancellations: Counter,
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub completion_tokens: Counter,
    pub resumes: Counter,
    pub sequences: Gauge,
    pub held_sequences: Gauge,
    pub first_token_time: Histogram,
    pub inter_token_time: Histogram,
    pub request_time: Histogram,
    pub resume_pause: Histogram,
}

impl Default for ModelMetrics {
    fn default() -> Self {
        let (requests, cancellations, prompt_tokens, cached_tokens, completion_tokens, resumes) = Default::default();
        Self {
            requests,
            cancellations,
            prompt_tokens,
            cached_tokens,
            completion_tokens,
            resumes,
            sequences: Gauge::default(),
            held_sequences: Gauge::default(),
            first_token_time: Histogram::new(REQUEST_TIMES),
            inter_token_time: Histogram::new(STEP_TIMES),
            request_time: Histogram::new(REQUEST_TIMES),
            resume_pause: Histogram::new(REQUEST_TIMES),
        }
    }
}

impl RouterMetrics {
    pub fn register(metrics: &Metrics, catalog: watch::Receiver<Catalog>) -> Self {
        let errors = metrics.register("router_errors", "Requests that were refused or failed", Family::default());
        let own = Self { errors, models: Arc::default() };
        for kind in ERRORS_FROM_ZERO {
            drop(own.errors.get_or_create(&[("code", kind.code())]));
        }
        let models = own.models.clone();
        metrics.collect(move |scrape| scrape_traffic(scrape, &models));
        metrics.collect(move |scrape| scrape_loads(scrape, &catalog));
        own
    }

    pub fn count_error(&self, kind: ErrorKind) {
        self.errors.get_or_create(&[("code", kind.code())]).inc();
    }

    pub fn of_model(&self, name: &str) -> Arc<ModelMetrics> {
        lock(&self.models).entry(name.to_owned()).or_default().clone()
    }

    pub fn forget_model(&self, name: &str) {
        lock(&self.models).remove(name);
    }
}

fn lock(models: &Models) -> MutexGuard<'_, BTreeMap<String, Arc<ModelMetrics>>> {
    models.lock().unwrap_or_else(PoisonError::into_inner)
}

fn scrape_traffic(scrape: &mut Scrape, models: &Models) -> fmt::Result {
    let rows: Rows<_> = lock(models).iter().map(|(name, model)| ([("model", name)], model.clone())).collect();
    let named = |name| format!("flotilla_router_{name}");
    let mut counter = |name, help, read: fn(&ModelMetrics) -> &Counter| {
        scrape.counter(&rows, &named(name), help, |it| read(it).get() as f64)
    };
    counter("requests", "Requests that a replica accepted", |it| &it.requests)?;
    counter("cancellations", "Requests whose client left before the end", |it| &it.cancellations)?;
    counter("prompt_tokens", "Prompt tokens of accepted requests", |it| &it.prompt_tokens)?;
    counter("cached_tokens", "Prompt tokens that came from the prefix cache", |it| &it.cached_tokens)?;
    counter("completion_tokens", "Tokens generated for clients", |it| &it.completion_tokens)?;
    counter("resumes", "Choices that a replica accepted after they had lost one", |it| &it.resumes)?;
    let mut gauge = |name, help, read: fn(&ModelMetrics) -> &Gauge| {
        scrape.gauge(&rows, &named(name), help, |it| read(it).get() as f64)
    };
    gauge("sequences", "Choices that are running or waiting on a replica", |it| &it.sequences)?;
    gauge("held_sequences", "Choices that wait in the router for a replica", |it| &it.held_sequences)?;
    let mut histogram =
        |name, help, read: fn(&Arc<ModelMetrics>) -> &Histogram| scrape.histogram(&rows, &named(name), help, read);
    histogram("first_token_seconds", "Time from a request to its first token", |it| &it.first_token_time)?;
    histogram("inter_token_seconds", "Time between the tokens of a choice", |it| &it.inter_token_time)?;
    histogram("request_seconds", "Time from a request to the end of its answer", |it| &it.request_time)?;
    histogram("resume_pause_seconds", "Time from a lost replica to a token", |it| &it.resume_pause)
}

/// Gateways scrape the pod that they route to, so it is routers that answer to vLLM's names.
fn scrape_loads(scrape: &mut Scrape, catalog: &watch::Receiver<Catalog>) -> fmt::Result {
    let loads = catalog.borrow().loads();
    let by = |label| loads.iter().map(|(name, load)| ([(label, name)], load)).collect::<Rows<&Load>>();
    scrape
        .gauge(&by("model"), "flotilla_router_replicas", "Replicas that take new requests", |it| it.replicas as f64)?;
    let rows = by("model_name");
    scrape.gauge(&rows, "vllm:num_requests_running", "This router's sequences that run", |it| it.running)?;
    scrape.gauge(&rows, "vllm:num_requests_waiting", "This router's sequences that wait", |it| it.waiting)?;
    scrape.gauge(&rows, "vllm:kv_cache_usage_perc", "The share of the model's KV pages in use, from 0 to 1", |it| {
        it.kv_pages_used as f64 / it.kv_pages.max(1) as f64
    })
}
