//! A key-value store with revisions and watches, with etcd's semantics.

mod memory;

use async_trait::async_trait;
use futures::stream::BoxStream;

pub use memory::MemoryStore;

/// The store's logical clock: every write raises it by one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Revision(pub u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub key: String,
    pub value: Vec<u8>,
    /// When the key was last written.
    pub revision: Revision,
}

/// The entries under a prefix, in key order, as they were at `revision`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    pub revision: Revision,
    pub entries: Vec<Entry>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub key: String,
    /// `None` when the key was deleted.
    pub value: Option<Vec<u8>>,
    pub revision: Revision,
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the changes after revision {} are no longer kept; list the keys again", .0.0)]
    Compacted(Revision),
    #[error("the record at {key} is not valid: {source}")]
    InvalidRecord { key: String, source: serde_json::Error },
}

/// Changes in the order of their revisions. After an error or the end, list the keys again.
pub type Changes = BoxStream<'static, Result<Change, StoreError>>;

#[async_trait]
pub trait Store: Send + Sync + 'static {
    async fn get(&self, key: &str) -> Result<Option<Entry>, StoreError>;

    async fn list(&self, prefix: &str) -> Result<Listing, StoreError>;

    async fn put(&self, key: &str, value: Vec<u8>) -> Result<Revision, StoreError>;

    /// Deleting an absent key changes nothing, and returns the current revision.
    async fn delete(&self, key: &str) -> Result<Revision, StoreError>;

    /// Every change under `prefix` whose revision is above `after`.
    async fn watch(&self, prefix: &str, after: Revision) -> Result<Changes, StoreError>;
}
