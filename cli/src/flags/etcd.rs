//! Which cluster to join or to operate.

use flotilla_cluster::{Cluster, monitoring::Metrics, store::Endpoint};

use super::values;

#[derive(clap::Args)]
pub struct EtcdFlags {
    /// etcd's client addresses, separated by commas
    #[arg(long, env = "FLOTILLA_ETCD", value_name = "URL", value_delimiter = ',', required = true)]
    pub etcd: Vec<Endpoint>,

    /// The cluster's name; several can share one etcd
    #[arg(long, env = "FLOTILLA_CLUSTER", value_name = "NAME", default_value = "default", value_parser = values::name)]
    pub cluster: String,
}

impl EtcdFlags {
    pub fn connect(&self) -> Cluster {
        Cluster::etcd(&self.etcd, &self.cluster)
    }

    /// For a role: the cluster, and the metrics of this process.
    pub fn join(&self) -> (Cluster, Metrics) {
        let (cluster, metrics) = (self.connect(), Metrics::default());
        cluster.monitor(&metrics);
        (cluster, metrics)
    }
}
