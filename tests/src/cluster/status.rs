//! What `flotilla status --json` prints, as far as the tests read it.

use serde::Deserialize;

#[derive(Debug, Deserialize)]
pub struct Status {
    pub leader: Option<String>,
    pub coordinators: Vec<CoordinatorStatus>,
    pub models: Vec<ModelStatus>,
    pub workers: Vec<WorkerStatus>,
    pub replicas: Vec<ReplicaStatus>,
}

#[derive(Debug, Deserialize)]
pub struct CoordinatorStatus {
    pub id: String,
}

#[derive(Debug, Deserialize)]
pub struct ModelStatus {
    pub name: String,
    pub state: String,
    pub commit: Option<String>,
    pub missing_bytes: Option<u64>,
    pub error: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct WorkerStatus {
    pub id: String,
    pub state: String,
    pub replica: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct ReplicaStatus {
    pub id: String,
    pub model: String,
    pub commit: Option<String>,
    pub state: String,
    pub epoch: Epoch,
    pub tp: usize,
    pub pp: usize,
    pub coordinator: String,
    /// Stage by stage.
    pub workers: Vec<String>,
    pub ranks: Vec<RankStatus>,
    pub encoders: Vec<EncoderStatus>,
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct RankStatus {
    pub worker: String,
    pub layers: [usize; 2],
    pub phase: Option<String>,
    pub last_step: Option<u64>,
    pub done_bytes: Option<u64>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct EncoderStatus {
    pub worker: String,
    pub state: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct Epoch {
    revision: u64,
    attempt: u64,
}

impl Status {
    pub(super) fn parse(json: &str) -> Self {
        serde_json::from_str(json).unwrap_or_else(|error| panic!("{error}: {json}"))
    }

    pub fn model(&self, name: &str) -> Option<&ModelStatus> {
        self.models.iter().find(|model| model.name == name)
    }

    pub fn worker(&self, id: &str) -> Option<&WorkerStatus> {
        self.workers.iter().find(|worker| worker.id == id)
    }

    /// The replicas of a model that serve.
    pub fn serving(&self, model: &str) -> Vec<&ReplicaStatus> {
        self.replicas.iter().filter(|replica| replica.model == model && replica.is_serving()).collect()
    }

    #[track_caller]
    pub fn only_replica(&self) -> &ReplicaStatus {
        let [replica] = &self.replicas[..] else { panic!("not one replica: {self:#?}") };
        replica
    }

    /// Each replica's id and epoch. While they stay the same, no replica has formed again.
    pub fn epochs(&self) -> Vec<(String, Epoch)> {
        self.replicas.iter().map(|replica| (replica.id.clone(), replica.epoch)).collect()
    }
}

impl ReplicaStatus {
    pub fn is_serving(&self) -> bool {
        self.state == "serving"
    }

    pub fn has(&self, worker: &str) -> bool {
        self.workers.iter().any(|member| member == worker)
    }
}
