//! What the router counts.

use flotilla_cluster::monitoring::{Metrics, label_value};
use prometheus_client::metrics::{
    counter::Counter,
    family::Family,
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
}

/// One model's series, looked up once so that counting a token takes no lock.
#[derive(Clone)]
pub struct ModelMetrics {
    pub requests: Counter,
    pub prompt_tokens: Counter,
    pub completion_tokens: Counter,
    pub first_token_seconds: Histogram,
}

impl RouterMetrics {
    pub fn register(metrics: &Metrics) -> Self {
        let counters = |name, help| metrics.register(name, help, Family::default());
        let seconds: fn() -> Histogram = || Histogram::new(exponential_buckets(0.002, 2.0, 16));
        Self {
            errors: counters("router_errors", "Requests that were refused or failed"),
            requests: counters("router_requests", "Requests that a replica accepted"),
            prompt_tokens: counters("router_prompt_tokens", "Prompt tokens of accepted requests"),
            completion_tokens: counters("router_completion_tokens", "Tokens generated for clients"),
            first_token_seconds: metrics.register(
                "router_first_token_seconds",
                "Time from sending a request to a replica to its first token",
                Family::new_with_constructor(seconds),
            ),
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
        }
    }
}
