//! What guards the router's two ports.

use std::path::PathBuf;

use flotilla_cluster::security::{Identity, Secret};
use flotilla_router::{Listeners, auth::ApiKeys};

use super::secrets::refuse_flags;

#[derive(clap::Args)]
#[command(next_help_heading = "Security")]
pub struct PublicFlags {
    /// A key that clients must send as a bearer token; repeat it for more
    #[arg(long, env = "FLOTILLA_API_KEY", value_name = "KEY", hide_env_values = true, allow_hyphen_values = true)]
    api_key: Vec<Secret>,

    /// Named keys, which reload: a file with lines of `name: key`, or a folder with a file for each name
    #[arg(long, env = "FLOTILLA_API_KEYS_FILE", value_name = "PATH")]
    api_keys_file: Option<PathBuf>,

    /// A certificate in PEM, which reloads; both ports then speak only TLS
    #[arg(long, env = "FLOTILLA_TLS_CERT_FILE", value_name = "FILE", alias = "ssl-certfile")]
    tls_cert_file: Option<PathBuf>,

    /// Its private key [default: in the certificate's file]
    #[arg(long, env = "FLOTILLA_TLS_KEY_FILE", value_name = "FILE", alias = "ssl-keyfile", requires = "tls_cert_file")]
    tls_key_file: Option<PathBuf>,
}

impl PublicFlags {
    pub fn scheme(&self) -> &'static str {
        if self.tls_cert_file.is_some() { "https" } else { "http" }
    }

    pub fn guard(&self, listeners: &mut Listeners) -> anyhow::Result<()> {
        refuse_flags("--api-key", &self.api_key)?;
        let address = listeners.http_address().ip();
        if !self.api_key.is_empty() || self.api_keys_file.is_some() {
            listeners.require_keys(ApiKeys::load(&self.api_key, self.api_keys_file.clone())?);
        } else if !address.is_loopback() {
            tracing::warn!("anyone who can reach {address} can use the models; give --api-key or --api-keys-file");
        }
        if let Some(certificate) = self.tls_cert_file.clone() {
            let key = self.tls_key_file.clone().unwrap_or_else(|| certificate.clone());
            listeners.require_tls(Identity { certificate, key })?;
        }
        Ok(())
    }
}
