//! The router's two public ports.

use std::{io, net::SocketAddr};

use flotilla_cluster::security::{HTTP1, HTTP2, Identity, SecurityError, ServerTls};
use tokio::net::{TcpListener, TcpSocket, lookup_host};

use crate::{Error, auth::ApiKeys};

/// Thousands of clients may connect at once, and one that finds the queue full retries only after a second.
const BACKLOG: u32 = 16384;

/// The router's two public ports, bound and not yet served.
pub struct Listeners {
    pub(crate) http: Port,
    pub(crate) grpc: Port,
    http_address: SocketAddr,
    grpc_address: SocketAddr,
}

pub(crate) struct Port {
    pub listener: TcpListener,
    pub tls: Option<ServerTls>,
    pub keys: Option<ApiKeys>,
}

impl Listeners {
    /// Port 0 picks a free port.
    pub async fn bind(host: &str, http_port: u16, grpc_port: u16) -> Result<Self, Error> {
        let failed =
            |protocol, flag, port| move |cause| Error::Listen { protocol, flag, host: host.into(), port, cause };
        let (http, http_address) = listen(host, http_port).await.map_err(failed("HTTP", "--port", http_port))?;
        let (grpc, grpc_address) = listen(host, grpc_port).await.map_err(failed("gRPC", "--grpc-port", grpc_port))?;
        let [http, grpc] = [http, grpc].map(|listener| Port { listener, tls: None, keys: None });
        Ok(Self { http, grpc, http_address, grpc_address })
    }

    pub fn require_keys(&mut self, keys: ApiKeys) {
        (self.http.keys, self.grpc.keys) = (Some(keys.clone()), Some(keys));
    }

    pub fn require_tls(&mut self, identity: Identity) -> Result<(), SecurityError> {
        // Under HTTP/2 a client that stops reading would not stall its socket, which is how it is noticed.
        self.http.tls = Some(ServerTls::load("the HTTP port's certificate", identity.clone(), HTTP1)?);
        self.grpc.tls = Some(ServerTls::load("the gRPC port's certificate", identity, HTTP2)?);
        Ok(())
    }

    pub fn http_address(&self) -> SocketAddr {
        self.http_address
    }

    pub fn grpc_address(&self) -> SocketAddr {
        self.grpc_address
    }
}

async fn listen(host: &str, port: u16) -> io::Result<(TcpListener, SocketAddr)> {
    // Of a name with both kinds of address, such as `localhost`, IPv4 is the one that every machine can bind.
    let address = lookup_host((host.trim_matches(['[', ']']), port)).await?.min_by_key(SocketAddr::is_ipv6);
    let address = address.ok_or_else(|| io::Error::other("the host has no address"))?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    let address = socket.local_addr()?;
    Ok((socket.listen(BACKLOG)?, address))
}
