//! gRPC channels and servers between roles, with the settings that tonic leaves off.

use std::{io, sync::OnceLock, time::Duration};

use axum::{
    extract::Request,
    middleware::{self, Next},
    response::Response,
};
use flotilla_proto::internal::{
    coordinator_client::CoordinatorClient,
    coordinator_server::{Coordinator, CoordinatorServer},
    worker_client::WorkerClient,
    worker_server::{Worker, WorkerServer},
};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpListener, TcpStream},
    time::timeout,
};
use tonic::{
    Code, Status,
    service::Routes,
    transport::{Channel, Endpoint, Error, Server, Uri},
};
use tower::service_fn;

use crate::security::{Acceptor, Caller, PeerSecurity, SecurityError, Socket, warn_now_and_then};

/// The public body limit is the only one that a request should meet, and a step may admit many prompts at once.
const MAX_MESSAGE_BYTES: usize = i32::MAX as usize;
const STREAM_WINDOW_BYTES: u32 = 16 << 20;
/// Thousands of tokens. Once a router leaves this much unread, a sequence's updates merge at the coordinator
/// instead of piling up as tiny frames, too many of which make HTTP/2 close the connection.
const UPDATES_WINDOW_BYTES: u32 = 64 << 10;
/// HTTP/2's largest, so that streams whose readers stall do not hold up the others on their connection.
const CONNECTION_WINDOW_BYTES: u32 = i32::MAX as u32;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(10);
const KEEP_ALIVE_TIMEOUT: Duration = Duration::from_secs(20);
/// HTTP/2 closes a connection that has more cancelled streams than this pending. Mass cancellation is normal here.
const MAX_RESET_STREAMS: usize = 1 << 20;

/// The roles in a process share one identity, so no channel or port can be made without it by oversight.
static SECURITY: OnceLock<PeerSecurity> = OnceLock::new();

/// Guards every channel and port of this process. It must come before the first connection.
pub fn secure(security: PeerSecurity) -> Result<(), SecurityError> {
    SECURITY.set(security).map_err(|_| SecurityError::new("this process has already settled whom it trusts"))
}

fn security() -> &'static PeerSecurity {
    SECURITY.get_or_init(PeerSecurity::default)
}

/// Logs a call's failure if it means that this process lacks the cluster's secret or certificate.
pub fn warn_if_refused(address: &str, status: &Status) {
    if status.code() == Code::Unauthenticated {
        warn_now_and_then(format_args!("cannot use the role at {address}: {}", status.message()));
    }
}

/// A client of the coordinator at `host:port`. It connects on first use, and again after a failure.
pub fn coordinator_client(address: &str) -> Result<CoordinatorClient<Channel>, Error> {
    Ok(CoordinatorClient::new(channel(address, UPDATES_WINDOW_BYTES)?).max_decoding_message_size(MAX_MESSAGE_BYTES))
}

/// A client of the worker at `host:port`. It connects on first use.
pub fn worker_client(address: &str) -> Result<WorkerClient<Channel>, Error> {
    Ok(WorkerClient::new(channel(address, STREAM_WINDOW_BYTES)?).max_decoding_message_size(MAX_MESSAGE_BYTES))
}

/// Where a role listens.
pub struct Port {
    pub listener: TcpListener,
    /// Served over HTTP/1.1 or HTTP/2, beside gRPC.
    pub routes: axum::Router,
}

impl From<TcpListener> for Port {
    fn from(listener: TcpListener) -> Self {
        Self { listener, routes: axum::Router::new() }
    }
}

/// Serves until the future is dropped.
pub async fn serve_coordinator(port: impl Into<Port>, coordinator: impl Coordinator) -> Result<(), Error> {
    let service = CoordinatorServer::new(coordinator).max_decoding_message_size(MAX_MESSAGE_BYTES);
    serve(port.into(), Routes::new(service)).await
}

/// Serves until the future is dropped.
pub async fn serve_worker(port: impl Into<Port>, worker: impl Worker) -> Result<(), Error> {
    let service = WorkerServer::new(worker).max_decoding_message_size(MAX_MESSAGE_BYTES);
    serve(port.into(), Routes::new(service)).await
}

async fn serve(port: Port, grpc: Routes) -> Result<(), Error> {
    let grpc = grpc.into_axum_router().reset_fallback().route_layer(middleware::from_fn(only_peers));
    let incoming = Acceptor::new(port.listener, |stream, address| security().accept(stream, address));
    server().add_routes(Routes::from(grpc.merge(port.routes))).serve_with_incoming(incoming.into_stream()).await
}

