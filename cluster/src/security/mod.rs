//! Secrets, certificates and the connections that they guard.

mod files;
mod greeting;
mod peers;
mod secret;
mod socket;
mod tls;
mod trust;

use std::{fmt::Display, path::Path};

pub use files::{File, Reloading};
pub(crate) use peers::{Caller, warn_now_and_then};
pub use peers::{ClusterSecret, MutualTls, PeerSecurity};
pub use secret::{Fingerprint, Secret};
pub use socket::{Acceptor, Socket};
pub use tls::{ClientTls, Identity, ServerTls, starts_tls};

/// The protocols that TLS can be asked to carry.
pub const HTTP1: &[u8] = b"http/1.1";
pub const HTTP2: &[u8] = b"h2";

/// Why a secret or a certificate cannot be used. It never quotes a secret.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SecurityError(String);

impl SecurityError {
    pub fn new(message: impl Display) -> Self {
        Self(message.to_string())
    }

    /// `complaint` completes a sentence that starts with the file's name.
    pub fn file(path: &Path, complaint: impl Display) -> Self {
        Self(format!("{} {complaint}", path.display()))
    }
}

pub type Result<T> = std::result::Result<T, SecurityError>;
