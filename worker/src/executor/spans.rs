//! A traced sequence's time on this rank: a `prefill` span, then a `decode` span.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Instant;

use flotilla_cluster::trace::{self, KeyValue, Parent, SpanKind, count};
use flotilla_proto::internal::{Admission, Placement, Step};

/// What a step does to sequences, kept until it has run.
pub struct Notes {
    dropped: Vec<u32>,
    admitted: Vec<(u32, Traced)>,
    /// Slots, and their tokens.
    runs: Vec<(u32, u32)>,
}

struct Traced {
    parent: Parent,
    /// Of the tokens that it was admitted with.
    uncomputed: usize,
    stretch: Option<Stretch>,
}

/// The steps of one span.
struct Stretch {
    name: &'static str,
    time: Range<Instant>,
    steps: u64,
    tokens: u64,
}

pub struct Spans {
    pub placement: Placement,
    slots: HashMap<u32, Traced>,
}

impl Notes {
    pub fn of(step: &Step, placement: &Placement) -> Option<Self> {
        let batch = step.batches.get(placement.attention_group as usize).filter(|_| trace::is_on())?;
        let traced = batch.admitted.iter().filter(|admission| !admission.traceparent.is_empty());
        Some(Self {
            dropped: batch.dropped_slots.clone(),
            admitted: traced.map(|admission| (admission.slot, Traced::new(admission))).collect(),
            runs: batch.run_slots.iter().copied().zip(batch.run_counts.iter().copied()).collect(),
        })
    }
}

impl Traced {
    fn new(admission: &Admission) -> Self {
        let known = admission.prompt.len() + admission.generated.len();
        let uncomputed = known.saturating_sub(admission.cached_tokens as usize);
        Self { parent: Parent::of_peer(&admission.traceparent), uncomputed, stretch: None }
    }

    fn end_stretch(&mut self, placement: &Placement) {
        let Some(Stretch { name, time, steps, tokens }) = self.stretch.take() else { return };
        let mut span = self.parent.span(name, SpanKind::Internal, time.start);
        span.describe(|| {
            let layers = format!("{}-{}", placement.first_layer, placement.end_layer.saturating_sub(1));
            [
                count("flotilla.stage", placement.stage),
                count("flotilla.rank", placement.tensor_rank),
                KeyValue::new("flotilla.layers", layers),
                count("flotilla.steps", steps),
                count("flotilla.tokens", tokens),
            ]
        });
        span.end_at(time.end);
    }
}

impl Spans {
    pub fn new(placement: Placement) -> Self {
        Self { placement, slots: HashMap::new() }
    }

    pub fn ran(&mut self, notes: Notes, time: Range<Instant>) {
        for mut dropped in notes.dropped.iter().filter_map(|slot| self.slots.remove(slot)) {
            dropped.end_stretch(&self.placement);
        }
        self.slots.extend(notes.admitted);
        for (slot, tokens) in notes.runs {
            let Some(traced) = self.slots.get_mut(&slot) else { continue };
            let is_prefill = traced.uncomputed > 0;
            let name = if is_prefill { "prefill" } else { "decode" };
            let stretch = traced.stretch.get_or_insert(Stretch { name, time: time.clone(), steps: 0, tokens: 0 });
            stretch.time.end = time.end;
            stretch.steps += 1;
            stretch.tokens += u64::from(tokens);
            traced.uncomputed = traced.uncomputed.saturating_sub(tokens as usize);
            if is_prefill && traced.uncomputed == 0 {
                traced.end_stretch(&self.placement);
            }
        }
    }

    /// A sequence that runs again gets a new span.
    pub fn end_all(&mut self) {
        self.slots.values_mut().for_each(|traced| traced.end_stretch(&self.placement));
    }
}

impl Drop for Spans {
    fn drop(&mut self) {
        self.end_all();
    }
}
