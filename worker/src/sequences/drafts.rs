//! Draft tokens in a sequence. They are appended to its tokens for one step, and a verdict then replaces them.

use std::ops::{Range, RangeInclusive};

use flotilla_kernels::{Choice, Filters, Input, PAGE_TOKENS, Sampled, Slot, Span};
use flotilla_proto::internal::{self as wire, Verdict};

use super::lookup::Lookup;
use super::{Sequence, Sequences, check_tokens};
use crate::error::{Result, require};

#[derive(Default)]
pub struct DraftRules {
    /// 0 without speculation.
    pub longest: usize,
    /// Ascending.
    pub graph_sizes: Vec<usize>,
}

#[derive(Default)]
pub struct Drafts {
    /// How many of the sequence's last tokens are drafts.
    pub running: usize,
    /// For its next run.
    ready: Vec<u32>,
    lookup: Lookup,
}

impl DraftRules {
    pub fn graph_for(&self, rows: usize) -> Option<usize> {
        self.graph_sizes.iter().copied().find(|&size| size >= rows)
    }
}

impl Sequences {
    /// Fills the runs that are longer than their sequences with drafts. A group that has a stage to itself shortens a
    /// run that lacks them, and chooses its graph again; among several, every rank must know the others' rows.
    pub(super) fn append_drafts(&mut self, batch: &mut wire::Batch, rows: &mut [usize], graph: &mut u32) -> Result<()> {
        batch.verdicts.iter().try_for_each(|verdict| self.take_verdict(verdict))?;
        let (longest, is_alone) = (self.drafts.longest, rows.len() == 1);
        for (&slot, count) in batch.run_slots.iter().zip(&mut batch.run_counts) {
            let sequence = self.sequence(slot)?;
            require!(sequence.tokens.len() == sequence.length, "slot {slot} runs before its verdict");
            let certain = sequence.length - sequence.computed;
            let room = (*count as usize).saturating_sub(certain);
            let decodes = certain == 1 && room <= longest;
            require!(decodes || (room == 0 && *graph == 0), "slot {slot} runs {count} tokens, but has {certain}");
            let mut drafts = std::mem::take(&mut sequence.drafts.ready);
            // A grammar may run out of time on only some ranks, whose tokens and drafts then differ.
            drafts.resize(if is_alone && !sequence.has_grammar { room.min(drafts.len()) } else { room }, 0);
            *count -= (room - drafts.len()) as u32;
            sequence.drafts.running = drafts.len();
            sequence.length += drafts.len();
            sequence.tokens.extend(drafts);
        }
        if let [rows] = rows {
            let tokens = batch.run_counts.iter().map(|&count| count as usize).sum();
            *graph = self.drafts.graph_for(tokens).filter(|_| *graph > 0).map_or(*graph, |size| size as u32);
            *rows = tokens.max(*graph as usize);
        }
        Ok(())
    }

    /// The stage that samples has made it, and taken it already.
    fn take_verdict(&mut self, verdict: &Verdict) -> Result<()> {
        if self.stage.samples() {
            return Ok(());
        }
        check_tokens(verdict.tokens.iter().chain(&verdict.drafts), self.vocabulary)?;
        self.settle(verdict)?;
        self.keep_drafts(verdict)
    }

    /// Takes back the drafts that were rejected. What they left in pages and states is overwritten by the next run.
    pub fn settle(&mut self, Verdict { slot, tokens, .. }: &Verdict) -> Result<()> {
        let sequence = self.sequence(*slot)?;
        let drafts = std::mem::take(&mut sequence.drafts.running);
        let fits = sequence.tokens.len() + 1 == sequence.length && (1..=drafts + 1).contains(&tokens.len());
        require!(fits, "slot {slot} has not sampled {} tokens", tokens.len());
        sequence.tokens.truncate(sequence.tokens.len() - drafts);
        sequence.tokens.extend(tokens);
        (sequence.length, sequence.computed) = (sequence.tokens.len(), sequence.tokens.len() - 1);
        Ok(())
    }

    pub fn keep_drafts(&mut self, verdict: &Verdict) -> Result<()> {
        self.sequence(verdict.slot).map(|sequence| sequence.drafts.ready.clone_from(&verdict.drafts))
    }

    pub fn look_up(&mut self, slot: u32, lengths: &RangeInclusive<usize>, count: usize) -> Result<Vec<u32>> {
        let vocabulary = self.vocabulary;
        let Sequence { tokens, drafts, .. } = self.sequence(slot)?;
        let found = drafts.lookup.draft(tokens, lengths, count);
        Ok(found.into_iter().take_while(|&token| (token as usize) < vocabulary).collect())
    }

