//! What a coordinator shows at `/metrics`.

use flotilla_cluster::{
    Assignment,
    monitoring::{Metrics, label_value},
};
use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};

use crate::scheduler::Stats;

type Labels = [(&'static str, String); 2];

fn labels(replica: &Assignment) -> Labels {
    [("model", label_value(&replica.model.name)), ("replica", label_value(&replica.id))]
}

pub struct CoordinatorMetrics {
    running: Family<Labels, Gauge>,
    waiting: Family<Labels, Gauge>,
    pages: Family<Labels, Gauge>,
    pages_used: Family<Labels, Gauge>,
    steps: Family<Labels, Counter>,
    preemptions: Family<Labels, Counter>,
    computed_tokens: Family<Labels, Counter>,
    cached_tokens: Family<Labels, Counter>,
    failures: Family<Labels, Counter>,
}

impl CoordinatorMetrics {
    pub fn register(metrics: &Metrics) -> Self {
        let gauge = |name, help| metrics.register(name, help, Family::default());
        let counter = |name, help| metrics.register(name, help, Family::default());
        Self {
            running: gauge("requests_running", "Sequences that hold KV pages"),
            waiting: gauge("requests_waiting", "Sequences in the queue, preempted ones included"),
            pages: gauge("kv_pages", "Pages in the KV pool"),
            pages_used: gauge("kv_pages_used", "KV pages that running sequences hold"),
            steps: counter("steps", "Steps sent to the workers"),
            preemptions: counter("preemptions", "Sequences set aside for lack of KV pages"),
            computed_tokens: counter("computed_tokens", "Tokens run through the model"),
            cached_tokens: counter("cached_tokens", "Tokens taken from the prefix cache"),
            failures: counter("replica_failures", "Times that a replica lost a worker or could not form"),
        }
    }

    /// Replicas come and go for as long as the process runs, so their series must go too.
    pub fn forget(&self, replica: &Assignment) {
        let labels = labels(replica);
        for gauges in [&self.running, &self.waiting, &self.pages, &self.pages_used] {
            gauges.remove(&labels);
        }
        for counters in [&self.steps, &self.preemptions, &self.computed_tokens, &self.cached_tokens, &self.failures] {
            counters.remove(&labels);
        }
    }

    pub fn of(&self, replica: &Assignment) -> ReplicaMetrics {
        let labels = labels(replica);
        ReplicaMetrics {
            running: self.running.get_or_create_owned(&labels),
            waiting: self.waiting.get_or_create_owned(&labels),
            pages: self.pages.get_or_create_owned(&labels),
            pages_used: self.pages_used.get_or_create_owned(&labels),
            steps: self.steps.get_or_create_owned(&labels),
            preemptions: self.preemptions.get_or_create_owned(&labels),
            computed_tokens: self.computed_tokens.get_or_create_owned(&labels),
            cached_tokens: self.cached_tokens.get_or_create_owned(&labels),
            failures: self.failures.get_or_create_owned(&labels),
            counted: Stats::default(),
        }
    }
}

pub struct ReplicaMetrics {
    running: Gauge,
    waiting: Gauge,
    pages: Gauge,
    pages_used: Gauge,
    steps: Counter,
    preemptions: Counter,
    computed_tokens: Counter,
    cached_tokens: Counter,
    failures: Counter,
    /// The part of this epoch's totals that the counters hold.
    counted: Stats,
}

impl ReplicaMetrics {
    pub fn epoch_began(&self, pages: u32) {
        self.pages.set(pages.into());
    }

    pub fn observe(&mut self, stats: Stats) {
        self.running.set(stats.running as i64);
        self.waiting.set(stats.waiting as i64);
        self.pages_used.set(stats.pages_used as i64);
        self.steps.inc_by(stats.steps - self.counted.steps);
        self.preemptions.inc_by(stats.preemptions - self.counted.preemptions);
        self.computed_tokens.inc_by(stats.computed_tokens - self.counted.computed_tokens);
        self.cached_tokens.inc_by(stats.cached_tokens - self.counted.cached_tokens);
        self.counted = stats;
    }

    pub fn clear_load(&mut self) {
        self.counted = Stats::default();
        self.observe(Stats::default());
        self.pages.set(0);
    }

    pub fn epoch_failed(&mut self) {
        self.clear_load();
        self.failures.inc();
    }
}
