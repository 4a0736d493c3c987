//! One sequence's way through its grammar.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use flotilla_proto::internal::mask_news::Kind;
use flotilla_proto::internal::{MaskNews, report};
use llguidance::Matcher;

use super::Grammar;
use super::workshop::without_panic;
use crate::lock;

/// After a resume or a preemption a step waits for this, and must not miss its deadline over a very ambiguous grammar.
const REPLAY_TIME: Duration = Duration::from_secs(5);

pub struct Guide {
    grammar: Arc<Grammar>,
    slot: u32,
    stop_tokens: Vec<u32>,
    /// The last step that was queued to sample for it.
    last_step: AtomicU64,
    state: Mutex<State>,
}

struct State {
    matcher: Option<Matcher>,
    /// Tokens that the matcher has yet to see.
    unseen: Vec<u32>,
    /// The step that sampled the last of them, and how long the next mask may take without being slow.
    origin: Option<(u64, Duration)>,
    was_slow: bool,
    next: Next,
}

enum Next {
    Unknown,
    Mask(Vec<u32>),
    /// A stop token has ended the answer, and whatever is sampled after it is thrown away.
    Over,
    Failed(String),
}

impl State {
    fn after(matcher: Option<Matcher>, unseen: Vec<u32>) -> Self {
        Self { matcher, unseen, origin: None, was_slow: false, next: Next::Unknown }
    }
}

impl Guide {
    pub(super) fn start(grammar: Arc<Grammar>, slot: u32, generated: &[u32], stop_tokens: &[u32]) -> Arc<Self> {
        let state = Mutex::new(State::after(None, generated.to_vec()));
        let guide = Arc::new(Self { grammar, slot, stop_tokens: stop_tokens.to_vec(), last_step: 0.into(), state });
        guide.work_ahead();
        guide
    }

    /// Notes that a step samples for it, and returns the one before, whose token its mask depends on.
    pub fn join(&self, step: u64) -> u64 {
        self.last_step.swap(step, Ordering::Relaxed)
    }

    /// Hands over the mask for the next token, if it needs one. Unless another thread is at it, this one computes it.
    pub fn apply<T>(&self, allow: impl FnOnce(&[u32]) -> T) -> Option<T> {
        let mut state = lock(&self.state);
        self.catch_up(&mut state);
        if let Next::Mask(mask) = &state.next { Some(allow(mask)) } else { None }
    }

    /// Takes the token that a step sampled under the last mask, or reports that there was no mask.
    pub fn absorb(self: &Arc<Self>, step: u64, token: u32, patience: Duration) {
        let mut state = lock(&self.state);
        match &state.next {
            Next::Failed(cause) => self.tell(step, Kind::Failure(cause.clone())),
            Next::Over => {}
            _ if self.stop_tokens.contains(&token) => state.next = Next::Over,
            _ => {
                state.unseen.push(token);
                (state.origin, state.next) = (Some((step, patience)), Next::Unknown);
                drop(state);
                self.work_ahead();
            }
        }
    }

    /// As [`Self::absorb`], for the tokens that a step sampled under an outlook's masks. Only the last may be a stop.
    pub fn absorb_all(self: &Arc<Self>, step: u64, tokens: &[u32], patience: Duration) {
        if let Some((&last, earlier)) = tokens.split_last() {
            lock(&self.state).unseen.extend(earlier);
            self.absorb(step, last, patience);
        }
    }

    /// See [`super::Outlook::masks`].
    pub(super) fn masks_along(&self, drafts: &[u32]) -> Vec<Vec<u32>> {
        let mut state = lock(&self.state);
        self.catch_up(&mut state);
        let Next::Mask(first) = &state.next else { return Vec::new() };
        let (mut masks, mut ahead) = (vec![first.clone()], None);
        for &token in drafts {
            let word = masks[masks.len() - 1].get(token as usize / 32).copied().unwrap_or(0);
            if (word >> (token % 32)) & 1 == 0 || self.stop_tokens.contains(&token) {
                break;
            }
            // Not every grammar can be rolled back, so a copy goes ahead.
            let ahead = ahead.get_or_insert_with(|| State::after(state.matcher.clone(), Vec::new()));
            ahead.unseen.push(token);
            let Ok(mask) = without_panic(|| self.mask(ahead)) else { break };
            masks.push(mask);
        }
        masks
    }

    pub(super) fn spawn(&self, work: impl FnOnce() + Send + 'static) {
        self.grammar.workshop.mask_threads.spawn_fifo(work);
    }

    fn work_ahead(self: &Arc<Self>) {
        let wanted = Arc::downgrade(self);
        self.grammar.workshop.mask_threads.spawn_fifo(move || {
            if let Some(guide) = wanted.upgrade() {
                guide.catch_up(&mut lock(&guide.state));
            }
        });
    }

    fn catch_up(&self, state: &mut State) {
        if !matches!(state.next, Next::Unknown) {
            return;
        }
        let began = Instant::now();
        state.next = without_panic(|| self.mask(state)).map_or_else(Next::Failed, Next::Mask);
        if let Some((step, patience)) = state.origin {
            let is_slow = began.elapsed() > patience;
            // One rank sets the pace. The others do the same work at the same time.
            if (is_slow || state.was_slow) && self.grammar.workshop.rank.tensor().rank() == 0 {
                self.tell(step, Kind::WasSlow(is_slow));
            }
            state.was_slow = is_slow;
        }
    }

    /// It depends only on the grammar and the tokens, so every rank gets the same, and so does a resume.
    fn mask(&self, state: &mut State) -> Result<Vec<u32>, String> {
        let template = self.grammar.matcher.get().ok_or("it did not compile")?;
        let matcher = state.matcher.get_or_insert_with(|| lock(template).deep_clone());
        let began = Instant::now();
        for token in state.unseen.drain(..) {
            if began.elapsed() > REPLAY_TIME {
                return Err(format!("going over the answer so far took more than {REPLAY_TIME:?}"));
            }
            matcher.consume_token(token).map_err(first_line)?;
        }
        let mut mask = matcher.compute_mask_or_eos().map_err(first_line)?;
        let may_end = matcher.is_accepting().map_err(first_line)?;
        for &token in &self.stop_tokens {
            if may_end && (token as usize) < mask.len() {
                mask.allow_token(token);
            }
        }
        Ok(mask.as_slice().to_vec())
    }

    fn tell(&self, step: u64, kind: Kind) {
        let attention_group = self.grammar.workshop.rank.attention_group() as u32;
        let news = MaskNews { attention_group, slot: self.slot, step, kind: Some(kind) };
        self.grammar.reporter.send(report::Kind::MaskNews(news));
    }
}

fn first_line(error: impl ToString) -> String {
    error.to_string().lines().take(1).collect()
}
