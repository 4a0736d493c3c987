//! The two ends of TLS, made from PEM files that are read again when they change.

use std::{io, path::PathBuf, sync::Arc};

use rustls::{
    ClientConfig, Error, InconsistentKeys, ServerConfig,
    pki_types::{PrivateKeyDer, ServerName, pem::PemObject},
    server::{NoClientAuth, danger::ClientCertVerifier},
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::{
    File, HTTP2, Reloading, Result, SecurityError, Socket,
    trust::{PROVIDER, Trust, certificates},
};

const HANDSHAKE_RECORD: u8 = 22;

/// Waits for a client's first byte, and leaves it unread.
pub async fn starts_tls(stream: &TcpStream) -> io::Result<bool> {
    let mut first = [0];
    stream.peek(&mut first).await?;
    Ok(first == [HANDSHAKE_RECORD])
}

/// The files of a certificate, followed by any intermediates, and of its private key. They may be the same file.
#[derive(Clone, Debug)]
pub struct Identity {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl Identity {
    pub(super) fn read(&self) -> Result<[File; 2]> {
        Ok([File::read(&self.certificate)?, File::read(&self.key)?])
    }
}

pub(super) fn certified_key([certificate, key]: &[File; 2]) -> Result<Arc<CertifiedKey>> {
    let chain = certificates(certificate)?;
    let private = PrivateKeyDer::from_pem_slice(key.text()?.as_bytes()).map_err(|_| {
        key.error("has no private key in PEM form; if it has a passphrase, remove that with openssl pkey")
    })?;
    CertifiedKey::from_der(chain, private, &PROVIDER).map(Arc::new).map_err(|error| match error {
        Error::InconsistentKeys(InconsistentKeys::KeyMismatch) => {
            key.error(format!("is not the key of the first certificate in {}", certificate.path.display()))
        }
        Error::InvalidCertificate(_) => certificate.error(format!("is not a valid X.509 v3 certificate: {error}")),
        _ => key.error(format!("is not an RSA key of 2,048 bits or more, an ECDSA key or an Ed25519 key: {error}")),
    })
}

pub(super) fn server_config(
    own: Arc<CertifiedKey>,
    clients: Arc<dyn ClientCertVerifier>,
    protocols: &[&[u8]],
) -> Result<ServerConfig> {
    let builder = ServerConfig::builder_with_provider(PROVIDER.clone()).with_safe_default_protocol_versions();
    let builder = builder.map_err(SecurityError::new)?.with_client_cert_verifier(clients);
    let mut config = builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(own)));
    config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
    Ok(config)
}

pub(super) fn client_config(trust: Trust, own: Option<Arc<CertifiedKey>>) -> Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(PROVIDER.clone()).with_safe_default_protocol_versions();
    let builder = builder.map_err(SecurityError::new)?.dangerous().with_custom_certificate_verifier(Arc::new(trust));
    let mut config = match own {
        Some(own) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own))),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![HTTP2.to_vec()];
    Ok(config)
}

/// The TLS of a public port, which asks clients for no certificate.
#[derive(Clone)]
pub struct ServerTls(Reloading<ServerConfig>);

impl ServerTls {
    /// `what` names it in errors and logs.
    pub fn load(what: &'static str, identity: Identity, protocol: &'static [u8]) -> Result<Self> {
        let parse = move |files: &_| server_config(certified_key(files)?, Arc::new(NoClientAuth), &[protocol]);
        Reloading::follow(what, move || identity.read(), parse).map(Self)
    }

    pub async fn accept(&self, stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> io::Result<Socket> {
        TlsAcceptor::from(self.0.current()).accept(stream).await.map(Socket::new)
    }
}

/// The TLS of a client that checks the name that it dials.
#[derive(Clone)]
pub struct ClientTls(Reloading<ClientConfig>);

impl ClientTls {
    /// With no file of `authorities`, it trusts the machine's. `what` names it in errors and logs.
    pub fn load(what: &'static str, authorities: Option<PathBuf>, identity: Option<Identity>) -> Result<Self> {
        let read = move || {
            let authorities = authorities.as_deref().map(File::read).transpose()?;
            Ok((authorities, identity.as_ref().map(Identity::read).transpose()?))
        };
        let parse = |(authorities, identity): &(Option<File>, Option<[File; 2]>)| {
            let trust = authorities.as_ref().map_or_else(Trust::of_system, Trust::of_file)?;
            client_config(trust, identity.as_ref().map(certified_key).transpose()?)
        };
        Reloading::follow(what, read, parse).map(Self)
    }

    /// For a library that makes its own connections.
    pub fn config_for(&self, protocol: &[u8]) -> ClientConfig {
        let mut config = ClientConfig::clone(&self.0.current());
        config.alpn_protocols = vec![protocol.to_vec()];
        config
    }

    /// For gRPC.
    pub async fn connect(&self, host: &str, stream: TcpStream) -> io::Result<Socket> {
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned()).map_err(io::Error::other)?;
        TlsConnector::from(self.0.current()).connect(name, stream).await.map(Socket::new)
    }
}
