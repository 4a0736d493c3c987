//! What is recorded of each request for tokens, however it ends: one usage record, one span, and its total time.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use axum::http::{Extensions, HeaderMap};
use flotilla_cluster::trace::{self, KeyValue, Parent, Span, SpanKind, count};

use crate::{
    auth::KeyName,
    error::{ApiError, ErrorKind},
    generation::{Finish, Identity, Usage},
    metrics::ModelMetrics,
    request::{Input, Request, ValidRequest},
    request_id::RequestId,
};

/// The records are made when its last clone is dropped.
#[derive(Clone)]
pub struct Account(Arc<Books>);

struct Books {
    id: RequestId,
    key: Option<KeyName>,
    protocol: &'static str,
    opened: Instant,
    trace_id: Option<String>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    span: Span,
    /// The name that the operator gave it, never the client's text.
    model: Option<(String, Arc<ModelMetrics>)>,
    response_id: Option<String>,
    usage: Usage,
    resumes: u32,
    finishes: Vec<&'static str>,
    outcome: Outcome,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Outcome {
    #[default]
    Cancelled,
    Completed,
    /// Only the kind is kept: the message may quote the client.
    Failed(ErrorKind),
}

impl Account {
    pub fn open(protocol: &'static str, headers: &HeaderMap, extensions: &Extensions) -> Self {
        let id = extensions.get().cloned().unwrap_or_else(|| RequestId::new(headers));
        let (client, opened) = (Parent::of_client(|name| headers.get(name)?.to_str().ok()), Instant::now());
        let span = client.span("request", SpanKind::Server, opened);
        let trace_id = client.trace_id().or_else(|| span.as_parent().trace_id());
        let state = Mutex::new(State { span, ..State::default() });
        Self(Arc::new(Books { id, key: extensions.get().cloned(), protocol, opened, trace_id, state }))
    }

    pub fn id(&self) -> &RequestId {
        &self.0.id
    }

    pub fn trace(&self) -> Parent {
        self.state().span.as_parent()
    }

    pub fn is_for(&self, model: &str, metrics: &Arc<ModelMetrics>, request: &Request) {
        let operation = match request.input {
            _ if request.options.embedding.is_some() => "embeddings",
            Input::Chat(_) => "chat",
            _ => "text_completion",
        };
        let mut state = self.state();
        // A request that waits may be prepared again.
        if state.model.replace((model.to_owned(), metrics.clone())).is_none() {
            state.span.rename(format!("{operation} {model}"));
            state.span.describe(|| {
                [
                    KeyValue::new("gen_ai.operation.name", operation),
                    KeyValue::new("gen_ai.request.model", model.to_owned()),
                ]
            });
        }
    }

    /// Replicas have queued every choice.
    pub fn accepted(&self, identity: &Identity, request: &ValidRequest) {
        let mut state = self.state();
        state.response_id = Some(identity.id.clone());
        // By way of the shortest digits, so that 0.7 stays 0.7.
        let decimal = |name, value: f32| KeyValue::new(name, value.to_string().parse::<f64>().unwrap_or_default());
        state.span.describe(|| {
            [
                KeyValue::new("gen_ai.response.id", identity.id.clone()),
                KeyValue::new("gen_ai.response.model", identity.model.clone()),
                count("gen_ai.request.max_tokens", request.prompt_of(0).max_tokens),
                count("gen_ai.request.choice.count", request.n),
                decimal("gen_ai.request.temperature", request.sampling.temperature),
                decimal("gen_ai.request.top_p", request.sampling.top_p),
            ]
        });
    }

    pub fn resumed(&self) {
        self.state().resumes += 1;
    }

    /// One of the request's `choices` has reached its end.
    pub fn finished(&self, finish: &Finish, choices: usize) {
        let mut state = self.state();
        state.finishes.push(finish.reason());
        if state.finishes.len() == choices {
            state.outcome = Outcome::Completed;
        }
    }

    pub fn failed(&self, error: &ApiError) {
        self.state().outcome = Outcome::Failed(error.kind);
    }

    pub fn charge(&self, usage: Usage) {
        self.state().usage = usage;
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Books {
    fn drop(&mut self) {
        let State { span, model, response_id, usage, resumes, finishes, outcome } =
            self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        let (key, took) = (self.key.as_ref().map(KeyName::as_str), self.opened.elapsed());
        let (ending, error) = match *outcome {
            Outcome::Completed => ("completed", None),
            Outcome::Cancelled => ("cancelled", None),
            Outcome::Failed(kind) => (if response_id.is_some() { "failed" } else { "refused" }, Some(kind.code())),
        };
        match (&model, *outcome) {
            (Some((_, metrics)), Outcome::Completed) => metrics.request_time.observe(took),
            (Some((_, metrics)), Outcome::Cancelled) => drop(metrics.cancellations.inc()),
            (_, Outcome::Failed(kind @ (ErrorKind::Internal | ErrorKind::Unavailable))) => span.fail(kind.code()),
            _ => {}
        }
        tracing::info!(
            target: "flotilla::usage",
            request_id = &*self.id.shown,
            response_id = response_id.as_deref(),
            trace_id = self.trace_id.as_deref(),
            protocol = self.protocol,
            key_name = key,
            model = model.as_ref().map(|(name, _)| name.as_str()),
            outcome = ending,
            error,
            prompt_tokens = usage.prompt_tokens,
            cached_tokens = usage.cached_tokens,
            output_tokens = usage.completion_tokens,
            resumes = *resumes,
            duration_ms = took.as_millis() as u64,
            "usage"
        );
        span.describe(|| {
            let always = [
                KeyValue::new("gen_ai.provider.name", "flotilla"),
                trace::names("gen_ai.response.finish_reasons", finishes.iter().copied()),
                count("gen_ai.usage.input_tokens", usage.prompt_tokens),
                count("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens),
                count("gen_ai.usage.output_tokens", usage.completion_tokens),
                KeyValue::new("flotilla.request_id", self.id.shown.clone()),
                KeyValue::new("flotilla.protocol", self.protocol),
                KeyValue::new("flotilla.outcome", ending),
                count("flotilla.resumes", *resumes),
            ];
            let key = key.map(|name| KeyValue::new("flotilla.key_name", name.to_owned()));
            always.into_iter().chain(key).chain(error.map(|code| KeyValue::new("error.type", code)))
        });
    }
}
