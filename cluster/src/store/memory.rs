//! The store of a cluster that lives in one process.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use futures::{StreamExt, stream};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{Change, Changes, Condition, Entry, Keys, LeaseId, Listing, Revision, Store, StoreError, Write};

/// A watcher that falls further behind than this has to list again.
const REVISIONS_KEPT: usize = 1024;

#[derive(Default)]
pub struct MemoryStore {
    state: Arc<watch::Sender<State>>,
}

#[derive(Default)]
struct State {
    revision: Revision,
    entries: BTreeMap<String, Entry>,
    /// The changes of each of the latest revisions.
    history: VecDeque<Vec<Change>>,
    leases: HashMap<LeaseId, Lease>,
    leases_granted: i64,
}

struct Lease {
    life: Duration,
    ends: Instant,
}

impl State {
    fn meets(&self, condition: &Condition) -> bool {
        match condition {
            Condition::WrittenAt(key, revision) => self.entries.get(key).map(|entry| entry.revision) == *revision,
            Condition::Holds(key, value) => self.entries.get(key).is_some_and(|entry| entry.value == *value),
        }
    }

    fn write(&mut self, writes: Vec<Write>) -> Option<Revision> {
        let revision = Revision(self.revision.0 + 1);
        let apply = |write| match write {
            Write::Put { key, value, lease } => {
                let entry = Entry { key: key.clone(), value, revision, lease };
                self.entries.insert(key, entry.clone());
                Some(Change::Put(entry))
            }
            Write::Delete { key } => self.entries.remove(&key).map(|_| Change::Delete { key, revision }),
        };
        let changes: Vec<_> = writes.into_iter().filter_map(apply).collect();
        if changes.is_empty() {
            return None;
        }
        if self.history.len() == REVISIONS_KEPT {
            self.history.pop_front();
        }
        self.history.push_back(changes);
        self.revision = revision;
        Some(revision)
    }

    fn end(&mut self, lease: LeaseId) {
        self.leases.remove(&lease);
        let held = self.entries.values().filter(|entry| entry.lease == Some(lease));
        self.write(held.map(|entry| Write::Delete { key: entry.key.clone() }).collect());
    }

    fn changes_after(&self, seen: Revision, prefix: &str) -> Result<Vec<Change>, StoreError> {
        let behind = (self.revision.0 - seen.0) as usize;
        let first = self.history.len().checked_sub(behind).ok_or(StoreError::Compacted)?;
        Ok(self.history.range(first..).flatten().filter(|change| change.key().starts_with(prefix)).cloned().collect())
    }
}

/// Wakes the watchers if `action` raised the revision.
fn modify<T>(state: &watch::Sender<State>, action: impl FnOnce(&mut State) -> T) -> T {
    let mut outcome = None;
    state.send_if_modified(|state| {
        let before = state.revision;
        outcome = Some(action(state));
        state.revision != before
    });
    outcome.expect("send_if_modified calls its closure")
}

#[cfg(test)]
impl MemoryStore {
    pub fn compact(&self) {
        modify(&self.state, |state| state.history.clear());
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn read(&self, keys: Keys<'_>) -> Result<Listing, StoreError> {
        let state = self.state.borrow();
        let entries = match keys {
            Keys::One(key) => state.entries.get(key).into_iter().cloned().collect(),
            Keys::Under(prefix) => {
                let from_prefix = state.entries.range(prefix.to_owned()..).map(|(_, entry)| entry);
                from_prefix.take_while(|entry| entry.key.starts_with(prefix)).cloned().collect()
            }
        };
        Ok(Listing { revision: state.revision, entries })
    }

    async fn commit(&self, conditions: Vec<Condition>, writes: Vec<Write>) -> Result<Option<Revision>, StoreError> {
        modify(&self.state, |state| {
            let lapsed = |write: &Write| match write {
                Write::Put { lease: Some(lease), .. } => !state.leases.contains_key(lease),
                _ => false,
            };
            if !conditions.iter().all(|condition| state.meets(condition)) {
                Err(StoreError::Conflict)
            } else if writes.iter().any(lapsed) {
                Err(StoreError::Refused("the lease has ended".into()))
            } else {
                Ok(state.write(writes))
            }
        })
    }

    async fn watch(&self, prefix: &str, after: Revision) -> Result<Changes, StoreError> {
        let start = (self.state.subscribe(), after, prefix.to_owned());
        let next = async |(mut receiver, mut seen, prefix): (watch::Receiver<State>, Revision, String)| loop {
            let changes = match receiver.wait_for(|state| state.revision > seen).await {
                Ok(state) => state.changes_after(std::mem::replace(&mut seen, state.revision), &prefix)?,
                Err(_) => return Ok(None),
            };
            if !changes.is_empty() {
                return Ok(Some((changes, (receiver, seen, prefix))));
            }
        };
        Ok(stream::try_unfold(start, next).boxed())
    }

    async fn grant(&self, life: Duration) -> Result<LeaseId, StoreError> {
        let mut ends = Instant::now() + life;
        let lease = modify(&self.state, |state| {
            state.leases_granted += 1;
            let lease = LeaseId(state.leases_granted);
            state.leases.insert(lease, Lease { life, ends });
            lease
        });
        let state = Arc::downgrade(&self.state);
        tokio::spawn(async move {
            loop {
                sleep_until(ends).await;
                let Some(state) = state.upgrade() else { return };
                let renewed = modify(&state, |state| {
                    let renewed = state.leases.get(&lease).map(|it| it.ends).filter(|&later| later > ends);
                    if renewed.is_none() {
                        state.end(lease);
                    }
                    renewed
                });
                let Some(later) = renewed else { return };
                ends = later;
            }
        });
        Ok(lease)
    }

    async fn renew(&self, lease: LeaseId) -> Result<bool, StoreError> {
        let extend = |lease: &mut Lease| lease.ends = Instant::now() + lease.life;
        Ok(modify(&self.state, |state| state.leases.get_mut(&lease).map(extend).is_some()))
    }

    async fn revoke(&self, lease: LeaseId) -> Result<(), StoreError> {
        modify(&self.state, |state| state.end(lease));
        Ok(())
    }
}
