//! `flotilla router`.

use std::{pin::pin, time::Duration};

use flotilla_router::{Listeners, Router};
use tokio::time::timeout;

use crate::{
    flags::{EtcdFlags, RouterFlags, ShutdownFlags},
    process::Signals,
};

/// How long clients have to read the error that ends their streams.
const FAREWELL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    etcd: EtcdFlags,
    #[command(flatten)]
    shutdown: ShutdownFlags,
    #[command(flatten)]
    router: RouterFlags,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let signals = Signals::listen()?;
    let (listeners, addresses) = args.router.bind().await?;
    let (cluster, metrics) = args.etcd.join();
    let router = Router::new(cluster, args.router.limits.limits(), metrics);
    crate::announce(format_args!("Flotilla router is listening: {addresses}"));
    route(&router, listeners, signals, &args.shutdown, std::future::pending()).await
}

/// Serves clients until a signal says to stop, or `engine` ends.
pub async fn route(
    router: &Router,
    listeners: Listeners,
    mut signals: Signals,
    shutdown: &ShutdownFlags,
    engine: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<()> {
    let mut routing = tokio::spawn(router.clone().serve(listeners, signals.draining.clone()));
    let mut engine = pin!(engine);
    let work = async {
        tokio::select! {
            ended = &mut engine => ended,
            ended = &mut routing => Ok(ended??),
        }
    };
    let outcome = signals.allow(shutdown.shutdown_timeout, work).await;
    if !routing.is_finished() {
        signals.draining.cancel();
        router.abandon();
        let _ = timeout(FAREWELL, routing).await;
    }
    outcome.unwrap_or(Ok(()))
}
