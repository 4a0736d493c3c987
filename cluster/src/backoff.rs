//! How long to wait before trying again something that keeps failing.

use std::time::Duration;

const FIRST_DELAY: Duration = Duration::from_millis(250);
const LONGEST_DELAY: Duration = Duration::from_secs(30);
/// Running for this long shows that earlier failures are over.
const STABLE_AFTER: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    /// Notes how long the last attempt worked before it failed.
    pub fn ran_for(&mut self, time: Duration) {
        if time >= STABLE_AFTER {
            self.failures = 0;
        }
    }

    pub fn next_delay(&mut self) -> Duration {
        let delay = FIRST_DELAY.saturating_mul(2_u32.saturating_pow(self.failures));
        self.failures = self.failures.saturating_add(1);
        delay.min(LONGEST_DELAY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_a_limit_and_start_over_after_a_stable_run() {
        let mut backoff = Backoff::default();
        let delays: Vec<_> = (0..100).map(|_| backoff.next_delay().as_millis()).collect();
        assert_eq!((&delays[..3], delays[99]), (&[250, 500, 1000][..], 30_000));
        backoff.ran_for(Duration::from_secs(1));
        assert_eq!(backoff.next_delay(), LONGEST_DELAY);
        backoff.ran_for(STABLE_AFTER);
        assert_eq!(backoff.next_delay(), FIRST_DELAY);
    }
}
