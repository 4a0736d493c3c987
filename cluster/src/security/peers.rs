//! Who counts as a role of this cluster. It is settled once for each connection, before gRPC begins.

use std::{
    fmt::Display,
    io,
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use aws_lc_rs::hmac;
use rustls::{
    ClientConfig, ServerConfig,
    client::{danger::ServerCertVerifier, verify_server_name},
    pki_types::{ServerName, UnixTime},
    server::{ParsedCertificate, WebPkiClientVerifier},
};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::{
    File, HTTP1, HTTP2, Identity, Reloading, Result, Secret, SecurityError, Socket,
    greeting::{self, refusal},
    socket::HANDSHAKE_TIME,
    starts_tls,
    tls::{certified_key, client_config, server_config},
    trust::{PROVIDER, Trust},
};

/// A shorter secret could be guessed from one overheard greeting.
const SHORTEST_SECRET: usize = 16;
/// A refused role dials again several times a second.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// The secret to prove, and then any others to accept while the cluster changes from one to another.
pub struct ClusterSecret(Reloading<Vec<hmac::Key>>);

impl ClusterSecret {
    pub fn new(secret: &Secret) -> Result<Self> {
        let keys = parse_secrets(secret.expose()).map_err(|it| SecurityError::new(format!("--cluster-secret {it}")))?;
        Ok(Self(Reloading::fixed(keys)))
    }

    pub fn load(path: PathBuf) -> Result<Self> {
        let parse = |file: &File| parse_secrets(file.text()?).map_err(|complaint| file.error(complaint));
        Reloading::follow("the cluster secret", move || File::read(&path), parse).map(Self)
    }
}

fn parse_secrets(text: &str) -> std::result::Result<Vec<hmac::Key>, String> {
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    // A secret that was generated may well start with '#', but not with "# ".
    let secrets: Vec<_> = lines.filter(|line| *line != "#" && !line.starts_with("# ")).collect();
    if secrets.is_empty() || secrets.iter().any(|secret| secret.len() < SHORTEST_SECRET) {
        return Err(format!("needs at least {SHORTEST_SECRET} characters; make a secret with: openssl rand -hex 32"));
    }
    Ok(secrets.iter().map(|secret| hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes())).collect())
}

/// Roles dial addresses that no certificate could list in advance, so both ends check for the cluster's name instead.
pub struct MutualTls {
    name: ServerName<'static>,
    configs: Reloading<(Arc<ServerConfig>, Arc<ClientConfig>)>,
}

impl MutualTls {
    pub fn load(identity: Identity, authorities: PathBuf, name: &str) -> Result<Self> {
        let invalid = |_| SecurityError::new(format!("--cluster-tls-name {name:?} is not a DNS name"));
        let name = ServerName::try_from(name.trim().to_owned()).map_err(invalid)?;
        let read = move || Ok((identity.read()?, File::read(&authorities)?));
        let expected = name.clone();
        let parse = move |(identity, authorities): &([File; 2], File)| {
            let (own, trust) = (certified_key(identity)?, Trust::of_file(authorities)?);
            let clients = WebPkiClientVerifier::builder_with_provider(trust.roots.clone(), PROVIDER.clone());
            let clients = clients.build().map_err(|error| authorities.error(error))?;
            // What every peer would refuse is better refused here, where the cause can be told.
            let (leaf, intermediates, now) = (&own.cert[0], &own.cert[1..], UnixTime::now());
            let as_server = trust.verify_server_cert(leaf, intermediates, &expected, &[], now);
            as_server.and_then(|_| clients.verify_client_cert(leaf, intermediates, now)).map_err(|error| {
                identity[0].error(format!(
                    "must be signed by {}, for servers and clients, with the name {:?} (--cluster-tls-name): {error}",
                    authorities.path.display(),
                    expected.to_str(),
                ))
            })?;
            let server = server_config(own.clone(), clients, &[HTTP2, HTTP1])?;
            Ok((Arc::new(server), Arc::new(client_config(trust, Some(own))?)))
        };
        Ok(Self { name, configs: Reloading::follow("the cluster's certificate", read, parse)? })
    }

    async fn accept(&self, stream: TcpStream) -> io::Result<Socket> {
        let stream = TlsAcceptor::from(self.configs.current().0.clone()).accept(stream).await?;
        // The authority may sign for others too.
        let leaf = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let leaf = leaf.ok_or_else(|| refusal("it showed no certificate"))?;
        let is_named = ParsedCertificate::try_from(leaf).and_then(|leaf| verify_server_name(&leaf, &self.name));
        is_named.map_err(|error| refusal(error.to_string()))?;
        Ok(Socket::new(stream))
    }

