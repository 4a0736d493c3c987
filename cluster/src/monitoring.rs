//! The metrics of a process, and the `/health`, `/ready` and `/metrics` routes that every role serves.

use std::sync::{Arc, Mutex, PoisonError};

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use prometheus_client::{
    encoding::text::encode,
    registry::{Metric, Registry},
};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// One registry for all the roles in a process. Clones share it.
#[derive(Clone)]
pub struct Metrics(Arc<Mutex<Registry>>);

impl Default for Metrics {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Registry::with_prefix("flotilla"))))
    }
}

impl Metrics {
    /// Exposes `metric` as `flotilla_<name>` (a counter also gains `_total`), and hands it back.
    pub fn register<M: Metric + Clone>(&self, name: &str, help: &str, metric: M) -> M {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).register(name, help, metric.clone());
        metric
    }

    fn render(&self) -> Result<String, std::fmt::Error> {
        let mut text = String::new();
        encode(&mut text, &self.0.lock().unwrap_or_else(PoisonError::into_inner))?;
        Ok(text)
    }
}

/// Escapes text for use as a label's value, which the encoder writes as it is.
pub fn label_value(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

/// `/health` is 200 while the process runs. `/ready` is 200, or 503 with the reason that `readiness` gives.
pub fn routes(metrics: Metrics, readiness: impl Fn() -> Result<(), String> + Clone + Send + Sync + 'static) -> Router {
    let ready = move || async move {
        readiness().map(|()| "ready\n").map_err(|reason| (StatusCode::SERVICE_UNAVAILABLE, reason + "\n"))
    };
    let scrape = move || async move {
        let text = metrics.render().map_err(|_| StatusCode::INTERNAL_SERVER_ERROR);
        text.map(|text| ([(CONTENT_TYPE, OPEN_METRICS)], text))
    };
    Router::new().route("/health", get(|| async { "ok\n" })).route("/ready", get(ready)).route("/metrics", get(scrape))
}

#[cfg(test)]
mod tests {
    use prometheus_client::metrics::{counter::Counter, family::Family};

    use super::*;

    #[test]
    fn names_gain_the_prefix_and_labels_stay_text() {
        let metrics = Metrics::default();
        let family = metrics.register("things", "Things", Family::<[(&str, String); 1], Counter>::default());
        family.get_or_create(&[("model", label_value("a\"b\\c\nd"))]).inc();
        assert!(metrics.render().unwrap().contains(r#"flotilla_things_total{model="a\"b\\c\nd"} 1"#));
    }
}
