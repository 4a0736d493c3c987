//! Decides what each step of a replica runs. It is synchronous and does no I/O.

mod decodes;
mod drafts;
mod groups;
mod isolation;
mod masks;
mod media;
mod payoff;
mod prompts;
mod results;
mod sequence;
mod states;
#[cfg(test)]
pub mod tests;

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
};

use flotilla_proto::internal::{Batch, Step};

use crate::{
    cache::{PagePool, SavedStates},
    media::{LibraryConfig, LibraryStats},
};
pub use drafts::DraftConfig;
use drafts::Speculation;
pub use groups::Groups;
pub use isolation::Blame;
use isolation::Isolation;
pub use results::Output;
pub use sequence::{GrammarKey, Sequence, SequenceId};
use sequence::{Phase, Running, Slot};

/// With one stage: the step that is running, and one queued behind it so that the device never waits.
const SINGLE_STAGE_STEPS_IN_FLIGHT: usize = 2;

#[derive(Clone, Debug)]
pub struct Config {
    pub stages: usize,
    pub pages: u32,
    pub max_sequences: u32,
    pub max_step_tokens: usize,
    /// Ascending numbers of sequences for which the workers can replay a graph.
    pub graph_sizes: Vec<u32>,
    /// `None` for a model without recurrent layers.
    pub saved_states: Option<u32>,
    pub drafts: Option<DraftConfig>,
    pub cross_pages: u32,
    pub library: LibraryConfig,
}

impl Config {
    fn steps_in_flight(&self) -> usize {
        if self.is_pipelined() { self.stages + 1 } else { SINGLE_STAGE_STEPS_IN_FLIGHT }
    }

    /// Whether a sampled token has to come back through the coordinator before it can run.
    fn is_pipelined(&self) -> bool {
        self.stages > 1
    }
}

/// Running totals, and the load at this moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub running: usize,
    pub waiting: usize,
    pub pages_used: usize,
    pub steps: u64,
    pub preemptions: u64,
    pub computed_tokens: u64,
    pub generated_tokens: u64,
    pub cached_tokens: u64,
    pub saved_states: usize,
    /// The drafts that were verified, their tokens, and those of them that were right.
    pub drafts: u64,
    pub draft_tokens: u64,
    pub accepted_tokens: u64,
    /// What the last step was asked for.
    pub draft_length: usize,
    pub media: LibraryStats,
}

/// A change in where a sequence stands, for whoever keeps time.
#[derive(Clone, Copy, Debug)]
pub enum Move {
    Admitted {
        cached_tokens: usize,
    },
    Preempted,
    /// It finished or was cancelled.
    Left,
}

/// A sequence's part of the step being planned.
struct Chunk {
    id: SequenceId,
    tokens: usize,
}

/// A sequence's part of a step in flight.
struct Run {
    id: SequenceId,
    slot: Slot,
    positions: std::ops::Range<usize>,
    samples: bool,
    /// The most draft tokens that follow.
    drafts: usize,
}

/// The scheduler of one attention group.
struct Scheduler {
    config: Config,
    pool: PagePool,
    states: Option<SavedStates>,
    free_cross_pages: Vec<u32>,
    free_slots: Vec<Slot>,
    waiting: BTreeMap<SequenceId, Sequence>,
    running: BTreeMap<SequenceId, Running>,
    /// The runs of each step in flight, oldest first.
    in_flight: VecDeque<Vec<Run>>,
    /// The next step's batch. Between steps it holds only dropped slots and states to save.
    batch: Batch,
    /// Whether a long prompt gets the odd token when it next splits the budget.
    long_prompt_rounds_up: bool,
    isolation: Isolation,
    speculation: Option<Speculation>,
    totals: Stats,
    moves: Vec<(SequenceId, Move)>,
}

impl Scheduler {
    pub fn new(config: Config) -> Self {
        Self {
            pool: PagePool::new(config.pages),
            speculation: config.drafts.map(Speculation::new),
            states: config.saved_states.map(|saved| SavedStates::new(config.max_sequences, saved)),
            free_cross_pages: (0..config.cross_pages).rev().collect(),
            free_slots: (0..config.max_sequences).rev().map(Slot).collect(),
            config,
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            in_flight: VecDeque::new(),
            batch: Batch::default(),
            long_prompt_rounds_up: false,
            isolation: Isolation::default(),
            totals: Stats::default(),
            moves: Vec::new(),
        }
    }

