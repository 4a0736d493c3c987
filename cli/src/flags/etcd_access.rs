//! The user and the certificates that etcd asks for.

use std::path::PathBuf;

use anyhow::{bail, ensure};
use clap::builder::NonEmptyStringValueParser;
use flotilla_cluster::{
    security::{ClientTls, Identity, Secret},
    store::{Endpoint, EtcdAccess, EtcdUser},
};

use super::secrets::ETCD_PASSWORD;

#[derive(clap::Args)]
pub struct EtcdAccessFlags {
    /// The user to log in to etcd as
    #[arg(help_heading = "Security")]
    #[arg(long, env = "FLOTILLA_ETCD_USER", value_name = "NAME", hide_env_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    etcd_user: Option<String>,

    /// Its password
    #[arg(help_heading = "Security")]
    #[arg(long, env = ETCD_PASSWORD, value_name = "PASSWORD", hide_env_values = true, allow_hyphen_values = true)]
    #[arg(requires = "etcd_user")]
    pub etcd_password: Option<Secret>,

    /// The same from a file, which reloads
    #[arg(help_heading = "Security")]
    #[arg(long, env = "FLOTILLA_ETCD_PASSWORD_FILE", value_name = "FILE")]
    #[arg(requires = "etcd_user", conflicts_with = "etcd_password")]
    etcd_password_file: Option<PathBuf>,

    /// The authorities that sign etcd's certificates, for https:// addresses [default: this machine's]
    #[arg(help_heading = "Security")]
    #[arg(long, env = "FLOTILLA_ETCD_CA_FILE", value_name = "FILE")]
    etcd_ca_file: Option<PathBuf>,

    /// A client certificate to show to etcd
    #[arg(help_heading = "Security")]
    #[arg(long, env = "FLOTILLA_ETCD_CERT_FILE", value_name = "FILE", requires = "etcd_key_file")]
    etcd_cert_file: Option<PathBuf>,

    /// Its private key
    #[arg(help_heading = "Security")]
    #[arg(long, env = "FLOTILLA_ETCD_KEY_FILE", value_name = "FILE", requires = "etcd_cert_file")]
    etcd_key_file: Option<PathBuf>,
}

impl EtcdAccessFlags {
    pub fn load(&self, endpoints: &[Endpoint]) -> anyhow::Result<EtcdAccess> {
        Ok(EtcdAccess { tls: self.tls(endpoints)?, user: self.user()? })
    }

    fn tls(&self, endpoints: &[Endpoint]) -> anyhow::Result<Option<ClientTls>> {
        let identity = self.etcd_cert_file.clone().zip(self.etcd_key_file.clone());
        let identity = identity.map(|(certificate, key)| Identity { certificate, key });
        if identity.is_none() && self.etcd_ca_file.is_none() && !endpoints.iter().any(|it| it.is_https) {
            return Ok(None);
        } else if let Some(plain) = endpoints.iter().find(|it| !it.is_https) {
            bail!("--etcd has {plain}, which would go without TLS; write it as https://{}", plain.address());
        }
        Ok(Some(ClientTls::load("the certificates for etcd", self.etcd_ca_file.clone(), identity)?))
    }

    fn user(&self) -> anyhow::Result<Option<EtcdUser>> {
        let Some(name) = self.etcd_user.as_deref().map(|name| name.trim().to_owned()) else { return Ok(None) };
        if let Some(path) = &self.etcd_password_file {
            return Ok(Some(EtcdUser::load(name, path.clone())?));
        }
        let password = self.etcd_password.clone().unwrap_or_else(|| Secret::new(""));
        ensure!(
            !password.expose().is_empty(),
            "--etcd-user takes only a name, and needs --etcd-password or --etcd-password-file"
        );
        Ok(Some(EtcdUser::new(name, password)))
    }
}
