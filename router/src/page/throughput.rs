//! The whole cluster's output over the last minutes. It comes from pulses, so every router tells the same story.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use flotilla_proto::internal::{Accepts, ReplicaPulse};
use tokio::{
    sync::watch,
    time::{Instant, MissedTickBehavior, interval},
};

use crate::catalog::Catalog;

const SECONDS_KEPT: usize = 300;

/// Tokens a second, for each second, oldest first.
#[derive(Default)]
pub struct Throughput(Mutex<VecDeque<f64>>);

/// Each replica's total and when it was told, by its id and its epoch's revision and attempt.
type Totals = HashMap<(String, u64, u64), (u64, Instant)>;

impl Throughput {
    /// It is kept up for as long as it is held.
    pub fn follow(catalog: watch::Receiver<Catalog>) -> Arc<Self> {
        let throughput = Arc::new(Self::default());
        let held = Arc::downgrade(&throughput);
        tokio::spawn(async move {
            let (mut ticks, mut before) = (interval(Duration::from_secs(1)), Totals::new());
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                ticks.tick().await;
                let Some(throughput) = held.upgrade() else { return };
                let news = catalog.borrow().news.clone();
                let now = totals(news.iter().flat_map(|news| news.replicas.iter().map(|pulse| (pulse, news.at))));
                throughput.push(rate(&before, &now));
                before = now;
            }
        });
        throughput
    }

    pub fn history(&self) -> VecDeque<f64> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn push(&self, rate: f64) {
        let mut history = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if history.len() == SECONDS_KEPT {
            history.pop_front();
        }
        history.push_back((rate * 10.0).round() / 10.0);
    }
}

/// A total means something only while its replica serves, and within one epoch.
fn totals<'a>(pulses: impl Iterator<Item = (&'a ReplicaPulse, Instant)>) -> Totals {
    let entry = |(pulse, at): (&ReplicaPulse, Instant)| {
        let epoch = pulse.epoch.filter(|_| pulse.accepts() != Accepts::Nothing)?;
        Some(((pulse.id.clone(), epoch.revision, epoch.attempt), (pulse.generated_tokens, at)))
    };
    pulses.filter_map(entry).collect()
}

fn rate(before: &Totals, now: &Totals) -> f64 {
    let of_replica = |(replica, &(total, at)): (_, &(u64, Instant))| {
        let &(earlier_total, earlier) = before.get(replica).filter(|(_, earlier)| *earlier < at)?;
        Some(total.checked_sub(earlier_total)? as f64 / (at - earlier).as_secs_f64())
    };
    now.iter().filter_map(of_replica).fold(0.0, |sum, rate| sum + rate)
}

#[cfg(test)]
mod tests {
    use flotilla_proto::internal::Epoch;

    use super::*;

    fn pulse(id: &str, attempt: u64, accepts: Accepts, generated_tokens: u64) -> ReplicaPulse {
        let (id, epoch) = (id.to_owned(), Some(Epoch { revision: 1, attempt }));
        ReplicaPulse { id, epoch, accepts: accepts.into(), generated_tokens, ..ReplicaPulse::default() }
    }

    #[test]
    fn replicas_add_up_and_one_that_forms_makes_no_spike() {
        use Accepts::{All, Nothing, Resumes};
        let start = Instant::now();
        let changes = [
            (pulse("a", 1, All, 100), pulse("a", 1, All, 130), 750),
            (pulse("draining", 1, Resumes, 0), pulse("draining", 1, Resumes, 10), 1000),
            (pulse("formed", 1, Nothing, 0), pulse("formed", 1, All, 900), 1000),
            (pulse("again", 1, All, 5), pulse("again", 2, All, 900), 1000),
            (pulse("silent", 1, All, 5), pulse("silent", 1, All, 5), 0),
            (pulse("gone", 1, All, 7), pulse("new", 1, All, 900), 1000),
        ];
        let before = totals(changes.iter().map(|(pulse, ..)| (pulse, start)));
        let now = totals(changes.iter().map(|(_, pulse, after)| (pulse, start + Duration::from_millis(*after))));
        assert_eq!(rate(&before, &now), 50.0);
    }

    #[test]
    fn only_the_last_minutes_are_kept() {
        let throughput = Throughput::default();
        (0..=SECONDS_KEPT).for_each(|second| throughput.push(second as f64));
        assert!(throughput.history().into_iter().eq((1..=SECONDS_KEPT).map(|second| second as f64)));
    }
}
