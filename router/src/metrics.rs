//! What the router counts.

use flotilla_cluster::monitoring::{Metrics, label_value};
use prometheus_client::metrics::{
    counter::Counter,
    family::Family,
    gauge::Gauge,
    histogram::{Histogram, exponential_buckets},
};

use crate::error::ErrorKind;

type Label = [(&'static str, String); 1];

pub struct RouterMetrics {
    errors: Family<Label, Counter>,
    requests: Family<Label, Counter>,
    prompt_tokens: Family<Label, Counter>,
    completion_tokens: Family<Label, Counter>,
    first_token_seconds: Family<Label, Histogram>,
    resumes: Family<Label, Counter>,
    resume_pause_seconds: Family<Label, Histogram>,
    sequences: Family<Label, Gauge>,
    held_sequences: Family<Label, Gauge>,
}

/// One model's series, looked up once so that counting a token takes no lock.
#[derive(Clone)]
pub struct ModelMetrics {
    pub requests: Counter,
    pub prompt_tokens: Counter,
    pub completion_tokens: Counter,
    pub first_token_seconds: Histogram,
    pub resumes: Counter,
    pub resume_pause_seconds: Histogram,
    pub sequences: Gauge,
    pub held_sequences: Gauge,
}

impl RouterMetrics {
    pub fn register(metrics: &Metrics) -> Self {
        let counters = |name, help| metrics.register(name, help, Family::default());
        let seconds: fn() -> Histogram = || Histogram::new(exponential_buckets(0.002, 2.0, 16));
        let histograms = |name, help| metrics.register(name, help, Family::new_with_constructor(seconds));
        let gauges = |name, help| metrics.register(name, help, Family::default());
        Self {
            errors: counters("router_errors", "Requests that were refused or failed"),
            requests: counters("router_requests", "Requests that a replica accepted"),
            prompt_tokens: counters("router_prompt_tokens", "Prompt tokens of accepted requests"),
            completion_tokens: counters("router_completion_tokens", "Tokens generated for clients"),
            first_token_seconds: histograms("router_first_token_seconds", "Time from a request to its first token"),
            resumes: counters("router_resumes", "Choices that a replica accepted after they had lost one"),
            resume_pause_seconds: histograms("router_resume_pause_seconds", "Time from a lost replica to a token"),
            sequences: gauges("router_sequences", "Choices that are running or waiting on a replica"),
            held_sequences: gauges("router_held_sequences", "Choices that wait in the router for a replica"),
        }
    }

    pub fn count_error(&self, kind: ErrorKind) {
        self.errors.get_or_create(&[("code", kind.code().to_owned())]).inc();
    }

    pub fn of_model(&self, name: &str) -> ModelMetrics {
        let label = [("model", label_value(name))];
        ModelMetrics {
            requests: self.requests.get_or_create_owned(&label),
            prompt_tokens: self.prompt_tokens.get_or_create_owned(&label),
            completion_tokens: self.completion_tokens.get_or_create_owned(&label),
            first_token_seconds: self.first_token_seconds.get_or_create_owned(&label),
            resumes: self.resumes.get_or_create_owned(&label),
            resume_pause_seconds: self.resume_pause_seconds.get_or_create_owned(&label),
            sequences: self.sequences.get_or_create_owned(&label),
            held_sequences: self.held_sequences.get_or_create_owned(&label),
        }
    }

    pub fn forget_model(&self, name: &str) {
        let label = [("model", label_value(name))];
        for counters in [&self.requests, &self.prompt_tokens, &self.completion_tokens, &self.resumes] {
            counters.remove(&label);
        }
        for histograms in [&self.first_token_seconds, &self.resume_pause_seconds] {
            histograms.remove(&label);
        }
        for gauges in [&self.sequences, &self.held_sequences] {
            gauges.remove(&label);
        }
    }
}
