//! What a coordinator shows at `/metrics`.

mod members;
mod replica;
mod stage;

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex},
};

use flotilla_cluster::{
    Assignment, FailureKind, View, ViewReceiver,
    monitoring::{Metrics, Rows, Scrape},
};
use prometheus_client::metrics::counter::Counter;

use crate::lock;
pub use replica::{EncoderMetrics, Load, ReplicaMetrics};

const FAILURE_KINDS: [(FailureKind, &str); 6] = [
    (FailureKind::Lost, "lost"),
    (FailureKind::Stuck, "stuck"),
    (FailureKind::Cut, "cut"),
    (FailureKind::Crash, "crash"),
    (FailureKind::Load, "load"),
    (FailureKind::Refused, "refused"),
];

pub struct CoordinatorMetrics(Arc<Mutex<Known>>);

#[derive(Default)]
struct Known {
    replicas: BTreeMap<String, Arc<replica::Figures>>,
    models: BTreeMap<String, Arc<History>>,
}

/// Counted by model, since a replica that fails may be gone before the next scrape.
#[derive(Default)]
struct History {
    epochs: Counter,
    failures: [Counter; FAILURE_KINDS.len()],
}

impl CoordinatorMetrics {
    pub fn register(metrics: &Metrics, own_id: String, view: ViewReceiver) -> Self {
        let known = Arc::<Mutex<Known>>::default();
        metrics.collect(move |scrape| members::scrape(scrape, &own_id, &view.borrow()));
        let scraped = known.clone();
        metrics.collect(move |scrape| lock(&scraped).scrape(scrape));
        Self(known)
    }

    /// A model's counters exist from the start, so that their first rise shows.
    pub fn follow(&self, view: &View) {
        let models = &mut lock(&self.0).models;
        models.retain(|name, _| view.models.contains_key(name));
        for name in view.models.keys() {
            models.entry(name.clone()).or_default();
        }
    }

    /// Replicas come and go for as long as the process runs, so their series must go too.
    pub fn forget(&self, replica: &Assignment) {
        lock(&self.0).replicas.remove(&replica.id);
    }

    pub fn of(&self, replica: &Assignment) -> ReplicaMetrics {
        let mut known = lock(&self.0);
        let history = known.models.entry(replica.model.name.clone()).or_default().clone();
        let figures = known.replicas.entry(replica.id.clone());
        ReplicaMetrics::new(figures.or_insert_with(|| Arc::new(replica::Figures::new(replica))).clone(), history)
    }
}

impl Known {
    fn scrape(&self, scrape: &mut Scrape) -> fmt::Result {
        let models: Rows<_> = self.models.iter().map(|(name, history)| ([("model", name)], history)).collect();
        scrape
            .counter(&models, "flotilla_epochs", "Times that a replica began to serve", |it| it.epochs.get() as f64)?;
        let failures = self.models.iter().flat_map(|(name, history)| {
            let kinds = FAILURE_KINDS.iter().zip(&history.failures);
            kinds.map(|((_, kind), count)| ([("model", name.as_str()), ("kind", *kind)], count.get() as f64))
        });
        let help = "Times that a replica lost a worker or could not form";
        scrape.counter(&failures.collect(), "flotilla_replica_failures", help, |&count| count)?;
        replica::scrape(scrape, &self.replicas.values().map(|figures| &**figures).collect::<Vec<_>>())
    }
}
