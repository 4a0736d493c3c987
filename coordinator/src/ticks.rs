//! Waiting is counted in ticks, so that time for which this process was itself suspended counts against nobody.

use std::time::Duration;

use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

pub const TICK: Duration = Duration::from_millis(100);
/// A worker or a coordinator that says nothing for this long is lost.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(3);

pub fn start() -> Interval {
    let mut ticks = interval_at(Instant::now() + TICK, TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

/// `None` if a peer's answer does not come within the limit.
pub async fn unless_silent<T>(answer: impl Future<Output = T>) -> Option<T> {
    let silence = async {
        let mut ticks = start();
        for _ in 0..SILENCE_LIMIT.as_millis() / TICK.as_millis() {
            ticks.tick().await;
        }
    };
    tokio::select! {
        answer = answer => Some(answer),
        () = silence => None,
    }
}

/// `first`, doubled for each failure after the first.
pub fn back_off(first: Duration, failures: u32, longest: Duration) -> Duration {
    first.saturating_mul(2_u32.saturating_pow(failures.saturating_sub(1))).min(longest)
}
