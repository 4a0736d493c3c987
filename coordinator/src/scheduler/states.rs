//! Where a hybrid model's prompts save and restore recurrent state.
//!
//! A state can be saved only where a chunk ends. Ending one early costs its prompt a step, so that is done only where
//! another prompt is known or expected to go on.

use flotilla_proto::internal::{PAGE_TOKENS, StateCopy};

use super::{Chunk, Phase, Running, Scheduler, Sequence};
use crate::cache::{Occasion, PageKey};

/// A chunk that the budget cuts short saves its state if it is at least this long. That costs only the copy.
const TOKENS_WORTH_A_COPY: usize = 128;

/// The saves that a prompt has yet to make.
#[derive(Default)]
pub struct Stops {
    /// After how many pages, ascending.
    ahead: Vec<(usize, Occasion)>,
    /// The state of the conversation's previous turn.
    previous_turn: Option<PageKey>,
}

impl Running {
    /// The most tokens that its next chunk may have.
    pub fn runnable(&self) -> usize {
        self.stops.ahead.first().map_or_else(|| self.uncomputed(), |(pages, _)| pages * PAGE_TOKENS - self.computed)
    }

    /// The pages after which it will save its state, with their positions.
    pub fn upcoming_states(&self) -> impl Iterator<Item = (usize, PageKey)> {
        self.stops.ahead.iter().map(|&(pages, _)| (pages - 1, self.sequence.keys()[pages - 1]))
    }
}

impl Scheduler {
    /// How many leading pages of a sequence are in the cache, and how many of those it can skip.
    pub(super) fn cached_pages(&self, sequence: &Sequence) -> (usize, usize) {
        let keys = sequence.reusable_keys();
        let known = keys.iter().take_while(|key| self.pool.contains(key)).count();
        (known, self.skippable(&keys[..known]))
    }

    /// Of pages that are in the cache.
    pub(super) fn skippable(&self, keys: &[PageKey]) -> usize {
        self.states.as_ref().map_or(keys.len(), |states| states.deepest(keys))
    }

    /// Gives a sequence that has just been admitted its state and its stops. `known` of its pages were in the cache.
    pub(super) fn restore_state(&mut self, running: &mut Running, known: usize) {
        let Some(states) = self.states.as_mut().filter(|states| states.can_save()) else { return };
        let (sequence, skipped) = (&running.sequence, running.computed / PAGE_TOKENS);
        if let Some(key) = sequence.keys()[..skipped].last()
            && let Some((from, occasion)) = states.restore(key)
        {
            self.batch.state_copies.push(StateCopy { from, to: running.slot.0 });
            running.stops.previous_turn = (occasion == Occasion::Turn).then_some(*key);
        }
        let last = sequence.keys().len().min(sequence.scored_prompt_len() / PAGE_TOKENS);
        let expected = match sequence.conversation_tokens {
            0 if sequence.has_siblings => (last, Occasion::Branch),
            tokens => (last.min(tokens / PAGE_TOKENS), Occasion::Turn),
        };
        // What a conversation shares with its last turn's answer, no other prompt will.
        let continues = running.stops.previous_turn.is_some() && expected.0 > skipped;
        let branch = (!continues).then_some((known, Occasion::Branch));
        let stops = &mut running.stops.ahead;
        stops.extend(branch.into_iter().chain([expected]).filter(|&(pages, _)| pages > skipped));
        stops.sort_by_key(|&(pages, _)| pages);
        stops.dedup_by_key(|&mut (pages, _)| pages);
    }

    /// Ends a chunk that the budget cuts short on a page.
    pub(super) fn align(&self, chunk: &mut Chunk) {
        let running = &self.running[&chunk.id];
        let saves = self.states.as_ref().is_some_and(|states| states.can_save());
        if saves && (TOKENS_WORTH_A_COPY + PAGE_TOKENS..running.runnable()).contains(&chunk.tokens) {
            chunk.tokens -= (running.computed + chunk.tokens) % PAGE_TOKENS;
        }
    }

    /// For the chunks of the step that has just been planned. The copies open the next one.
    pub(super) fn save_states(&mut self, chunks: &[Chunk]) {
        let Some(states) = &mut self.states else { return };
        for chunk in chunks {
            let Some(running) = self.running.get_mut(&chunk.id).filter(|it| it.phase == Phase::Prefill) else {
                continue;
            };
            let (pages, stops) = (running.computed / PAGE_TOKENS, &mut running.stops);
            let occasion = match stops.ahead.first() {
                _ if running.computed % PAGE_TOKENS > 0 => continue,
                Some(&(stop, _)) if stop == pages => stops.ahead.remove(0).1,
                _ if chunk.tokens >= TOKENS_WORTH_A_COPY => Occasion::Spare,
                _ => continue,
            };
            if let Some(previous) = stops.previous_turn.filter(|_| occasion == Occasion::Turn) {
                states.supersede(&previous);
            }
            let to = running.sequence.keys().get(pages - 1).and_then(|&key| states.save(key, occasion));
            self.batch.state_copies.extend(to.map(|to| StateCopy { from: running.slot.0, to }));
        }
    }
}
