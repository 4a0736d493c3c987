//! `flotilla serve`: a router and a coordinator over the in-process store, and a child process for each worker.

mod devices;
mod signals;
mod supervisor;

use std::{net::Ipv4Addr, pin::pin, time::Duration};

use anyhow::{Context, anyhow};
use flotilla_cluster::{Cluster, LoadFormat, ModelSpec, ReplicaState, View, monitoring::Metrics};
use flotilla_coordinator::{Coordinator, Layout};
use flotilla_models::{Checkpoint, Files};
use flotilla_router::{Listeners, Router};
use futures::{FutureExt, TryFutureExt, future::FusedFuture};
use tokio::{net::TcpListener, task::spawn_blocking, time::timeout, try_join};
use tokio_util::sync::CancellationToken;

use crate::{
    flags::{DeviceChoice, LimitFlags, ModelFlags, values},
    logging::LogLevel,
};
use devices::{Machine, WorkerPlan};
use signals::{Signals, Stop};
use supervisor::Supervisor;

/// How long clients have to read the error that ends their streams.
const FAREWELL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on; 0.0.0.0 is every interface
    #[arg(long, env = "FLOTILLA_HOST", default_value = "127.0.0.1")]
    host: String,

    /// The HTTP port; 0 picks a free one
    #[arg(long, env = "FLOTILLA_PORT", default_value_t = 8000)]
    port: u16,

    /// The gRPC port; 0 picks a free one
    #[arg(long, env = "FLOTILLA_GRPC_PORT", value_name = "PORT", default_value_t = 8001)]
    grpc_port: u16,

    /// auto, cpu, cuda, or a GPU for each worker, such as cuda:0,1
    #[arg(long, env = "FLOTILLA_DEVICE", default_value = "auto")]
    device: DeviceChoice,

    /// Threads for each CPU worker [default: the cores, divided among the workers]
    #[arg(long, env = "FLOTILLA_THREADS", value_name = "N", value_parser = values::count::<1, 1024>)]
    threads: Option<u32>,

    /// How long requests have to finish after SIGTERM
    #[arg(long, env = "FLOTILLA_SHUTDOWN_TIMEOUT", value_name = "TIME", value_parser = values::duration)]
    #[arg(default_value = "25s")]
    shutdown_timeout: Duration,

    #[command(flatten)]
    pub model: ModelFlags,

    #[command(flatten)]
    limits: LimitFlags,
}

pub async fn run(args: Args, log_level: LogLevel) -> anyhow::Result<()> {
    let mut signals = Signals::listen().context("cannot listen for signals")?;
    // The ports open first, so that a taken one fails at once and /health answers during a long download.
    let listeners = Listeners::bind(&args.host, args.port, args.grpc_port).await?;
    let ready_line =
        format!("Flotilla is ready: http://{} (gRPC {})", listeners.http_address(), listeners.grpc_address());
    let (cluster, metrics) = (Cluster::in_process(), Metrics::default());
    let supervisor = Supervisor::new(cluster.clone(), log_level)?;
    let router = Router::new(cluster.clone(), args.limits.limits(), metrics.clone());
    let stop_accepting = CancellationToken::new();
    let mut routing = tokio::spawn(router.clone().serve(listeners, stop_accepting.clone())).fuse();

    let outcome = {
        let announce = async {
            try_join!(router.ready(args.model.name()).err_into(), replicas_formed(&cluster))?;
            crate::announce(ready_line);
            Ok(())
        };
        let mut engine = pin!(async { try_join!(announce, run_model(&args, &cluster, &metrics, &supervisor)) });
        let mut drained_by = pin!(futures::future::Fuse::terminated());
        loop {
            tokio::select! {
                ended = &mut engine => break ended.map(drop),
                ended = &mut routing => break ended.context("the router crashed").and_then(|ended| Ok(ended?)),
                () = &mut drained_by => break Ok(()),
                stop = signals.next() => {
                    if stop == Stop::Now || stop_accepting.is_cancelled() {
                        break Ok(());
                    }
                    tracing::info!("stopping once the requests in flight have finished");
                    stop_accepting.cancel();
                    drained_by.set(tokio::time::sleep(args.shutdown_timeout).fuse());
                }
            }
        }
    };

    stop_accepting.cancel();
    supervisor.stop().await;
    if !routing.is_terminated() {
        let _ = timeout(FAREWELL, routing).await;
    }
    outcome
}

/// Returns only on failure.
async fn run_model(args: &Args, cluster: &Cluster, metrics: &Metrics, supervisor: &Supervisor) -> anyhow::Result<()> {
    let (spec, layout, plans) = prepare(args).await?;
    // The router now loads the tokenizer, while the workers load the weights.
    cluster.put(&spec).await?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot open the coordinator's port")?;
    let mut coordinator = Coordinator::new(cluster.clone(), listener, metrics);
    let workers: Vec<_> = plans.iter().map(|plan| plan.id.clone()).collect();
    coordinator.assign(&spec, &layout, &workers).await?;
    supervisor.start(plans).await?;
    Ok(coordinator.serve().await?)
}

/// Settles the layout before it downloads the weights, so that one which cannot work is refused early.
async fn prepare(args: &Args) -> anyhow::Result<(ModelSpec, Layout, Vec<WorkerPlan>)> {
    let choice = args.device.clone();
    let machine = async { spawn_blocking(move || Machine::find(&choice)).await? };
    let metadata = Checkpoint::fetch(args.model.source(), args.model.revision.as_deref(), Files::Metadata);
    let (machine, checkpoint) = try_join!(machine, metadata.err_into())?;

    let spec = args.model.spec(&checkpoint);
    let layout = Layout::choose(&checkpoint.architecture()?, &spec.options, &machine.devices)?;
    let plans = machine.plan(layout.workers(), args.threads.map(|threads| threads as usize))?;
    tracing::info!("loading {:?} with {layout}", spec.name);
    if spec.options.load_format != LoadFormat::Dummy {
        Checkpoint::fetch(&spec.source, spec.commit.as_deref(), Files::WithWeights).await?;
    }
    Ok((spec, layout, plans))
}

/// A replica that fails before all have formed is a start-up error. Later it would simply form again.
async fn replicas_formed(cluster: &Cluster) -> anyhow::Result<()> {
    let failure = |view: &View| view.replicas.values().find_map(|replica| replica.last_error.clone());
    let all_serve = |view: &View| {
        !view.replicas.is_empty() && view.replicas.values().all(|replica| replica.state == ReplicaState::Serving)
    };
    let mut view = cluster.view().await?;
    let view = view.wait_for(|view| all_serve(view) || failure(view).is_some()).await?;
    failure(&view).map_or(Ok(()), |cause| Err(anyhow!(cause)))
}
