//! Reads a process's `/metrics`.

use crate::{Api, OVERLAP_TRIES, eventually};

impl Api {
    /// The sum of a metric over the series whose labels contain `label`. `None` if there is no such series.
    pub async fn sum(&self, name: &str, label: &str) -> Option<f64> {
        let text = self.get("/metrics").await.text;
        text.lines()
            .filter(|line| line.strip_prefix(name).is_some_and(|rest| rest.starts_with([' ', '{'])))
            .filter(|line| line.contains(label))
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .reduce(|sum, value| sum + value)
    }

    /// The sum of a metric over its labels.
    pub async fn metric(&self, name: &str) -> f64 {
        self.sum(name, "").await.unwrap_or_else(|| panic!("{} has no metric {name}", self.url))
    }

    pub async fn await_metric(&self, name: &str, value: f64) {
        eventually(&format!("{name} is {value}"), async || self.sum(name, "").await == Some(value)).await;
    }

    /// Waits until no request is left and no page is in use.
    pub async fn await_idle(&self) {
        for name in ["flotilla_requests_waiting", "flotilla_requests_running", "flotilla_kv_pages_used"] {
            self.await_metric(name, 0.0).await;
        }
    }

    /// Repeats `load`, which is given the number of the try, until it causes a preemption. Returns what that try gave.
    pub async fn with_preemption<T>(&self, what: &str, mut load: impl AsyncFnMut(usize) -> T) -> T {
        let before = self.metric("flotilla_preemptions_total").await;
        for attempt in 0..OVERLAP_TRIES {
            let outcome = load(attempt).await;
            if self.metric("flotilla_preemptions_total").await > before {
                return outcome;
            }
        }
        panic!("{what}: nothing was preempted");
    }

    /// The sequences that this router has sent again after they lost their replica.
    pub async fn resumes(&self) -> usize {
        self.sum("flotilla_router_resumes_total", "").await.unwrap_or(0.0) as usize
    }

    /// The sequences that run on one of this coordinator's replicas.
    pub async fn running_on(&self, replica: &str) -> usize {
        self.sum("flotilla_requests_running", &format!("replica=\"{replica}\"")).await.unwrap_or(0.0) as usize
    }
}
