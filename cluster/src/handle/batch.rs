//! Writes that happen together or not at all.

use std::collections::BTreeMap;

use super::keyspace::encode;
use crate::{
    Record,
    store::{Revision, StoreError},
};

/// Of two writes to one record, the later counts.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// By path. `None` deletes.
    pub(super) writes: BTreeMap<String, Option<Vec<u8>>>,
    pub(super) required: BTreeMap<String, Option<Revision>>,
    unwritable: Option<String>,
}

/// A record's key, without the cluster's prefix.
pub fn path<R: Record>(name: &str) -> String {
    format!("{}/{name}", R::KIND)
}

impl Batch {
    /// The most writes in a batch, and the most requirements. etcd takes 128 of each.
    pub const MOST: usize = 100;

    pub fn put<R: Record>(&mut self, record: &R) {
        let path = path::<R>(record.name());
        match encode(&path, record) {
            Ok(value) => drop(self.writes.insert(path, Some(value))),
            Err(error) => self.unwritable = Some(error.to_string()),
        }
    }

    pub fn delete<R: Record>(&mut self, name: &str) {
        self.writes.insert(path::<R>(name), None);
    }

    /// The batch is a [`StoreError::Conflict`] unless the record was last written at `revision`, or is absent.
    pub fn require<R: Record>(&mut self, name: &str, revision: Option<Revision>) {
        self.required.insert(path::<R>(name), revision);
    }

    pub fn len(&self) -> usize {
        self.writes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.writes.is_empty()
    }

    pub(super) fn putting<R: Record>(record: &R) -> Self {
        let mut batch = Self::default();
        batch.put(record);
        batch
    }

    pub(super) fn deleting<R: Record>(name: &str) -> Self {
        let mut batch = Self::default();
        batch.delete::<R>(name);
        batch
    }

    pub(super) fn checked_writes(&self) -> Result<impl Iterator<Item = (&String, &Option<Vec<u8>>)>, StoreError> {
        match &self.unwritable {
            Some(cause) => Err(StoreError::Refused(cause.clone())),
            None => Ok(self.writes.iter()),
        }
    }
}
