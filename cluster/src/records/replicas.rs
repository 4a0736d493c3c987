//! Replicas: where the leader wants each, and what its coordinator reports of it.

use std::{fmt, ops::Range};

use flotilla_proto::internal;
use serde::{Deserialize, Serialize};

use super::{CoordinatorRecord, ExpertLayout, ModelSpec, WorkerRecord, models::is_default};

/// An order to run a replica. The leader writes it. It is complete in itself, so the replica can form again while the
/// store is away.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Assignment {
    /// The replica's id.
    pub id: String,
    /// The first part of its epochs. It rises whenever the replica must form again.
    pub revision: u64,
    /// Why `revision` last rose.
    pub reason: String,
    pub coordinator: CoordinatorRecord,
    pub model: ModelSpec,
    pub max_model_len: u32,
    pub max_step_tokens: u32,
    pub vocabulary: usize,
    /// The workers of one attention group.
    pub tp: u32,
    /// `None` for a dense model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub experts: Option<ExpertLayout>,
    /// The layers of each stage.
    pub stages: Vec<Range<usize>>,
    /// Stage by stage, then by attention group and tensor rank.
    pub workers: Vec<WorkerRecord>,
    /// It is to take no new requests, and stop when its streams have ended.
    pub retiring: bool,
    /// They change without `revision`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub encoders: Vec<Encoder>,
    /// Tokens beyond `vocabulary` that a prompt may hold.
    #[serde(skip_serializing_if = "is_default")]
    pub input_only_tokens: usize,
    /// The pixels of the largest picture that its tower has room for, if `--max-pixels` lowered that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pixel_room: Option<u32>,
}

/// A worker that holds a replica's vision tower.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Encoder {
    pub worker: WorkerRecord,
    /// When it was assigned, so that its epochs are above those of its earlier work.
    pub revision: u64,
}

impl Assignment {
    pub fn pp(&self) -> u32 {
        self.stages.len() as u32
    }

    pub fn uses(&self, worker: &str) -> bool {
        self.members().any(|member| member.id == worker)
    }

    /// Its ranks, and then its encoders.
    pub fn members(&self) -> impl Iterator<Item = &WorkerRecord> {
        self.workers.iter().chain(self.encoders.iter().map(|encoder| &encoder.worker))
    }

    /// The first part of an encoder's epochs.
    pub fn encoder_revision(&self, encoder: &Encoder) -> u64 {
        self.revision.max(encoder.revision)
    }
}

/// Rises whenever a replica re-forms: the store's revision at its assignment, then the attempts since.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Epoch {
    pub revision: u64,
    pub attempt: u64,
}

impl From<Epoch> for internal::Epoch {
    fn from(Epoch { revision, attempt }: Epoch) -> Self {
        Self { revision, attempt }
    }
}

impl fmt::Display for Epoch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.revision, self.attempt)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ReplicaState {
    /// Its workers are loading, joining or warming up.
    #[default]
    Forming,
    Serving,
    /// It is cordoned or retiring: it runs its streams and takes resumes, but no new requests.
    Draining,
    /// It has retired, and let its workers go.
    Stopped,
    /// It lost a worker or could not form.
    Failed,
}

/// How a replica stands. Its coordinator writes it, and the leader deletes it with the assignment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReplicaRecord {
    pub id: String,
    /// A [`ModelSpec::name`].
    pub model: String,
    /// The checkpoint that it runs, which during a rollout may not be its model's.
    pub source: String,
    pub commit: Option<String>,
    pub state: ReplicaState,
    pub epoch: Epoch,
    pub tp: u32,
    pub pp: u32,
    /// [`WorkerRecord::id`]s, stage by stage.
    pub workers: Vec<String>,
    /// `host:port` of the coordinator that schedules it.
    pub coordinator: String,
    /// The most tokens of prompt and output together: the model's context, or the KV pool if smaller.
    /// It is 0 until the replica first serves.
    pub context_length: u32,
    /// Why it last formed.
    pub reason: String,
    /// What ended its last epoch, until it serves again.
    pub failure: Option<Failure>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub encoders: Vec<EncoderRecord>,
}

impl ReplicaRecord {
    /// What its coordinator has said of an encoder since that was assigned.
    pub fn of_encoder(&self, assignment: &Assignment, encoder: &Encoder) -> Option<&EncoderRecord> {
        let revision = assignment.encoder_revision(encoder);
        self.encoders.iter().find(|record| record.worker == encoder.worker.id && record.epoch.revision == revision)
    }
}

/// How one of a replica's encoders stands.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct EncoderRecord {
    /// A [`WorkerRecord::id`].
    pub worker: String,
    /// Forming, serving or failed.
    pub state: ReplicaState,
    pub epoch: Epoch,
    /// What ended its last epoch, until it serves again.
    pub failure: Option<Failure>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub epoch: Epoch,
    pub kind: FailureKind,
    /// The workers that may be at fault, the likeliest first.
    pub suspects: Vec<String>,
    pub cause: String,
    /// How many epochs in a row have failed without serving for long.
    pub streak: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FailureKind {
    /// The worker's stream broke or went silent.
    Lost,
    /// The worker heartbeats, but missed a deadline.
    Stuck,
    /// Ranks cannot reach each other.
    Cut,
    /// The worker panicked or faulted in a step.
    Crash,
    /// The worker cannot download or load its shard, or has no room for KV.
    Load,
    /// The worker follows a higher epoch, or is not the one that was meant.
    Refused,
}
