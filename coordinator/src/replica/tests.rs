//! A whole coordinator, over gRPC, with scripted workers.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use flotilla_cluster::{Cluster, ModelOptions, ModelSpec, ReplicaRecord, ReplicaState, WorkerRecord, monitoring, rpc};
use flotilla_proto::internal::{
    Command, Epoch, Fault, GenerateRequest, GenerateUpdate, Heartbeat, Join, Joined, Loaded, Placement, Ready, Report,
    command, report, worker_server,
};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use tokio::{net::TcpListener, runtime::Handle, sync::mpsc, time::timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Request, Response, Status, Streaming};

use super::{links::Links, steps};
use crate::{
    Coordinator, Devices, Layout,
    layout::tests::llama,
    metrics::CoordinatorMetrics,
    scheduler::{
        Scheduler,
        tests::{ModelWorker, config, expected, request},
    },
    service::{Limits, Session},
};

const PAGES: u32 = 64;
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Default, PartialEq)]
enum Health {
    #[default]
    Well,
    /// Heartbeats, but finishes nothing.
    Stuck,
    Silent,
    Faulty,
    HungUp,
}

#[derive(Default)]
struct Script {
    health: Health,
    joins: Vec<Join>,
}

#[derive(Clone, Default)]
struct FakeWorker(Arc<Mutex<Script>>);

impl FakeWorker {
    async fn start(id: &str) -> (Self, WorkerRecord) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let worker = Self::default();
        tokio::spawn(rpc::serve_worker(listener, worker.clone()));
        (worker, WorkerRecord { id: id.into(), address, device: "cpu".into(), build: String::new() })
    }

    fn set(&self, health: Health) {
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
                (Health::Silent, _) => continue,
                (Health::Faulty, _) => report::Kind::Fault(Fault { message: "out of memory".into() }),
                (Health::Stuck, _) | (_, None) => report::Kind::Heartbeat(Heartbeat::default()),
                (_, Some(command::Kind::Load(load))) => {
                    place = load.placement.unwrap();
                    let ticket = |kind: u8| vec![kind, place.stage as u8, place.tensor_rank as u8];
                    report::Kind::Loaded(Loaded { tensor_ticket: ticket(b't'), downstream_ticket: ticket(b'd') })
                }
                (_, Some(command::Kind::Join(join))) => {
                    script.joins.push(join);
                    report::Kind::Joined(Joined { page_capacity: PAGES + place.tensor_rank })
                }
                (_, Some(command::Kind::Allocate(allocate))) => {
                    model = Some(ModelWorker::new(config(place.stages as usize, allocate.pages, 512)));
                    report::Kind::Ready(Ready { graph_sizes: vec![4] })
                }
                (_, Some(command::Kind::Step(_))) if place.stage + 1 < place.stages || place.tensor_rank > 0 => {
                    continue;
                }
                (_, Some(command::Kind::Step(step))) => report::Kind::StepDone(model.as_mut().unwrap().run(&step)),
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
}

struct Rig {
    cluster: Cluster,
    workers: Vec<FakeWorker>,
    address: String,
}

