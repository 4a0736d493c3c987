//! Runs a draft model's passes, one for each draft token. Only this thread stands between them.

use std::ops::Range;

use flotilla_kernels::{Batch, Drafting, Output, Sampled, Sheets, Slot, Span};
use flotilla_models::Checkpoint;
use flotilla_proto::internal::Verdict;

use super::speculation::Verified;
use super::{Assignment, Rank};
use crate::error::Result;
use crate::layers::{Draft, Pool, PoolSizes, States};
use crate::loader::Loader;
use crate::sequences::Sequences;

/// Its graphs and pools belong to an epoch.
pub struct Drafter<B: Sheets> {
    graphs: Vec<Graphs<B>>,
    pools: Vec<Pool<B>>,
    pub model: Draft<B>,
    /// The target's token for each row of its head; none where the rows are the tokens.
    head_tokens: Vec<u32>,
    has_rope_axes: bool,
}

struct Graphs<B: Sheets> {
    size: usize,
    first_pass: B::Graph,
    later_pass: B::Graph,
    head: B::Graph,
}

/// A sequence that is still being drafted for.
struct Chain {
    /// Among the step's.
    verdict: usize,
    /// Of its last row, in the sequence and in the last pass.
    position: usize,
    row: usize,
}

impl<B: Sheets> Drafter<B> {
    /// None except in the last stage of a model with a draft.
    pub fn load(backend: &mut B, target_loader: &Loader<'_>, assignment: &Assignment) -> Result<Option<Self>> {
        let Assignment { architecture: target, shard, capacity, speculation, .. } = assignment;
        let described = target.draft.clone().zip(speculation.as_ref()).filter(|_| assignment.stage().samples());
        let Some((mut draft, settings)) = described else { return Ok(None) };
        let (loader, head_tokens) = if assignment.dummy_weights {
            let rows = draft.token_offsets.as_ref().map_or(0, |_| draft.model.vocabulary as u32);
            (Loader::dummy(draft.model.quantisation.as_ref(), shard.rank), (0..rows).collect())
        } else {
            Loader::open_draft(&Checkpoint::open(&settings.source.0, &settings.source.1)?, &mut draft, shard.rank)?
        };
        let model = Draft::load(backend, [&loader, target_loader], &draft, (target, shard), capacity.context)?;
        let has_rope_axes = !draft.model.rope.axes().is_empty();
        Ok(Some(Self { graphs: Vec::new(), pools: Vec::new(), model, head_tokens, has_rope_axes }))
    }

    pub fn make_pools(&mut self, backend: &mut B, sizes: PoolSizes) -> Result<()> {
        self.pools.clear();
        self.model.rope.cover(backend, sizes.pages * flotilla_kernels::PAGE_TOKENS)?;
        self.pools = self.model.pools(backend, sizes)?;
        Ok(())
    }

    pub fn drop_graphs(&mut self) {
        self.graphs.clear();
    }

    pub fn drop_pools(&mut self) {
        self.pools.clear();
    }
}

impl<B: Sheets> Rank<B> {
    /// Gives each verdict up to `length` drafts. `runs` counts the sequences of each attention group.
    pub(super) fn draft(
        &mut self,
        sequences: &Sequences,
        verified: &Verified,
        (runs, length): (&[usize], usize),
        verdicts: &mut [Verdict],
    ) -> Result<()> {
        if verified.rows.is_empty() {
            return Ok(());
        }
        // The first pass has the target's rows, each with the token that follows it, so that the draft's pages hold
        // all that the target's do. It runs even where nothing is drafted. Rows of rejected tokens are never read.
        let following = |(slot, positions): &(Slot, Range<usize>)| -> Vec<u32> {
            let known = sequences.view(*slot).tokens();
            positions.clone().map(|position| known.get(position + 1).copied().unwrap_or(0)).collect()
        };
        let tokens: Vec<_> = verified.runs.iter().map(following).collect();
        let mut verdict_of_slot = vec![None; self.assignment.capacity.sequences];
        verdicts.iter().enumerate().for_each(|(index, verdict)| verdict_of_slot[verdict.slot as usize] = Some(index));
        let has_rope_axes = self.drafter.as_ref().is_some_and(|drafter| drafter.has_rope_axes);
        let (mut spans, mut chains, mut first_row) = (Vec::new(), Vec::new(), 0);
        for ((slot, positions), tokens) in verified.runs.iter().zip(&tokens) {
            spans.extend(sequences.view(*slot).span(tokens, positions.clone(), has_rope_axes));
            if let Some(verdict) = verdict_of_slot[slot.0 as usize].filter(|_| length > 0) {
                let position = sequences.view(*slot).tokens().len() - 2;
                chains.push(Chain { verdict, position, row: first_row + position - positions.start });
            }
            first_row += tokens.len();
        }
        let graph_size = verified.graph.or(spans.is_empty().then_some(1));
        let drafting = Drafting { short_spans: true, sources: Vec::new() };
        let outputs = self.draft_outputs(sequences, &chains, verdicts);
        let batch = Batch { spans, outputs, graph_size, drafting, ..Batch::default() };
        let samples = self.run_pass(&batch, States::Target, &verified.rows, verified.graph)?;
        self.extend(&chains, samples, verdicts);

        for _ in 1..length {
            let last: Vec<_> =
                chains.iter().map(|it| verdicts[it.verdict].drafts.last().copied().unwrap_or(0)).collect();
            let (mut spans, mut sources, mut onward) = (Vec::<Span<'_>>::new(), Vec::new(), Vec::new());
            for (Chain { verdict, position, row }, token) in chains.into_iter().zip(last.chunks(1)) {
                let sequence = sequences.view(Slot(verdicts[verdict].slot));
                if let Some(span) = sequence.span(token, position + 1..position + 2, has_rope_axes) {
                    onward.push(Chain { verdict, position: position + 1, row: spans.len() });
                    spans.push(span);
                    sources.push(row);
                }
            }
            chains = onward;
            // Attention groups cannot know how many of each other's sequences go on, so they allow for all.
            let (mut rows, is_alone): (Vec<_>, _) = (runs.iter().map(|&runs| runs.max(1)).collect(), runs.len() == 1);
            if is_alone && spans.is_empty() {
                break;
            } else if is_alone {
                rows[0] = spans.len();
            }
            let graph = sequences.drafts.graph_for(rows.iter().copied().max().unwrap_or(1));
            graph.inspect(|&size| rows.fill(size));
            let graph_size = graph.or((!is_alone).then(|| rows[self.assignment.shard.rank.attention_group()]));
            let (outputs, drafting) =
                (self.draft_outputs(sequences, &chains, verdicts), Drafting { short_spans: false, sources });
            let batch = Batch { spans, outputs, graph_size, drafting, ..Batch::default() };
            let samples = self.run_pass(&batch, States::Own, &rows, graph)?;
            self.extend(&chains, samples, verdicts);
        }
        Ok(())
    }

    fn draft_outputs(&self, sequences: &Sequences, chains: &[Chain], verdicts: &[Verdict]) -> Vec<Output<'static>> {
        let own_rows = self.drafter.as_ref().map(|drafter| drafter.head_tokens.len()).filter(|&rows| rows > 0);
        let logprobs = tracing::enabled!(tracing::Level::TRACE).then_some(2);
        let output = |chain: &Chain| {
            let choice = sequences.view(Slot(verdicts[chain.verdict].slot)).draft_choice(chain.position + 2, own_rows);
            Output { row: chain.row, choice, slot: None, logprobs, tentative: None }
        };
        chains.iter().map(output).collect()
    }

