//! Typed access to one cluster's records: reading, writing, following, registering and electing.

mod batch;
mod election;
mod follower;
mod keyspace;
mod registration;
#[cfg(test)]
mod tests;

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, SystemTime},
};

use prometheus_client::metrics::gauge::Gauge;
use tokio::runtime;

use crate::{
    Record, View, ViewReceiver,
    monitoring::Metrics,
    store::{Endpoint, EtcdAccess, EtcdStore, Keys, MemoryStore, Revision, Store, StoreError},
};
pub use batch::Batch;
pub(crate) use batch::path;
pub use election::Leadership;
use keyspace::Keyspace;
pub use registration::Registration;

/// How long a record outlives a process that is killed or cut off.
const LEASE_LIFE: Duration = Duration::from_secs(3);
const RENEWAL_INTERVAL: Duration = Duration::from_millis(750);
const RETRY_DELAY: Duration = Duration::from_millis(250);

/// A handle on the records under `/flotilla/<cluster>/v1/`. Its tasks run on the Tokio runtime that it was made on.
#[derive(Clone)]
pub struct Cluster {
    name: Arc<str>,
    keys: Arc<Keyspace>,
    view: Arc<OnceLock<ViewReceiver>>,
    runtime: runtime::Handle,
}

impl Cluster {
    /// etcd need not be running yet.
    pub fn etcd(endpoints: &[Endpoint], access: EtcdAccess, name: &str) -> Self {
        let milliseconds = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        Self::new(Arc::new(EtcdStore::new(endpoints, access)), name, milliseconds)
    }

    /// A cluster whose roles all live in this process.
    pub fn in_process() -> Self {
        Self::new(Arc::new(MemoryStore::default()), "local", || 0)
    }

    fn new(store: Arc<dyn Store>, name: &str, clock: fn() -> u64) -> Self {
        let keys = Arc::new(Keyspace::new(store, name, clock));
        Self { name: name.into(), keys, view: Arc::default(), runtime: runtime::Handle::current() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// A copy of the records that follows the store, and keeps its content while the store is away.
    pub fn view(&self) -> ViewReceiver {
        self.view.get_or_init(|| follower::spawn(self.keys.clone(), &self.runtime)).clone()
    }

    /// The records as they are now. It writes nothing, even to a store that has never held this cluster.
    pub async fn snapshot(&self) -> Result<View, StoreError> {
        Ok(follower::snapshot(&self.keys, self.keys.store.read(Keys::Under(&self.keys.prefix)).await?))
    }

    /// Exposes whether the store answers this process.
    pub fn monitor(&self, metrics: &Metrics) {
        let connected =
            metrics.register("etcd_connected", "1 while etcd answers this process", Gauge::<i64>::default());
        let mut view = self.view();
        self.runtime.spawn(async move {
            loop {
                connected.set(view.borrow_and_update().link.is_up().into());
                if view.changed().await.is_err() {
                    return;
                }
            }
        });
    }

    pub async fn put<R: Record>(&self, record: &R) -> Result<Revision, StoreError> {
        self.commit(Batch::putting(record)).await
    }

    pub async fn delete<R: Record>(&self, name: &str) -> Result<Revision, StoreError> {
        self.commit(Batch::deleting::<R>(name)).await
    }

    /// A view that has reached the revision returned shows the writes.
    pub async fn commit(&self, batch: Batch) -> Result<Revision, StoreError> {
        loop {
            match self.keys.commit(&self.keys.incarnation().await?, &batch, None).await {
                Err(StoreError::Conflict) if batch.required.is_empty() => {}
                outcome => return outcome,
            }
        }
    }

    /// Keeps the record in the store for as long as this process runs and holds the registration.
    pub fn register<R: Record + Send + 'static>(&self, record: R) -> Registration<R> {
        Registration::spawn(self.keys.clone(), record, &self.runtime)
    }

    /// Waits, through any outage, until this candidate leads.
    pub async fn campaign(&self, id: &str) -> Leadership {
        election::campaign(self, id).await
    }

    /// Ends this candidate's term now, if it leads, without waiting for its lease.
    pub async fn depose(&self, id: &str) -> Result<(), StoreError> {
        election::depose(&self.keys, id).await
    }
}
