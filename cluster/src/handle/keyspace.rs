//! One cluster's part of a store, and the incarnation that keeps its revisions rising when the store's start over.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use serde::{Deserialize, Serialize};

use super::Batch;
use crate::store::{Condition, Entry, Keys, LeaseId, Revision, Store, StoreError, Write};

pub const INCARNATION: &str = "incarnation";
/// Room for the revisions of a lost incarnation that others saw and this process did not.
const UNSEEN_REVISIONS: u64 = 1000;

pub struct Keyspace {
    pub store: Arc<dyn Store>,
    pub prefix: String,
    /// The least id for a new incarnation. It outruns the revisions of incarnations that this process never saw.
    clock: fn() -> u64,
    highest_revision: AtomicU64,
}

/// The life of a cluster's records, from one loss of the store to the next. It translates the store's revisions to the
/// cluster's, which begin at `id`.
#[derive(Clone, Debug, Default)]
pub struct Incarnation {
    pub id: u64,
    began: Revision,
    stored: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct IncarnationRecord {
    id: u64,
}

impl Incarnation {
    pub fn read(entry: &Entry) -> Option<Self> {
        let IncarnationRecord { id } = serde_json::from_slice(&entry.value).ok()?;
        (id < 1 << 62).then(|| Self { id, began: entry.revision, stored: entry.value.clone() })
    }

    pub fn stored(&self) -> &[u8] {
        &self.stored
    }

    pub fn cluster_revision(&self, in_store: Revision) -> Revision {
        Revision((self.id + in_store.0).saturating_sub(self.began.0))
    }

    fn store_revision(&self, in_cluster: Revision) -> Option<Revision> {
        in_cluster.0.saturating_add(self.began.0).checked_sub(self.id).filter(|&revision| revision > 0).map(Revision)
    }
}

impl Keyspace {
    pub fn new(store: Arc<dyn Store>, name: &str, clock: fn() -> u64) -> Self {
        Self { store, prefix: format!("/flotilla/{name}/v1/"), clock, highest_revision: AtomicU64::new(0) }
    }

    pub fn key(&self, path: &str) -> String {
        format!("{}{path}", self.prefix)
    }

    pub async fn get(&self, path: &str) -> Result<Option<Entry>, StoreError> {
        Ok(self.store.read(Keys::One(&self.key(path))).await?.entries.pop())
    }

    /// Translates a revision that the store reported, and remembers that the cluster has reached it.
    pub fn reached(&self, incarnation: &Incarnation, in_store: Revision) -> Revision {
        let revision = incarnation.cluster_revision(in_store);
        self.highest_revision.fetch_max(revision.0, Relaxed);
        revision
    }

    /// The current incarnation. It begins one if the store has none, or has gone back to a backup.
    pub async fn incarnation(&self) -> Result<Incarnation, StoreError> {
        let key = self.key(INCARNATION);
        loop {
            let highest = self.highest_revision.load(Relaxed);
            let listing = self.store.read(Keys::One(&key)).await?;
            let entry = listing.entries.first();
            if let Some(found) = entry.and_then(Incarnation::read)
                && self.reached(&found, listing.revision).0 >= highest
            {
                return Ok(found);
            }
            let id = (self.clock)().max(if highest == 0 { 1 } else { highest + UNSEEN_REVISIONS });
            let value = encode(&key, &IncarnationRecord { id })?;
            let unchanged = Condition::WrittenAt(key.clone(), entry.map(|entry| entry.revision));
            match self.store.commit(vec![unchanged], vec![Write::Put { key: key.clone(), value, lease: None }]).await {
                Ok(_) | Err(StoreError::Conflict) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Commits only if the store is still in this incarnation. A view that has reached the revision returned shows the
    /// writes.
    pub async fn commit(
        &self,
        incarnation: &Incarnation,
        batch: &Batch,
        lease: Option<LeaseId>,
    ) -> Result<Revision, StoreError> {
        let mut conditions = vec![Condition::Holds(self.key(INCARNATION), incarnation.stored.clone())];
        for (path, revision) in &batch.required {
            let revision = revision.map(|revision| incarnation.store_revision(revision).ok_or(StoreError::Conflict));
            conditions.push(Condition::WrittenAt(self.key(path), revision.transpose()?));
        }
        let write = |(path, value): (&String, &Option<Vec<u8>>)| match value.clone() {
            Some(value) => Write::Put { key: self.key(path), value, lease },
            None => Write::Delete { key: self.key(path) },
        };
        let revision = self.store.commit(conditions, batch.checked_writes()?.map(write).collect()).await?;
        Ok(self.reached(incarnation, revision.unwrap_or(incarnation.began)))
    }
}

pub fn encode(key: &str, value: &impl Serialize) -> Result<Vec<u8>, StoreError> {
    serde_json::to_vec(value).map_err(|source| StoreError::InvalidRecord { key: key.to_owned(), source })
}