    fn extend(&self, chains: &[Chain], samples: Vec<Sampled>, verdicts: &mut [Verdict]) {
        let head_tokens = self.drafter.as_ref().map_or(&[][..], |drafter| &drafter.head_tokens);
        for (chain, Sampled { token, top, .. }) in chains.iter().zip(samples) {
            let (verdict, token) = (&mut verdicts[chain.verdict], *head_tokens.get(token as usize).unwrap_or(&token));
            if let ([(_, best), (_, second)], 0) = (top.as_slice(), self.assignment.shard.rank.tensor().rank()) {
                let (position, depth) = (chain.position + 2, verdict.drafts.len());
                tracing::trace!(slot = verdict.slot, position, depth, token, margin = best - second, "drafted");
            }
            verdict.drafts.push(token);
        }
    }

    fn run_pass(
        &mut self,
        batch: &Batch<'_>,
        from: States,
        rows: &[usize],
        graph: Option<usize>,
    ) -> Result<Vec<Sampled>> {
        self.enqueue(0, Vec::new(), batch, |rank| {
            let Self { drafter: Some(drafter), backend, decoder, groups, .. } = rank else { return Ok(()) };
            let graphs = drafter.graphs.iter().find(|graphs| Some(graphs.size) == graph);
            match (graphs, from) {
                (Some(graphs), States::Target) => backend.replay(&graphs.first_pass),
                (Some(graphs), States::Own) => backend.replay(&graphs.later_pass),
                (None, _) => drafter.model.forward(backend, (decoder, from), groups, &mut drafter.pools, rows),
            }?;
            let outputs = batch.outputs.len();
            match graphs {
                _ if outputs == 0 => return Ok(()),
                Some(graphs) => backend.replay(&graphs.head),
                None => drafter.model.project_logits(backend, decoder, groups, 0..batch.graph_size.unwrap_or(outputs)),
            }?;
            Ok(drafter.model.sample(backend, 0..outputs)?)
        })?;
        Ok(self.await_samples()?.1)
    }

    /// A prompt's first pass, to warm up with.
    pub(super) fn rehearse_draft(&mut self, spans: Vec<Span<'_>>, rows: &[usize]) -> Result<()> {
        if self.drafter.is_none() {
            return Ok(());
        }
        self.run_pass(&Batch { spans, ..Batch::default() }, States::Target, rows, None).map(drop)
    }

    pub(super) fn capture_draft(&mut self, size: usize, rows: &[usize]) -> Result<()> {
        if self.drafter.is_none() {
            return Ok(());
        }
        let mut graphs = Vec::new();
        for part in [Some(States::Target), Some(States::Own), None] {
            let drafting = Drafting { short_spans: part == Some(States::Target), sources: Vec::new() };
            self.rehearse(&Batch { graph_size: Some(size), drafting, ..Batch::default() }, |rank| {
                let Self { drafter: Some(drafter), backend, decoder, groups, .. } = rank else { return Ok(()) };
                let mut operations = |backend: &mut B| match part {
                    Some(from) => drafter.model.forward(backend, (decoder, from), groups, &mut drafter.pools, rows),
                    None => drafter.model.project_logits(backend, decoder, groups, 0..size),
                };
                operations(backend)?;
                graphs.push(backend.capture(operations)?);
                Ok(())
            })?;
        }
        if let (Some(drafter), Ok([first_pass, later_pass, head])) = (&mut self.drafter, <[_; 3]>::try_from(graphs)) {
            drafter.graphs.push(Graphs { size, first_pass, later_pass, head });
        }
        Ok(())
    }
}
