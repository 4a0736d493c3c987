//! The coordinator. Each one schedules the replicas assigned to it, and the elected one also makes the assignments.

mod cache;
pub mod drafter;
mod encoders;
pub mod experts;
mod leader;
mod media;
mod metrics;
mod peers;
pub mod planner;
mod reconciler;
mod replica;
mod scheduler;
mod service;
#[cfg(test)]
mod tests;
mod ticks;

use std::{
    hash::{BuildHasher, RandomState},
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use flotilla_cluster::{Cluster, CoordinatorRecord, Link, Registration, monitoring::Metrics};
use flotilla_proto::internal::{BUILD, coordinator_server};
use tokio_util::sync::CancellationToken;

use metrics::CoordinatorMetrics;
use peers::Peers;
use reconciler::Reconciler;
use service::Service;

#[derive(Clone, Debug)]
pub struct Options {
    pub id: String,
    /// The `host:port` at which others reach [`Coordinator::service`].
    pub address: String,
    /// How long the leader waits for more workers after one arrives.
    pub arrival_wait: Duration,
    /// How long a step may take, in place of the default for its kind of device.
    pub step_timeout: Option<Duration>,
    /// How often the leader considers moving experts; `None` is never.
    pub rebalance_interval: Option<Duration>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            id: "coordinator".into(),
            address: String::new(),
            arrival_wait: Duration::from_secs(1),
            step_timeout: None,
            rebalance_interval: None,
        }
    }
}

pub struct Coordinator {
    cluster: Cluster,
    options: Options,
    record: CoordinatorRecord,
    service: Service,
    metrics: CoordinatorMetrics,
    draining: CancellationToken,
}

impl Coordinator {
    pub fn new(cluster: Cluster, options: Options, metrics: &Metrics) -> Self {
        let record = CoordinatorRecord {
            id: options.id.clone(),
            // Tools that read JSON keep only 53 bits.
            instance: RandomState::new().hash_one(&options.id) >> 11,
            address: options.address.clone(),
            build: BUILD.to_owned(),
            draining: false,
        };
        let service = Service::new(record.instance);
        experts::metrics::register(metrics, &service);
        let metrics = CoordinatorMetrics::register(metrics, record.id.clone(), cluster.view());
        Self { cluster, options, record, service, metrics, draining: CancellationToken::new() }
    }

    /// Serve it at [`Options::address`] until [`Self::run`] returns.
    pub fn service(&self) -> impl coordinator_server::Coordinator + use<> {
        self.service.clone()
    }

    /// A coordinator is ready once it has read the store, whether or not it leads, and until it drains.
    pub fn readiness(&self) -> impl Fn() -> Result<(), String> + Clone + Send + Sync + use<> {
        let (view, draining) = (self.cluster.view(), self.draining.clone());
        move || match view.borrow().link {
            _ if draining.is_cancelled() => Err("this coordinator is draining".to_owned()),
            Link::Connecting => Err("this coordinator has not reached etcd yet".to_owned()),
            _ => Ok(()),
        }
    }

    /// After `shutdown` it hands its replicas over and returns. Dropping the future stops them at once.
    pub async fn run(self, shutdown: CancellationToken) {
        let registration = self.cluster.register(self.record.clone());
        let (peers, resign) = (Peers::new(self.record.clone()), CancellationToken::new());
        let leading = leader::stand(&self.cluster, &self.record, &self.options, peers.down(), &resign);
        let reconciler = Reconciler::new(&self.record, &self.service, &self.metrics, self.options.step_timeout);
        let serving = async {
            tokio::select! {
                () = reconciler.run(self.cluster.view()) => {}
                () = reconciler::publish(&self.cluster, &self.service) => {}
                () = peers.watch(&self.cluster) => {}
                () = self.drain(&shutdown, &registration, &peers) => {}
            }
            resign.cancel();
        };
        tokio::join!(leading, serving);
        registration.revoke().await;
    }

    /// With nobody to hand its replicas to, it serves them until they are idle, and leaves them for the next. In an
    /// upgrade the next is of another build and could not run them, so it stays until their workers have gone.
    async fn drain(&self, shutdown: &CancellationToken, registration: &Registration<CoordinatorRecord>, peers: &Peers) {
        shutdown.cancelled().await;
        self.draining.cancel();
        registration.update(|record| record.draining = true);
        let (view, down, mut ticks) = (self.cluster.view(), peers.down(), ticks::start());
        loop {
            let stations = self.service.stations();
            let is_succeeded = {
                let (view, down) = (view.borrow(), down.borrow());
                let stays = |it: &CoordinatorRecord| it.id != self.record.id && !it.draining && !down.contains(it);
                view.link != Link::Lost && view.coordinators.values().any(stays)
            };
            if stations.iter().all(|station| !is_succeeded && station.sequences() == 0) {
                return;
            }
            ticks.tick().await;
        }
    }
}

/// No lock here guards an invariant that a panic could break.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
