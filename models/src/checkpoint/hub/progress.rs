use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::download::{length, partial};

/// How far a fetch has come with its files. It reads the cache, so it also follows another process's download.
#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<Mutex<Vec<(PathBuf, u64)>>>);

impl Progress {
    /// The bytes that have arrived, and the bytes in all. Both grow as the Hub lists files.
    pub fn bytes(&self) -> (u64, u64) {
        let blobs = self.blobs().clone();
        let arrived = |(blob, size): &(PathBuf, u64)| {
            // In this order, because a finished file is renamed.
            length(&partial(blob)).max(length(blob)).unwrap_or(0).min(*size)
        };
        (blobs.iter().map(arrived).sum(), blobs.iter().map(|(_, size)| size).sum())
    }

    pub(super) fn expect(&self, blob: &Path, size: u64) {
        self.blobs().push((blob.to_owned(), size));
    }

    fn blobs(&self) -> MutexGuard<'_, Vec<(PathBuf, u64)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
