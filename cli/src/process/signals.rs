//! The signals that stop a server.

use std::{pin::pin, time::Duration};

use anyhow::Context;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::sleep,
};
use tokio_util::sync::CancellationToken;

pub struct Signals {
    interrupt: Signal,
    terminate: Signal,
    /// Cancelled by the first SIGTERM.
    pub draining: CancellationToken,
}

impl Signals {
    pub fn listen() -> anyhow::Result<Self> {
        let listen = |kind| signal(kind).context("cannot listen for signals");
        let (interrupt, terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
        Ok(Self { interrupt, terminate, draining: CancellationToken::new() })
    }

    /// Runs `work` to its end, or until Ctrl-C, a second SIGTERM, or the end of the time that it has to drain.
    pub async fn allow<T>(&mut self, drain_time: Duration, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        let mut out_of_time = pin!(async {
            self.draining.cancelled().await;
            tracing::info!("draining, for at most {drain_time:?}");
            sleep(drain_time).await;
            tracing::warn!("stopping, though not drained after {drain_time:?}");
        });
        loop {
            tokio::select! {
                outcome = &mut work => return Some(outcome),
                () = &mut out_of_time => return None,
                _ = self.interrupt.recv() => return None,
                _ = self.terminate.recv() => match self.draining.is_cancelled() {
                    true => return None,
                    false => self.draining.cancel(),
                },
            }
        }
    }
}