    /// The sequence's prompt and `max_tokens` together must fit the pool.
    pub fn submit(&mut self, id: SequenceId, sequence: Sequence) {
        self.isolation.consider(id, sequence.strikes);
        self.waiting.insert(id, sequence);
    }

    /// Its pages are free at once: a step that reuses them runs after every step that still holds them.
    pub fn cancel(&mut self, id: SequenceId) {
        self.isolation.forget(id);
        self.waiting.remove(&id);
        self.vacate(id);
        self.moves.push((id, Move::Left));
    }

    /// This group's part of the next step, if it has something to run.
    fn plan_step(&mut self) -> Option<Step> {
        let mut chunks = self.plan_decodes();
        let decodes = chunks.len();
        let drafts = self.plan_drafts(&chunks);
        chunks.extend(self.plan_prompts(self.config.max_step_tokens - decodes - drafts));
        if chunks.is_empty() {
            return None;
        }
        self.totals.steps += 1;
        self.ask_for_drafts(&chunks);
        self.batch.run_slots.reserve(chunks.len());
        self.batch.run_counts.reserve(chunks.len());
        let runs: Vec<_> = chunks.iter().filter_map(|chunk| self.start_run(chunk)).collect();
        let graph_size = self.graph_size(&runs);
        self.in_flight.push_back(runs);
        let batches = vec![mem::take(&mut self.batch)];
        self.save_states(&chunks[decodes..]);
        Some(Step {
            number: self.totals.steps,
            batches,
            graph_size,
            drafts: self.totals.draft_length as u32,
            ..Step::default()
        })
    }

    /// This group's part of a step in which it runs nothing.
    fn sit_out(&mut self) -> Batch {
        self.totals.steps += 1;
        self.in_flight.push_back(Vec::new());
        mem::take(&mut self.batch)
    }

    /// The number of the oldest step whose result has not come back.
    pub fn awaited_step(&self) -> Option<u64> {
        (!self.in_flight.is_empty()).then(|| self.totals.steps + 1 - self.in_flight.len() as u64)
    }

    /// Those since the last call, in order.
    pub fn take_moves(&mut self) -> impl Iterator<Item = (SequenceId, Move)> {
        self.moves.drain(..)
    }

    pub fn stats(&self) -> Stats {
        let (running, waiting, pages_used) = (self.running.len(), self.waiting.len(), self.pool.owned());
        let saved_states = self.states.as_ref().map_or(0, SavedStates::len);
        Stats { running, waiting, pages_used, saved_states, ..self.totals }
    }

    fn start_run(&mut self, chunk: &Chunk) -> Option<Run> {
        let running = self.running.get_mut(&chunk.id)?;
        let (batch, slot) = (&mut self.batch, running.slot);
        for page in &running.pages[running.pages_sent..] {
            batch.granted_slots.push(slot.0);
            batch.granted_pages.push(page.0);
        }
        running.pages_sent = running.pages.len();
        if running.phase == Phase::Decode && self.config.is_pipelined() && self.speculation.is_none() {
            batch.accepted_slots.push(slot.0);
            batch.accepted_tokens.push(running.sequence.tokens[running.computed]);
        }
        batch.run_slots.push(slot.0);
        let drafts = running.start_drafts(batch);
        batch.run_counts.push((chunk.tokens + drafts) as u32);

        let samples = chunk.tokens == running.uncomputed();
        let positions = running.computed..running.computed + chunk.tokens;
        running.computed = positions.end;
        running.last_step = self.totals.steps;
        if samples {
            running.phase = Phase::Decode;
            running.samples_in_flight += 1;
        }
        running.publish(&mut self.pool);
        self.totals.computed_tokens += chunk.tokens as u64;
        Some(Run { id: chunk.id, slot, positions, samples, drafts })
    }

    fn graph_size(&self, runs: &[Run]) -> u32 {
        if !runs.iter().all(|run| run.samples && run.positions.len() == 1) {
            return 0;
        }
        let rows: usize = runs.iter().map(|run| 1 + run.drafts).sum();
        self.config.graph_sizes.iter().copied().find(|&size| size as usize >= rows).unwrap_or(0)
    }

    /// Takes a running sequence's slot and pages back.
    fn vacate(&mut self, id: SequenceId) -> Option<Sequence> {
        let running = self.running.remove(&id)?;
        self.pool.release(&running.pages, &running.sequence.keys()[..running.pages_published]);
        self.free_slots.push(running.slot);
        self.free_cross_pages.extend(running.cross_pages);
        self.batch.dropped_slots.push(running.slot.0);
        Some(running.sequence)
    }
}
