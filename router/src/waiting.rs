//! Bounds the memory held by requests that have no token yet.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use flotilla_cluster::monitoring::{Metrics, Rows};

use crate::error::{ApiResult, ErrorKind};

pub struct WaitingRoom {
    used: AtomicUsize,
    capacity: usize,
}

/// Bytes in the waiting room, given back on drop.
pub struct Reservation {
    room: Arc<WaitingRoom>,
    bytes: usize,
}

impl WaitingRoom {
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { used: AtomicUsize::new(0), capacity })
    }

    pub fn watch(self: &Arc<Self>, metrics: &Metrics) {
        let (room, help) = (self.clone(), "Bytes of requests that have no token yet");
        metrics.collect(move |scrape| {
            scrape.gauge(&Rows::single(room.used.load(Relaxed)), "flotilla_router_waiting_bytes", help, |&used| {
                used as f64
            })
        });
    }

    pub fn reserve(self: &Arc<Self>, bytes: usize) -> ApiResult<Reservation> {
        let mut reservation = Reservation { room: self.clone(), bytes: 0 };
        reservation.grow(bytes)?;
        Ok(reservation)
    }
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn grow(&mut self, bytes: usize) -> ApiResult<()> {
        let capacity = self.room.capacity;
        let grown = |used: usize| used.checked_add(bytes).filter(|&total| total <= capacity);
        self.room.used.fetch_update(Relaxed, Relaxed, grown).map_err(|used| {
            ErrorKind::Overloaded.because(format!(
                "waiting requests hold {used} bytes, and {bytes} more would pass the limit of {capacity} \
                 (--max-waiting-bytes). Try again shortly"
            ))
        })?;
        self.bytes += bytes;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.room.used.fetch_sub(self.bytes, Relaxed);
    }
}
