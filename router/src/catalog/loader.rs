//! Fetches and reads a checkpoint's tokenizer, template and configs, and never its weights.

use std::{fmt, sync::Arc};

use flotilla_cluster::{Backoff, ModelSpec, ReplicaRecord};
use flotilla_models::{Checkpoint, Files};
use flotilla_proto::internal::ReplicaPulse;
use tokio::sync::{Notify, watch};
use tokio_util::task::AbortOnDropHandle;

use super::Model;

/// One checkpoint: a folder, or a commit on the Hub.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Origin {
    source: String,
    /// Empty for a folder.
    commit: String,
}

#[derive(Clone)]
pub enum Metadata {
    Loading,
    Loaded(Arc<Model>),
    Failed(String),
}

/// Tries until it succeeds or is dropped.
pub struct Loader {
    metadata: watch::Receiver<Metadata>,
    _task: AbortOnDropHandle<()>,
}

impl Loader {
    /// `changed` is told whenever [`Self::metadata`] changes.
    pub fn start(name: &str, origin: Origin, changed: Arc<Notify>) -> Self {
        let (sender, metadata) = watch::channel(Metadata::Loading);
        let name = name.to_owned();
        let task = tokio::spawn(async move {
            let mut backoff = Backoff::default();
            let model = loop {
                match load(&name, &origin).await {
                    Ok(model) => break model,
                    Err(cause) => {
                        if matches!(sender.send_replace(Metadata::Failed(cause.clone())), Metadata::Loading) {
                            tracing::warn!(model = name, "cannot read the checkpoint, and will keep trying: {cause}");
                        }
                    }
                }
                changed.notify_one();
                tokio::time::sleep(backoff.next_delay()).await;
            };
            sender.send_replace(Metadata::Loaded(Arc::new(model)));
            changed.notify_one();
        });
        Self { metadata, _task: AbortOnDropHandle::new(task) }
    }

    pub fn metadata(&self) -> Metadata {
        self.metadata.borrow().clone()
    }
}

async fn load(name: &str, origin: &Origin) -> Result<Model, String> {
    let checkpoint = Checkpoint::fetch(&origin.source, Some(&origin.commit), Files::Metadata).await;
    let (name, checkpoint) = (name.to_owned(), checkpoint.map_err(|error| error.to_string())?);
    let read = tokio::task::spawn_blocking(move || Model::read(&name, &checkpoint).map_err(|error| error.to_string()));
    read.await.unwrap_or_else(|error| Err(format!("reading its tokenizer failed: {error}")))
}

impl From<&ModelSpec> for Origin {
    fn from(spec: &ModelSpec) -> Self {
        Self { source: spec.source.clone(), commit: spec.commit.clone().unwrap_or_default() }
    }
}

impl From<&ReplicaRecord> for Origin {
    fn from(record: &ReplicaRecord) -> Self {
        Self { source: record.source.clone(), commit: record.commit.clone().unwrap_or_default() }
    }
}

impl From<&ReplicaPulse> for Origin {
    fn from(pulse: &ReplicaPulse) -> Self {
        Self { source: pulse.source.clone(), commit: pulse.commit.clone() }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.commit.as_str() {
            "" => write!(formatter, "{}", self.source),
            commit => write!(formatter, "commit {commit} of {}", self.source),
        }
    }
}
