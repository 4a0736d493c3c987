//! A step with speculation. The last stage runs it to its end: it verifies the drafts that it has, and makes the next.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::time::{Duration, Instant};

use flotilla_kernels::{Batch, MAX_DRAFTS, Sampled, Sheets, Slot};
use flotilla_models::{Architecture, Checkpoint};
use flotilla_proto::internal::{self as wire, Load, Step, StepDone, Verdict};

use super::Rank;
use crate::error::{Result, require};
use crate::guides::{Guide, Outlook};
use crate::sequences::{Purpose, Sequences, step_done};
use crate::stash::Stash;

const _: () = assert!(MAX_DRAFTS == wire::MAX_DRAFTS);

/// A load's, checked.
#[derive(Clone)]
pub struct Settings {
    pub longest: usize,
    /// For n-gram lookup.
    pub matches: RangeInclusive<usize>,
    pub uses_graphs: bool,
    /// The name and the commit of the checkpoint that holds the draft.
    pub source: (String, String),
}

/// What the target's part of a step leaves for the rest of it.
pub struct Verified {
    /// In the order of their rows.
    pub runs: Vec<(Slot, Range<usize>)>,
    pub rows: Vec<usize>,
    pub graph: Option<usize>,
    pub purposes: Vec<(Slot, Purpose)>,
    pub samples: Vec<Sampled>,
}

/// The masks of a step's guided sequences, each with its first output.
pub type Outlooks = Vec<(usize, Arc<Outlook>)>;

impl Settings {
    /// Also gives the model its draft.
    pub fn read(load: &Load, model: Architecture) -> Result<(Option<Self>, Architecture)> {
        let Some(asked) = &load.speculation else { return Ok((None, model)) };
        let (longest, matches) = (asked.tokens as usize, asked.shortest_match as usize..=asked.longest_match as usize);
        require!((1..=MAX_DRAFTS).contains(&longest) && *matches.start() > 0, "{asked:?} cannot be followed");
        let (own, other) = ((&load.model, &load.commit), (&asked.draft, &asked.draft_commit));
        let (model, (name, commit)) = match asked.drafter() {
            wire::Drafter::Ngram => (model, own),
            wire::Drafter::Mtp => (model.predicting()?, own),
            wire::Drafter::Checkpoint => (Checkpoint::open(other.0, other.1)?.drafting_for(model)?, other),
        };
        let source = (name.clone(), commit.clone());
        Ok((Some(Self { longest, matches, uses_graphs: asked.uses_graphs, source }), model))
    }
}

impl<B: Sheets> Rank<B> {
    pub(super) fn speculate(&mut self, sequences: &mut Sequences, step: Step, stash: &Stash) -> Result<()> {
        let (began, number, length) = (Instant::now(), step.number, step.drafts as usize);
        require!(length <= sequences.drafts.longest, "a step asks for {length} draft tokens");
        let runs_of_groups: Vec<_> = step.batches.iter().map(|batch| batch.run_slots.len()).collect();

        let plan = sequences.advance(step)?;
        let runs =
            plan.batch.spans.iter().map(|span| (Slot(span.state.0), span.position..span.position + span.tokens()));
        let (runs, rows, graph) = (runs.collect(), plan.rows.clone(), plan.graph);
        self.queue(number, plan, stash)?;
        let (finished, samples) = self.await_samples()?;
        let verified = Verified { runs, rows, graph, purposes: finished.purposes, samples };
        let outlooks = std::mem::take(&mut self.outlooks);

        let patience = (began.elapsed() / 2).max(Duration::from_millis(1));
        let (mut done, guides) = judge(sequences, number, &verified, &outlooks);
        for (verdict, guide) in done.verdicts.iter().zip(guides) {
            guide.inspect(|guide| guide.absorb_all(number, &verdict.tokens, patience));
            if verdict.verified > 0 && sequences.view(Slot(verdict.slot)).has_penalties() {
                self.backend.add_counts(Slot(verdict.slot), &verdict.tokens)?;
            }
            sequences.settle(verdict)?;
        }

        if self.drafter.is_some() {
            self.draft(sequences, &verified, (&runs_of_groups, length), &mut done.verdicts)?;
        } else if let Some(settings) = self.assignment.speculation.as_ref().filter(|_| length > 0) {
            for verdict in &mut done.verdicts {
                verdict.drafts = sequences.look_up(verdict.slot, &settings.matches, length)?;
            }
        }
        done.verdicts.iter().try_for_each(|verdict| sequences.keep_drafts(verdict))?;
        let micros = began.elapsed().as_micros().try_into().unwrap_or(u32::MAX);
        self.unreported.push_back(StepDone { row_sums: finished.row_sums, micros, ..done });
        Ok(())
    }

    /// Starts on the masks of the step that is being queued. Its tokens are all known, so they wait for no other step.
    pub(super) fn look_ahead(&mut self, batch: &Batch<'_>, guided: Vec<(usize, Arc<Guide>)>) {
        let start = |(first, guide): (usize, Arc<Guide>)| {
            let own = batch.outputs[first..].iter().take_while(|output| output.slot == batch.outputs[first].slot);
            (first, Outlook::start(guide, own.last().and_then(|output| output.tentative).unwrap_or_default()))
        };
        self.outlooks = guided.into_iter().map(start).collect();
    }

    pub(super) fn allow_outlooks(&mut self, outputs: &Range<usize>) -> Result<()> {
        let words = self.assignment.capacity.vocabulary.div_ceil(32);
        for (first, outlook) in &self.outlooks {
            for (output, mask) in (*first..).zip(outlook.masks()).filter(|(output, _)| outputs.contains(output)) {
                self.backend.allow(output, &mask[..mask.len().min(words)])?;
            }
        }
        Ok(())
    }
}

/// The report without its next drafts, and the guide of each verdict's sequence.
fn judge<'a>(
    sequences: &Sequences,
    number: u64,
    Verified { purposes, samples, .. }: &Verified,
    outlooks: &'a Outlooks,
) -> (StepDone, Vec<Option<&'a Arc<Guide>>>) {
    let (mut kept, mut verdicts, mut guides, mut output) = (Vec::new(), Vec::new(), Vec::new(), 0);
    while let Some(&(slot, purpose)) = purposes.get(output) {
        if matches!(purpose, Purpose::PromptLogprobs) {
            kept.push(output);
            output += 1;
            continue;
        }
        let sequence = sequences.view(slot);
        let outlook = outlooks.binary_search_by_key(&output, |(first, _)| *first).ok().map(|at| &outlooks[at].1);
        let verified = sequence.drafts().len();
        // A sample that had no mask does not count, except the first, which tells why.
        let usable = outlook.map_or(verified + 1, |outlook| outlook.masks().len().max(1));
        let tokens = sequence.judge(&samples[output..output + usable]);
        kept.extend(output..output + tokens.len());
        verdicts.push(Verdict { slot: slot.0, tokens, verified: verified as u32, drafts: Vec::new() });
        guides.push(outlook.map(|outlook| &outlook.guide));
        output += verified + 1;
    }
    let (purposes, samples): (Vec<_>, _) = kept.into_iter().map(|at| (purposes[at], samples[at].clone())).unzip();
    let (slots, tokens) = verdicts.iter().map(|verdict| (verdict.slot, verdict.tokens[0])).unzip();
    (StepDone { slots, tokens, verdicts, ..step_done(number, &purposes, samples) }, guides)
}
