//! Stands between coordinators and a worker, to make it one that heartbeats but finishes no step.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use flotilla_proto::internal::worker_client::WorkerClient;
use flotilla_proto::internal::worker_server::{Worker, WorkerServer};
use flotilla_proto::internal::{Command, FetchRequest, Fetched, Report, command};
use futures::StreamExt;
use futures::future::ready;
use tokio::sync::SetOnce;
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
    worker_url: SetOnce<String>,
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
        self.state.worker_url.set(url.to_owned()).unwrap();
    }

    /// While it swallows, no step reaches the worker. Everything else passes, in both directions.
    pub fn swallow_steps(&self, is_swallowing: bool) {
        self.state.is_swallowing.store(is_swallowing, Ordering::Relaxed);
    }

    pub fn swallowed(&self) -> usize {
        self.state.swallowed.load(Ordering::Relaxed)
    }

    async fn worker(&self) -> Result<WorkerClient<Channel>, Status> {
        let url = self.state.worker_url.wait().await.clone();
        WorkerClient::connect(url).await.map_err(|error| Status::unavailable(error.to_string()))
    }
}

#[tonic::async_trait]
impl Worker for StepProxy {
    type ControlStream = Streaming<Report>;

    async fn control(&self, request: Request<Streaming<Command>>) -> Result<Response<Self::ControlStream>, Status> {
        let state = self.state.clone();
        let commands = request.into_inner().scan((), |(), command| ready(command.ok())).filter(move |command| {
            let is_step = matches!(command.kind, Some(command::Kind::Step(_)));
            let is_swallowed = is_step && state.is_swallowing.load(Ordering::Relaxed);
            state.swallowed.fetch_add(is_swallowed.into(), Ordering::Relaxed);
            ready(!is_swallowed)
        });
        Ok(Response::new(self.worker().await?.control(commands).await?.into_inner()))
    }

    async fn fetch(&self, request: Request<FetchRequest>) -> Result<Response<Fetched>, Status> {
        self.worker().await?.fetch(request.into_inner()).await
    }
}
