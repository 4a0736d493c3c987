//! Which sequences decode in a step, and who gives way when pages run out.

use flotilla_proto::internal::PAGE_TOKENS;

use super::{Chunk, Move, Phase, Scheduler, SequenceId};

struct Candidate {
    id: SequenceId,
    last_step: u64,
    needs_page: bool,
}

impl Scheduler {
    pub(super) fn plan_decodes(&mut self) -> Vec<Chunk> {
        let mut decoding = 0_usize;
        let mut ready = Vec::with_capacity(self.running.len());
        for (&id, running) in &self.running {
            if running.phase == Phase::Decode && !running.is_finishing() && self.isolation.may_run(id) {
                decoding += 1;
                if (running.samples_in_flight == 0 || !self.config.is_pipelined()) && !running.awaits_mask() {
                    let needs_page = running.computed + running.drafts.in_flight >= running.pages.len() * PAGE_TOKENS;
                    ready.push(Candidate { id, last_step: running.last_step, needs_page });
                }
            }
        }

        // Victims come from the end of the order, so none has been kept by the time that it is preempted.
        let mut first_victim = None;
        ready.retain(|candidate| {
            first_victim.is_none_or(|victim| candidate.id < victim)
                && (!candidate.needs_page || self.grow(candidate.id, &mut first_victim))
        });

        let limit = self.decode_limit(decoding, ready.len());
        if ready.len() > limit {
            ready.select_nth_unstable_by_key(limit, |candidate| (candidate.last_step, candidate.id));
            ready.truncate(limit);
        }
        ready.iter().map(|candidate| Chunk { id: candidate.id, tokens: 1 }).collect()
    }

    /// In a pipeline the largest batch sets the pace of every stage, so the batches in flight are kept even.
    fn decode_limit(&self, decoding: usize, ready: usize) -> usize {
        if !self.config.is_pipelined() {
            return self.config.max_step_tokens;
        }
        let batches = self.config.steps_in_flight();
        let unsent_batches = batches - self.in_flight.len();
        decoding.div_ceil(batches).min(ready.div_ceil(unsent_batches)).min(self.config.max_step_tokens)
    }

    /// Gives a sequence one more page, preempting newer ones as needed; if that fails, it sits this step out.
    /// The oldest sequence is never preempted, so every request ends.
    fn grow(&mut self, id: SequenceId, first_victim: &mut Option<SequenceId>) -> bool {
        loop {
            if let Some(running) = self.running.get_mut(&id)
                && let Some(page) = self.pool.allocate()
            {
                running.pages.push(page);
                return true;
            }
            match self.running.last_key_value() {
                // One that is finishing is about to give its pages back anyway.
                Some((&newest, running)) if newest > id && !running.is_finishing() => {
                    self.preempt(newest);
                    *first_victim = Some(newest);
                }
                _ => return false,
            }
        }
    }

    /// Its full pages stay in the prefix cache for as long as they can, and the rest is recomputed.
    fn preempt(&mut self, id: SequenceId) {
        if let Some(sequence) = self.vacate(id) {
            self.waiting.insert(id, sequence);
            self.totals.preemptions += 1;
            self.moves.push((id, Move::Preempted));
        }
    }
}
