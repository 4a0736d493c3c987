//! `flotilla worker`: one worker, or a child process for each of several devices.

use std::{
    env,
    ffi::OsString,
    future,
    net::SocketAddr,
    os::unix::process::CommandExt,
    process::Command,
    sync::{Arc, OnceLock},
    time::Instant,
};

use anyhow::Context;
use flotilla_cluster::{
    Backoff, Cluster, DEFAULT_POOL, Registration, Restart, View, WorkerRecord, monitoring, rpc::Port,
};
use flotilla_proto::internal::BUILD;
use flotilla_worker::Options;
use futures::FutureExt;
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    drain,
    readiness::{self, Scope},
};
use crate::{
    flags::{DeviceFlags, EtcdFlags, ListenFlags, Listening, ShutdownFlags, host_name, secrets, values},
    process::{Launch, Machine, Seat, Signals, Supervisor, follow_parent, system},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    etcd: EtcdFlags,
    #[command(flatten)]
    listen: ListenFlags,
    #[command(flatten)]
    devices: DeviceFlags,

    /// The most memory that each worker may use for weights and KV [default: what its device has]
    #[arg(long, env = "FLOTILLA_MEMORY", value_name = "SIZE", value_parser = values::bytes)]
    memory: Option<usize>,

    /// The pool that it belongs to; each model runs on one pool
    #[arg(long, env = "FLOTILLA_POOL", value_name = "NAME", default_value = DEFAULT_POOL, value_parser = values::name)]
    pool: String,

    /// The machine that it is on; a tensor group stays within one [default: the host's name]
    #[arg(long, env = "FLOTILLA_HOST_NAME", value_name = "NAME", value_parser = values::name)]
    host_name: Option<String>,

    #[command(flatten)]
    shutdown: ShutdownFlags,

    /// It is the child of a `worker` with several devices, and this many workers share its own
    #[arg(long, hide = true)]
    device_sharers: Option<usize>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let signals = Signals::listen()?;
    if args.device_sharers.is_some() {
        follow_parent(signals.draining.clone());
    }
    let machine = Machine::find(&args.devices.device).await?;
    match machine.every_seat(&args.devices.device)?.as_slice() {
        [seat] => work(&args, seat, signals).await,
        seats => supervise(&args, seats, signals).await,
    }
}

/// The parts of a worker's record that only its own process knows.
pub async fn describe(options: &Options) -> anyhow::Result<WorkerRecord> {
    let description = spawn_blocking({
        let options = options.clone();
        move || flotilla_worker::describe(&options)
    });
    let description = description.await??;
    Ok(WorkerRecord {
        // JSON's readers keep whole numbers exact up to 2^53.
        instance: rand::random_range(1..1 << 53),
        device: options.device.to_string(),
        memory_bytes: description.memory_bytes,
        memory_cap: options.memory,
        speed: description.speed,
        build: BUILD.to_owned(),
        ..WorkerRecord::default()
    })
}

/// The router's tokenizers also serve the workers' grammars, so both read a token as the same bytes.
pub fn options_for(device: flotilla_worker::Device) -> Options {
    Options {
        read_compiler: |checkpoint| Ok(std::sync::Arc::new(flotilla_router::worker_compiler(checkpoint)?)),
        ..Options::new(device)
    }
}

async fn work(args: &Args, seat: &Seat, mut signals: Signals) -> anyhow::Result<()> {
    let (program, host) = (system::program()?, args.host_name.clone().unwrap_or_else(host_name));
    let Listening { listener, bound, advertised, name } = args.listen.bind(&args.etcd.etcd, &host).await?;
    let peers = match bound.ip().is_unspecified() {
        true => advertised.resolve().await.with_context(|| format!("cannot find {advertised}; give --advertise"))?,
        false => bound,
    };
    let options = Options {
        device_sharers: args.device_sharers.unwrap_or(1),
        threads: args.devices.threads.map(|threads| threads as usize),
        memory: args.memory.map(|bytes| bytes as u64),
        peer_address: peers.ip(),
        ..options_for(seat.device)
    };
    let (id, address, pool) = (name.clone(), advertised.to_string(), args.pool.clone());
    let (cluster, metrics) = args.etcd.join()?;
    args.etcd.warn_if_exposed(bound);
    let record = WorkerRecord { id, address, host, pool, ..describe(&options).await? };
    let registration = Arc::new(cluster.register(record.clone()));
    let leaving = signals.draining.child_token();
    let scope = if args.device_sharers.is_some() { Scope::Siblings } else { Scope::Itself };
    let routes = monitoring::routes(metrics, readiness(&cluster, &record, scope, &registration, leaving.clone()));
    crate::announce(format_args!("Flotilla worker {name} is listening: http://{bound}"));

    let (drain_time, view) = (args.shutdown.shutdown_timeout, cluster.view());
    let leave = async {
        if leaving.run_until_cancelled(restart_ordered(&cluster, &record)).await.is_some() {
            tracing::info!("draining, to restart");
            leaving.cancel();
        }
        registration.update(|record| record.draining = true);
        let _ = timeout(drain_time, drain::released(&record, view)).await;
    };
    let serving = flotilla_worker::serve(Port { listener, routes }, options, leave);
    let outcome = signals.allow(drain_time, serving).await;
    if let Some(registration) = Arc::into_inner(registration) {
        registration.revoke().await;
    }
    if outcome.transpose()?.is_some() && !signals.draining.is_cancelled() {
        crate::traces::flush();
        return Err(Command::new(program).args(same_place(&name, bound)).envs(args.etcd.secret_variables()).exec())
            .context("cannot restart");
    }
    Ok(())
}

