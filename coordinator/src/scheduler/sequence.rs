//! One choice of one request, while it waits and while it runs.

use flotilla_proto::internal::{Adapter, Admission, Finish, GenerateRequest, PAGE_TOKENS, Sampling};

use super::{drafts::Drafts, states::Stops};
use sha2::{Digest, Sha256};

use crate::{
    cache::{PageId, PageKey, PagePath, PagePool},
    media::{Attachments, MediaRules},
};

/// A lower id goes first: resumes before new work, and each by priority and then in the order of arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId {
    is_new_work: bool,
    priority: i64,
    arrival: u64,
}

impl SequenceId {
    pub fn new(arrival: u64, resumed: bool) -> Self {
        Self { is_new_work: !resumed, priority: 0, arrival }
    }

    pub fn with_priority(self, priority: i64) -> Self {
        Self { priority, ..self }
    }

    pub(super) fn is_resume(self) -> bool {
        !self.is_new_work
    }
}

/// The hash of a grammar's text.
pub type GrammarKey = [u8; 32];

#[derive(Debug)]
pub struct Grammar {
    pub key: GrammarKey,
    pub lark: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub u32);

/// What outlives a preemption.
#[derive(Debug)]
pub struct Sequence {
    /// The prompt, then every token that a worker has reported.
    pub(super) tokens: Vec<u32>,
    prompt_len: usize,
    max_tokens: usize,
    pub(super) sampling: Sampling,
    choice: u32,
    /// `None` without prefix caching.
    path: Option<PagePath>,
    /// Set by its first admission.
    pub(super) cached_tokens: Option<u32>,
    pub(super) prompt_logprobs_reported: usize,
    pub(super) strikes: u32,
    pub traceparent: String,
    /// Until the workers have learned it.
    pub grammar: Option<Grammar>,
    pub adapter: Option<Box<Adapter>>,
    /// Set once the workers have its adapter.
    pub adapter_slot: Option<u32>,
    pub(super) media: Option<Box<Attachments>>,
    /// Of its prompt, those before the generation prompt.
    pub(super) conversation_tokens: usize,
    /// Other choices have the same prompt.
    pub(super) has_siblings: bool,
}

impl Sequence {
    /// This hashes the prompt, so call it off the scheduler's thread. The prompt must not be empty.
    pub fn new(request: GenerateRequest, prefix_caching: bool, rules: MediaRules) -> Self {
        let media = Attachments::new(request.media, &request.cache_salt, rules.is_cross_attended());
        let adapted = request.adapter.iter().map(|adapter| (0, format!("adapter {}", adapter.digest).into_bytes()));
        let marks: Vec<_> = adapted.chain(media.iter().flat_map(|media| media.marks())).collect();
        let prompt_len = request.prompt.len();
        let mut tokens = request.prompt;
        tokens.extend(request.generated);
        Self {
            path: prefix_caching.then(|| PagePath::new(&request.cache_salt, &tokens, &marks)),
            tokens,
            prompt_len,
            max_tokens: request.max_tokens as usize,
            sampling: request.sampling.unwrap_or_default(),
            choice: request.choice,
            cached_tokens: None,
            prompt_logprobs_reported: 0,
            strikes: request.strikes,
            traceparent: request.traceparent,
            grammar: (!request.grammar.is_empty())
                .then(|| Grammar { key: Sha256::digest(&request.grammar).into(), lark: request.grammar }),
            media,
            conversation_tokens: request.conversation_tokens as usize,
            has_siblings: request.choices > 1,
            adapter: request.adapter.map(Box::new),
            adapter_slot: None,
        }
    }

    /// `number` is the one under which the workers know its grammar.
    pub fn follow_grammar(&mut self, number: u64) {
        (self.grammar, self.sampling.grammar) = (None, number);
    }

    pub(super) fn keys(&self) -> &[PageKey] {
        self.path.as_ref().map_or(&[], PagePath::keys)
    }

    /// The pages that it may take from the cache. Its last token must run, to give the logits to sample from.
    pub(super) fn reusable_keys(&self) -> &[PageKey] {
        let pooled = self.sampling.pooling().rows(self.prompt_len);
        let first_run = if pooled.is_empty() { self.tokens.len() - 1 } else { pooled.start };
        let pages = if self.owes_prompt_logprobs() { 0 } else { first_run / PAGE_TOKENS };
        self.keys().get(..pages).unwrap_or_default()
    }

    pub(super) fn cross_pages(&self) -> usize {
        self.media.as_ref().map_or(0, |media| media.cross_pages())
    }

