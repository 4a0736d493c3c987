//! Whole coordinators, over gRPC and the in-process store, with scripted workers.

mod worker;

use std::time::Duration;

use flotilla_cluster::{
    Cluster, Cordon, LoadFormat, ModelOptions, ModelSpec, ModelState, ReplicaRecord, ReplicaState, View, monitoring,
    rpc,
};
use flotilla_proto::internal::{Accepts, GenerateRequest, GenerateUpdate, WatchRequest};
use futures::TryStreamExt;
use tempfile::TempDir;
use tokio::{net::TcpListener, task::JoinHandle, time::timeout};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, Streaming};

use crate::{
    Coordinator, Options,
    scheduler::tests::{expected, request},
};
use worker::{FakeWorker, Health, PAGES};

const PATIENCE: Duration = Duration::from_secs(60);
const CONFIG: &str = r#"{"model_type": "llama", "num_hidden_layers": 4, "num_attention_heads": 8, "hidden_size": 64,
    "intermediate_size": 128, "vocab_size": 1000, "max_position_embeddings": 8192}"#;

struct Rig {
    cluster: Cluster,
    workers: Vec<FakeWorker>,
    step_timeout: Option<Duration>,
    coordinators: Vec<(CancellationToken, JoinHandle<()>)>,
    _folder: TempDir,
}

impl Rig {
    /// One replica, and workers to spare.
    async fn start(tp: u32, pp: u32, spares: u32, step_timeout: Option<Duration>) -> Self {
        let (cluster, folder, mut workers) = (Cluster::in_process(), TempDir::new().unwrap(), Vec::new());
        std::fs::write(folder.path().join("config.json"), CONFIG).unwrap();
        for index in 0..tp * pp + spares {
            let (worker, record) = FakeWorker::start(&format!("worker-{index}")).await;
            cluster.put(&record).await.unwrap();
            workers.push(worker);
        }
        let (tp, pp, dp, load_format) = (Some(tp), Some(pp), Some(1), LoadFormat::Dummy);
        let options = ModelOptions { tp, pp, dp, load_format, ..ModelOptions::default() };
        let source = folder.path().to_str().unwrap().to_owned();
        cluster.put(&ModelSpec { name: "model".into(), source, options, ..ModelSpec::default() }).await.unwrap();
        let mut rig = Self { cluster, workers, step_timeout, coordinators: Vec::new(), _folder: folder };
        rig.add_coordinator().await;
        rig
    }

    async fn add_coordinator(&mut self) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (id, address) =
            (format!("coordinator-{}", self.coordinators.len()), listener.local_addr().unwrap().to_string());
        let options = Options {
            id: id.clone(),
            address,
            arrival_wait: Duration::ZERO,
            step_timeout: self.step_timeout,
            ..Options::default()
        };
        let coordinator = Coordinator::new(self.cluster.clone(), options, &monitoring::Metrics::default());
        let shutdown = CancellationToken::new();
        tokio::spawn(rpc::serve_coordinator(listener, coordinator.service()));
        self.coordinators.push((shutdown.clone(), tokio::spawn(coordinator.run(shutdown))));
        self.until(|view| view.coordinators.contains_key(&id).then_some(())).await;
    }

    async fn until<T>(&self, find: impl Fn(&View) -> Option<T>) -> T {
        let mut view = self.cluster.view();
        find(&timeout(PATIENCE, view.wait_for(|view| find(view).is_some())).await.unwrap().unwrap()).unwrap()
    }

    async fn replica(&self, is_wanted: impl Fn(&ReplicaRecord) -> bool) -> ReplicaRecord {
        self.until(|view| view.replicas.values().find(|replica| is_wanted(replica)).cloned()).await
    }

    async fn serving_after(&self, earlier: &ReplicaRecord) -> ReplicaRecord {
        self.replica(|replica| replica.state == ReplicaState::Serving && replica.epoch > earlier.epoch).await
    }

    async fn serving(&self) -> ReplicaRecord {
        self.serving_after(&ReplicaRecord::default()).await
    }
}

async fn open(replica: &ReplicaRecord, request: GenerateRequest) -> Result<Streaming<GenerateUpdate>, Status> {
    let request = GenerateRequest { replica: replica.id.clone(), ..request };
    Ok(rpc::coordinator_client(&replica.coordinator).unwrap().generate(request).await?.into_inner())
}

async fn ending(stream: Streaming<GenerateUpdate>) -> Status {
    timeout(PATIENCE, stream.try_collect::<Vec<_>>()).await.unwrap().unwrap_err()
}

async fn assert_answers(replica: &ReplicaRecord, resumed: bool) {
    let request = GenerateRequest { resumed, ..request(vec![3; 40], 30) };
    let updates: Vec<_> = open(replica, request.clone()).await.unwrap().try_collect().await.unwrap();
    assert_eq!(updates.into_iter().flat_map(|it| it.tokens).collect::<Vec<_>>(), expected(&request).tokens);
}