    async fn connect(&self, stream: TcpStream) -> io::Result<Socket> {
        TlsConnector::from(self.configs.current().1.clone()).connect(self.name.clone(), stream).await.map(Socket::new)
    }
}

/// What a role requires of the others, and shows to them. The default requires nothing.
#[derive(Default)]
pub struct PeerSecurity {
    pub secret: Option<ClusterSecret>,
    pub tls: Option<MutualTls>,
}

/// Who opened a connection to an internal port.
#[derive(Clone, Copy)]
pub(crate) enum Caller {
    Peer,
    /// It may ask for `/health`, `/ready` and `/metrics`.
    Stranger {
        lacks: &'static str,
        address: SocketAddr,
    },
}

impl PeerSecurity {
    pub fn is_open(&self) -> bool {
        self.secret.is_none() && self.tls.is_none()
    }

    fn keys(&self) -> Arc<Vec<hmac::Key>> {
        self.secret.as_ref().map(|secret| secret.0.current()).unwrap_or_default()
    }

    pub(crate) async fn connect(&self, address: &str, stream: TcpStream) -> io::Result<Socket> {
        if self.is_open() {
            return Ok(Socket::new(stream));
        }
        let handshake = async {
            let mut socket = match &self.tls {
                Some(tls) => tls.connect(stream).await?,
                None => Socket::new(stream),
            };
            greeting::call(&mut socket, &self.keys()).await.map(|()| socket)
        };
        let outcome = timeout(HANDSHAKE_TIME, handshake).await?;
        outcome.inspect_err(|error| warn_if_refusal(format_args!("cannot use the role at {address}"), error))
    }

    pub(crate) async fn accept(&self, stream: TcpStream, address: SocketAddr) -> io::Result<Socket<Caller>> {
        let outcome = self.identify(stream, address).await;
        outcome.inspect_err(|error| warn_if_refusal(format_args!("refused a connection from {address}"), error))
    }

    async fn identify(&self, stream: TcpStream, address: SocketAddr) -> io::Result<Socket<Caller>> {
        let (socket, lacks_tls) = match (starts_tls(&stream).await?, &self.tls) {
            (true, Some(tls)) => (tls.accept(stream).await?, false),
            (true, None) => return Err(refusal("it uses TLS; give this process the --cluster-tls flags too")),
            (false, tls) => (Socket::new(stream), tls.is_some()),
        };
        // Larger reads pass this buffer by.
        let mut socket = BufReader::with_capacity(1, socket);
        let greets = socket.fill_buf().await?.first() == greeting::OPENING.first();
        let caller = match (greets, lacks_tls) {
            (true, true) => return Err(greeting::demand_tls(&mut socket).await),
            (true, false) => greeting::answer(&mut socket, &self.keys()).await.map(|()| Caller::Peer)?,
            (false, true) => Caller::Stranger { lacks: "the cluster's certificate (--cluster-tls-cert-file)", address },
            (false, false) if self.secret.is_none() => Caller::Peer,
            (false, false) => Caller::Stranger { lacks: "the cluster secret (--cluster-secret)", address },
        };
        Ok(Socket::new(socket).opened_by(caller))
    }
}

/// A connection that merely broke is no news.
fn warn_if_refusal(event: impl Display, error: &io::Error) {
    // The second is how rustls reports a certificate or an alert.
    if matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::InvalidData) {
        warn_now_and_then(format_args!("{event}: {error}"));
    }
}

pub(crate) fn warn_now_and_then(message: impl Display) {
    static LAST: Mutex<Option<Instant>> = Mutex::new(None);
    let mut last = LAST.lock().unwrap_or_else(PoisonError::into_inner);
    if last.is_none_or(|last| last.elapsed() >= WARNING_INTERVAL) {
        *last = Some(Instant::now());
        tracing::warn!("{message}");
    } else {
        tracing::debug!("{message}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_read_as_people_save_them_and_short_ones_are_refused() {
        let tags = |text| -> Vec<_> {
            parse_secrets(text).unwrap().iter().map(|key| hmac::sign(key, b"").as_ref().to_vec()).collect()
        };
        let saved = tags("# the new one\r\n\r\n 0123456789abcdef \r\n#123456789abcdef\n");
        assert_eq!(saved, [tags("0123456789abcdef"), tags("#123456789abcdef")].concat());
        for text in ["", "# a comment that is long enough", "hunter2", "0123456789abcdef\nhunter2"] {
            assert!(parse_secrets(text).is_err_and(|complaint| !complaint.contains("hunter2")), "{text}");
        }
    }
}
