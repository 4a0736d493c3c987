//! A copy of a cluster's records.

use std::collections::BTreeMap;

use tokio::sync::watch;

use crate::{
    Assignment, CoordinatorRecord, Cordon, ExpertPlacement, ModelSpec, ModelStatus, ProvenPlacement, Record,
    ReplicaRecord, ReplicaState, Restart, SetAside, WorkerRecord, handle::path, store::Revision,
};

/// Every record of a cluster, by name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct View {
    pub models: BTreeMap<String, ModelSpec>,
    pub model_status: BTreeMap<String, ModelStatus>,
    pub workers: BTreeMap<String, WorkerRecord>,
    pub set_aside: BTreeMap<String, SetAside>,
    pub coordinators: BTreeMap<String, CoordinatorRecord>,
    pub assignments: BTreeMap<String, Assignment>,
    pub replicas: BTreeMap<String, ReplicaRecord>,
    pub expert_placements: BTreeMap<String, ExpertPlacement>,
    pub proven_placements: BTreeMap<String, ProvenPlacement>,
    pub cordons: BTreeMap<String, Cordon>,
    pub restarts: BTreeMap<String, Restart>,
    /// The id of the elected coordinator.
    pub leader: Option<String>,
    pub link: Link,
    /// Rises each time the store comes back empty or from a backup. It is 0 until something joins the cluster.
    pub incarnation: u64,
    /// It never falls, even from one incarnation to the next.
    pub revision: Revision,
    /// When each record was last written, by its path.
    pub(crate) written: BTreeMap<String, Revision>,
    /// Why a record cannot be read, by its path.
    pub(crate) faults: BTreeMap<String, String>,
}

/// How far a view can be trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Link {
    /// The store has not answered yet, and the view is empty.
    #[default]
    Connecting,
    /// The store is away, and the view is as it last was.
    Lost,
    /// The store has just come back. Processes are registering again, so one that is absent may be alive.
    Settling,
    Live,
}

impl Link {
    pub(crate) fn is_up(self) -> bool {
        matches!(self, Self::Settling | Self::Live)
    }
}

pub type ViewReceiver = watch::Receiver<View>;

impl View {
    /// The replicas that can answer for the model with this [`ModelSpec::name`].
    pub fn serving_replicas<'a>(&'a self, model: &'a str) -> impl Iterator<Item = &'a ReplicaRecord> {
        self.replicas.values().filter(move |replica| replica.model == model && replica.state == ReplicaState::Serving)
    }

    /// When the record was last written.
    pub fn revision_of<R: Record>(&self, name: &str) -> Option<Revision> {
        self.written.get(&path::<R>(name)).copied()
    }

    /// Why the record that is stored under this name cannot be read.
    pub fn fault_in<R: Record>(&self, name: &str) -> Option<&str> {
        self.faults.get(&path::<R>(name)).map(String::as_str)
    }

    /// `path` is a key without the cluster's prefix.
    pub(crate) fn apply(&mut self, path: &str, value: Option<&[u8]>) {
        let outcome = match path.split_once('/') {
            Some((ModelSpec::KIND, name)) => update(&mut self.models, name, value),
            Some((ModelStatus::KIND, name)) => update(&mut self.model_status, name, value),
            Some((WorkerRecord::KIND, name)) => update(&mut self.workers, name, value),
            Some((SetAside::KIND, name)) => update(&mut self.set_aside, name, value),
            Some((CoordinatorRecord::KIND, name)) => update(&mut self.coordinators, name, value),
            Some((Assignment::KIND, name)) => update(&mut self.assignments, name, value),
            Some((ReplicaRecord::KIND, name)) => update(&mut self.replicas, name, value),
            Some((ExpertPlacement::KIND, name)) => update(&mut self.expert_placements, name, value),
            Some((ProvenPlacement::KIND, name)) => update(&mut self.proven_placements, name, value),
            Some((Cordon::KIND, name)) => update(&mut self.cordons, name, value),
            Some((Restart::KIND, name)) => update(&mut self.restarts, name, value),
            _ if value.is_some() => Err("this build does not know its kind".to_owned()),
            _ => Ok(()),
        };
        self.faults.remove(path);
        if let Err(fault) = outcome {
            tracing::warn!(path, "ignoring a record: {fault}");
            self.faults.insert(path.to_owned(), fault);
        }
    }
}

/// A record that cannot be read keeps its last good value, so that a slip of an operator's hand unloads nothing.
fn update<R: Record>(records: &mut BTreeMap<String, R>, name: &str, value: Option<&[u8]>) -> Result<(), String> {
    match value.map(serde_json::from_slice::<R>) {
        Some(Ok(record)) if record.name() == name => drop(records.insert(name.to_owned(), record)),
        Some(Ok(record)) => return Err(format!("it calls itself {:?}, and its key {name:?}", record.name())),
        Some(Err(error)) => return Err(format!("it is not valid: {error}")),
        None => drop(records.remove(name)),
    }
    Ok(())
}
