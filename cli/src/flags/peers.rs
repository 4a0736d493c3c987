//! What the roles of a cluster require of each other.

use std::path::PathBuf;

use flotilla_cluster::security::{ClusterSecret, Identity, MutualTls, PeerSecurity, Secret};

use super::secrets::{CLUSTER_SECRET, refuse_flags};

#[derive(clap::Args)]
pub struct PeerFlags {
    /// What roles must prove to each other; at least 16 characters
    #[arg(help_heading = "Security")]
    #[arg(long, env = CLUSTER_SECRET, value_name = "SECRET", hide_env_values = true, allow_hyphen_values = true)]
    pub cluster_secret: Option<Secret>,

    /// The same from a file, which reloads; secrets on further lines are accepted too
    #[arg(help_heading = "Security")]
    #[arg(long, env = "FLOTILLA_CLUSTER_SECRET_FILE", value_name = "FILE", conflicts_with = "cluster_secret")]
    cluster_secret_file: Option<PathBuf>,

    /// This role's certificate in PEM, for mutual TLS between roles
    #[arg(help_heading = "Security")]
    #[arg(long, env = "FLOTILLA_CLUSTER_TLS_CERT_FILE", value_name = "FILE")]
    #[arg(requires_all = ["cluster_tls_key_file", "cluster_tls_ca_file"])]
    cluster_tls_cert_file: Option<PathBuf>,

    /// Its private key
    #[arg(help_heading = "Security")]
    #[arg(long, env = "FLOTILLA_CLUSTER_TLS_KEY_FILE", value_name = "FILE", requires = "cluster_tls_cert_file")]
    cluster_tls_key_file: Option<PathBuf>,

    /// The authorities that sign the roles' certificates
    #[arg(help_heading = "Security")]
    #[arg(long, env = "FLOTILLA_CLUSTER_TLS_CA_FILE", value_name = "FILE", requires = "cluster_tls_cert_file")]
    cluster_tls_ca_file: Option<PathBuf>,

    /// The DNS name that every role's certificate must have; addresses are not checked
    #[arg(help_heading = "Security")]
    #[arg(long, env = "FLOTILLA_CLUSTER_TLS_NAME", value_name = "NAME", default_value = "flotilla")]
    cluster_tls_name: String,
}

impl PeerFlags {
    pub fn is_open(&self) -> bool {
        self.cluster_secret.is_none() && self.cluster_secret_file.is_none() && self.cluster_tls_cert_file.is_none()
    }

    pub fn load(&self) -> anyhow::Result<PeerSecurity> {
        refuse_flags("--cluster-secret", &self.cluster_secret)?;
        let from_file = || self.cluster_secret_file.clone().map(ClusterSecret::load);
        let secret = self.cluster_secret.as_ref().map(ClusterSecret::new).or_else(from_file).transpose()?;
        let tls = match [&self.cluster_tls_cert_file, &self.cluster_tls_key_file, &self.cluster_tls_ca_file]
            .map(Clone::clone)
        {
            [Some(certificate), Some(key), Some(authorities)] => {
                Some(MutualTls::load(Identity { certificate, key }, authorities, &self.cluster_tls_name)?)
            }
            _ => None,
        };
        Ok(PeerSecurity { secret, tls })
    }
}
