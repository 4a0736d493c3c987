//! What `flotilla status` and the status page say. As JSON, its fields and their values are public.

mod experts;

use flotilla_proto::internal::{Accepts, Heartbeat, Phase, Pulse};
use serde::Serialize;

pub use self::experts::Experts;
use crate::{Assignment, Epoch, ModelOptions, ModelSpec, ModelState, ReplicaState, View, WorkerRecord};

#[derive(Serialize)]
pub struct Report {
    pub cluster: String,
    pub leader: Option<String>,
    pub coordinators: Vec<Coordinator>,
    pub models: Vec<Model>,
    pub workers: Vec<Worker>,
    pub replicas: Vec<Replica>,
}

#[derive(Serialize)]
pub struct Coordinator {
    pub id: String,
    pub address: String,
    pub build: String,
    pub leader: bool,
    pub draining: bool,
}

#[derive(Serialize)]
pub struct Model {
    pub name: String,
    pub aliases: Vec<String>,
    pub source: String,
    pub commit: Option<String>,
    pub pool: String,
    pub min_replicas: u32,
    pub max_replicas: Option<u32>,
    pub state: &'static str,
    pub serving_replicas: usize,
    pub missing_bytes: Option<u64>,
    pub error: Option<String>,
    pub options: ModelOptions,
}

#[derive(Serialize)]
pub struct Worker {
    pub id: String,
    pub instance: u64,
    pub address: String,
    pub host: String,
    pub device: String,
    pub pool: String,
    pub memory_bytes: u64,
    pub build: String,
    pub state: &'static str,
    pub cordoned: bool,
    pub replica: Option<String>,
    pub phase: &'static str,
    /// Why it is set aside.
    pub error: Option<String>,
}

#[derive(Serialize)]
pub struct Replica {
    pub id: String,
    pub model: String,
    pub commit: Option<String>,
    pub state: &'static str,
    pub cordoned: bool,
    pub epoch: Epoch,
    pub tp: u32,
    pub pp: u32,
    pub ep: u32,
    pub attention_groups: u32,
    /// `None` for a dense model.
    pub experts: Option<Experts>,
    pub coordinator: String,
    pub context_length: Option<u32>,
    pub sequences: Option<u32>,
    /// Those of `sequences` that are in the queue.
    pub waiting: Option<u32>,
    pub kv_pages: Option<u32>,
    pub kv_pages_used: Option<u32>,
    pub workers: Vec<String>,
    pub ranks: Vec<Rank>,
    pub encoders: Vec<Encoder>,
    /// Why it last formed.
    pub reason: String,
    /// What ended its last epoch, until it serves again.
    pub error: Option<String>,
}

#[derive(Serialize)]
pub struct Rank {
    pub worker: String,
    pub stage: usize,
    /// Within its stage.
    pub rank: usize,
    pub attention_group: usize,
    pub expert_rank: usize,
    /// The first, and one past the last.
    pub layers: [usize; 2],
    pub phase: &'static str,
    pub last_step: Option<u64>,
    /// Progress, while it downloads or loads.
    pub done_bytes: Option<u64>,
    pub total_bytes: Option<u64>,
}

#[derive(Serialize)]
pub struct Encoder {
    pub worker: String,
    pub state: &'static str,
    pub phase: &'static str,
    /// What ended its last epoch, until it serves again.
    pub error: Option<String>,
}

impl Report {
    pub fn new(cluster: &str, view: &View, pulses: &[Pulse]) -> Self {
        let coordinators = view.coordinators.values().map(|record| Coordinator {
            id: record.id.clone(),
            address: record.address.clone(),
            build: record.build.clone(),
            leader: view.leader.as_ref() == Some(&record.id),
            draining: record.draining,
        });
        let mut replicas: Vec<_> = view.assignments.values().map(|it| replica(it, view, pulses)).collect();
        // replica-9 comes before replica-10.
        replicas.sort_by_key(|replica| replica.id.len());
        Self {
            cluster: cluster.to_owned(),
            leader: view.leader.clone(),
            coordinators: coordinators.collect(),
            models: view.models.values().map(|spec| model(spec, view, &replicas)).collect(),
            workers: view.workers.values().map(|record| worker(record, view, &replicas)).collect(),
            replicas,
        }
    }
}

fn model(spec: &ModelSpec, view: &View, replicas: &[Replica]) -> Model {
    let serving_replicas = replicas.iter().filter(|it| it.model == spec.name && it.state == "serving").count();
    let status = view.model_status.get(&spec.name).filter(|status| status.generation == spec.generation);
    let (least, most) = spec.replicas().into_inner();
    Model {
        name: spec.name.clone(),
        aliases: spec.aliases.clone(),
        source: spec.source.clone(),
        commit: spec.commit.clone(),
        pool: spec.pool.clone(),
        min_replicas: least,
        max_replicas: Some(most).filter(|&most| most != u32::MAX),
        state: match status.map(|status| status.state) {
            Some(ModelState::Failed) => "failed",
            _ if serving_replicas == 0 => "pending",
            Some(ModelState::Updating) | None => "updating",
            Some(ModelState::Serving | ModelState::Pending) => "serving",
        },
        serving_replicas,
        missing_bytes: status.and_then(|status| status.missing_bytes),
        error: status.and_then(|status| status.error.clone()),
        options: spec.options.clone(),
    }
}

