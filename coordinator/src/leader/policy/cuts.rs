//! Pairs of workers that cannot reach each other. Each is sound, so they are only kept apart.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use flotilla_cluster::Assignment;

use super::round::Round;
use crate::ticks::back_off;

/// Only forming a replica can show that a cut has healed.
const FIRST_WAIT: Duration = Duration::from_secs(30);
const LONGEST_WAIT: Duration = Duration::from_secs(1800);

/// By the two ids, in order.
#[derive(Default)]
pub struct Cuts(BTreeMap<[String; 2], Cut>);

struct Cut {
    failures: u32,
    until: Instant,
}

impl Cuts {
    pub fn note(&mut self, mut pair: [String; 2], now: Instant) {
        pair.sort();
        let cut = self.0.entry(pair).or_insert(Cut { failures: 0, until: now });
        if cut.until <= now {
            cut.failures += 1;
            cut.until = now + back_off(FIRST_WAIT, cut.failures, LONGEST_WAIT);
        }
    }

    pub fn heal(&mut self, serving: &Assignment) {
        self.0.retain(|pair, _| !pair.iter().all(|worker| serving.uses(worker)));
    }

    /// The workers that each must be kept from.
    pub fn in_force(&mut self, round: &mut Round<'_>) -> BTreeMap<String, Vec<String>> {
        self.0.retain(|_, cut| round.now < cut.until + LONGEST_WAIT);
        let mut apart = BTreeMap::<_, Vec<_>>::new();
        for ([one, other], _) in self.0.iter().filter(|(_, cut)| !round.has_come(cut.until)) {
            apart.entry(one.clone()).or_default().push(other.clone());
        }
        apart
    }
}
