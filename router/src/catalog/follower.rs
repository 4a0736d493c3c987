//! Keeps the catalog in step with the cluster's store.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use flotilla_cluster::{ModelSpec, ReplicaRecord, View, ViewReceiver, rpc};
use flotilla_proto::internal::coordinator_client::CoordinatorClient;
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::sync::watch;
use tonic::transport::Channel;

use super::{Catalog, Entry, Model, ModelState, Replica, replica::Load};
use crate::metrics::RouterMetrics;

struct KnownModel {
    spec: ModelSpec,
    created: i64,
    state: ModelState,
}

/// What outlives one version of the catalog.
#[derive(Default)]
struct Follower {
    models: HashMap<String, KnownModel>,
    loading: FuturesUnordered<BoxFuture<'static, (ModelSpec, ModelState)>>,
    coordinators: HashMap<String, CoordinatorClient<Channel>>,
    loads: HashMap<String, Load>,
}

/// Runs until the view ends.
pub async fn follow(mut view: ViewReceiver, catalog: &watch::Sender<Catalog>, metrics: &RouterMetrics) {
    let mut follower = Follower::default();
    loop {
        catalog.send_replace(follower.catalog(&view.borrow_and_update(), metrics));
        tokio::select! {
            changed = view.changed() => if changed.is_err() { return },
            Some((spec, state)) = follower.loading.next() => {
                if let Some(known) = follower.models.get_mut(&spec.name).filter(|known| known.spec == spec) {
                    known.state = state;
                }
            }
        }
    }
}

pub fn unix_time() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs() as i64)
}

impl Follower {
    fn catalog(&mut self, view: &View, metrics: &RouterMetrics) -> Catalog {
        self.models.retain(|name, known| view.models.get(name) == Some(&known.spec));
        self.loads.retain(|id, _| view.replicas.contains_key(id));
        self.coordinators.retain(|address, _| view.replicas.values().any(|replica| replica.coordinator == *address));
        Catalog(view.models.values().map(|spec| Arc::new(self.entry(spec, view, metrics))).collect())
    }

    fn entry(&mut self, spec: &ModelSpec, view: &View, metrics: &RouterMetrics) -> Entry {
        let replicas = view.serving_replicas(&spec.name).filter_map(|record| self.connect(record)).collect();
        let known = self.models.entry(spec.name.clone()).or_insert_with(|| {
            self.loading.push(load(spec.clone()).boxed());
            KnownModel { spec: spec.clone(), created: unix_time(), state: ModelState::Loading }
        });
        let records = || view.replicas.values().filter(|record| record.model == spec.name);
        Entry {
            names: [&spec.name].into_iter().chain(&spec.aliases).cloned().collect(),
            created: known.created,
            state: known.state.clone(),
            replicas,
            replica_context: records().map(|record| record.context_length).filter(|&length| length > 0).min(),
            last_error: records().find_map(|record| record.last_error.clone()),
            metrics: metrics.of_model(&spec.name),
        }
    }

    fn connect(&mut self, record: &ReplicaRecord) -> Option<Replica> {
        let address = &record.coordinator;
        if !self.coordinators.contains_key(address) {
            let client = rpc::coordinator_client(address).inspect_err(
                |error| tracing::warn!(replica = record.id, address, %error, "not a coordinator's address"),
            );
            self.coordinators.insert(address.clone(), client.ok()?);
        }
        let load = self.loads.entry(record.id.clone()).or_default().clone();
        Some(Replica { id: record.id.clone(), coordinator: self.coordinators.get(address)?.clone(), load })
    }
}

async fn load(spec: ModelSpec) -> (ModelSpec, ModelState) {
    let wanted = spec.clone();
    let loaded = tokio::task::spawn_blocking(move || Model::load(&wanted).map_err(|error| error.to_string())).await;
    match loaded.unwrap_or_else(|error| Err(format!("reading its tokenizer failed: {error}"))) {
        Ok(model) => (spec, ModelState::Loaded(Arc::new(model))),
        Err(cause) => (spec, ModelState::Failed(cause)),
    }
}
