//! Typed access to one cluster's records, and a copy of them that follows the store.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::StreamExt;
use tokio::sync::watch;

use crate::{
    ModelSpec, Record, ReplicaRecord, ReplicaState, WorkerRecord,
    store::{MemoryStore, Revision, Store, StoreError},
};

const RELIST_DELAY: Duration = Duration::from_millis(200);

/// Every record of a cluster, by name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct View {
    pub models: BTreeMap<String, ModelSpec>,
    pub workers: BTreeMap<String, WorkerRecord>,
    pub replicas: BTreeMap<String, ReplicaRecord>,
}

pub type ViewReceiver = watch::Receiver<View>;

impl View {
    /// The replicas that can answer for the model with this [`ModelSpec::name`].
    pub fn serving_replicas<'a>(&'a self, model: &'a str) -> impl Iterator<Item = &'a ReplicaRecord> {
        self.replicas.values().filter(move |replica| replica.model == model && replica.state == ReplicaState::Serving)
    }

    /// `path` is a key without the cluster's prefix. Kinds that this build does not know are skipped.
    fn apply(&mut self, path: &str, value: Option<&[u8]>) {
        match path.split_once('/') {
            Some((ModelSpec::KIND, name)) => update(&mut self.models, name, value),
            Some((WorkerRecord::KIND, name)) => update(&mut self.workers, name, value),
            Some((ReplicaRecord::KIND, name)) => update(&mut self.replicas, name, value),
            _ => {}
        }
    }
}

fn update<R: Record>(records: &mut BTreeMap<String, R>, name: &str, value: Option<&[u8]>) {
    match value.map(serde_json::from_slice) {
        Some(Ok(record)) => drop(records.insert(name.to_owned(), record)),
        Some(Err(error)) => tracing::warn!(kind = R::KIND, name, %error, "ignoring a record that is not valid"),
        None => drop(records.remove(name)),
    }
}

/// A handle on the records under `/flotilla/<cluster>/v1/`.
#[derive(Clone)]
pub struct Cluster {
    store: Arc<dyn Store>,
    prefix: Arc<str>,
}

impl Cluster {
    pub fn new(store: Arc<dyn Store>, name: &str) -> Self {
        Self { store, prefix: format!("/flotilla/{name}/v1/").into() }
    }

    /// A cluster whose roles all live in this process.
    pub fn in_process() -> Self {
        Self::new(Arc::new(MemoryStore::default()), "local")
    }

    pub async fn put<R: Record>(&self, record: &R) -> Result<Revision, StoreError> {
        let key = self.key::<R>(record.name());
        match serde_json::to_vec(record) {
            Ok(value) => self.store.put(&key, value).await,
            Err(source) => Err(StoreError::InvalidRecord { key, source }),
        }
    }

    pub async fn delete<R: Record>(&self, name: &str) -> Result<Revision, StoreError> {
        self.store.delete(&self.key::<R>(name)).await
    }

    /// The current records, kept up to date until the last receiver is dropped.
    pub async fn view(&self) -> Result<ViewReceiver, StoreError> {
        let (view, revision) = self.list().await?;
        let (sender, receiver) = watch::channel(view);
        let cluster = self.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = sender.closed() => {}
                () = cluster.follow(&sender, revision) => {}
            }
        });
        Ok(receiver)
    }

    fn key<R: Record>(&self, name: &str) -> String {
        format!("{}{}/{name}", self.prefix, R::KIND)
    }

    async fn list(&self) -> Result<(View, Revision), StoreError> {
        let listing = self.store.list(&self.prefix).await?;
        let mut view = View::default();
        for entry in &listing.entries {
            view.apply(&entry.key[self.prefix.len()..], Some(&entry.value));
        }
        Ok((view, listing.revision))
    }

    async fn follow(&self, sender: &watch::Sender<View>, mut revision: Revision) {
        loop {
            if let Ok(mut changes) = self.store.watch(&self.prefix, revision).await {
                while let Some(Ok(change)) = changes.next().await {
                    revision = change.revision;
                    sender.send_modify(|view| view.apply(&change.key[self.prefix.len()..], change.value.as_deref()));
                }
            }
            tokio::time::sleep(RELIST_DELAY).await;
            match self.list().await {
                Ok((view, listed_at)) => {
                    sender.send_replace(view);
                    revision = listed_at;
                }
                Err(error) => tracing::warn!(%error, "cannot list the cluster's records"),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn replica(id: &str, state: ReplicaState) -> ReplicaRecord {
        ReplicaRecord { id: id.into(), model: "org/model".into(), state, ..ReplicaRecord::default() }
    }

    #[tokio::test]
    async fn the_view_follows_writes_and_skips_what_it_cannot_read() {
        let store = Arc::new(MemoryStore::default());
        let cluster = Cluster::new(store.clone(), "test");
        cluster.put(&ModelSpec { name: "org/model".into(), ..ModelSpec::default() }).await.unwrap();
        cluster.put(&replica("a", ReplicaState::Serving)).await.unwrap();
        let mut view = cluster.view().await.unwrap();
        assert!(view.borrow().models.contains_key("org/model"));
        let stored = store.get("/flotilla/test/v1/replicas/a").await.unwrap().unwrap().value;
        assert!(String::from_utf8(stored).unwrap().contains(r#""state":"serving""#));

        store.put("/flotilla/test/v1/replicas/broken", b"{".to_vec()).await.unwrap();
        Cluster::new(store, "other").put(&replica("foreign", ReplicaState::Serving)).await.unwrap();
        cluster.put(&replica("b", ReplicaState::Forming)).await.unwrap();
        cluster.delete::<ReplicaRecord>("a").await.unwrap();
        let view = view.wait_for(|view| !view.replicas.contains_key("a")).await.unwrap();
        assert_eq!(view.replicas.keys().collect::<Vec<_>>(), ["b"]);
        assert_eq!(view.serving_replicas("org/model").count(), 0);
    }

    #[tokio::test]
    async fn a_view_whose_watch_was_compacted_lists_again() {
        let cluster = Cluster::in_process();
        let mut view = cluster.view().await.unwrap();
        // Nothing here yields, so the view's task sees none of these writes until they are all made.
        for index in 0..2000 {
            cluster.put(&replica(&index.to_string(), ReplicaState::Serving)).await.unwrap();
        }
        assert!(view.borrow().replicas.is_empty());
        view.changed().await.unwrap();
        assert_eq!(view.borrow().replicas.len(), 2000);
    }
}
