//! Turns a step's checked runs into the back end's spans and outputs.

use std::sync::Arc;

use flotilla_kernels::{Batch, Choice, Drafting, Input, Output, PAGE_TOKENS, Slot, Span, StateId};

use super::{Pooled, Purpose, Read, Sequences};
use crate::guides::Guide;

/// One step's work, in the back end's terms.
pub struct Plan<'a> {
    pub batch: Batch<'a>,
    /// The token rows of each attention group, padding included. Empty if no group has anything to run.
    pub rows: Vec<usize>,
    /// The size of the graph to replay.
    pub graph: Option<usize>,
    /// From and to, in order, before the batch runs.
    pub state_copies: Vec<(StateId, StateId)>,
    /// One for each output.
    pub purposes: Vec<(Slot, Purpose)>,
    /// The outputs that follow grammars.
    pub guided: Vec<(usize, Arc<Guide>)>,
    pub pooled: Vec<Pooled>,
    pub reads: Vec<Read<'a>>,
    /// The prompt and the generated tokens of each new sequence that has penalties.
    pub histories: Vec<(Slot, &'a [u32], &'a [u32])>,
}

impl Sequences {
    /// The runs have been checked and counted as computed.
    pub(super) fn plan(&self, slots: &[u32], counts: &[u32]) -> Plan<'_> {
        let (mut spans, mut chunks) = (Vec::with_capacity(slots.len()), Vec::new());
        let (mut outputs, mut purposes) = (Vec::with_capacity(slots.len()), Vec::with_capacity(slots.len()));
        let (mut guided, mut pooled, mut reads) = (Vec::new(), Vec::new(), Vec::new());
        let short_spans = self.drafts.longest > 0 && self.occupants(slots).any(|(_, it)| it.drafts.running > 0);
        let is_short = |count: u32| count as usize <= if short_spans { 1 + self.drafts.longest } else { 1 };
        let (mut short_row, mut chunk_row) = (0, counts.iter().filter(|&&count| is_short(count)).sum::<u32>() as usize);
        for ((slot, sequence), &count) in self.occupants(slots).zip(counts) {
            let (start, end) = (sequence.computed - count as usize, sequence.computed);
            let input = sequence.tokens.get(start..end).map_or(Input::LastChosen(slot), Input::Tokens);
            let span = Span::new(input, start, &sequence.pages[..end.div_ceil(PAGE_TOKENS)]);
            let mut span = Span { state: StateId(slot.0), adapter: sequence.adapter, ..span };
            let first_row = if is_short(count) { short_row } else { chunk_row };
            if let Some(illustrations) = &sequence.illustrations {
                illustrations.apply(&mut span, first_row, &mut reads);
            }
            if is_short(count) {
                spans.push(span);
                short_row += count as usize;
            } else {
                chunks.push(span);
                chunk_row += count as usize;
            }
            if !self.stage.samples() {
                continue;
            }

            let sampler = &sequence.sampler;
            let prompt = sequence.prompt_length;
            pooled.extend(Pooled::new(slot, sampler.pooling.rows(prompt), start..end, first_row, prompt));
            if let logprobs @ Some(_) = sampler.prompt_logprobs {
                let following = sequence.tokens[..sequence.prompt_length].iter().take(end + 1).skip(start + 1);
                for (row, &token) in (first_row..).zip(following) {
                    // A token that has no logit is scored as another, and the router reports no logprob for it.
                    let token = if (token as usize) < self.vocabulary { token } else { 0 };
                    outputs.push(Output { row, choice: Choice::Forced(token), slot: None, logprobs, tentative: None });
                    purposes.push((slot, Purpose::PromptLogprobs));
                }
            }
            if end >= sequence.tokens.len() {
                guided.extend(sequence.guide.clone().map(|guide| (outputs.len(), guide)));
                let certain = end - sequence.drafts.running;
                for position in certain..=end {
                    let (row, choice) = (first_row + position - start - 1, sampler.choice(position, position - prompt));
                    let tentative = (certain < end).then(|| &sequence.tokens[certain..position]);
                    outputs.push(Output { row, choice, slot: Some(slot), logprobs: sampler.logprobs, tentative });
                    purposes.push((slot, sampler.logprobs.map_or(Purpose::Token, |_| Purpose::TokenWithLogprobs)));
                }
            }
        }
        spans.append(&mut chunks);
        let drafting = Drafting { short_spans, sources: Vec::new() };
        let adapted = self.adapter_slots > 0 && spans.iter().any(|span| span.adapter.is_some());
        let batch = Batch { spans, outputs, drafting, adapted, ..Batch::default() };
        Plan {
            batch,
            rows: Vec::new(),
            graph: None,
            state_copies: Vec::new(),
            guided,
            pooled,
            reads,
            purposes,
            histories: Vec::new(),
        }
    }
}
