//! Room for draft tokens in steps and pages, and what became of them.
//!
//! Until a step has been reported, only the workers know how many of its drafts were right. `Running::computed` then
//! counts none of them, and pages and `max_tokens` allow for all.

use std::collections::VecDeque;

use flotilla_proto::internal::{Batch, Finish, Logprobs, PAGE_TOKENS, StepDone, Verdict};

use super::{Chunk, Output, Run, Running, Scheduler, Stats, payoff::Payoff, results::Mismatch};

#[derive(Clone, Copy, Debug)]
pub struct DraftConfig {
    pub longest: usize,
    pub is_fixed: bool,
    /// The most rows that a step samples from.
    pub rows: usize,
}

pub struct Speculation {
    config: DraftConfig,
    payoff: Payoff,
    /// The steps in flight that tell what a length costs: their number, the running sequences and that length.
    timed: VecDeque<(u64, usize, usize)>,
}

/// A running sequence's.
#[derive(Default)]
pub struct Drafts {
    /// The length that its last step was asked to draft.
    asked: usize,
    /// For the step that is being planned.
    planned: usize,
    /// Those that the steps in flight verify.
    pub in_flight: usize,
    /// In a pipeline, until its next step takes it to the first stage.
    verdict: Option<Verdict>,
}

impl Speculation {
    pub fn new(config: DraftConfig) -> Self {
        Self { config, payoff: Payoff::new(config.longest), timed: VecDeque::new() }
    }
}

impl Scheduler {
    /// Gives the decoding sequences their drafts, and returns how many those are together.
    pub(super) fn plan_drafts(&mut self, decodes: &[Chunk]) -> usize {
        let Some(Speculation { config, payoff, .. }) = &self.speculation else { return 0 };
        let sequences = self.running.len().max(1);
        // Prompts keep at least half of what the decodes leave.
        let room = config.rows.saturating_sub(sequences).min((self.config.max_step_tokens - decodes.len()) / 2);
        let affordable = config.longest.min(room / decodes.len().max(1));
        let length = if config.is_fixed { affordable } else { payoff.length(sequences, affordable) };
        self.totals.draft_length = length;
        let mut total = 0;
        for chunk in decodes {
            let Some(running) = self.running.get_mut(&chunk.id) else { continue };
            // Each draft token needs a mask of its own.
            let wanted = if running.slow_mask_after.is_some() { 0 } else { length.min(running.drafts.asked) };
            let certain = running.computed + running.drafts.in_flight + 1;
            let end = running.reserve(certain + wanted, || self.pool.allocate());
            running.drafts.planned = end.saturating_sub(certain);
            total += running.drafts.planned;
        }
        total
    }

    /// Once the step's prompts have their pages: reserves those in which its next drafts are made.
    pub(super) fn ask_for_drafts(&mut self, chunks: &[Chunk]) {
        let Some(speculation) = &mut self.speculation else { return };
        let (length, mut is_typical) = (self.totals.draft_length, true);
        for chunk in chunks {
            let Some(running) = self.running.get_mut(&chunk.id) else { continue };
            is_typical &= running.phase == super::Phase::Decode && running.drafts.asked == length;
            if chunk.tokens == running.uncomputed() {
                running.drafts.asked = length;
                let end = running.computed + chunk.tokens + running.drafts.in_flight + running.drafts.planned;
                running.reserve(end + length.saturating_sub(1), || self.pool.allocate());
            }
        }
        if is_typical {
            speculation.timed.push_back((self.totals.steps, self.running.len(), length));
        }
    }

    pub(super) fn note_payoff(&mut self, done: &StepDone) {
        if let Some(Speculation { payoff, timed, .. }) = &mut self.speculation
            && let Some((_, sequences, length)) = timed.pop_front_if(|(step, ..)| *step == done.number)
        {
            let accepted: Vec<_> = done.verdicts.iter().map(|it| it.tokens.len().saturating_sub(1)).collect();
            payoff.note(sequences, length, done.micros, &accepted);
        }
    }
}

impl Running {
    /// Takes pages for so many tokens, as far as some are free and it could ever need them. Returns how far that is.
    fn reserve(&mut self, tokens: usize, allocate: impl FnMut() -> Option<crate::cache::PageId>) -> usize {
        let tokens = tokens.min(self.sequence.tokens.len() + self.sequence.tokens_left() - 1);
        let missing = tokens.div_ceil(PAGE_TOKENS).saturating_sub(self.pages.len());
        self.pages.extend(std::iter::from_fn(allocate).take(missing));
        tokens.min(self.pages.len() * PAGE_TOKENS)
    }

    /// Adds its last verdict to a batch that it runs in, and returns the drafts that this step may verify.
    pub(super) fn start_drafts(&mut self, batch: &mut Batch) -> usize {
        batch.verdicts.extend(self.drafts.verdict.take());
        self.drafts.in_flight += self.drafts.planned;
        std::mem::take(&mut self.drafts.planned)
    }

    /// The outputs for the tokens that follow `first`, up to one that ends the sequence.
    pub(super) fn accept(
        &mut self,
        (run, verdict): (&Run, Verdict),
        first: &Output,
        logprobs: Vec<Logprobs>,
        (totals, is_pipelined): (&mut Stats, bool),
    ) -> Result<Vec<Output>, Mismatch> {
        let later = verdict.tokens.get(1..).filter(|later| verdict.slot == run.slot.0 && later.len() <= run.drafts);
        let later = later.ok_or(Mismatch::Token(run.slot.0))?;
        if self.sequence.sampling.logprobs.is_some() && logprobs.len() != later.len() {
            return Err(Mismatch::Logprobs(run.slot.0));
        }
        let (mut outputs, mut logprobs, mut finish) = (Vec::new(), logprobs.into_iter(), first.finish);
        for &token in later {
            if finish != Finish::Unspecified {
                break;
            }
            finish = self.sequence.push(token);
            let (prompt_logprobs, row_sum) = Default::default();
            outputs.push(Output {
                token: Some(token),
                logprobs: logprobs.next(),
                finish,
                prompt_logprobs,
                row_sum,
                ..*first
            });
        }
        self.computed += outputs.len();
        self.drafts.in_flight -= run.drafts;
        totals.generated_tokens += outputs.len() as u64;
        totals.drafts += u64::from(verdict.verified > 0);
        totals.draft_tokens += u64::from(verdict.verified);
        totals.accepted_tokens += later.len() as u64;
        totals.computed_tokens += u64::from(verdict.verified);
        self.drafts.verdict = is_pipelined.then_some(verdict);
        Ok(outputs)
    }
}
