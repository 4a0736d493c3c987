//! The sequences of an epoch. Everything that a step says is checked here, before it can reach a device.

mod drafts;
mod lookup;
mod media;
mod plan;
mod pooling;
mod positions;
mod results;
mod sampling;

use std::sync::Arc;

use flotilla_kernels::{AdapterSlot, Capacity, Output, PAGE_TOKENS, PageId, Slot, StateId};
use flotilla_models::StageRank;
use flotilla_proto::internal::{self as wire, Admission};

use crate::error::{Error, Result, require};
use crate::guides::{Guide, Library};
use crate::layers::PoolSizes;
pub use drafts::DraftRules;
use drafts::Drafts;
use media::Illustrations;
pub use media::{MediaRules, Read, Target};
pub use plan::Plan;
pub use pooling::{Pooled, Sums};
pub use results::{Purpose, step_done};
use sampling::Sampler;

const _: () = assert!(PAGE_TOKENS == wire::PAGE_TOKENS && wire::MAX_TOP_LOGPROBS <= Output::MAX_TOP_LOGPROBS);
const _: () = assert!(wire::MAX_LOGIT_BIASES + wire::MAX_STOP_TOKENS <= Output::MAX_ADJUSTMENTS);

/// Where this rank lies in the pipeline, which decides what it does with tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// It samples, and reads its samples where they lie.
    Only,
    Last,
    Earlier,
}

impl Stage {
    pub fn samples(self) -> bool {
        self != Self::Earlier
    }
}

struct Sequence {
    /// Those that the host knows.
    tokens: Vec<u32>,
    prompt_length: usize,
    /// Also counts the tokens that have been sampled but not reported back.
    length: usize,
    computed: usize,
    pages: Vec<PageId>,
    sampler: Sampler,
    guide: Option<Arc<Guide>>,
    illustrations: Option<Box<Illustrations>>,
    adapter: Option<AdapterSlot>,
    drafts: Drafts,
    /// Known on every stage, unlike its guide.
    has_grammar: bool,
    last_step: u64,
}

pub struct Sequences {
    pub grammars: Library,
    pub drafts: DraftRules,
    pub media: MediaRules,
    pub adapter_slots: usize,
    slots: Vec<Option<Sequence>>,
    capacity: Capacity,
    vocabulary: usize,
    pools: PoolSizes,
    stage: Stage,
    rank: StageRank,
    steps: u64,
}

fn check_tokens<'a>(tokens: impl IntoIterator<Item = &'a u32>, vocabulary: usize) -> Result<()> {
    for &token in tokens {
        require!((token as usize) < vocabulary, "token {token} is outside the vocabulary of {vocabulary}");
    }
    Ok(())
}

fn pairs<'a>(name: &str, slots: &'a [u32], values: &'a [u32]) -> Result<impl Iterator<Item = (u32, u32)> + use<'a>> {
    require!(slots.len() == values.len(), "{} slots go with {} {name}", slots.len(), values.len());
    Ok(slots.iter().copied().zip(values.iter().copied()))
}

impl Sequences {
    pub fn new(capacity: Capacity, vocabulary: usize, pools: PoolSizes, stage: Stage, rank: StageRank) -> Self {
        let slots = (0..capacity.sequences).map(|_| None).collect();
        let capacity = Capacity { context: capacity.context.min(pools.pages * PAGE_TOKENS), ..capacity };
        Self {
            grammars: Library::default(),
            drafts: DraftRules::default(),
            media: MediaRules::default(),
            adapter_slots: 0,
            slots,
            capacity,
            vocabulary,
            pools,
            stage,
            rank,
            steps: 0,
        }
    }

    /// Applies a step's changes, and takes its runs as done. After an error the table is of no further use.
    pub fn advance(&mut self, mut step: wire::Step) -> Result<Plan<'_>> {
        self.steps += 1;
        require!(step.number == self.steps, "step {} came where step {} was due", step.number, self.steps);
        let mut rows = self.rows(&step)?;
        let mut batch = step.batches.swap_remove(self.rank.attention_group());

        for &slot in &batch.dropped_slots {
            self.sequence(slot)?;
            self.slots[slot as usize] = None;
        }
        let admitted: Vec<u32> = batch.admitted.iter().map(|admission| admission.slot).collect();
        batch.admitted.drain(..).try_for_each(|admission| self.admit(admission))?;
        for (slot, page) in pairs("granted pages", &batch.granted_slots, &batch.granted_pages)? {
            let page = self.page(page)?;
            self.sequence(slot)?.pages.push(page);
        }
        check_tokens(&batch.accepted_tokens, self.vocabulary)?;
        for (slot, token) in pairs("accepted tokens", &batch.accepted_slots, &batch.accepted_tokens)? {
            let sequence = self.sequence(slot)?;
            require!(sequence.tokens.len() + 1 == sequence.length, "slot {slot} has no sample to accept");
            sequence.tokens.push(token);
        }
        if self.drafts.longest > 0 {
            self.append_drafts(&mut batch, &mut rows, &mut step.graph_size)?;
        }
        for (slot, count) in pairs("run counts", &batch.run_slots, &batch.run_counts)? {
            self.run(slot, count as usize)?;
        }

