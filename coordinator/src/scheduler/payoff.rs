//! Chooses the length of drafts that yields the most tokens a second, from what steps have cost and yielded.

use std::collections::BTreeMap;

use flotilla_proto::internal::MAX_DRAFTS;

/// A length is tried for this many timed steps before it is judged.
const TRIAL_STEPS: u32 = 4;
/// After this many timed steps another length gets a trial, since texts and contexts change.
const STEPS_BETWEEN_TRIALS: u32 = 128;
/// How much of what is known a step leaves standing.
const COST_MEMORY: f64 = 0.75;
const ACCEPTANCE_MEMORY: f64 = 0.95;
/// A longer draft must be this much better than a shorter one.
const LEAST_GAIN: f64 = 1.02;

pub struct Payoff {
    longest: usize,
    /// For each place in a draft: how often it was offered, and how often it was accepted.
    places: [(f64, f64); MAX_DRAFTS],
    /// By the power of two that the running sequences reach.
    loads: BTreeMap<usize, Load>,
}

#[derive(Default)]
struct Load {
    /// For each length: the timed steps, and what one costs.
    costs: [(u32, f64); MAX_DRAFTS + 1],
    steps: u32,
}

impl Payoff {
    pub fn new(longest: usize) -> Self {
        Self { longest, places: Default::default(), loads: BTreeMap::new() }
    }

    /// No length beyond `affordable` could be verified.
    pub fn length(&self, sequences: usize, affordable: usize) -> usize {
        let lengths = 0..=self.longest.min(affordable);
        let Some(load) = self.loads.get(&sequences.next_power_of_two()) else { return *lengths.end() };
        if let Some(untried) = lengths.clone().rev().find(|&length| load.costs[length].0 < TRIAL_STEPS) {
            return untried;
        }
        if load.steps % STEPS_BETWEEN_TRIALS < TRIAL_STEPS {
            return (load.steps / STEPS_BETWEEN_TRIALS) as usize % (lengths.end() + 1);
        }
        let pace = |length: usize| {
            let accepted = self.places[..length].iter().map(|(offered, accepted)| accepted / offered.max(f64::EPSILON));
            (1.0 + accepted.sum::<f64>()) / load.costs[length].1
        };
        lengths.fold(0, |best, length| if pace(length) > LEAST_GAIN * pace(best) { length } else { best })
    }

    /// Of a step in which all sequences decoded, with drafts of this length. `accepted` has a count for each.
    pub fn note(&mut self, sequences: usize, length: usize, micros: u32, accepted: &[usize]) {
        for (place, (all, good)) in self.places[..length].iter_mut().enumerate() {
            *all = *all * ACCEPTANCE_MEMORY + accepted.len() as f64;
            *good = *good * ACCEPTANCE_MEMORY + accepted.iter().filter(|&&count| count > place).count() as f64;
        }
        let load = self.loads.entry(sequences.next_power_of_two()).or_default();
        load.steps = load.steps.wrapping_add(1);
        let ((steps, cost), time) = (&mut load.costs[length], f64::from(micros.max(1)));
        // A hiccup says nothing about a length.
        *cost = match *steps {
            0 => time,
            1..TRIAL_STEPS => cost.min(time),
            _ => *cost * COST_MEMORY + time.min(1.5 * *cost) * (1.0 - COST_MEMORY),
        };
        *steps = steps.saturating_add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The length that most of 2,000 steps have, where a draft is right up to `right` and a row costs `row_micros`.
    fn settled(payoff: &mut Payoff, sequences: usize, right: usize, row_micros: usize) -> (usize, usize) {
        let mut counts = [0; 4];
        for _ in 0..2000 {
            let length = payoff.length(sequences, MAX_DRAFTS);
            let micros = 5000 + 400 * length + row_micros * sequences * (1 + length);
            payoff.note(sequences, length, micros as u32, &vec![right.min(length); sequences]);
            counts[length] += 1;
        }
        counts.into_iter().enumerate().max_by_key(|&(_, count)| count).unwrap()
    }

    #[test]
    fn drafts_are_as_long_as_they_are_right_and_come_back_after_they_were_stopped() {
        let mut payoff = Payoff::new(3);
        for right in [3, 1, 0] {
            let (length, steps) = settled(&mut payoff, 1, right, 10);
            assert!(length == right && steps > 1850, "{steps} steps of {length} for {right}");
        }
        assert_eq!(settled(&mut payoff, 1, 3, 10).0, 3);
    }

    #[test]
    fn load_stops_drafts_that_pay_for_a_lone_sequence() {
        let mut payoff = Payoff::new(3);
        for _ in 0..1000 {
            for sequences in [1, 100] {
                let length = payoff.length(sequences, MAX_DRAFTS);
                let accepted: Vec<_> = (0..sequences).map(|index| usize::from(index % 2 == 0).min(length)).collect();
                payoff.note(sequences, length, (5000 + 100 * sequences * (1 + length)) as u32, &accepted);
            }
        }
        assert_eq!([1, 100].map(|sequences| payoff.length(sequences, MAX_DRAFTS)), [1, 0]);
        assert_eq!(payoff.length(1, 0), 0);
    }
}
