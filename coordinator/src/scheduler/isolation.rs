//! Sequences that may be what makes workers fault run in steps of their own, so that a fault names its cause.

use std::collections::BTreeMap;

use super::{Scheduler, SequenceId};

const STRIKES_TO_RUN_ALONE: u32 = 2;
/// A resume begins where the last fault came, so a sequence that gets this far past it was a bystander.
const TOKENS_TO_BE_CLEARED: u32 = 16;

pub fn is_suspect(strikes: u32) -> bool {
    strikes >= STRIKES_TO_RUN_ALONE
}

/// Who was in the steps in flight when a worker faulted.
#[derive(Debug, PartialEq, Eq)]
pub enum Blame {
    Shared(Vec<SequenceId>),
    Alone(SequenceId),
}

#[derive(Default)]
pub struct Isolation {
    /// With the tokens that each has sampled alone.
    suspects: BTreeMap<SequenceId, u32>,
    /// The suspect that the latest step is for, if it is for one.
    turn: Option<SequenceId>,
}

impl Isolation {
    pub fn consider(&mut self, id: SequenceId, strikes: u32) {
        if is_suspect(strikes) {
            self.suspects.insert(id, 0);
        }
    }

    pub fn forget(&mut self, id: SequenceId) {
        self.suspects.remove(&id);
    }

    pub fn is_active(&self) -> bool {
        !self.suspects.is_empty() || self.turn.is_some()
    }

    /// Steps alternate between the first suspect and all who are not suspects.
    pub fn pass_turn(&mut self) {
        self.turn = self.suspects.keys().next().copied().filter(|_| self.turn.is_none());
    }

    pub fn turn(&self) -> Option<SequenceId> {
        self.turn
    }

    pub fn may_run(&self, id: SequenceId) -> bool {
        self.turn.map_or_else(|| !self.suspects.contains_key(&id), |suspect| suspect == id)
    }

    pub fn sampled(&mut self, id: SequenceId) {
        if let Some(tokens) = self.suspects.get_mut(&id) {
            *tokens += 1;
            if *tokens >= TOKENS_TO_BE_CLEARED {
                self.forget(id);
            }
        }
    }
}

impl Scheduler {
    pub fn blame(&self) -> Blame {
        match self.isolation.turn {
            Some(suspect) if !self.in_flight.is_empty() => Blame::Alone(suspect),
            _ => Blame::Shared(self.in_flight.iter().flatten().map(|run| run.id).collect()),
        }
    }
}
