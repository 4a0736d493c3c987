//! A key-value store with revisions, transactions, leases and watches, with etcd's semantics.

mod etcd;
mod memory;
#[cfg(test)]
pub(crate) mod rig;
#[cfg(test)]
mod tests;

use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;

pub(crate) use etcd::EtcdStore;
pub use etcd::{Endpoint, EtcdAccess, EtcdUser};
pub(crate) use memory::MemoryStore;

/// A logical clock: every transaction that changes something raises it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Revision(pub u64);

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("cannot reach etcd at {0}; check that it runs, and --etcd")]
    Unavailable(String),
    #[error("etcd refused the request: {0}")]
    Refused(String),
    #[error("the records changed since they were read; try again")]
    Conflict,
    #[error("this coordinator is no longer the leader")]
    NotLeader,
    #[error("the changes that a watch had yet to see are no longer kept; list the keys again")]
    Compacted,
    #[error("the record at {key:?} cannot be written as JSON")]
    InvalidRecord { key: String, source: serde_json::Error },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LeaseId(i64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub key: String,
    pub value: Vec<u8>,
    /// When the key was last written.
    pub revision: Revision,
    pub lease: Option<LeaseId>,
}

#[derive(Clone, Copy)]
pub(crate) enum Keys<'a> {
    One(&'a str),
    /// A prefix that is not empty.
    Under(&'a str),
}

/// Entries in key order, as they were at `revision`.
#[derive(Debug)]
pub(crate) struct Listing {
    pub revision: Revision,
    pub entries: Vec<Entry>,
}

impl Listing {
    pub fn find(&self, key: &str) -> Option<&Entry> {
        self.entries.binary_search_by(|entry| entry.key.as_str().cmp(key)).ok().map(|index| &self.entries[index])
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Condition {
    /// The key was last written at this revision, or is absent.
    WrittenAt(String, Option<Revision>),
    Holds(String, Vec<u8>),
}

#[derive(Clone, Debug)]
pub(crate) enum Write {
    Put { key: String, value: Vec<u8>, lease: Option<LeaseId> },
    Delete { key: String },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    Put(Entry),
    Delete { key: String, revision: Revision },
}

impl Change {
    pub fn key(&self) -> &str {
        let (Self::Put(Entry { key, .. }) | Self::Delete { key, .. }) = self;
        key
    }

    pub fn revision(&self) -> Revision {
        let (Self::Put(Entry { revision, .. }) | Self::Delete { revision, .. }) = self;
        *revision
    }
}

/// Groups of changes in the order of their revisions. No transaction is split between groups. An error is the last item.
pub(crate) type Changes = BoxStream<'static, Result<Vec<Change>, StoreError>>;

#[async_trait]
pub(crate) trait Store: Send + Sync + 'static {
    async fn read(&self, keys: Keys<'_>) -> Result<Listing, StoreError>;

    /// Makes all the writes, each to a different key, if all the conditions hold. `None` means that they changed
    /// nothing. After [`StoreError::Unavailable`] they may or may not have been made.
    async fn commit(&self, conditions: Vec<Condition>, writes: Vec<Write>) -> Result<Option<Revision>, StoreError>;

    /// Every change under `prefix` whose revision is above `after`.
    async fn watch(&self, prefix: &str, after: Revision) -> Result<Changes, StoreError>;

    /// A lease whose keys are deleted once it has gone unrenewed for this long.
    async fn grant(&self, life: Duration) -> Result<LeaseId, StoreError>;

    /// Whether the lease was still there to renew.
    async fn renew(&self, lease: LeaseId) -> Result<bool, StoreError>;

    /// Ends the lease, unless it has ended.
    async fn revoke(&self, lease: LeaseId) -> Result<(), StoreError>;
}
