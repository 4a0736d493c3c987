//! Shares of memory and turns at threads, for which work waits in the order of its arrival.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    error::{ApiResult, ErrorKind},
    service::off_loop,
};

/// Counts KiB.
pub struct Budget {
    free: Arc<Semaphore>,
    capacity: usize,
}

impl Budget {
    pub fn new(bytes: usize) -> Self {
        let capacity = (bytes >> 10).clamp(1, u32::MAX as usize);
        Self { free: Arc::new(Semaphore::new(capacity)), capacity }
    }

    /// Work that needs more than all of it runs alone.
    pub async fn wait_for(&self, bytes: usize) -> ApiResult<OwnedSemaphorePermit> {
        take(&self.free, bytes.div_ceil(1 << 10).min(self.capacity) as u32).await
    }

    pub fn spare(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.free.clone().try_acquire_many_owned(bytes.div_ceil(1 << 10) as u32).ok()
    }
}

pub async fn take(semaphore: &Arc<Semaphore>, count: u32) -> ApiResult<OwnedSemaphorePermit> {
    semaphore.clone().acquire_many_owned(count).await.map_err(|error| ErrorKind::Internal.because(error.to_string()))
}

/// The job keeps its turn even if its request goes away.
pub async fn in_turn<T: Send + 'static>(
    turns: &Arc<Semaphore>,
    job: impl FnOnce() -> ApiResult<T> + Send + 'static,
) -> ApiResult<T> {
    let turn = take(turns, 1).await?;
    off_loop(move || {
        let _held = turn;
        job()
    })
    .await
}
