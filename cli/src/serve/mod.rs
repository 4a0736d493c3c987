//! `flotilla serve`: a router and a coordinator over the in-process store, and a child process for each worker.

pub mod child;

use std::{net::Ipv4Addr, time::Duration};

use anyhow::{Context, anyhow, bail};
use flotilla_cluster::{
    Cluster, LoadFormat, ModelSpec, ModelState, ReplicaRecord, ReplicaState, View, monitoring::Metrics,
    security::Secret,
};
use flotilla_coordinator::{Options, planner};
use flotilla_models::{Checkpoint, Files};
use flotilla_router::Router;
use futures::TryFutureExt;
use tokio::{net::TcpListener, try_join};
use tokio_util::sync::CancellationToken;

use crate::{
    catalog,
    flags::{DeviceChoice, DeviceFlags, ModelFlags, RouterFlags, ShutdownFlags, StepFlags, secrets::CLUSTER_SECRET},
    logging::LogFlags,
    process::{Machine, Seat, Signals, Supervisor},
    roles::{coordinator::coordinate, router::route},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    devices: DeviceFlags,
    #[command(flatten)]
    shutdown: ShutdownFlags,
    #[command(flatten)]
    steps: StepFlags,
    #[command(flatten)]
    router: RouterFlags,
    #[command(flatten)]
    pub model: ModelFlags,
}

pub async fn run(args: Args, logs: LogFlags) -> anyhow::Result<()> {
    let signals = Signals::listen()?;
    let secret = Secret::new(&format!("{:032x}", rand::random::<u128>()));
    child::share(&secret)?;
    // The ports open first, so that a taken one fails at once and /health answers during a long download.
    let (listeners, addresses) = args.router.bind().await?;
    let (cluster, metrics, supervisor) = (Cluster::in_process(), Metrics::default(), Supervisor::new()?);
    let router = Router::new(cluster.clone(), args.router.limits.limits(), metrics.clone());

    let start = async {
        let (spec, mut seats) = prepare(&args).await?;
        seats.iter_mut().for_each(|seat| seat.environment.push((CLUSTER_SECRET.into(), secret.expose().into())));
        let workers = seats.len();
        let launch =
            |(index, seat)| child::launch(&cluster, format!("worker-{index}"), seat, args.devices.threads, logs);
        supervisor.start(seats.into_iter().enumerate().map(launch).collect()).await?;
        cluster.view().wait_for(|view| view.workers.len() == workers).await?;
        cluster.put(&spec).await?;
        try_join!(router.ready(args.model.name()).err_into(), replicas_formed(&cluster, &spec))?;
        crate::announce(format_args!("Flotilla is ready: {addresses}"));
        Ok(())
    };
    let coordinator = async {
        let listener =
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot open the coordinator's port")?;
        let options = Options {
            id: "coordinator".to_owned(),
            address: listener.local_addr()?.to_string(),
            arrival_wait: Duration::ZERO,
            step_timeout: args.steps.step_timeout,
            rebalance_interval: args.steps.rebalance_interval,
        };
        // It never drains: there is nobody to hand over to, and the router's requests need it to the last.
        coordinate(cluster.clone(), listener, options, &metrics, CancellationToken::new()).await
    };
    let engine = async { try_join!(start, coordinator).map(drop) };
    let outcome = route(&router, listeners, signals, &args.shutdown, std::time::Duration::ZERO, engine).await;
    supervisor.stop().await;
    outcome
}

/// Settles the layout before it downloads the weights, so that one which cannot work is refused early.
async fn prepare(args: &Args) -> anyhow::Result<(ModelSpec, Vec<Seat>)> {
    if let DeviceChoice::Cpu(count @ 2..) = args.devices.device {
        bail!("--device names the CPU {count} times; give --device cpu, and the workers with --tp, --pp and --dp");
    }
    let request = args.model.given.request(args.model.source());
    let (machine, (spec, demand)) = try_join!(Machine::find(&args.devices.device), catalog::check(request))?;
    let layout = planner::for_machine(&demand, spec.options.dp, &machine.devices)?;
    let seats = machine.seats(layout.workers())?;
    tracing::info!("loading {:?} with {layout}", spec.name);
    if spec.options.load_format != LoadFormat::Dummy {
        Checkpoint::fetch(&spec.source, spec.commit.as_deref(), Files::WithWeights).await?;
    }
    // With the layout pinned, a dead worker is awaited and not planned around.
    let options = layout.pin(spec.options.clone());
    Ok((ModelSpec { options, ..spec }, seats))
}

/// A replica that fails before all have formed is a start-up error. Later it would simply form again.
async fn replicas_formed(cluster: &Cluster, spec: &ModelSpec) -> anyhow::Result<()> {
    let failure = |view: &View| {
        let of_replica = view.replicas.values().find_map(|replica| Some(replica.failure.as_ref()?.cause.clone()));
        let mut encoders = view.replicas.values().flat_map(|replica| &replica.encoders);
        let of_replica = of_replica.or_else(|| encoders.find_map(|it| Some(it.failure.as_ref()?.cause.clone())));
        let status = view.model_status.get(&spec.name);
        let hopeless = status.filter(|status| status.state == ModelState::Failed || status.missing_bytes.is_some());
        of_replica.or_else(|| hopeless?.error.clone())
    };
    let is_staffed = |replica: &&ReplicaRecord| {
        replica.encoders.iter().filter(|it| it.state == ReplicaState::Serving).count() == spec.options.encoders as usize
    };
    let all_serve =
        |view: &View| spec.replicas().contains(&(view.serving_replicas(&spec.name).filter(is_staffed).count() as u32));
    let mut view = cluster.view();
    let view = view.wait_for(|view| all_serve(view) || failure(view).is_some()).await?;
    failure(&view).map_or(Ok(()), |cause| Err(anyhow!(cause)))
}
