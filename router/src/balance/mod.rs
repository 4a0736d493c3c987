//! Chooses a replica by prefix affinity and load. It is synchronous and does no I/O.

mod prefix;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use self::prefix::Memory;
pub use self::prefix::{Prefixes, fingerprint};

/// About 5 MB: the last 5,000 prompts or so of 4,000 tokens each.
const REMEMBERED_MARKS: usize = 400_000;
/// A lead of fewer cached tokens than this, or than this fraction of the prompt, does not make up for a longer queue.
const WORTHWHILE_TOKENS: usize = 64;
const WORTHWHILE_DIVISOR: usize = 8;
/// Affinity may take a replica to this multiple of the mean, plus the slack, in load and in recent requests.
const IMBALANCE: f64 = 1.25;
const SLACK: f64 = 4.0;
/// Counts of recent requests halve when their mean reaches this.
const RECENT_REQUESTS: f64 = 128.0;
/// A replica that has missed this many turns in a row is starved, which chance alone seldom does.
const STARVING_TURNS: usize = 6;

/// A replica that could take a sequence now.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    /// A fingerprint of its name.
    pub replica: u64,
    /// A fingerprint of its name and epoch, since a replica that forms again has an empty cache.
    pub cache: u64,
    /// Sequences running or waiting there, from all routers.
    pub load: usize,
}

pub struct Balancer {
    memory: Memory,
    /// By replica.
    records: HashMap<u64, Record>,
}

#[derive(Clone, Copy, Default)]
struct Record {
    recent: f64,
    /// Requests since its last.
    passed_over: usize,
}

struct Standing {
    index: usize,
    replica: u64,
    load: usize,
    recent: f64,
    is_starved: bool,
    matched: usize,
}

impl Default for Balancer {
    fn default() -> Self {
        Self { memory: Memory::new(REMEMBERED_MARKS), records: HashMap::new() }
    }
}

impl Balancer {
    /// The index of the candidate that gets this prompt, which the balancer then remembers.
    pub fn choose(&mut self, prefixes: &Prefixes, candidates: &[Candidate]) -> Option<usize> {
        let mut field = self.standings(prefixes, candidates);
        drop_overloaded(&mut field);
        feed_starved(&mut field);
        let best_match = field.iter().map(|standing| standing.matched).max()?;
        let worthwhile = WORTHWHILE_TOKENS.max(prefixes.0.last().map_or(0, |mark| mark.tokens) / WORTHWHILE_DIVISOR);
        field.retain(|standing| standing.matched + worthwhile > best_match);
        let winner = match prefixes.0.iter().find(|mark| mark.tokens >= best_match + WORTHWHILE_TOKENS) {
            Some(new_text) => home_of(new_text.key, &field),
            None => field.iter().min_by(|a, b| a.load.cmp(&b.load).then(a.recent.total_cmp(&b.recent))),
        };
        let index = winner?.index;
        self.memory.record(prefixes, candidates[index].cache);
        self.count(candidates[index].replica);
        Some(index)
    }

    /// Forgets the replicas that are gone. Their marks age out.
    pub fn retain(&mut self, exists: impl Fn(u64) -> bool) {
        self.records.retain(|&replica, _| exists(replica));
    }

    fn standings(&mut self, prefixes: &Prefixes, candidates: &[Candidate]) -> Vec<Standing> {
        // A newcomer starts level with the others, or it would be owed all the requests that it missed.
        let level = Record { recent: self.mean_recent(), passed_over: 0 };
        let standing = |(index, &Candidate { replica, cache, load })| {
            let Record { recent, passed_over } = *self.records.entry(replica).or_insert(level);
            let is_starved = passed_over >= STARVING_TURNS * candidates.len();
            Standing { index, replica, load, recent, is_starved, matched: self.memory.matched(prefixes, cache) }
        };
        candidates.iter().enumerate().map(standing).collect()
    }

    fn count(&mut self, replica: u64) {
        self.records.values_mut().for_each(|record| record.passed_over += 1);
        let chosen = self.records.entry(replica).or_default();
        *chosen = Record { recent: chosen.recent + 1.0, passed_over: 0 };
        if self.mean_recent() >= RECENT_REQUESTS {
            self.records.values_mut().for_each(|record| record.recent /= 2.0);
        }
    }

    fn mean_recent(&self) -> f64 {
        mean(self.records.values().map(|record| record.recent))
    }
}

/// The bounds alone would leave a hot prefix on most of the replicas, with the rest idle.
fn feed_starved(field: &mut Vec<Standing>) {
    let least_fed = field.iter().filter(|standing| !standing.is_starved).map(|standing| standing.load).min();
    let is_due = |standing: &Standing| standing.is_starved && least_fed.is_some_and(|load| standing.load < load);
    if field.iter().any(is_due) {
        field.retain(is_due);
    }
}

/// Leaves at least one.
fn drop_overloaded(field: &mut Vec<Standing>) {
    let most_load = IMBALANCE * mean(field.iter().map(|standing| standing.load as f64)) + SLACK;
    let most_recent = IMBALANCE * mean(field.iter().map(|standing| standing.recent)) + SLACK;
    field.retain(|standing| standing.load as f64 <= most_load);
    // A replica may keep more than its share while it is the least busy, which means that it is the faster.
    let relief = field.iter().filter(|standing| standing.recent <= most_recent).map(|standing| standing.load).min();
    field.retain(|standing| standing.recent <= most_recent || relief.is_none_or(|load| standing.load < load));
}

/// Rendezvous hashing among the least loaded, so that other routers send the same text to the same place.
fn home_of(key: u64, field: &[Standing]) -> Option<&Standing> {
    let least = field.iter().map(|standing| standing.load).min()?;
    let tolerated = least + 1 + least.min(2) + least / 8;
    let near_least = field.iter().filter(|standing| standing.load <= tolerated);
    near_least.max_by_key(|standing| fingerprint((key, standing.replica)))
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len().max(1);
    values.sum::<f64>() / count as f64
}