async fn only_peers(request: Request, next: Next) -> Response {
    match request.extensions().get() {
        Some(Caller::Peer) => next.run(request).await,
        Some(Caller::Stranger { lacks, address }) => {
            warn_now_and_then(format_args!("refused a call from {address}, which lacks {lacks}"));
            Status::unauthenticated(format!("this port is for the cluster's own roles, and needs {lacks}")).into_http()
        }
        None => Status::internal("the caller is unknown").into_http(),
    }
}

fn server() -> Server {
    Server::builder()
        .accept_http1(true)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_concurrent_streams(None)
        .http2_max_pending_accept_reset_streams(Some(MAX_RESET_STREAMS))
        .http2_max_local_error_reset_streams(None)
        .http2_keepalive_interval(Some(KEEP_ALIVE_INTERVAL))
        .http2_keepalive_timeout(Some(KEEP_ALIVE_TIMEOUT))
}

fn channel(address: &str, stream_window_bytes: u32) -> Result<Channel, Error> {
    Ok(Endpoint::from_shared(format!("http://{address}"))?
        .initial_stream_window_size(stream_window_bytes)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        // Tokens that reach a long-cancelled stream count as errors, and by default 1,024 close the connection.
        .http2_max_local_error_reset_streams(None)
        .http2_keep_alive_interval(KEEP_ALIVE_INTERVAL)
        .keep_alive_timeout(KEEP_ALIVE_TIMEOUT)
        .connect_with_connector_lazy(service_fn(dial)))
}

async fn dial(uri: Uri) -> io::Result<TokioIo<Socket>> {
    let address = uri.authority().map_or("", |authority| authority.as_str());
    let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
    stream.set_nodelay(true)?;
    security().connect(address, stream).await.map(TokioIo::new)
}

#[cfg(test)]
mod tests {
    use flotilla_proto::internal::{GenerateRequest, GenerateUpdate, Pulse, Supplied, SupplyRequest, WatchRequest};
    use futures::{StreamExt, future::try_join_all, stream};
    use tokio::{sync::watch, time::timeout};
    use tonic::{Request, Response, Status};

    use super::*;

    /// Every stream gets an update at once, and another at each beat.
    struct Metronome(watch::Receiver<()>);

    #[tonic::async_trait]
    impl Coordinator for Metronome {
        type GenerateStream = stream::BoxStream<'static, Result<GenerateUpdate, Status>>;

        type WatchStream = stream::Empty<Result<Pulse, Status>>;

        async fn supply(&self, _: Request<SupplyRequest>) -> Result<Response<Supplied>, Status> {
            Ok(Response::new(Supplied {}))
        }

        async fn watch(&self, _: Request<WatchRequest>) -> Result<Response<Self::WatchStream>, Status> {
            Ok(Response::new(stream::empty()))
        }

        async fn generate(&self, request: Request<GenerateRequest>) -> Result<Response<Self::GenerateStream>, Status> {
            let update = GenerateUpdate { tokens: request.into_inner().prompt, ..GenerateUpdate::default() };
            let mut beats = self.0.clone();
            beats.mark_changed();
            let beats = stream::unfold(beats, async |mut beats| beats.changed().await.ok().map(|()| ((), beats)));
            Ok(Response::new(beats.map(move |()| Ok(update.clone())).boxed()))
        }
    }

    async fn start() -> (watch::Sender<()>, CoordinatorClient<Channel>) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = coordinator_client(&listener.local_addr().unwrap().to_string()).unwrap();
        let (beat, beats) = watch::channel(());
        tokio::spawn(serve_coordinator(listener, Metronome(beats)));
        (beat, client)
    }

    #[tokio::test]
    async fn thousands_of_streams_open_at_once_and_cancelling_them_spares_the_others() {
        let (beat, client) = start().await;
        let open = async || client.clone().generate(GenerateRequest::default()).await.map(Response::into_inner);
        let mut bystander = open().await.unwrap();
        let streams =
            timeout(Duration::from_secs(120), try_join_all((0..5000).map(|_| open()))).await.unwrap().unwrap();
        beat.send_replace(());
        drop(streams);
        while beat.receiver_count() > 2 {
            beat.send_replace(());
            bystander.message().await.unwrap().unwrap();
        }
        let mut latecomer = open().await.unwrap();
        latecomer.message().await.unwrap().unwrap();
        beat.send_replace(());
        bystander.message().await.unwrap().unwrap();
    }

    #[tokio::test]
    async fn messages_above_the_default_limit_pass_both_ways() {
        let (_beat, mut client) = start().await;
        let prompt = vec![u32::MAX; 1 << 20];
        let reply = client.generate(GenerateRequest { prompt: prompt.clone(), ..GenerateRequest::default() }).await;
        assert!(reply.unwrap().into_inner().message().await.unwrap().unwrap().tokens == prompt);
    }
}