    /// Whether it still lacks features that it would need.
    pub(super) fn awaits_media(&self) -> bool {
        self.media.as_ref().is_some_and(|media| !media.is_ready_from(self.tokens.len()))
    }

    pub(super) fn owes_prompt_logprobs(&self) -> bool {
        self.sampling.prompt_logprobs.is_some() && self.prompt_logprobs_reported < self.scored_prompt_len()
    }

    /// Nothing predicts the first token.
    pub(super) fn scored_prompt_len(&self) -> usize {
        self.prompt_len - 1
    }

    pub(super) fn tokens_left(&self) -> usize {
        self.max_tokens.saturating_sub(self.generated().len())
    }

    /// Appends a sampled token, and says whether that ends the sequence.
    pub(super) fn push(&mut self, token: u32) -> Finish {
        let may_stop = self.generated().len() >= self.sampling.min_tokens as usize;
        self.tokens.push(token);
        if let Some(path) = &mut self.path {
            path.extend(&self.tokens);
        }
        if may_stop && self.sampling.stop_tokens.contains(&token) {
            Finish::StopToken
        } else if self.tokens_left() == 0 {
            Finish::Length
        } else {
            Finish::Unspecified
        }
    }

    fn generated(&self) -> &[u32] {
        &self.tokens[self.prompt_len..]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Computing the tokens that it was admitted with.
    Prefill,
    Decode,
}

/// A sequence that holds a slot and pages.
pub struct Running {
    pub sequence: Sequence,
    pub slot: Slot,
    pub phase: Phase,
    /// Results of earlier steps are from before a preemption.
    pub admitted_in_step: u64,
    pub last_step: u64,
    pub pages: Vec<PageId>,
    /// How many of `pages` the workers know.
    pub pages_sent: usize,
    /// How many of `pages` have been offered to the prefix cache.
    pub pages_published: usize,
    /// Tokens whose KV the steps sent so far compute. Workers run steps in order, so any later step may read them.
    pub computed: usize,
    /// Tokens that the steps in flight will sample.
    pub samples_in_flight: usize,
    /// While its masks are slow: the last step for whose token the next mask is known to be ready.
    pub slow_mask_after: Option<u64>,
    pub cross_pages: Vec<u32>,
    pub stops: Stops,
    pub drafts: Drafts,
}

impl Running {
    pub fn new(mut sequence: Sequence, slot: Slot, pages: Vec<PageId>, cached_pages: usize, step: u64) -> Self {
        let computed = cached_pages * PAGE_TOKENS;
        sequence.cached_tokens.get_or_insert(computed.min(sequence.prompt_len) as u32);
        Self {
            sequence,
            slot,
            phase: Phase::Prefill,
            admitted_in_step: step,
            last_step: step,
            pages_sent: pages.len(),
            pages,
            pages_published: cached_pages,
            computed,
            samples_in_flight: 0,
            slow_mask_after: None,
            cross_pages: Vec::new(),
            stops: Stops::default(),
            drafts: Drafts::default(),
        }
    }

    pub fn admission(&self) -> Admission {
        let sequence = &self.sequence;
        let prompt_logprobs = sequence.sampling.prompt_logprobs.filter(|_| sequence.owes_prompt_logprobs());
        Admission {
            slot: self.slot.0,
            prompt: sequence.tokens[..sequence.prompt_len].to_vec(),
            generated: sequence.generated().to_vec(),
            cached_tokens: self.computed as u32,
            pages: self.pages.iter().map(|page| page.0).collect(),
            sampling: Some(Sampling { prompt_logprobs, ..sequence.sampling.clone() }),
            choice: sequence.choice,
            traceparent: sequence.traceparent.clone(),
            media: sequence.media.as_ref().map(|media| media.described(self.computed)).unwrap_or_default(),
            cross_pages: self.cross_pages.clone(),
            adapter: sequence.adapter_slot,
        }
    }

    /// Tokens to compute before it samples again.
    pub fn uncomputed(&self) -> usize {
        self.sequence.tokens.len() + self.samples_in_flight - self.computed
    }

    /// Whether the steps in flight may take it to `max_tokens`.
    pub fn is_finishing(&self) -> bool {
        self.phase == Phase::Decode && self.samples_in_flight + self.drafts.in_flight >= self.sequence.tokens_left()
    }

    /// Offers the cache each full page whose tokens are both confirmed and computed.
    pub fn publish(&mut self, pool: &mut PagePool) {
        let keys = self.sequence.keys();
        while self.pages_published < keys.len().min(self.computed / PAGE_TOKENS) {
            pool.publish(self.pages[self.pages_published], keys[self.pages_published]);
            self.pages_published += 1;
        }
    }
}
