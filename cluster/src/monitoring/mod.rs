//! The metrics of a process, and the `/health`, `/ready` and `/metrics` routes that every role serves.

mod histogram;
mod scrape;

use std::{
    fmt::{self, Write},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use flotilla_proto::internal::BUILD;
use prometheus_client::{
    encoding::text::encode,
    registry::{Metric, Registry},
};

pub use histogram::{Histogram, REQUEST_TIMES, STEP_TIMES};
pub use scrape::{Rows, Scrape};

/// The one format that every scraper reads: inference gateways and KEDA know no other.
const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// One registry for all the roles in a process. Clones share it.
#[derive(Clone)]
pub struct Metrics(Arc<Mutex<Registry>>);

impl Default for Metrics {
    fn default() -> Self {
        let (metrics, build) = (Self(Arc::default()), Rows::from_iter([([("version", BUILD)], ())]));
        metrics.collect(move |scrape| scrape.gauge(&build, "flotilla_build_info", "This process's version", |()| 1.0));
        metrics
    }
}

impl Metrics {
    /// Exposes `metric` as `flotilla_<name>` (a counter also gains `_total`), and hands it back.
    pub fn register<M: Metric + Clone>(&self, name: &str, help: &str, metric: M) -> M {
        self.registry().register(format!("flotilla_{name}"), help, metric.clone());
        metric
    }

    /// Calls `source` at each scrape. It gives names in full.
    pub fn collect(&self, source: impl Fn(&mut Scrape) -> fmt::Result + Send + Sync + 'static) {
        self.registry().register_collector(Box::new(scrape::Source(source)));
    }

    fn registry(&self) -> MutexGuard<'_, Registry> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn render(&self) -> Result<String, fmt::Error> {
        let mut text = String::new();
        encode(&mut text, &self.registry())?;
        prometheus_text(&text)
    }
}

/// The encoder writes OpenMetrics, which describes a counter under a name without `_total`, and marks its end.
fn prometheus_text(open_metrics: &str) -> Result<String, fmt::Error> {
    let mut text = String::with_capacity(open_metrics.len());
    let mut lines = open_metrics.lines().filter(|&line| line != "# EOF").peekable();
    while let Some(line) = lines.next() {
        match line.strip_prefix("# HELP ").and_then(|rest| rest.split_once(' ')) {
            Some((name, help)) if lines.next_if(|next| next.ends_with(" counter")).is_some() => {
                writeln!(text, "# HELP {name}_total {help}\n# TYPE {name}_total counter")?;
            }
            _ => writeln!(text, "{line}")?,
        }
    }
    Ok(text)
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
        text.map(|text| ([(CONTENT_TYPE, PROMETHEUS_TEXT)], text))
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
        assert!(metrics.render().unwrap().contains("# TYPE flotilla_things_total counter\n"));
    }

    #[test]
    fn a_histogram_counts_shares_and_what_another_hands_it() {
        let (metrics, ms) = (Metrics::default(), std::time::Duration::from_millis);
        let [own, other] = [(); 2].map(|()| Histogram::new(&[1_000, 10_000]));
        own.observe(ms(1));
        own.observe_shares(ms(30), 3);
        own.observe_shares(ms(5), 0);
        other.observe(ms(2_000));
        let (counts, micros) = other.take();
        own.merge(&counts, micros);
        assert_eq!(other.take(), (vec![0; 3], 0));
        let rows = Rows::single(own);
        metrics.collect(move |scrape| scrape.histogram(&rows, "t", "Times", |it| it));
        let expected =
            "t_sum 2.031\nt_count 5\nt_bucket{le=\"0.001\"} 1\nt_bucket{le=\"0.01\"} 4\nt_bucket{le=\"+Inf\"} 5\n";
        let text = metrics.render().unwrap();
        assert!(text.ends_with(expected), "{text}");
    }
}