#[tokio::test]
async fn a_replica_forms_with_the_right_tickets_and_the_smallest_pool() {
    let rig = Rig::start(2, 2, 0, None).await;
    let replica = rig.serving().await;
    let joins = rig.workers.iter().map(|worker| worker.0.lock().unwrap().joins[0].clone());
    let tickets: Vec<_> = joins.map(|join| [join.tensor_ticket, join.upstream_ticket].concat()).collect();
    assert_eq!(tickets, [&b"t\0\0"[..], b"t\0\0", b"t\x01\0d\0\0", b"t\x01\0d\0\x01"]);
    assert_eq!(replica.context_length, PAGES * 16);
    assert_eq!(open(&replica, request(vec![1], PAGES * 16)).await.unwrap_err().code(), Code::InvalidArgument);
    assert_answers(&replica, false).await;
}

#[tokio::test]
async fn a_lost_or_stuck_worker_ends_the_streams_without_a_strike_and_a_spare_takes_its_place() {
    let losses = [
        (Health::HungUp, None, "closed"),
        (Health::Silent, None, "no heartbeat"),
        (Health::Stuck, Some(Duration::from_secs(2)), "did not finish step 1 within 2s"),
    ];
    for (health, step_timeout, cause) in losses {
        let rig = Rig::start(1, 1, 1, step_timeout).await;
        let first = rig.serving().await;
        rig.workers[0].set(Health::Stuck);
        let stream = open(&first, request(vec![1], 10)).await.unwrap();
        rig.workers[0].set(health);
        let status = ending(stream).await;
        assert_eq!(status.code(), Code::Unavailable);
        assert!(status.message().contains("worker-0") && status.message().contains(cause), "{status}");

        let second = rig.replica(|it| it.state == ReplicaState::Serving && it.workers == ["worker-1"]).await;
        assert!(second.id == first.id && second.epoch > first.epoch && second.reason.contains(cause), "{second:?}");
        assert_answers(&second, true).await;
    }
}

#[tokio::test]
async fn a_request_that_makes_workers_fault_gets_two_strikes_and_fails_alone() {
    let rig = Rig::start(1, 1, 0, None).await;
    let mut replica = rig.serving().await;
    rig.workers[0].set(Health::PoisonedBy(666));
    for (strikes, code) in [(0, Code::Aborted), (1, Code::Aborted), (2, Code::Internal)] {
        let poison = GenerateRequest { resumed: strikes > 0, strikes, ..request(vec![666], 10) };
        let status = ending(open(&replica, poison).await.unwrap()).await;
        assert!(status.code() == code && status.message().contains("illegal memory access"), "{status}");
        let next = rig.serving_after(&replica).await;
        assert_eq!(next.epoch.revision, replica.epoch.revision, "it forms again without the leader");
        replica = next;
    }
    assert_answers(&replica, false).await;
}

#[tokio::test]
async fn a_model_that_keeps_failing_to_load_is_marked_failed() {
    let rig = Rig::start(1, 1, 0, None).await;
    rig.serving().await;
    rig.workers[0].set(Health::CannotLoad);
    rig.cluster.put(&flotilla_cluster::Restart { id: "replica-0".into() }).await.unwrap();
    let failed = |view: &View| view.model_status.get("model").filter(|it| it.state == ModelState::Failed).cloned();
    assert_eq!(rig.until(failed).await.error.unwrap(), "worker-0 on cpu failed: the disk is full");
}

#[tokio::test]
async fn a_cordoned_replica_takes_only_resumes_and_its_pulse_says_so() {
    let rig = Rig::start(1, 2, 0, None).await;
    rig.serving().await;
    rig.cluster.put(&Cordon { id: "replica-0".into() }).await.unwrap();
    let replica = rig.replica(|replica| replica.state == ReplicaState::Draining).await;
    assert_eq!(open(&replica, request(vec![1], 1)).await.unwrap_err().code(), Code::Unavailable);
    assert_answers(&replica, true).await;
    let pulses = rpc::coordinator_client(&replica.coordinator).unwrap().watch(WatchRequest::default()).await;
    let pulse = pulses.unwrap().into_inner().message().await.unwrap().unwrap();
    assert_eq!((pulse.replicas[0].accepts(), pulse.replicas[0].sequences), (Accepts::Resumes, 0));
    rig.cluster.delete::<Cordon>("replica-0").await.unwrap();
    assert_answers(&rig.serving().await, false).await;
}

#[tokio::test]
async fn a_draining_leader_hands_over_its_replica_and_its_office() {
    let mut rig = Rig::start(1, 2, 0, None).await;
    let first = rig.serving().await;
    rig.add_coordinator().await;
    let (shutdown, running) = rig.coordinators.remove(0);
    shutdown.cancel();
    timeout(PATIENCE, running).await.unwrap().unwrap();
    let second = rig.serving_after(&first).await;
    assert_eq!((&second.workers, &*second.reason), (&first.workers, "coordinator coordinator-0 is draining"));
    assert_answers(&second, true).await;
    rig.until(|view| (view.leader.as_deref() == Some("coordinator-1")).then_some(())).await;
}
