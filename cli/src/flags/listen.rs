//! Where a coordinator or a worker listens, and what it tells the others to dial.

use std::{
    fmt, fs,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    str::FromStr,
    time::Duration,
};

use anyhow::Context;
use flotilla_cluster::store::Endpoint;
use tokio::{
    net::{TcpListener, UdpSocket, lookup_host},
    time::timeout,
};

use super::values;

const LOOKUP_DEADLINE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct ListenFlags {
    /// HOST:PORT for the other roles, /health, /ready and /metrics; port 0 picks a free one
    #[arg(long, env = "FLOTILLA_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:0")]
    pub listen: Address,

    /// HOST or HOST:PORT for the others to dial [default: --listen, or for 0.0.0.0 the address that reaches etcd]
    #[arg(long, env = "FLOTILLA_ADVERTISE", value_name = "ADDR", value_parser = dialable)]
    pub advertise: Option<Address>,

    /// Its name in the cluster [default: the host's name and the port]
    #[arg(long, env = "FLOTILLA_NAME", value_parser = process_name)]
    pub name: Option<String>,
}

pub struct Listening {
    pub listener: TcpListener,
    pub bound: SocketAddr,
    pub advertised: Address,
    pub name: String,
}

impl ListenFlags {
    pub async fn bind(&self, etcd: &[Endpoint], host_name: &str) -> anyhow::Result<Listening> {
        let bind = async { anyhow::Ok(TcpListener::bind(self.listen.resolve().await?).await?) };
        let listener = bind.await.with_context(|| format!("cannot listen on {}; change --listen", self.listen))?;
        let bound = listener.local_addr()?;
        let mut advertised = match &self.advertise {
            Some(address) => address.clone(),
            None if !bound.ip().is_unspecified() => bound.into(),
            None => Address { host: route_to(etcd).await.map_or_else(self::host_name, |ip| ip.to_string()), port: 0 },
        };
        if advertised.port == 0 {
            advertised.port = bound.port();
        }
        let name = self.name.clone().unwrap_or_else(|| format!("{host_name}-{}", bound.port()));
        Ok(Listening { listener, bound, advertised, name })
    }
}

pub fn host_name() -> String {
    let name = fs::read_to_string("/proc/sys/kernel/hostname").ok().and_then(|name| values::name(&name).ok());
    name.unwrap_or_else(|| "localhost".to_owned())
}

/// This machine's address on the way to etcd, unless that is loopback. Connecting a UDP socket sends nothing.
async fn route_to(etcd: &[Endpoint]) -> Option<IpAddr> {
    for endpoint in etcd {
        let route = async {
            let target = endpoint.address().parse::<Address>().ok()?.resolve().await.ok()?;
            let socket = UdpSocket::bind(if target.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).await.ok()?;
            socket.connect(target).await.ok()?;
            Some(socket.local_addr().ok()?.ip()).filter(|ip| !ip.is_loopback())
        };
        if let Ok(Some(ip)) = timeout(LOOKUP_DEADLINE, route).await {
            return Some(ip);
        }
    }
    None
}

/// A host and a port, which is 0 where none was given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    host: String,
    port: u16,
}

impl Address {
    /// Of a name with both kinds of address, such as `localhost`, IPv4 is the one that every machine can use.
    pub async fn resolve(&self) -> anyhow::Result<SocketAddr> {
        let addresses = lookup_host((self.host.as_str(), self.port)).await?;
        addresses.min_by_key(SocketAddr::is_ipv6).context("the host has no address")
    }

    /// The address of a machine's `index`th worker, where this is its first's.
    pub fn nth(&self, index: usize) -> anyhow::Result<Self> {
        let port = if self.port == 0 { Ok(0) } else { u16::try_from(usize::from(self.port) + index) };
        let port = port.with_context(|| format!("each device takes a port, from {self} up; choose a lower one"))?;
        Ok(Self { host: self.host.clone(), port })
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port() }
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const ADVICE: &str = "give HOST or HOST:PORT, such as 0.0.0.0:7000 or [::1]:7000";
        let text = text.trim().trim_start_matches("http://").trim_end_matches('/');
        if let Ok(address) = text.parse::<SocketAddr>() {
            return Ok(address.into());
        } else if let Ok(ip) = text.trim_matches(['[', ']']).parse::<Ipv6Addr>() {
            return Ok(Self { host: ip.to_string(), port: 0 });
        }
        let (host, port) = text.split_once(':').unwrap_or((text, "0"));
        // A bare number is a port without its host, though a resolver would take it for an address.
        let plain = host.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter));
        if !plain || host.chars().all(|letter| letter.is_ascii_digit()) {
            return Err(ADVICE);
        }
        Ok(Self { host: host.to_owned(), port: port.parse().map_err(|_| ADVICE)? })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(formatter, "[{host}]:{port}") } else { write!(formatter, "{host}:{port}") }
    }
}

fn dialable(text: &str) -> Result<Address, &'static str> {
    let address: Address = text.parse()?;
    match address.host.parse::<IpAddr>() {
        Ok(ip) if ip.is_unspecified() => Err("nothing can dial that; give an address or a name of this machine"),
        _ => Ok(address),
    }
}

/// `cordon` and `restart` take the name of a worker or of a replica, so the two must differ.
fn process_name(text: &str) -> Result<String, String> {
    let name = values::name(text)?;
    match name.strip_prefix("replica-").map(str::parse::<u64>) {
        Some(Ok(_)) => Err("such names are for replicas; choose another".to_owned()),
        _ => Ok(name),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_parse_as_people_write_them() {
        for (text, shown) in [("a.b:7", "a.b:7"), ("http://1.2.3.4:7/", "1.2.3.4:7"), ("a", "a:0"), ("::1", "[::1]:0")]
        {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), shown);
        }
        for text in ["", "7000", ":7000", "a:70000", "a b:1", "a:1/x"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
        assert!(dialable("0.0.0.0:1").is_err() && dialable("[::]").is_err());
    }

    #[test]
    fn each_device_takes_the_next_port() {
        let nth = |text: &str, index| text.parse::<Address>().unwrap().nth(index).map(|it| it.to_string()).ok();
        assert_eq!([nth("a:7", 2), nth("a", 2), nth("a:65535", 1)], [Some("a:9".into()), Some("a:0".into()), None]);
    }

    #[tokio::test]
    async fn an_advertised_host_gets_the_port_that_was_picked() {
        let flags = ListenFlags { listen: "127.0.0.1:0".parse().unwrap(), advertise: "pod".parse().ok(), name: None };
        let Listening { bound, advertised, name, .. } = flags.bind(&[], "node").await.unwrap();
        assert_eq!((advertised.to_string(), name), (format!("pod:{}", bound.port()), format!("node-{}", bound.port())));
    }
}
