//! The address of one member of etcd.

use std::{fmt, str::FromStr};

use tonic::transport::Uri;

const DEFAULT_PORT: u16 = 2379;

/// Parsed from `http://host:port` or `https://host:port`, where the scheme and the port are optional.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// Always with `http`, since TLS is added beneath tonic.
    pub(super) uri: Uri,
    pub is_https: bool,
}

impl Endpoint {
    /// `host:port`.
    pub fn address(&self) -> &str {
        self.uri.authority().map_or("", |authority| authority.as_str())
    }
}

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const ADVICE: &str = "give etcd's client address, such as http://127.0.0.1:2379";
        let text = text.trim().to_lowercase();
        let is_https = text.starts_with("https://");
        let scheme = if is_https { "https://" } else { "http://" };
        let authority = text.strip_prefix(scheme).unwrap_or(&text).trim_end_matches('/');
        if authority.contains('@') {
            return Err("give the user as --etcd-user, and the password as --etcd-password-file");
        }
        let uri: Uri = format!("http://{authority}").parse().map_err(|_| ADVICE)?;
        let host = uri.host().filter(|host| !host.is_empty()).ok_or(ADVICE)?;
        let port = match authority.strip_prefix(host).ok_or(ADVICE)? {
            "" => DEFAULT_PORT,
            rest => {
                rest.strip_prefix(':').and_then(|port| port.parse().ok()).filter(|&port| port != 0).ok_or(ADVICE)?
            }
        };
        format!("http://{host}:{port}").parse().map(|uri| Self { uri, is_https }).map_err(|_| ADVICE)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}://{}", if self.is_https { "https" } else { "http" }, self.address())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_parse_as_people_write_them() {
        for text in ["http://etcd:2379", "HTTP://etcd:2379/", " etcd:2379\r", "etcd"] {
            assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), "http://etcd:2379");
        }
        assert_eq!("HTTPS://etcd".parse::<Endpoint>().unwrap().to_string(), "https://etcd:2379");
        assert_eq!("[::1]:5".parse::<Endpoint>().unwrap().to_string(), "http://[::1]:5");
        for text in ["", ":2379", "etcd:0", "etcd:99999", "etcd/v3", "a b", "ftp://etcd", "https://", "me:pw@etcd"] {
            assert!(text.parse::<Endpoint>().is_err(), "{text}");
        }
    }
}
