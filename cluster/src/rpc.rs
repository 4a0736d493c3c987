//! gRPC channels and servers between roles, with the settings that tonic leaves off.

use std::time::Duration;

use flotilla_proto::internal::{
    coordinator_client::CoordinatorClient,
    coordinator_server::{Coordinator, CoordinatorServer},
    worker_client::WorkerClient,
    worker_server::{Worker, WorkerServer},
};
use tokio::net::TcpListener;
use tonic::transport::{Channel, Endpoint, Error, Server, server::TcpIncoming};

/// The public body limit is the only one that a request should meet, and a step may admit many prompts at once.
const MAX_MESSAGE_BYTES: usize = i32::MAX as usize;
const STREAM_WINDOW_BYTES: u32 = 16 << 20;
/// HTTP/2's largest, so that streams whose readers stall do not hold up the others on their connection.
const CONNECTION_WINDOW_BYTES: u32 = i32::MAX as u32;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(10);
const KEEP_ALIVE_TIMEOUT: Duration = Duration::from_secs(20);
/// HTTP/2 closes a connection that has more cancelled streams than this pending. Mass cancellation is normal here.
const MAX_RESET_STREAMS: usize = 1 << 20;

/// A client of the coordinator at `host:port`. It connects on first use, and again after a failure.
pub fn coordinator_client(address: &str) -> Result<CoordinatorClient<Channel>, Error> {
    Ok(CoordinatorClient::new(channel(address)?).max_decoding_message_size(MAX_MESSAGE_BYTES))
}

/// A client of the worker at `host:port`. It connects on first use.
pub fn worker_client(address: &str) -> Result<WorkerClient<Channel>, Error> {
    Ok(WorkerClient::new(channel(address)?).max_decoding_message_size(MAX_MESSAGE_BYTES))
}

/// Serves until the future is dropped.
pub async fn serve_coordinator(listener: TcpListener, coordinator: impl Coordinator) -> Result<(), Error> {
    let service = CoordinatorServer::new(coordinator).max_decoding_message_size(MAX_MESSAGE_BYTES);
    server().add_service(service).serve_with_incoming(incoming(listener)).await
}

/// Serves until the future is dropped.
pub async fn serve_worker(listener: TcpListener, worker: impl Worker) -> Result<(), Error> {
    let service = WorkerServer::new(worker).max_decoding_message_size(MAX_MESSAGE_BYTES);
    server().add_service(service).serve_with_incoming(incoming(listener)).await
}

/// Accepted sockets with `TCP_NODELAY`, which `serve_with_incoming` does not set.
pub fn incoming(listener: TcpListener) -> TcpIncoming {
    TcpIncoming::from(listener).with_nodelay(Some(true))
}

fn server() -> Server {
    Server::builder()
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_concurrent_streams(None)
        .http2_max_pending_accept_reset_streams(Some(MAX_RESET_STREAMS))
        .http2_max_local_error_reset_streams(Some(MAX_RESET_STREAMS))
        .http2_keepalive_interval(Some(KEEP_ALIVE_INTERVAL))
        .http2_keepalive_timeout(Some(KEEP_ALIVE_TIMEOUT))
}

fn channel(address: &str) -> Result<Channel, Error> {
    Ok(Endpoint::from_shared(format!("http://{address}"))?
        .tcp_nodelay(true)
        .connect_timeout(CONNECT_TIMEOUT)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .http2_keep_alive_interval(KEEP_ALIVE_INTERVAL)
        .keep_alive_timeout(KEEP_ALIVE_TIMEOUT)
        .connect_lazy())
}
