//! The gRPC service: decides which stream's epoch the executor serves, and keeps every stream's heartbeat.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use flotilla_cluster::rpc;
use flotilla_kernels::cpu::Interrupt;
use flotilla_proto::internal::{BUILD, Command, Epoch, Report, command, worker_server};
use tokio::net::TcpListener;
use tokio::time::MissedTickBehavior;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Streaming};

use crate::Options;
use crate::error::{Error, Result, require};
use crate::executor::{self, Order, Reporter};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// How long the executor gets to release its device before the worker returns without it.
const RELEASE_TIME: Duration = Duration::from_secs(2);

/// Serves coordinators on this listener until `shutdown`.
pub async fn serve(listener: TcpListener, options: Options, shutdown: impl Future<Output = ()>) -> Result<()> {
    if options.device_sharers == 0 || options.threads == Some(0) {
        return Err(Error::Setup("a worker needs at least one thread, and counts among its device's sharers".into()));
    }
    serve_with(listener, move |interrupt, orders| executor::run(&options, interrupt, orders), shutdown).await
}

pub(crate) async fn serve_with(
    listener: TcpListener,
    execute: impl FnOnce(&Interrupt, &Receiver<Order>) + Send + 'static,
    shutdown: impl Future<Output = ()>,
) -> Result<()> {
    let (interrupt, (orders, queue)) = (Interrupt::default(), mpsc::channel());
    let gate = Gate { highest: Epoch::default(), holder: None, orders, interrupt: interrupt.clone() };
    let executor_ended = CancellationToken::new();
    let guard = executor_ended.clone().drop_guard();
    let thread = std::thread::Builder::new().name("executor".into()).spawn(move || {
        let _guard = guard;
        execute(&interrupt, &queue);
    });
    thread.map_err(|error| Error::Setup(format!("cannot start the worker's thread: {error}")))?;

    // Once the streams have ended and the server is gone, nothing holds the gate, and the executor's orders end.
    let service = Service { gate: Arc::new(Mutex::new(gate)), stopping: CancellationToken::new() };
    let stop_streams = service.stopping.clone().drop_guard();
    let outcome = tokio::select! {
        served = rpc::serve_worker(listener, service) => {
            served.map_err(|error| Error::Setup(format!("the worker's server stopped: {error}")))
        }
        () = executor_ended.cancelled() => Err(Error::Crash("the worker's executor stopped".into())),
        () = shutdown => Ok(()),
    };
    drop(stop_streams);
    let _ = tokio::time::timeout(RELEASE_TIME, executor_ended.cancelled()).await;
    outcome
}

struct Service {
    gate: Arc<Mutex<Gate>>,
    stopping: CancellationToken,
}

#[tonic::async_trait]
impl worker_server::Worker for Service {
    type ControlStream = UnboundedReceiverStream<tonic::Result<Report>>;

    async fn control(&self, request: Request<Streaming<Command>>) -> tonic::Result<Response<Self::ControlStream>> {
        let (sender, reports) = tokio::sync::mpsc::unbounded_channel();
        let (gate, stopping, mut commands) = (Arc::clone(&self.gate), self.stopping.clone(), request.into_inner());
        tokio::spawn(async move {
            let mut reporter = Reporter::new(sender.clone());
            let mut heartbeats = tokio::time::interval(HEARTBEAT_INTERVAL);
            heartbeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                tokio::select! {
                    command = commands.message() => {
                        let Ok(Some(command)) = command else { break };
                        let epoch = command.epoch;
                        if let Err(refusal) = lock(&gate).pass(command, &mut reporter) {
                            reporter.for_epoch(epoch).fault(refusal);
                        }
                    }
                    _ = heartbeats.tick() => reporter.heartbeat(),
                    () = sender.closed() => break,
                    () = stopping.cancelled() => break,
                }
            }
            lock(&gate).release(&reporter);
        });
        Ok(Response::new(UnboundedReceiverStream::new(reports)))
    }
}

fn lock(gate: &Mutex<Gate>) -> MutexGuard<'_, Gate> {
    gate.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Lets through only the commands of the highest epoch. A refusal leaves that epoch undisturbed.
struct Gate {
    highest: Epoch,
    /// The stream that began the highest epoch, while it is open.
    holder: Option<Reporter>,
    orders: Sender<Order>,
    interrupt: Interrupt,
}

impl Gate {
    fn pass(&mut self, command: Command, reporter: &mut Reporter) -> Result<()> {
        let Command { epoch: Some(epoch), kind: Some(kind) } = command else {
            return Err(Error::Command("it lacks an epoch, or is of a kind that this build does not know".into()));
        };
        let (own, given) = ((self.highest.revision, self.highest.attempt), (epoch.revision, epoch.attempt));
        require!(given >= own, "epoch {given:?} is older than this worker's {own:?}");
        if let command::Kind::Load(load) = &kind {
            let build = &load.build;
            require!(build == BUILD, "the coordinator is build {build:?} and this worker {BUILD:?}; run one build");
            if let Some(displaced) = self.holder.as_ref().filter(|holder| !holder.shares_stream_with(reporter)) {
                displaced.fault(format!("epoch {given:?} has displaced epoch {own:?}"));
            }
            *reporter = reporter.for_epoch(Some(epoch));
            self.highest = epoch;
            self.switch(Some(reporter.clone()));
        }
        require!(epoch == self.highest && self.is_held_by(reporter), "epoch {given:?} was not loaded on this stream");
        self.send(Order::Command(kind));
        Ok(())
    }

    fn release(&mut self, reporter: &Reporter) {
        if self.is_held_by(reporter) {
            self.switch(None);
        }
    }

    fn is_held_by(&self, reporter: &Reporter) -> bool {
        self.holder.as_ref().is_some_and(|holder| holder.shares_stream_with(reporter))
    }

    fn switch(&mut self, holder: Option<Reporter>) {
        self.interrupt.raise();
        self.holder = holder.clone();
        self.send(Order::Switch(holder));
    }

    fn send(&self, order: Order) {
        // If the executor has gone, `serve` is already returning.
        let _ = self.orders.send(order);
    }
}
