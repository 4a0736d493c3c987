//! The gRPC service that routers and other coordinators call.

mod limits;
mod mailbox;
mod session;
mod station;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use flotilla_proto::internal::{GenerateRequest, Pulse, Supplied, SupplyRequest, WatchRequest, coordinator_server};
use futures::{StreamExt, stream};
use tokio::{sync::watch, time::timeout};
use tonic::{Request, Response, Status};

use crate::lock;
pub use limits::Limits;
pub use session::{Event, Port, Session};
pub use station::Station;

const PULSE_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Service {
    instance: u64,
    stations: Arc<Mutex<BTreeMap<String, Arc<Station>>>>,
    changes: watch::Sender<()>,
}

impl Service {
    pub fn new(instance: u64) -> Self {
        Self { instance, stations: Arc::default(), changes: watch::Sender::default() }
    }

    /// Signals whenever a replica comes, goes or changes state.
    pub fn changes(&self) -> &watch::Sender<()> {
        &self.changes
    }

    pub fn stations(&self) -> Vec<Arc<Station>> {
        lock(&self.stations).values().cloned().collect()
    }

    pub fn route(&self, replica: &str, station: Option<Arc<Station>>) {
        match station {
            Some(station) => lock(&self.stations).insert(replica.to_owned(), station),
            None => lock(&self.stations).remove(replica),
        };
        self.changes.send_replace(());
    }

    fn pulse(&self, expert_counts: bool) -> Pulse {
        let replicas = self.stations().iter().map(|station| station.pulse(expert_counts)).collect();
        Pulse { instance: self.instance, replicas }
    }
}

#[tonic::async_trait]
impl coordinator_server::Coordinator for Service {
    type GenerateStream = session::Updates;
    type WatchStream = stream::BoxStream<'static, Result<Pulse, Status>>;

    async fn generate(&self, request: Request<GenerateRequest>) -> Result<Response<Self::GenerateStream>, Status> {
        let request = request.into_inner();
        let station = lock(&self.stations).get(&request.replica).cloned();
        let session = station.and_then(|station| station.session_for(&request));
        let refusal = || Status::unavailable(format!("replica {:?} is not taking requests", request.replica));
        session.ok_or_else(refusal)?.submit(request).map(Response::new)
    }

    async fn supply(&self, request: Request<SupplyRequest>) -> Result<Response<Supplied>, Status> {
        let request = request.into_inner();
        let station = lock(&self.stations).get(&request.replica).cloned();
        if let Some(session) = station.and_then(|station| station.session()) {
            session.supply(request);
        }
        Ok(Response::new(Supplied {}))
    }

    async fn watch(&self, request: Request<WatchRequest>) -> Result<Response<Self::WatchStream>, Status> {
        let WatchRequest { expert_counts } = request.into_inner();
        let mut changes = self.changes.subscribe();
        changes.mark_changed();
        let pulses = stream::unfold((self.clone(), changes), move |(service, mut changes)| async move {
            let _ = timeout(PULSE_INTERVAL, changes.changed()).await;
            Some((Ok(service.pulse(expert_counts)), (service, changes)))
        });
        Ok(Response::new(pulses.boxed()))
    }
}
