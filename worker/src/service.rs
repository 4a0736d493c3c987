//! The gRPC service: decides which stream's epoch the executor serves, and keeps every stream's heartbeat.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use flotilla_cluster::rpc;
use flotilla_models::Files;
use flotilla_proto::internal::{
    BUILD, Command, Content, EncodeRequest, Epoch, FaultKind, FetchRequest, Fetched, Report, StashRequest, Stashed,
    command, worker_server,
};
use tokio::time::MissedTickBehavior;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};

use crate::activity::Activity;
use crate::downloads::{Downloads, Wanted};
use crate::error::{Error, Result, require};
use crate::executor::{self, Order, Reporter};
use crate::{Device, Options, lock};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// How long the executor gets to release its device before the worker returns without it.
const RELEASE_TIME: Duration = Duration::from_secs(2);

/// Serves coordinators on this listener until `shutdown`. After an error the process must exit, without waiting
/// for the device.
pub async fn serve(listener: impl Into<rpc::Port>, options: Options, shutdown: impl Future<Output = ()>) -> Result<()> {
    if options.device_sharers == 0 || options.threads == Some(0) {
        return Err(Error::Setup("a worker needs at least one thread, and counts among its device's sharers".into()));
    }
    serve_with(listener, options.device, move |activity, orders| executor::run(&options, activity, orders), shutdown)
        .await
}

pub(crate) async fn serve_with(
    listener: impl Into<rpc::Port>,
    device: Device,
    execute: impl FnOnce(&Activity, &Receiver<Order>) + Send + 'static,
    shutdown: impl Future<Output = ()>,
) -> Result<()> {
    let activity = Arc::new(Activity::new(device, Downloads::default()));
    let (orders, queue) = mpsc::channel();
    let gate = Gate { highest: Epoch::default(), holder: None, orders, activity: Arc::clone(&activity) };
    let executor_ended = CancellationToken::new();
    let (guard, executors_activity) = (executor_ended.clone().drop_guard(), Arc::clone(&activity));
    let thread = std::thread::Builder::new().name("executor".into()).spawn(move || {
        let _guard = guard;
        execute(&executors_activity, &queue);
    });
    thread.map_err(|error| Error::Setup(format!("cannot start the worker's thread: {error}")))?;

    // Once the streams have ended and the server is gone, nothing holds the gate, and the executor's orders end.
    let service = Service {
        gate: Arc::new(Mutex::new(gate)),
        activity: Arc::clone(&activity),
        stopping: CancellationToken::new(),
    };
    let stop_streams = service.stopping.clone().drop_guard();
    let outcome = tokio::select! {
        served = rpc::serve_worker(listener, service) => {
            served.map_err(|error| Error::Setup(format!("the worker's server stopped: {error}")))
        }
        () = executor_ended.cancelled() => Err(Error::Crash("the worker's executor stopped".into())),
        hopeless = activity.watch() => Err(hopeless),
        () = shutdown => Ok(()),
    };
    drop(stop_streams);
    let _ = tokio::time::timeout(RELEASE_TIME, executor_ended.cancelled()).await;
    outcome
}

struct Service {
    gate: Arc<Mutex<Gate>>,
    activity: Arc<Activity>,
    stopping: CancellationToken,
}

#[tonic::async_trait]
impl worker_server::Worker for Service {
    type ControlStream = UnboundedReceiverStream<tonic::Result<Report>>;

    async fn control(&self, request: Request<Streaming<Command>>) -> tonic::Result<Response<Self::ControlStream>> {
        let (sender, reports) = tokio::sync::mpsc::unbounded_channel();
        let (gate, stopping, mut commands) = (Arc::clone(&self.gate), self.stopping.clone(), request.into_inner());
        let activity = Arc::clone(&self.activity);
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
                            reporter.for_epoch(epoch).fault(FaultKind::Refused, refusal);
                        }
                    }
                    _ = heartbeats.tick() => reporter.heartbeat(&activity),
                    () = sender.closed() => break,
                    () = stopping.cancelled() => break,
                }
            }
            lock(&gate).release(&reporter);
        });
        Ok(Response::new(UnboundedReceiverStream::new(reports)))
    }

    async fn stash(&self, request: Request<StashRequest>) -> tonic::Result<Response<Stashed>> {
        let StashRequest { epoch, id, content } = request.into_inner();
        let kept = self.activity.stash.put(epoch, id, content.unwrap_or_default());
        kept.map(|()| Response::new(Stashed {})).map_err(|error| Status::failed_precondition(error.to_string()))
    }

    async fn encode(&self, request: Request<EncodeRequest>) -> tonic::Result<Response<Content>> {
        let (request, (answer, answered)) = (request.into_inner(), tokio::sync::oneshot::channel());
        {
            let gate = lock(&self.gate);
            if request.epoch == Some(gate.highest) {
                gate.send(Order::Encode(Box::new(request), answer));
            } else {
                drop(answer);
            }
        }
        let features = answered.await.map_err(|_| Status::unavailable("its epoch ended"))?;
        features.map(Response::new).map_err(Status::invalid_argument)
    }

    async fn fetch(&self, request: Request<FetchRequest>) -> tonic::Result<Response<Fetched>> {
        let FetchRequest { model, commit } = request.into_inner();
        let (wanted, downloads) =
            (Wanted { model, commit, files: Files::WithWeights }, self.activity.downloads.clone());
        let refusal = |error: Error| Status::failed_precondition(error.to_string());
        let requested = tokio::task::spawn_blocking(move || downloads.request(&wanted)).await;
        if let Some(download) = requested.map_err(|error| Status::internal(error.to_string()))?.map_err(refusal)? {
            download.finish().await.map_err(refusal)?;
        }
        Ok(Response::new(Fetched {}))
    }
}

/// Lets through only the commands of the highest epoch. A refusal leaves that epoch undisturbed.
struct Gate {
    highest: Epoch,
    /// The stream that began the highest epoch, while it is open.
    holder: Option<Reporter>,
    orders: Sender<Order>,
    activity: Arc<Activity>,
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
                displaced.fault(FaultKind::Refused, format!("epoch {given:?} has displaced epoch {own:?}"));
            }
            *reporter = reporter.for_epoch(Some(epoch));
            self.highest = epoch;
            self.activity.note_load(load);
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
        self.activity.interrupt.raise();
        self.activity.stash.switch(holder.as_ref().map(|_| self.highest));
        self.holder = holder.clone();
        self.send(Order::Switch(holder));
    }

    fn send(&self, order: Order) {
        // If the executor has gone, `serve` is already returning.
        let _ = self.orders.send(order);
    }
}
