//! Which cluster to join or to operate.

use std::net::SocketAddr;

use flotilla_cluster::{Cluster, monitoring::Metrics, rpc, store::Endpoint};

use super::{etcd_access::EtcdAccessFlags, peers::PeerFlags, secrets, values};

#[derive(clap::Args)]
pub struct EtcdFlags {
    /// etcd's client addresses, separated by commas
    #[arg(long, env = "FLOTILLA_ETCD", value_name = "URL", value_delimiter = ',', required = true)]
    pub etcd: Vec<Endpoint>,

    /// The cluster's name; several can share one etcd
    #[arg(long, env = "FLOTILLA_CLUSTER", value_name = "NAME", default_value = "default", value_parser = values::name)]
    pub cluster: String,

    #[command(flatten)]
    peers: PeerFlags,
    #[command(flatten)]
    access: EtcdAccessFlags,
}

impl EtcdFlags {
    /// It also settles whom this process trusts, so a process calls it once.
    pub fn connect(&self) -> anyhow::Result<Cluster> {
        rpc::secure(self.peers.load()?)?;
        Ok(Cluster::etcd(&self.etcd, self.access.load(&self.etcd)?, &self.cluster))
    }

    /// For a role: the cluster, and the metrics of this process.
    pub fn join(&self) -> anyhow::Result<(Cluster, Metrics)> {
        let (cluster, metrics) = (self.connect()?, Metrics::default());
        cluster.monitor(&metrics);
        Ok((cluster, metrics))
    }

    pub fn warn_if_exposed(&self, bound: SocketAddr) {
        if self.peers.is_open() && !bound.ip().is_loopback() {
            tracing::warn!("anyone who can reach {bound} can act as a role of this cluster; give --cluster-secret");
        }
    }

    /// The variables that stand in for what [`secrets::withheld`] takes from a command line.
    pub fn secret_variables(&self) -> Vec<(String, String)> {
        [(secrets::CLUSTER_SECRET, &self.peers.cluster_secret), (secrets::ETCD_PASSWORD, &self.access.etcd_password)]
            .into_iter()
            .filter_map(|(name, secret)| Some((name.to_owned(), secret.as_ref()?.expose().to_owned())))
            .collect()
    }
}
