//! The pixels and features that a worker holds on the host. The coordinator decides what comes and goes.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use flotilla_proto::internal::{Content, Epoch};

use crate::error::{Error, Result, require};
use crate::lock;

/// Clones share their contents.
#[derive(Clone, Default)]
pub struct Stash(Arc<Mutex<Shelf>>);

#[derive(Default)]
struct Shelf {
    epoch: Option<Epoch>,
    contents: HashMap<u64, Content>,
}

impl Stash {
    /// Ids mean nothing beyond their epoch.
    pub fn switch(&self, epoch: Option<Epoch>) {
        *lock(&self.0) = Shelf { epoch, contents: HashMap::new() };
    }

    /// Keeps content under a `Media::id`, in place of what was there.
    pub fn put(&self, epoch: Option<Epoch>, id: u64, content: Content) -> Result<()> {
        let mut shelf = lock(&self.0);
        require!(epoch.is_some() && epoch == shelf.epoch, "content came for {epoch:?}, which this worker is not in");
        shelf.contents.insert(id, content);
        Ok(())
    }

    /// The bytes are shared, not copied.
    pub fn get(&self, id: u64) -> Result<Content> {
        let content = lock(&self.0).contents.get(&id).cloned();
        content.ok_or_else(|| Error::Command(format!("a step names content {id}, which this worker does not hold")))
    }

    pub fn forget(&self, ids: &[u64]) {
        let mut shelf = lock(&self.0);
        ids.iter().for_each(|id| drop(shelf.contents.remove(id)));
    }
}
