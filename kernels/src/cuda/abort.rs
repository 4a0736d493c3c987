//! Aborts a communicator from a thread of its own.
//!
//! The device's thread cannot do it: behind a collective that lost its peer, any launch or copy may block. Nor can
//! communicators be aborted in turn, since each abort waits for a stream that another's kernel may be holding.

use std::convert::Infallible;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use crate::cpu::Interrupt;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A handle whose abort begins when this is dropped or the interrupt is raised.
pub struct Abortable<H> {
    handle: Arc<Mutex<Option<H>>>,
    _held: Sender<Infallible>,
}

/// The end of an abort.
pub struct Aborted(Receiver<Infallible>);

impl<H: Send + 'static> Abortable<H> {
    pub fn new(handle: H, interrupt: Interrupt, abort: impl FnOnce(H) + Send + 'static) -> (Self, Aborted) {
        let (handle, (held, dropped), (running, ended)) =
            (Arc::new(Mutex::new(Some(handle))), mpsc::channel(), mpsc::channel());
        let shared = Arc::clone(&handle);
        std::thread::spawn(move || {
            let _running = running;
            while dropped.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) && !interrupt.is_raised() {}
            let taken = shared.lock().unwrap_or_else(PoisonError::into_inner).take();
            if let Some(handle) = taken {
                abort(handle);
            }
        });
        (Self { handle, _held: held }, Aborted(ended))
    }

    /// `None` once the abort has begun. It cannot begin during `call`.
    pub fn with<T>(&self, call: impl FnOnce(&H) -> T) -> Option<T> {
        self.handle.lock().unwrap_or_else(PoisonError::into_inner).as_ref().map(call)
    }
}

impl Aborted {
    pub fn comes_within(&self, deadline: Duration) -> bool {
        self.0.recv_timeout(deadline) == Err(RecvTimeoutError::Disconnected)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    #[test]
    fn an_interrupt_aborts_a_handle_that_is_still_held() {
        let (interrupt, (sender, aborted_handles)) = (Interrupt::default(), mpsc::channel());
        let (handle, aborted) = Abortable::new(7, interrupt.clone(), move |handle| sender.send(handle).unwrap());
        assert!(!aborted.comes_within(5 * POLL_INTERVAL));
        assert_eq!(handle.with(|&handle| handle), Some(7));

        interrupt.raise();
        assert!(aborted.comes_within(PATIENCE));
        assert_eq!((aborted_handles.try_recv(), handle.with(|&handle| handle)), (Ok(7), None));
    }

    #[test]
    fn aborts_that_wait_for_each_other_both_end() {
        let barrier = Arc::new(Barrier::new(2));
        let open = || Abortable::new(Arc::clone(&barrier), Interrupt::default(), |barrier| _ = barrier.wait());
        let ((first, first_aborted), (second, second_aborted)) = (open(), open());
        drop(first);
        assert!(!first_aborted.comes_within(5 * POLL_INTERVAL));
        drop(second);
        assert!(first_aborted.comes_within(PATIENCE) && second_aborted.comes_within(PATIENCE));
    }
}