fn readiness(
    cluster: &Cluster,
    own: &WorkerRecord,
    scope: Scope,
    registration: &Arc<Registration<WorkerRecord>>,
    leaving: CancellationToken,
) -> impl Fn() -> Result<(), String> + Clone + use<> {
    let (registration, view, own) = (Arc::downgrade(registration), cluster.view(), own.clone());
    let arrival = Arc::new(OnceLock::new());
    tokio::spawn({
        let (mut view, id, arrival) = (view.clone(), own.id.clone(), arrival.clone());
        async move {
            if view.wait_for(|view| view.workers.contains_key(&id)).await.is_ok() {
                arrival.get_or_init(Instant::now);
            }
        }
    });
    move || match registration.upgrade().zip(arrival.get()) {
        _ if leaving.is_cancelled() => Err("the worker is draining".to_owned()),
        Some((registration, arrival)) if registration.is_registered() => {
            readiness::check(&view.borrow(), &own, scope, arrival.elapsed())
        }
        _ => Err("the worker is not registered: etcd has not answered, or another worker has its name".to_owned()),
    }
}

/// Takes the order out of the store first, or the next process would obey it too.
async fn restart_ordered(cluster: &Cluster, own: &WorkerRecord) {
    let ordered = |view: &View| {
        view.restarts.contains_key(&own.id) && view.workers.get(&own.id).is_some_and(|it| it.is_same_process(own))
    };
    let mut backoff = Backoff::default();
    while !(cluster.view().wait_for(ordered).await.is_ok() && cluster.delete::<Restart>(&own.id).await.is_ok()) {
        sleep(backoff.next_delay()).await;
    }
}

fn same_place(name: &str, bound: SocketAddr) -> Vec<OsString> {
    own_arguments_with([format!("--name={name}"), format!("--listen={bound}")])
}

/// Of a flag that is given twice, the later counts.
fn own_arguments_with(flags: impl IntoIterator<Item = String>) -> Vec<OsString> {
    secrets::withheld(env::args_os().skip(1)).into_iter().chain(flags.into_iter().map(OsString::from)).collect()
}

async fn supervise(args: &Args, seats: &[Seat], mut signals: Signals) -> anyhow::Result<()> {
    let launch = |(index, seat): (usize, &Seat)| {
        let mut flags = vec![
            format!("--device={}", seat.device),
            format!("--device-sharers={}", seat.device_sharers),
            format!("--listen={}", args.listen.listen.nth(index)?),
        ];
        if let Some(advertise) = &args.listen.advertise {
            flags.push(format!("--advertise={}", advertise.nth(index)?));
        }
        flags.extend(args.listen.name.iter().map(|name| format!("--name={name}-{index}")));
        anyhow::Ok(Launch {
            name: format!("worker {index} ({})", seat.device),
            arguments: own_arguments_with(flags),
            environment: [seat.environment.clone(), args.etcd.secret_variables()].concat(),
            attend: Box::new(|ready_line| {
                crate::announce(ready_line);
                future::pending().boxed()
            }),
        })
    };
    let launches = seats.iter().enumerate().map(launch).collect::<Result<_, _>>()?;
    let (supervisor, draining) = (Supervisor::new()?, signals.draining.clone());
    let work = async {
        supervisor.start(launches).await?;
        draining.cancelled().await;
        supervisor.drain().await;
        Ok(())
    };
    let outcome = signals.allow(args.shutdown.shutdown_timeout, work).await;
    supervisor.stop().await;
    outcome.unwrap_or(Ok(()))
}
