//! Each port refuses a wrong key, a missing secret and an untrusted certificate, and takes the right ones.

mod etcd;
mod files;
mod keys;
mod peers;
mod public_tls;
mod secrecy;

use flotilla_tests::{Finished, run};
use reqwest::{Certificate, Client, ClientBuilder};
use tokio::process::Command;

const SECRET: &str = "the-secret-of-this-cluster";

/// An HTTP client that trusts only the certificates in this file, and connects anew for each request.
fn trusting(authorities: &str) -> ClientBuilder {
    let authorities = Certificate::from_pem_bundle(&std::fs::read(authorities).unwrap()).unwrap();
    Client::builder().no_proxy().pool_max_idle_per_host(0).tls_certs_only(authorities)
}

async fn grpcurl(arguments: &[&str]) -> Finished {
    run(Command::new("grpcurl").args(arguments).env("NO_PROXY", "*"), "").await
}