impl Rig {
    async fn start(tp: u32, pp: u32) -> Self {
        let options = ModelOptions { tp: Some(tp), pp: Some(pp), ..ModelOptions::default() };
        let layout = Layout::choose(&llama(4, 8), &options, &Devices::Cpu).unwrap();
        let (cluster, listener) = (Cluster::in_process(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let address = listener.local_addr().unwrap().to_string();
        let mut coordinator = Coordinator::new(cluster.clone(), listener, &monitoring::Metrics::default());
        let ids: Vec<_> = (0..layout.workers()).map(|index| format!("worker-{index}")).collect();
        coordinator.assign(&ModelSpec { options, ..ModelSpec::default() }, &layout, &ids).await.unwrap();
        tokio::spawn(coordinator.serve());
        let mut workers = Vec::new();
        for id in &ids {
            let (worker, record) = FakeWorker::start(id).await;
            cluster.put(&record).await.unwrap();
            workers.push(worker);
        }
        let rig = Self { cluster, workers, address };
        rig.replica_becomes(ReplicaState::Serving).await;
        rig
    }

    async fn replica_becomes(&self, state: ReplicaState) -> ReplicaRecord {
        let mut view = self.cluster.view().await.unwrap();
        let changed = view.wait_for(|view| view.replicas["replica-0"].state == state);
        timeout(PATIENCE, changed).await.unwrap().unwrap().replicas["replica-0"].clone()
    }

    async fn open(&self, request: GenerateRequest) -> Result<Streaming<GenerateUpdate>, Status> {
        let request = GenerateRequest { replica: "replica-0".into(), ..request };
        Ok(rpc::coordinator_client(&self.address).unwrap().generate(request).await?.into_inner())
    }

    async fn assert_answers(&self) {
        let request = request(vec![3; 40], 30);
        let updates: Vec<_> = self.open(request.clone()).await.unwrap().try_collect().await.unwrap();
        assert_eq!(updates.into_iter().flat_map(|it| it.tokens).collect::<Vec<_>>(), expected(&request).tokens);
    }
}

#[tokio::test]
async fn a_replica_forms_with_the_right_tickets_and_the_smallest_pool() {
    let rig = Rig::start(2, 2).await;
    let joins = rig.workers.iter().map(|worker| worker.0.lock().unwrap().joins[0].clone());
    let tickets: Vec<_> = joins.map(|join| [join.tensor_ticket, join.upstream_ticket].concat()).collect();
    assert_eq!(tickets, [&b"t\0\0"[..], b"t\0\0", b"t\x01\0d\0\0", b"t\x01\0d\0\x01"]);
    assert_eq!(rig.replica_becomes(ReplicaState::Serving).await.context_length, PAGES * 16);
    assert_eq!(rig.open(request(vec![1], PAGES * 16)).await.unwrap_err().code(), Code::InvalidArgument);
    rig.assert_answers().await;
}

#[tokio::test]
async fn a_lost_worker_fails_its_streams_and_the_replica_forms_again() {
    let losses = [(Health::HungUp, "closed"), (Health::Faulty, "out of memory"), (Health::Silent, "no heartbeat")];
    for (health, cause) in losses {
        let rig = Rig::start(1, 2).await;
        let first = rig.replica_becomes(ReplicaState::Serving).await.epoch;
        rig.workers[1].set(Health::Stuck);
        let stream = rig.open(request(vec![1], 10)).await.unwrap();
        rig.workers[1].set(health);
        let status = timeout(PATIENCE, stream.try_collect::<Vec<_>>()).await.unwrap().unwrap_err();
        assert_eq!(status.code(), Code::Unavailable);
        assert!(status.message().contains("worker-1") && status.message().contains(cause), "{status}");
        assert_eq!(rig.open(request(vec![1], 1)).await.unwrap_err().code(), Code::Unavailable);

        let mut view = rig.cluster.view().await.unwrap();
        timeout(PATIENCE, view.wait_for(|view| !view.workers.contains_key("worker-1"))).await.unwrap().unwrap();
        assert!(rig.replica_becomes(ReplicaState::Failed).await.last_error.unwrap().contains(cause));
        rig.cluster.put(&FakeWorker::start("worker-1").await.1).await.unwrap();
        assert!(rig.replica_becomes(ReplicaState::Serving).await.epoch > first);
        rig.assert_answers().await;
    }
}

#[tokio::test]
async fn a_worker_that_heartbeats_but_never_finishes_a_step_misses_the_deadline() {
    let (worker, record) = FakeWorker::start("worker-0").await;
    worker.set(Health::Stuck);
    let mut links = Links::open(Epoch::default(), &[record]).unwrap();
    let limits = Limits { commit: String::new(), vocabulary: 1000, context_length: 64, sequences: 1 };
    let (session, mut port) = Session::open(limits, true, &Handle::current());
    let _stream = session.submit(request(vec![1], 1)).unwrap();
    let mut metrics = CoordinatorMetrics::register(&monitoring::Metrics::default()).of(&ReplicaRecord::default());
    let scheduler = Scheduler::new(config(1, PAGES, 16));
    let Err(failure) = steps::run(scheduler, &mut links, &mut port, &mut metrics, Duration::from_millis(300)).await;
    assert_eq!(failure.cause, "it did not finish step 1 within 300ms");
}
