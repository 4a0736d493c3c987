//! A worker that does as its script says.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use flotilla_cluster::{WorkerRecord, rpc};
use flotilla_proto::internal::{
    BUILD, Command, Content, EncodeRequest, Fault, FaultKind, FetchRequest, Fetched, Heartbeat, Join, Joined, Loaded,
    Placement, Ready, Report, StashRequest, Stashed, command, report, worker_server,
};
use futures::{StreamExt, stream::BoxStream};
use tokio::{net::TcpListener, sync::mpsc, time::timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::scheduler::tests::{ModelWorker, config};

pub const PAGES: u32 = 64;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Health {
    #[default]
    Well,
    /// It heartbeats and forms, but finishes no step.
    Stuck,
    Silent,
    /// It faults in a step that admits a prompt which begins with this token.
    PoisonedBy(u32),
    CannotLoad,
    HungUp,
}

#[derive(Default)]
pub struct Script {
    health: Health,
    pub joins: Vec<Join>,
}

#[derive(Clone, Default)]
pub struct FakeWorker(pub Arc<Mutex<Script>>);

impl FakeWorker {
    pub async fn start(id: &str) -> (Self, WorkerRecord) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let worker = Self::default();
        tokio::spawn(rpc::serve_worker(listener, worker.clone()));
        (
            worker,
            WorkerRecord { id: id.into(), address, memory_bytes: 64 << 30, build: BUILD.into(), ..Default::default() },
        )
    }

    pub fn set(&self, health: Health) {
        self.0.lock().unwrap().health = health;
    }

    async fn converse(self, mut commands: Streaming<Command>, reports: mpsc::UnboundedSender<Report>) {
        let (mut epoch, mut place, mut model) = (None, Placement::default(), None);
        loop {
            let command = match timeout(Duration::from_millis(100), commands.message()).await {
                Ok(Ok(Some(command))) => Some(command),
                Ok(_) => return,
                Err(_) => None,
            };
            let mut script = self.0.lock().unwrap();
            epoch = command.as_ref().map_or(epoch, |command| command.epoch);
            let kind = match (script.health, command.and_then(|command| command.kind)) {
                (Health::HungUp, _) => return,
                (Health::Silent, _)
                | (
                    _,
                    Some(command::Kind::Forget(_) | command::Kind::LearnGrammar(_) | command::Kind::ForgetGrammar(_)),
                ) => continue,
                (Health::CannotLoad, Some(_)) => fault("the disk is full"),
                (Health::PoisonedBy(token), Some(command::Kind::Step(step)))
                    if step.batches[0].admitted.iter().any(|admission| admission.prompt[0] == token) =>
                {
                    let _ = reports.send(Report { epoch, kind: Some(fault("illegal memory access")) });
                    return;
                }
                (Health::Stuck, Some(command::Kind::Step(_))) | (_, None) => {
                    report::Kind::Heartbeat(Heartbeat::default())
                }
                (_, Some(command::Kind::Load(load))) => {
                    place = load.placement.unwrap();
                    let ticket = |kind: u8| vec![kind, place.stage as u8, place.tensor_rank as u8];
                    report::Kind::Loaded(Loaded {
                        tensor_ticket: ticket(b't'),
                        downstream_ticket: ticket(b'd'),
                        ..Loaded::default()
                    })
                }
                (_, Some(command::Kind::Join(join))) => {
                    script.joins.push(join);
                    report::Kind::Joined(Joined { page_capacity: PAGES + place.tensor_rank, room: None })
                }
                (_, Some(command::Kind::Allocate(allocate))) => {
                    model = Some(ModelWorker::new(config(place.stages as usize, allocate.pages, 512)));
                    report::Kind::Ready(Ready { graph_sizes: vec![4] })
                }
                (_, Some(command::Kind::Step(_))) if place.stage + 1 < place.stages || place.tensor_rank > 0 => {
                    continue;
                }
                (_, Some(command::Kind::Step(step))) => report::Kind::StepDone(model.as_mut().unwrap().run(&step, 0)),
                (_, Some(command::Kind::PrepareExperts(_) | command::Kind::SwitchExperts(_))) => fault("it is dense"),
                (_, Some(command::Kind::LoadAdapter(_))) => fault("it has no room for adapters"),
            };
            let _ = reports.send(Report { epoch, kind: Some(kind) });
        }
    }
}

#[tonic::async_trait]
impl worker_server::Worker for FakeWorker {
    type ControlStream = BoxStream<'static, Result<Report, Status>>;

    async fn control(&self, request: Request<Streaming<Command>>) -> Result<Response<Self::ControlStream>, Status> {
        let (sender, receiver) = mpsc::unbounded_channel();
        tokio::spawn(self.clone().converse(request.into_inner(), sender));
        Ok(Response::new(UnboundedReceiverStream::new(receiver).map(Ok).boxed()))
    }

    async fn stash(&self, _: Request<StashRequest>) -> Result<Response<Stashed>, Status> {
        Ok(Response::new(Stashed {}))
    }

    async fn encode(&self, _: Request<EncodeRequest>) -> Result<Response<Content>, Status> {
        Err(Status::unimplemented("it has no tower"))
    }

    async fn fetch(&self, _: Request<FetchRequest>) -> Result<Response<Fetched>, Status> {
        Ok(Response::new(Fetched {}))
    }
}

fn fault(message: &str) -> report::Kind {
    report::Kind::Fault(Fault { message: message.into(), kind: FaultKind::Own.into() })
}
