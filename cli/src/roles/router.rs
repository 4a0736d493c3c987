//! `flotilla router`.

use std::{pin::pin, time::Duration};

use flotilla_router::{Listeners, Router};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    flags::{EtcdFlags, RouterFlags, ShutdownFlags, values},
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

    /// How long to go on taking requests after SIGTERM, while a load balancer takes the router out [default: none]
    #[arg(long, env = "FLOTILLA_SHUTDOWN_DELAY", value_name = "TIME", value_parser = values::duration)]
    shutdown_delay: Option<Duration>,

    #[command(flatten)]
    router: RouterFlags,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let signals = Signals::listen()?;
    let (listeners, addresses) = args.router.bind().await?;
    let (cluster, metrics) = args.etcd.join()?;
    let router = Router::new(cluster, args.router.limits.limits(), metrics);
    crate::announce(format_args!("Flotilla router is listening: {addresses}"));
    route(&router, listeners, signals, &args.shutdown, args.shutdown_delay.unwrap_or_default(), std::future::pending())
        .await
}

/// Serves clients until a signal says to stop, or `engine` ends.
pub async fn route(
    router: &Router,
    listeners: Listeners,
    mut signals: Signals,
    shutdown: &ShutdownFlags,
    delay: Duration,
    engine: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<()> {
    let (draining, closed) = (signals.draining.clone(), CancellationToken::new());
    let mut routing = tokio::spawn(router.clone().serve(listeners, closed.clone()));
    let close = async {
        draining.cancelled().await;
        if !delay.is_zero() {
            router.wind_down();
            sleep(delay).await;
        }
        closed.cancel();
        std::future::pending().await
    };
    let mut engine = pin!(engine);
    let work = async {
        tokio::select! {
            ended = &mut engine => ended,
            never = close => never,
            ended = &mut routing => Ok(ended??),
        }
    };
    let outcome = signals.allow(delay + shutdown.shutdown_timeout, work).await;
    if !routing.is_finished() {
        draining.cancel();
        closed.cancel();
        router.abandon();
        let _ = timeout(FAREWELL, routing).await;
    }
    outcome.unwrap_or(Ok(()))
}
