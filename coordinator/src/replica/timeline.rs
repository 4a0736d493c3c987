//! Puts times to what the scheduler does with each sequence: its wait in the queue, and its `queue` and `run` spans.

use std::{collections::HashMap, time::Instant};

use flotilla_cluster::{
    Assignment, Epoch,
    trace::{self, KeyValue, Parent, Span, SpanKind, count},
};

use crate::{
    metrics::ReplicaMetrics,
    scheduler::{Move, Sequence, SequenceId},
};

/// The sequences of one epoch. Dropping it ends their spans as interrupted.
pub struct Timeline {
    replica: [KeyValue; 3],
    sequences: HashMap<SequenceId, Passage>,
}

struct Passage {
    parent: Parent,
    span: Span,
    /// Until it first runs.
    queued_at: Option<Instant>,
}

impl Timeline {
    pub fn new(assignment: &Assignment, epoch: Epoch) -> Self {
        let replica = [
            KeyValue::new("flotilla.replica", assignment.id.clone()),
            KeyValue::new("flotilla.epoch", epoch.to_string()),
            trace::names("flotilla.workers", assignment.workers.iter().map(|worker| worker.id.clone())),
        ];
        Self { replica, sequences: HashMap::new() }
    }

    pub fn queued(&mut self, id: SequenceId, sequence: &Sequence) {
        let parent = Parent::of_peer(&sequence.traceparent);
        let mut passage = Passage { parent, span: Span::default(), queued_at: Some(Instant::now()) };
        passage.enter("queue", &self.replica);
        self.sequences.insert(id, passage);
    }

    pub fn follow(&mut self, id: SequenceId, step: Move, metrics: &ReplicaMetrics) {
        let Some(passage) = self.sequences.get_mut(&id) else { return };
        match step {
            Move::Admitted { cached_tokens } => {
                if let Some(queued_at) = passage.queued_at.take() {
                    metrics.observe_queue_time(queued_at.elapsed());
                }
                passage.enter("run", &self.replica);
                passage.span.describe(|| [count("flotilla.cached_tokens", cached_tokens)]);
            }
            Move::Preempted => {
                passage.span.describe(|| [KeyValue::new("flotilla.preempted", true)]);
                passage.enter("queue", &self.replica);
            }
            Move::Left => drop(self.sequences.remove(&id)),
        }
    }
}

impl Passage {
    fn enter(&mut self, name: &'static str, replica: &[KeyValue]) {
        self.span = self.parent.span(name, SpanKind::Server, Instant::now());
        self.span.describe(|| replica.to_vec());
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        self.sequences.values_mut().for_each(|passage| passage.span.fail("the replica's epoch ended"));
    }
}
