//! Stands between coordinators and a worker, to hold its steps back, or to make it one that heartbeats but finishes none.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use flotilla_proto::internal::worker_client::WorkerClient;
use flotilla_proto::internal::worker_server::{Worker, WorkerServer};
use flotilla_proto::internal::{
    Command, Content, EncodeRequest, FetchRequest, Fetched, Report, StashRequest, Stashed, command,
};
use futures::channel::mpsc::{self, UnboundedSender};
use tokio::sync::watch;
use tonic::transport::Channel;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

#[derive(Clone)]
pub struct StepProxy {
    pub address: SocketAddr,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    worker_url: watch::Sender<Option<String>>,
    last_step: watch::Sender<Option<u64>>,
    is_swallowing: AtomicBool,
    swallowed: AtomicUsize,
}

impl StepProxy {
    pub(super) async fn bind(address: IpAddr) -> Self {
        let incoming = TcpIncoming::bind((address, 0).into()).unwrap().with_nodelay(Some(true));
        let proxy = Self { address: incoming.local_addr().unwrap(), state: Arc::default() };
        tokio::spawn(
            tonic::transport::Server::builder().serve_with_incoming(WorkerServer::new(proxy.clone()), incoming),
        );
        proxy
    }

    pub(super) fn forward_to(&self, url: &str) {
        self.state.worker_url.send_replace(Some(url.to_owned()));
    }

    /// Later steps wait here until the limit is lifted.
    pub fn hold_steps_after(&self, last_step: Option<u64>) {
        self.state.last_step.send_replace(last_step);
    }

    /// While it swallows, no step reaches the worker. Everything else passes, in both directions.
    pub fn swallow_steps(&self, is_swallowing: bool) {
        self.state.is_swallowing.store(is_swallowing, Ordering::Relaxed);
    }

    pub fn swallowed(&self) -> usize {
        self.state.swallowed.load(Ordering::Relaxed)
    }

    async fn worker(&self) -> Result<WorkerClient<Channel>, Status> {
        let url = self.state.worker_url.subscribe().wait_for(Option::is_some).await.unwrap().clone().unwrap();
        WorkerClient::connect(url).await.map_err(|error| Status::unavailable(error.to_string()))
    }
}

impl State {
    async fn relay(self: Arc<Self>, mut commands: Streaming<Command>, worker: UnboundedSender<Command>) -> Option<()> {
        let mut last_step = self.last_step.subscribe();
        loop {
            let command = commands.message().await.ok()??;
            if let Some(command::Kind::Step(step)) = &command.kind {
                if self.is_swallowing.load(Ordering::Relaxed) {
                    self.swallowed.fetch_add(1, Ordering::Relaxed);
                    continue;
                }
                last_step.wait_for(|last| last.is_none_or(|last| step.number <= last)).await.ok()?;
            }
            worker.unbounded_send(command).ok()?;
        }
    }
}

#[tonic::async_trait]
impl Worker for StepProxy {
    type ControlStream = Streaming<Report>;

    async fn control(&self, request: Request<Streaming<Command>>) -> Result<Response<Self::ControlStream>, Status> {
        let (sender, commands) = mpsc::unbounded();
        tokio::spawn(self.state.clone().relay(request.into_inner(), sender));
        Ok(Response::new(self.worker().await?.control(commands).await?.into_inner()))
    }

    async fn stash(&self, request: Request<StashRequest>) -> Result<Response<Stashed>, Status> {
        self.worker().await?.stash(request.into_inner()).await
    }

    async fn encode(&self, request: Request<EncodeRequest>) -> Result<Response<Content>, Status> {
        self.worker().await?.encode(request.into_inner()).await
    }

    async fn fetch(&self, request: Request<FetchRequest>) -> Result<Response<Fetched>, Status> {
        self.worker().await?.fetch(request.into_inner()).await
    }
}
