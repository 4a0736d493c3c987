//! Workers that have failed sit out for a while, longer each time, and come back only once they answer.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use flotilla_cluster::{Assignment, Failure, FailureKind, SetAside, WorkerRecord};

use super::round::Round;
use crate::{leader::errands::Errand, ticks::back_off};

/// A probe shows whether a lost worker is back. It cannot show that any other fault has passed.
const FIRST_WAIT_IF_LOST: Duration = Duration::from_millis(250);
const FIRST_WAIT: Duration = Duration::from_secs(10);
const LONGEST_WAIT: Duration = Duration::from_secs(600);
const PROBE_INTERVAL: Duration = Duration::from_millis(500);
/// A worker's failures are forgotten when it has been back for this long.
const FORGIVEN_AFTER_IF_LOST: Duration = Duration::from_secs(20);
const FORGIVEN_AFTER: Duration = Duration::from_secs(1800);
/// A new process starts afresh, unless its predecessors failed this often in a row.
const FAILURES_THAT_OUTLAST_A_RESTART: u32 = 4;

#[derive(Default)]
pub struct Bench {
    /// By worker id.
    histories: BTreeMap<String, History>,
    has_read_the_store: bool,
}

struct History {
    /// Times that it was among the suspects, and times that it was set aside.
    suspicions: u32,
    failures: u32,
    memory: Duration,
    /// When it was last suspected or let back.
    since: Instant,
    spell: Option<Spell>,
}

struct Spell {
    record: SetAside,
    /// `None` while a probe is out.
    until: Option<Instant>,
    /// The other suspects, if it was a guess.
    in_place_of: Vec<String>,
}

impl Bench {
    /// Sets one of the suspects aside: the one that most failures have in common, and among equals each in turn.
    pub fn accuse(&mut self, failure: &Failure, workers: &[WorkerRecord], now: Instant) {
        let suspects: Vec<_> =
            failure.suspects.iter().filter_map(|id| workers.iter().find(|it| it.id == *id)).collect();
        let is_out = |worker: &&WorkerRecord| self.histories.get(&worker.id).is_some_and(|it| it.spell.is_some());
        if suspects.iter().any(is_out) {
            return;
        }
        let (first_wait, memory) = match failure.kind {
            FailureKind::Lost => (FIRST_WAIT_IF_LOST, FORGIVEN_AFTER_IF_LOST),
            _ => (FIRST_WAIT, FORGIVEN_AFTER),
        };
        for worker in &suspects {
            let history = self.history(&worker.id, now);
            (history.suspicions, history.since) = (history.suspicions + 1, now);
            history.memory = memory;
        }
        let rank = |worker: &&&WorkerRecord| {
            let history = &self.histories[&worker.id];
            (std::cmp::Reverse(history.suspicions), history.failures)
        };
        let Some(&worker) = suspects.iter().min_by_key(rank) else { return };
        let history = self.history(&worker.id, now);
        history.failures += 1;
        let wait = back_off(first_wait, history.failures, LONGEST_WAIT);
        tracing::warn!("setting {} aside for at least {wait:?}: {}", worker.id, failure.cause);
        let record = SetAside { worker: worker.id.clone(), instance: worker.instance, cause: failure.cause.clone() };
        let in_place_of = failure.suspects.iter().filter(|id| **id != worker.id).cloned().collect();
        history.spell = Some(Spell { record, until: Some(now + wait), in_place_of });
        // The fault has followed this worker, so whoever was set aside in its place need not wait.
        let spells = self.histories.values_mut().filter_map(|history| history.spell.as_mut());
        for spell in spells.filter(|spell| spell.in_place_of.contains(&worker.id)) {
            spell.until = spell.until.map(|_| now);
        }
    }

    /// A worker that serves under a later epoch has shown all that a probe could.
    pub fn acquit(&mut self, worker: &str, now: Instant) {
        if let Some(history) = self.histories.get_mut(worker)
            && history.spell.take().is_some()
        {
            history.since = now;
        }
    }

    pub fn probed(&mut self, worker: &WorkerRecord, is_fit: bool, now: Instant) {
        let Some(history) = self.histories.get_mut(&worker.id) else { return };
        match &mut history.spell {
            Some(Spell { until: None, .. }) if is_fit => (history.spell, history.since) = (None, now),
            Some(Spell { until: until @ None, .. }) => *until = Some(now + PROBE_INTERVAL),
            _ => {}
        }
    }

    /// Ends or probes the spells that are due, and lists the rest in the decision.
    pub fn review(&mut self, round: &mut Round<'_>) {
        let (view, now) = (round.view, round.now);
        if !std::mem::replace(&mut self.has_read_the_store, true) {
            for record in view.set_aside.values() {
                let spell =
                    Spell { record: record.clone(), until: Some(now + PROBE_INTERVAL), in_place_of: Vec::new() };
                self.history(&record.worker, now).spell.get_or_insert(spell);
            }
        }
        self.histories.retain(|_, history| history.spell.is_some() || now < history.since + history.memory);
        for (id, history) in &mut self.histories {
            let Some(spell) = &mut history.spell else { continue };
            let assigned = || view.assignments.values().flat_map(Assignment::members).find(|worker| worker.id == *id);
            let starts_afresh = |worker: &&WorkerRecord| {
                worker.instance != spell.record.instance && history.failures < FAILURES_THAT_OUTLAST_A_RESTART
            };
            let Some(worker) = view.workers.get(id).or_else(assigned).filter(|worker| !starts_afresh(worker)) else {
                (history.spell, history.since) = (None, now);
                continue;
            };
            if spell.until.take_if(|until| round.has_come(*until)).is_some() {
                round.decision.errands.push(Errand::Probe(worker.clone()));
            }
            round.decision.set_aside.insert(id.clone(), spell.record.clone());
        }
    }

    fn history(&mut self, worker: &str, now: Instant) -> &mut History {
        let blank = || History { suspicions: 0, failures: 0, memory: FORGIVEN_AFTER_IF_LOST, since: now, spell: None };
        let history = self.histories.entry(worker.to_owned()).or_insert_with(blank);
        if history.spell.is_none() && now >= history.since + history.memory {
            *history = blank();
        }
        history
    }
}
