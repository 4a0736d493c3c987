//! A worker of `serve`. It cannot reach the in-process store, so its parent registers it.

use std::{future, net::Ipv4Addr};

use anyhow::Context;
use flotilla_cluster::{
    Cluster, View, WorkerRecord, rpc,
    security::{ClusterSecret, PeerSecurity, Secret},
};
use flotilla_worker::{Device, Options};
use futures::FutureExt;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::{
    flags::{host_name, secrets::CLUSTER_SECRET},
    logging::LogFlags,
    process::{Launch, Seat, follow_parent},
    roles::worker::describe,
};

pub const COMMAND: &str = "serve-worker";

#[derive(clap::Args)]
pub struct Args {
    #[arg(long)]
    device: Device,
    #[arg(long)]
    device_sharers: usize,
    #[arg(long)]
    threads: Option<usize>,
    #[arg(long, env = CLUSTER_SECRET, hide_env_values = true)]
    cluster_secret: Secret,
}

/// Keeps the machine's other users from the ports that `serve` and its workers open for each other.
pub fn share(secret: &Secret) -> anyhow::Result<()> {
    Ok(rpc::secure(PeerSecurity { secret: Some(ClusterSecret::new(secret)?), tls: None })?)
}

/// Prints its record, then serves until its parent is gone.
pub async fn run(args: Args) -> anyhow::Result<()> {
    follow_parent(CancellationToken::new());
    share(&args.cluster_secret)?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot open a worker's port")?;
    let options = Options {
        device_sharers: args.device_sharers,
        threads: args.threads,
        ..crate::roles::worker::options_for(args.device)
    };
    let (address, host) = (listener.local_addr()?.to_string(), host_name());
    crate::announce(serde_json::to_string(&WorkerRecord { address, host, ..describe(&options).await? })?);
    Ok(flotilla_worker::serve(listener, options, future::pending()).await?)
}

pub fn launch(cluster: &Cluster, id: String, seat: Seat, threads: Option<u32>, logs: LogFlags) -> Launch {
    let mut arguments = vec![
        COMMAND.to_owned(),
        format!("--device={}", seat.device),
        format!("--device-sharers={}", seat.device_sharers),
    ];
    arguments.extend(logs.arguments());
    arguments.extend(threads.map(|threads| format!("--threads={threads}")));
    let cluster = cluster.clone();
    Launch {
        name: id.clone(),
        arguments: arguments.into_iter().map(Into::into).collect(),
        environment: seat.environment,
        attend: Box::new(move |record| stay_registered(cluster.clone(), id.clone(), record).boxed()),
    }
}

/// Returns when the coordinator has given up on this process, as stuck or broken.
async fn stay_registered(cluster: Cluster, id: String, record: String) {
    let record = match serde_json::from_str(&record) {
        Ok(record) => WorkerRecord { id: id.clone(), ..record },
        Err(error) => return tracing::error!("{id} printed {record:?} in place of its record: {error}"),
    };
    let instance = record.instance;
    let _registration = cluster.register(record);
    let given_up = |view: &View| view.set_aside.get(&id).is_some_and(|it| it.instance == instance);
    let _ = cluster.view().wait_for(given_up).await;
}
