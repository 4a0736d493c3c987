//! Workers that start together should be planned together.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::round::Round;

/// A steady trickle of workers is let in after this many waits.
const MOST_WAITS: u32 = 5;

pub struct Arrivals {
    wait: Duration,
    /// `None` before the first look.
    settled: Option<BTreeSet<String>>,
    newcomers: BTreeSet<String>,
    /// When the first and the last of the newcomers came.
    span: Option<(Instant, Instant)>,
}

impl Arrivals {
    pub fn new(wait: Duration) -> Self {
        Self { wait, settled: None, newcomers: BTreeSet::new(), span: None }
    }

    /// The workers that the planner is not to be told of yet.
    pub fn newcomers(&mut self, round: &mut Round<'_>) -> &BTreeSet<String> {
        let (view, now) = (round.view, round.now);
        // A new leader of a running cluster may have repairs to make at once.
        let found = || view.workers.keys().filter(|_| !view.assignments.is_empty()).cloned().collect();
        let settled = self.settled.get_or_insert_with(found);
        settled.retain(|id| view.workers.contains_key(id));
        settled.extend(view.assignments.values().flat_map(|it| it.members()).map(|worker| worker.id.clone()));
        for id in view.workers.keys().filter(|id| !settled.contains(*id)) {
            if self.newcomers.insert(id.clone()) {
                self.span = Some((self.span.map_or(now, |(first, _)| first), now));
            }
        }
        if let Some((first, last)) = self.span
            && round.has_come((last + self.wait).min(first + self.wait * MOST_WAITS))
        {
            settled.append(&mut self.newcomers);
            self.span = None;
        }
        &self.newcomers
    }
}