fn worker(record: &WorkerRecord, view: &View, replicas: &[Replica]) -> Worker {
    let place = replicas.iter().find_map(|replica| {
        let ranks = replica.ranks.iter().map(|rank| (&rank.worker, rank.phase));
        let mut members = ranks.chain(replica.encoders.iter().map(|encoder| (&encoder.worker, encoder.phase)));
        members.find(|(worker, _)| **worker == record.id).map(|(_, phase)| (replica, phase))
    });
    let set_aside = view.set_aside.get(&record.id).filter(|it| it.instance == record.instance);
    let cordoned = view.cordons.contains_key(&record.id);
    let states = [(record.draining, "draining"), (cordoned, "cordoned"), (set_aside.is_some(), "set_aside")];
    let usual = if place.is_some() { "assigned" } else { "idle" };
    Worker {
        id: record.id.clone(),
        instance: record.instance,
        address: record.address.clone(),
        host: record.host.clone(),
        device: record.device.clone(),
        pool: record.pool.clone(),
        memory_bytes: record.memory_bytes.min(record.memory_cap.unwrap_or(u64::MAX)),
        build: record.build.clone(),
        state: states.into_iter().find(|&(applies, _)| applies).map_or(usual, |(_, state)| state),
        cordoned,
        replica: place.map(|(replica, _)| replica.id.clone()),
        phase: place.map_or("idle", |(_, phase)| phase),
        error: set_aside.map(|it| it.cause.clone()),
    }
}

fn replica(assignment: &Assignment, view: &View, pulses: &[Pulse]) -> Replica {
    // What was reported of an earlier assignment says nothing of these workers.
    let record = view.replicas.get(&assignment.id).filter(|record| record.epoch.revision >= assignment.revision);
    let own_pulses = pulses.iter().filter(|pulse| pulse.instance == assignment.coordinator.instance);
    let pulse = own_pulses.flat_map(|pulse| &pulse.replicas).find(|pulse| {
        pulse.id == assignment.id && pulse.epoch.is_some_and(|epoch| epoch.revision >= assignment.revision)
    });
    let has_coordinator =
        pulse.is_some() || view.coordinators.values().any(|it| it.is_same_process(&assignment.coordinator));
    let split = assignment.split();
    let width = split.width().max(1);
    let ranks = assignment.workers.iter().enumerate().map(|(index, worker)| {
        let heartbeat = pulse.and_then(|pulse| pulse.ranks.get(index));
        let layers = assignment.stages.get(index / width).cloned().unwrap_or_default();
        let heard = heartbeat.map_or("unknown", phase);
        let present = view.workers.get(&worker.id).is_some_and(|it| it.is_same_process(worker));
        let progress =
            heartbeat.filter(|it| it.total_bytes > 0 && matches!(it.phase(), Phase::Downloading | Phase::Loading));
        Rank {
            worker: worker.id.clone(),
            stage: index / width,
            rank: index % width,
            attention_group: index % width / split.tp.max(1) as usize,
            expert_rank: index % width / split.slices(),
            layers: [layers.start, layers.end],
            // A worker that has lost only its lease goes on serving.
            phase: if present || pulse.is_some_and(|it| it.accepts() != Accepts::Nothing) { heard } else { "lost" },
            last_step: heartbeat.map(|heartbeat| heartbeat.last_finished_step),
            done_bytes: progress.map(|it| it.done_bytes),
            total_bytes: progress.map(|it| it.total_bytes),
        }
    });
    let encoders = assignment.encoders.iter().enumerate().map(|(index, encoder)| {
        let record = record.and_then(|record| record.of_encoder(assignment, encoder));
        Encoder {
            worker: encoder.worker.id.clone(),
            state: match record.map(|record| record.state) {
                Some(ReplicaState::Serving) => "serving",
                Some(ReplicaState::Failed) => "failed",
                _ => "forming",
            },
            phase: pulse.and_then(|pulse| pulse.encoders.get(index)).map_or("unknown", phase),
            error: record.and_then(|record| Some(record.failure.as_ref()?.cause.clone())),
        }
    });
    Replica {
        id: assignment.id.clone(),
        model: assignment.model.name.clone(),
        commit: assignment.model.commit.clone(),
        state: match record.map(|record| record.state).unwrap_or_default() {
            _ if !has_coordinator => "orphaned",
            ReplicaState::Serving if pulse.is_some_and(|it| it.accepts() == Accepts::Nothing) => "forming",
            ReplicaState::Forming => "forming",
            ReplicaState::Serving => "serving",
            ReplicaState::Draining => "draining",
            ReplicaState::Stopped => "stopped",
            ReplicaState::Failed => "failed",
        },
        cordoned: view.cordons.contains_key(&assignment.id),
        epoch: record.map_or(Epoch { revision: assignment.revision, attempt: 0 }, |record| record.epoch),
        tp: assignment.tp,
        pp: assignment.pp(),
        ep: split.ep,
        attention_groups: split.attention_groups,
        experts: Experts::new(assignment, view, pulse),
        coordinator: assignment.coordinator.id.clone(),
        context_length: record.map(|record| record.context_length).filter(|&length| length > 0),
        sequences: pulse.map(|pulse| pulse.sequences),
        waiting: pulse.map(|pulse| pulse.waiting),
        kv_pages: pulse.map(|pulse| pulse.kv_pages),
        kv_pages_used: pulse.map(|pulse| pulse.kv_pages_used),
        workers: assignment.workers.iter().map(|worker| worker.id.clone()).collect(),
        ranks: ranks.collect(),
        encoders: encoders.collect(),
        reason: record.map_or(&assignment.reason, |record| &record.reason).clone(),
        error: record.and_then(|record| Some(record.failure.as_ref()?.cause.clone())),
    }
}

fn phase(heartbeat: &Heartbeat) -> &'static str {
    match heartbeat.phase() {
        Phase::Idle => "idle",
        Phase::Downloading => "downloading",
        Phase::Loading => "loading",
        Phase::Joining => "joining",
        Phase::WarmingUp => "warming_up",
        Phase::Serving => "serving",
        Phase::Stuck => "stuck",
    }
}