        let mut plan = self.plan(&batch.run_slots, &batch.run_counts);
        plan.graph = (step.graph_size > 0).then_some(step.graph_size as usize);
        // A group without a sequence still serves its experts to the others.
        plan.batch.graph_size = plan.graph.or(batch.run_slots.is_empty().then_some(1));
        plan.rows = rows;
        for copy in &batch.state_copies {
            require!(copy.from != copy.to, "state {} is copied onto itself", copy.from);
            plan.state_copies.push((self.state(copy.from)?, self.state(copy.to)?));
        }
        for (slot, sequence) in self.occupants(&admitted) {
            if self.stage.samples() && sequence.sampler.penalties.is_some() {
                let (prompt, generated) = sequence.tokens.split_at(sequence.prompt_length);
                plan.histories.push((slot, prompt, generated));
            }
        }
        Ok(plan)
    }

    /// See [`Plan::rows`].
    fn rows(&self, step: &wire::Step) -> Result<Vec<usize>> {
        let (batches, groups) = (step.batches.len(), self.rank.layout().attention_groups());
        require!(batches == groups, "a step has {batches} batches for {groups} attention groups");
        if step.batches.iter().all(|batch| batch.run_counts.is_empty()) {
            return Ok(Vec::new());
        }
        let graph_size = step.graph_size as usize;
        let of_group = |batch: &wire::Batch| {
            let (rows, runs) = (batch.run_counts.iter().map(|&count| count as usize).sum(), batch.run_counts.len());
            require!(rows <= self.capacity.tokens, "a step of {rows} tokens exceeds {}", self.capacity.tokens);
            let fits_graph = graph_size == 0 || rows <= graph_size.min(runs * (1 + self.drafts.longest));
            require!(fits_graph, "{rows} tokens of {runs} sequences cannot use a graph of {graph_size}");
            Ok(graph_size.max(rows).max(1))
        };
        step.batches.iter().map(of_group).collect()
    }

    fn sequence(&mut self, slot: u32) -> Result<&mut Sequence> {
        let sequence = self.slots.get_mut(slot as usize).and_then(Option::as_mut);
        sequence.ok_or_else(|| Error::Command(format!("slot {slot} holds no sequence")))
    }

    fn occupants<'a>(&'a self, slots: &[u32]) -> impl Iterator<Item = (Slot, &'a Sequence)> {
        slots.iter().filter_map(|&slot| Some((Slot(slot), self.slots[slot as usize].as_ref()?)))
    }

    fn page(&self, page: u32) -> Result<PageId> {
        require!((page as usize) < self.pools.pages, "page {page} is outside the pool of {}", self.pools.pages);
        Ok(PageId(page))
    }

    fn state(&self, state: u32) -> Result<StateId> {
        require!((state as usize) < self.pools.states, "state {state} is outside the pool of {}", self.pools.states);
        Ok(StateId(state))
    }

    fn admit(&mut self, admission: Admission) -> Result<()> {
        let Admission {
            slot,
            prompt: mut tokens,
            generated,
            cached_tokens,
            pages,
            sampling,
            choice,
            media,
            cross_pages,
            adapter,
            ..
        } = admission;
        require!(self.slots.get(slot as usize).is_some_and(Option::is_none), "slot {slot} is not a free slot");
        if self.pools.states > 0 {
            self.state(slot)?;
        }
        let sampling = sampling.ok_or_else(|| Error::Command(format!("slot {slot} has no sampling options")))?;
        let prompt_length = tokens.len();
        tokens.extend(generated);
        let (length, computed) = (tokens.len(), cached_tokens as usize);
        require!(computed < length, "slot {slot} has {computed} of its {length} tokens cached, and none to compute");
        let context = self.capacity.context;
        require!(length <= context, "slot {slot} has {length} tokens, more than the context of {context}");
        check_tokens(&tokens, self.vocabulary.max(self.media.input_vocabulary))?;
        let illustrations = self.media.admit(&media, &cross_pages, computed..length)?;
        let pages = pages.into_iter().map(|page| self.page(page)).collect::<Result<_>>()?;
        let guide = (self.stage.samples() && sampling.grammar != 0)
            .then(|| self.grammars.guide(sampling.grammar, slot, &tokens[prompt_length..], &sampling.stop_tokens))
            .transpose()?;
        require!(adapter.is_none_or(|it| (it as usize) < self.adapter_slots), "there is no adapter slot {adapter:?}");
        let has_grammar = sampling.grammar != 0;
        let sampler = Sampler::new(sampling, choice, self.vocabulary)?;
        self.slots[slot as usize] = Some(Sequence {
            tokens,
            prompt_length,
            length,
            computed,
            pages,
            guide,
            illustrations,
            adapter: adapter.map(AdapterSlot),
            sampler,
            drafts: Drafts::default(),
            has_grammar,
            last_step: 0,
        });
        Ok(())
    }

    fn run(&mut self, slot: u32, count: usize) -> Result<()> {
        let (step, stage, context) = (self.steps, self.stage, self.capacity.context);
        let sequence = self.sequence(slot)?;
        require!(sequence.last_step != step, "slot {slot} runs twice in one step");
        let end = sequence.computed + count;
        let available = if stage == Stage::Only { sequence.length } else { sequence.tokens.len() };
        require!(count > 0 && end <= available, "slot {slot} runs {count} tokens up to {end}, but has {available}");
        require!(end <= context, "slot {slot} runs to token {end}, past the context of {context}");
        let pages = sequence.pages.len();
        require!(end <= pages * PAGE_TOKENS, "slot {slot} runs to token {end} with only {pages} pages");
        sequence.last_step = step;
        sequence.computed = end;
        sequence.length = sequence.length.max(end + 1);
        Ok(())
    }
}