    /// The sequence of a slot that has run in this step.
    pub fn view(&self, slot: Slot) -> View<'_> {
        let sequence = self.slots[slot.0 as usize].as_ref().expect("a run's slot is taken");
        View { sequence, context: self.capacity.context }
    }
}

#[derive(Clone, Copy)]
pub struct View<'a> {
    sequence: &'a Sequence,
    context: usize,
}

impl<'a> View<'a> {
    pub fn tokens(self) -> &'a [u32] {
        &self.sequence.tokens
    }

    /// Those that the current step verifies.
    pub fn drafts(self) -> &'a [u32] {
        &self.tokens()[self.tokens().len() - self.sequence.drafts.running..]
    }

    pub fn has_penalties(self) -> bool {
        self.sequence.sampler.penalties.is_some()
    }

    /// The tokens that it yields: its samples up to the first that differs from its draft token.
    pub fn judge(self, samples: &[Sampled]) -> Vec<u32> {
        let agreed = samples.iter().zip(self.drafts()).take_while(|(sample, draft)| sample.token == **draft).count();
        samples.iter().take(agreed + 1).map(|sample| sample.token).collect()
    }

    /// For a draft's rows at these positions. None beyond the sequence's pages.
    pub fn span(self, tokens: &'a [u32], positions: Range<usize>, has_rope_axes: bool) -> Option<Span<'a>> {
        let pages = self.sequence.pages.get(..positions.end.div_ceil(PAGE_TOKENS))?;
        let mut span = Span::new(Input::Tokens(tokens), positions.start, pages);
        if let Some(illustrations) = self.sequence.illustrations.as_ref().filter(|_| has_rope_axes) {
            span.rope = illustrations.rope(positions.clone());
        }
        (positions.end <= self.context).then_some(span)
    }

    /// How a draft chooses the token at `position`. With the noise that the target will have there, it guesses that
    /// sample and not just the likeliest token. The noise goes by token, so a head of other rows cannot share it.
    pub fn draft_choice(self, position: usize, own_rows: Option<usize>) -> Choice<'static> {
        let (vocabulary_size, temperature, noise_key) = self.sequence.sampler.noise(position);
        Choice::Sample {
            vocabulary_size: own_rows.unwrap_or(vocabulary_size),
            biases: &[],
            banned: &[],
            penalties: None,
            temperature: if own_rows.is_some() { 0.0 } else { temperature },
            filters: Filters::NONE,
            noise_key,
        }
    }
}

#[cfg(test)]
mod tests {
    use flotilla_kernels::Capacity;
    use flotilla_models::StageRank;
    use flotilla_proto::internal::{Admission, Sampling, Step};

    use super::*;
    use crate::layers::PoolSizes;
    use crate::sequences::Stage;

    /// The rows and the graph of a step that has room for three drafts, on a rank that has found these.
    fn verifying_step(grammar: u64, drafts: &[u32]) -> (Vec<usize>, Option<usize>) {
        let capacity = Capacity { tokens: 16, sequences: 1, context: 16, vocabulary: 0 };
        let mut sequences = Sequences::new(capacity, 8, PoolSizes::LEAST, Stage::Earlier, StageRank::ALONE);
        sequences.drafts = DraftRules { longest: 3, graph_sizes: vec![1, 2, 4] };
        let step = |number, count, graph_size, batch| {
            let batch = wire::Batch { run_slots: vec![0], run_counts: vec![count], ..batch };
            Step { number, batches: vec![batch], graph_size, ..Step::default() }
        };

        let plain = Sampling { top_p: 1.0, repetition_penalty: 1.0, vocabulary_size: 8, ..Sampling::default() };
        let sampling = Some(Sampling { grammar, ..plain });
        let admitted = vec![Admission { prompt: vec![1, 2], pages: vec![0], sampling, ..Admission::default() }];
        sequences.advance(step(1, 2, 0, wire::Batch { admitted, ..wire::Batch::default() })).unwrap();

        let verdicts = vec![Verdict { slot: 0, tokens: vec![1], verified: 0, drafts: drafts.to_vec() }];
        let plan = sequences.advance(step(2, 4, 4, wire::Batch { verdicts, ..wire::Batch::default() })).unwrap();
        (plan.rows, plan.graph)
    }

    /// A rank whose grammar ran out of time has other tokens, and so looks up other drafts. Its collectives must still
    /// be as large as its peers'.
    #[test]
    fn a_run_that_lacks_drafts_is_shortened_unless_it_has_a_grammar() {
        for (drafts, shortened) in [(&[2, 1, 2][..], 4), (&[2], 2), (&[], 1)] {
            assert_eq!(verifying_step(0, drafts), (vec![shortened], Some(shortened)));
            assert_eq!(verifying_step(1, drafts), (vec![4], Some(4)));
        }
    }
}
