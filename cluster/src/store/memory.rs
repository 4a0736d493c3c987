//! The store of a cluster that lives in one process.

use std::collections::{BTreeMap, VecDeque};

use async_trait::async_trait;
use futures::{StreamExt, stream};
use tokio::sync::watch;

use super::{Change, Changes, Entry, Listing, Revision, Store, StoreError};

/// A watcher that falls further behind than this has to list again.
const CHANGES_KEPT: usize = 1024;

#[derive(Default)]
pub struct MemoryStore {
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    revision: Revision,
    entries: BTreeMap<String, Entry>,
    /// One change for each of the latest revisions.
    history: VecDeque<Change>,
}

impl State {
    fn record(&mut self, key: &str, value: Option<Vec<u8>>) {
        self.revision.0 += 1;
        if self.history.len() == CHANGES_KEPT {
            self.history.pop_front();
        }
        self.history.push_back(Change { key: key.to_owned(), value, revision: self.revision });
    }

    /// `seen` must be below the current revision.
    fn change_after(&self, seen: Revision) -> Result<Change, StoreError> {
        let behind = (self.revision.0 - seen.0) as usize;
        let index = self.history.len().checked_sub(behind).ok_or(StoreError::Compacted(seen))?;
        Ok(self.history[index].clone())
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn get(&self, key: &str) -> Result<Option<Entry>, StoreError> {
        Ok(self.state.borrow().entries.get(key).cloned())
    }

    async fn list(&self, prefix: &str) -> Result<Listing, StoreError> {
        let state = self.state.borrow();
        let from_prefix = state.entries.range(prefix.to_owned()..).map(|(_, entry)| entry);
        let entries = from_prefix.take_while(|entry| entry.key.starts_with(prefix)).cloned().collect();
        Ok(Listing { revision: state.revision, entries })
    }

    async fn put(&self, key: &str, value: Vec<u8>) -> Result<Revision, StoreError> {
        let mut revision = Revision::default();
        self.state.send_modify(|state| {
            state.record(key, Some(value.clone()));
            revision = state.revision;
            state.entries.insert(key.to_owned(), Entry { key: key.to_owned(), value, revision });
        });
        Ok(revision)
    }

    async fn delete(&self, key: &str) -> Result<Revision, StoreError> {
        let mut revision = Revision::default();
        self.state.send_if_modified(|state| {
            let existed = state.entries.remove(key).is_some();
            if existed {
                state.record(key, None);
            }
            revision = state.revision;
            existed
        });
        Ok(revision)
    }

    async fn watch(&self, prefix: &str, after: Revision) -> Result<Changes, StoreError> {
        let changes = stream::unfold(Some((self.state.subscribe(), after)), |cursor| async move {
            let (mut state, seen) = cursor?;
            let change = state.wait_for(|state| state.revision > seen).await.ok()?.change_after(seen);
            let cursor = change.as_ref().ok().map(|change| (state, change.revision));
            Some((change, cursor))
        });
        let prefix = prefix.to_owned();
        let wanted = move |change: &Result<Change, _>| change.as_ref().map_or(true, |it| it.key.starts_with(&prefix));
        Ok(changes.filter(move |change| std::future::ready(wanted(change))).boxed())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn writes_raise_the_revision_and_lists_keep_to_the_prefix() {
        let store = MemoryStore::default();
        for (key, revision) in [("a/2", 1), ("b/1", 2), ("a/1", 3)] {
            assert_eq!(store.put(key, key.into()).await.unwrap(), Revision(revision));
        }
        assert_eq!(store.delete("absent").await.unwrap(), Revision(3));
        let listing = store.list("a/").await.unwrap();
        assert_eq!(listing.revision, Revision(3));
        assert_eq!(listing.entries.iter().map(|entry| &*entry.key).collect::<Vec<_>>(), ["a/1", "a/2"]);
        assert_eq!(store.get("b/1").await.unwrap().unwrap().revision, Revision(2));
        assert_eq!(store.delete("b/1").await.unwrap(), Revision(4));
        assert_eq!(store.get("b/1").await.unwrap(), None);
    }

    #[tokio::test]
    async fn a_watch_replays_what_it_missed_and_then_follows() {
        let store = MemoryStore::default();
        let seen = store.put("a/old", vec![]).await.unwrap();
        store.put("a/new", vec![1]).await.unwrap();
        let mut changes = store.watch("a/", seen).await.unwrap();
        store.put("b/other", vec![]).await.unwrap();
        store.delete("a/old").await.unwrap();
        let put = Change { key: "a/new".into(), value: Some(vec![1]), revision: Revision(2) };
        assert_eq!(changes.next().await.unwrap().unwrap(), put);
        let deleted = Change { key: "a/old".into(), value: None, revision: Revision(4) };
        assert_eq!(changes.next().await.unwrap().unwrap(), deleted);
    }

    #[tokio::test]
    async fn a_watch_that_falls_too_far_behind_says_so_and_ends() {
        let store = MemoryStore::default();
        let mut changes = store.watch("", Revision(0)).await.unwrap();
        for _ in 0..=CHANGES_KEPT {
            store.put("key", vec![]).await.unwrap();
        }
        assert!(matches!(changes.next().await, Some(Err(StoreError::Compacted(Revision(0))))));
        assert!(changes.next().await.is_none());
    }
}
