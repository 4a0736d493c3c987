//! The coordinator: it splits a model over workers, forms them into replicas and schedules their batches.

mod cache;
mod layout;
mod metrics;
mod replica;
mod scheduler;
mod service;

use std::{
    io,
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
};

use flotilla_cluster::{Cluster, ModelSpec, ReplicaRecord, monitoring::Metrics, rpc, store::StoreError};
use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{net::TcpListener, runtime, sync::oneshot};

pub use layout::{Devices, Layout, LayoutError};
use metrics::CoordinatorMetrics;
use replica::{Assignment, Replica};
use service::Service;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("the coordinator cannot start")]
    Start(#[from] io::Error),
    #[error("the coordinator's gRPC server failed")]
    Server(#[from] tonic::transport::Error),
    #[error("a replica's scheduler stopped unexpectedly")]
    SchedulerStopped,
}

pub struct Coordinator {
    cluster: Cluster,
    listener: TcpListener,
    service: Service,
    metrics: CoordinatorMetrics,
    /// How each replica's thread ended. A thread stops when its receiver is dropped.
    replicas: FuturesUnordered<oneshot::Receiver<Result<(), Error>>>,
}

impl Coordinator {
    /// Routers will reach it at `listener`'s address.
    pub fn new(cluster: Cluster, listener: TcpListener, metrics: &Metrics) -> Self {
        let metrics = CoordinatorMetrics::register(metrics);
        Self { cluster, listener, service: Service::default(), metrics, replicas: FuturesUnordered::new() }
    }

    /// Records the layout's replicas over `workers`, which has an id for each of [`Layout::workers`]. A replica
    /// forms as soon as its workers are in the store, and again whenever it fails.
    pub async fn assign(&mut self, spec: &ModelSpec, layout: &Layout, workers: &[String]) -> Result<(), Error> {
        for workers in workers.chunks((layout.tp * layout.pp()) as usize) {
            let mut record = ReplicaRecord {
                id: format!("replica-{}", self.replicas.len()),
                model: spec.name.clone(),
                tp: layout.tp,
                pp: layout.pp(),
                workers: workers.to_vec(),
                coordinator: self.listener.local_addr()?.to_string(),
                ..ReplicaRecord::default()
            };
            record.epoch.revision = self.cluster.put(&record).await?.0;
            let replica = Replica {
                assignment: Assignment { spec: spec.clone(), layout: layout.clone() },
                metrics: self.metrics.of(&record),
                record,
                cluster: self.cluster.clone(),
                view: self.cluster.view().await?,
                service: self.service.clone(),
                service_runtime: runtime::Handle::current(),
            };
            self.replicas.push(spawn(replica)?);
        }
        Ok(())
    }

    /// Serves routers. Dropping the future stops every replica and fails its streams.
    pub async fn serve(mut self) -> Result<(), Error> {
        tokio::select! {
            served = rpc::serve_coordinator(self.listener, self.service) => Ok(served?),
            Some(ended) = self.replicas.next() => ended.unwrap_or(Err(Error::SchedulerStopped)),
        }
    }
}

/// A replica and its connections have a thread to themselves, so that no amount of client traffic delays a step.
fn spawn(replica: Replica) -> io::Result<oneshot::Receiver<Result<(), Error>>> {
    let (mut sender, receiver) = oneshot::channel();
    thread::Builder::new().name(replica.record.id.clone()).spawn(move || {
        let until_dropped = async {
            tokio::select! {
                ended = replica.run() => ended,
                () = sender.closed() => Ok(()),
            }
        };
        let runtime = runtime::Builder::new_current_thread().enable_all().build();
        let ended = runtime.map_err(Error::Start).and_then(|runtime| runtime.block_on(until_dropped));
        let _ = sender.send(ended);
    })?;
    Ok(receiver)
}

/// No lock here guards an invariant that a panic could break.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
