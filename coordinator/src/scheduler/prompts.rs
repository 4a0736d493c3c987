//! How prompts share what the decodes leave of a step's token budget.

use flotilla_proto::internal::PAGE_TOKENS;

use super::{Chunk, Move, Phase, Running, Scheduler, Sequence, SequenceId};
use crate::cache::PageKey;

/// How far down the queue one step looks. It bounds the cost of planning.
const QUEUE_LOOKAHEAD: usize = 256;

struct Plan {
    budget: usize,
    chunks: Vec<Chunk>,
    /// The next page that each planned prompt will add to the cache, and those after which it will save its state,
    /// with their positions.
    upcoming_pages: Vec<(usize, PageKey)>,
}

impl Plan {
    /// Whether a sequence would only repeat work that is planned, as the other choices of one request would.
    fn would_repeat(&self, sequence: &Sequence) -> bool {
        let keys = sequence.reusable_keys();
        self.upcoming_pages.iter().any(|(position, key)| keys.get(*position) == Some(key))
    }
}

enum Turn {
    Taken,
    /// It will find more of its prompt in the cache if it waits a step.
    Deferred,
    NoRoom,
}

impl Scheduler {
    /// First come, first served, in chunks as big as the budget allows.
    pub(super) fn plan_prompts(&mut self, budget: usize) -> Vec<Chunk> {
        let line = self.line();
        let mut plan = Plan { budget, chunks: Vec::new(), upcoming_pages: Vec::new() };
        for (place, &id) in line.iter().enumerate() {
            // Nothing overtakes a prompt that waits for room, or it might wait for ever.
            if plan.budget == 0 || matches!(self.take_turn(id, &mut plan), Turn::NoRoom) {
                break;
            }
            if place == 0 && plan.chunks.first().is_some_and(|first| self.running[&first.id].runnable() > budget) {
                self.share_with_shorter(&line[1..], &mut plan);
            }
        }
        plan.chunks.retain(|chunk| chunk.tokens > 0);
        plan.chunks.iter_mut().for_each(|chunk| self.align(chunk));
        plan.chunks
    }

    /// The prompts that may run in this step: those under way, then the front of the queue.
    fn line(&self) -> Vec<SequenceId> {
        let may_run = |id: &SequenceId| self.isolation.may_run(*id);
        let started = self.running.iter().filter(|(_, running)| running.phase == Phase::Prefill).map(|(id, _)| *id);
        let mut line: Vec<_> = started.filter(may_run).collect();
        let ready = self.waiting.iter().filter(|(_, sequence)| !sequence.awaits_media()).map(|(id, _)| *id);
        if let Some(suspect) = self.isolation.turn() {
            line.extend(self.waiting.get(&suspect).filter(|sequence| !sequence.awaits_media()).map(|_| suspect));
        } else if let Some(first) = self.free_slots.last().and_then(|_| ready.clone().next()) {
            // New work must not take the room that a resume waits for.
            let queued = ready.take(QUEUE_LOOKAHEAD);
            line.extend(queued.take_while(|id| id.is_resume() == first.is_resume() && may_run(id)));
        }
        line
    }

    /// The plan holds one prompt, too long for this step. Shorter ones may have half of its budget, shortest first.
    fn share_with_shorter(&mut self, others: &[SequenceId], plan: &mut Plan) {
        let long = self.running[&plan.chunks[0].id].uncomputed();
        let mut shorter: Vec<_> =
            others.iter().map(|&id| (self.uncomputed(id), id)).filter(|&(tokens, _)| tokens < long).collect();
        shorter.sort_unstable();

        // Taking turns at the odd token lets both sides advance on a budget of one.
        self.long_prompt_rounds_up = !self.long_prompt_rounds_up;
        plan.budget = (plan.chunks[0].tokens + usize::from(!self.long_prompt_rounds_up)) / 2;
        plan.chunks[0].tokens -= plan.budget;
        for (_, id) in shorter {
            if plan.budget == 0 {
                break;
            }
            self.take_turn(id, plan);
        }
        plan.chunks[0].tokens += std::mem::take(&mut plan.budget);
    }

    /// For a waiting sequence this is an estimate, from a binary search of the cache.
    fn uncomputed(&self, id: SequenceId) -> usize {
        let Some(sequence) = self.waiting.get(&id) else { return self.running[&id].uncomputed() };
        let keys = sequence.reusable_keys();
        let known = keys.partition_point(|key| self.pool.contains(key));
        sequence.tokens.len() - self.skippable(&keys[..known]) * PAGE_TOKENS
    }

    fn take_turn(&mut self, id: SequenceId, plan: &mut Plan) -> Turn {
        if let Some(sequence) = self.waiting.get(&id) {
            if plan.would_repeat(sequence) {
                return Turn::Deferred;
            }
            let (known, skipped) = self.cached_pages(sequence);
            // An earlier prompt of this step may have evicted the pages that stood for a picture.
            if sequence.media.as_ref().is_some_and(|media| !media.is_ready_from(skipped * PAGE_TOKENS)) {
                return Turn::Deferred;
            }
            if self.admit(id, known, skipped).is_none() {
                return Turn::NoRoom;
            }
        }
        let running = &self.running[&id];
        let tokens = running.runnable().min(plan.budget);
        plan.budget -= tokens;
        plan.chunks.push(Chunk { id, tokens });
        if let Some(key) = running.sequence.keys().get(running.pages_published)
            && !self.pool.contains(key)
        {
            plan.upcoming_pages.push((running.pages_published, *key));
        }
        plan.upcoming_pages.extend(running.upcoming_states());
        Turn::Taken
    }

    /// A sequence gets the pages for its whole prompt at once, and only if each running one can still grow by a
    /// page. Admitting it on less would have it preempted again before it achieved anything.
    fn admit(&mut self, id: SequenceId, known: usize, skipped: usize) -> Option<()> {
        let slot = *self.free_slots.last()?;
        let sequence = self.waiting.get(&id)?;
        let page_count = sequence.tokens.len().div_ceil(PAGE_TOKENS);
        let cross_pages_left = self.free_cross_pages.len().checked_sub(sequence.cross_pages())?;
        let (pages, cached_pages) = self.pool.claim(&sequence.keys()[..skipped], page_count, self.running.len())?;
        self.free_slots.pop();
        let mut running = Running::new(self.waiting.remove(&id)?, slot, pages, cached_pages, self.totals.steps + 1);
        running.cross_pages = self.free_cross_pages.split_off(cross_pages_left);
        self.restore_state(&mut running, known);
        self.totals.cached_tokens += running.computed as u64;
        self.moves.push((id, Move::Admitted { cached_tokens: running.computed }));
        self.batch.admitted.push(running.admission());
        self.running.insert(id, running);
        Some(())
    }
}
