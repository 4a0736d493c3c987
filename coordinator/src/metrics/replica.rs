//! The series of each replica that this coordinator runs.

use std::{
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use flotilla_cluster::{
    Assignment, FailureKind,
    monitoring::{Histogram, REQUEST_TIMES, Rows, Scrape},
};
use flotilla_proto::internal::Effort;
use prometheus_client::metrics::{counter::Counter, gauge::Gauge};

use super::{FAILURE_KINDS, History, stage::Stages};
use crate::{lock, scheduler::Stats};

/// What pulses also carry. Clones share it.
#[derive(Clone, Default)]
pub struct Load {
    pub waiting: Gauge,
    pub pages: Gauge,
    pub pages_used: Gauge,
    pub generated_tokens: Counter,
}

pub(super) struct Figures {
    model: String,
    id: String,
    load: Load,
    running: Gauge,
    steps: Counter,
    preemptions: Counter,
    computed_tokens: Counter,
    cached_tokens: Counter,
    saved_states: Gauge,
    media_bytes: Gauge,
    media_hits: Counter,
    media_uploads: Counter,
    encoders: Gauge,
    drafts: Counter,
    draft_tokens: Counter,
    accepted_tokens: Counter,
    draft_length: Gauge,
    queue_time: Histogram,
    stages: Mutex<Stages>,
}

impl Figures {
    pub fn new(replica: &Assignment) -> Self {
        let (load, running, steps, preemptions, computed_tokens, cached_tokens, stages) = Default::default();
        let (model, id, queue_time) = (replica.model.name.clone(), replica.id.clone(), Histogram::new(REQUEST_TIMES));
        let (saved_states, media_bytes, media_hits, media_uploads, encoders) = Default::default();
        let (drafts, draft_tokens, accepted_tokens, draft_length) = Default::default();
        Self {
            model,
            id,
            load,
            running,
            steps,
            preemptions,
            computed_tokens,
            cached_tokens,
            saved_states,
            media_bytes,
            media_hits,
            media_uploads,
            encoders,
            drafts,
            draft_tokens,
            accepted_tokens,
            draft_length,
            queue_time,
            stages,
        }
    }
}

pub(super) fn scrape(scrape: &mut Scrape, replicas: &[&Figures]) -> fmt::Result {
    let rows: Rows<_> = replicas.iter().map(|&it| ([("model", &it.model), ("replica", &it.id)], it)).collect();
    let mut gauge =
        |name, help, read: fn(&Figures) -> &Gauge| scrape.gauge(&rows, name, help, |it| read(it).get() as f64);
    gauge("flotilla_requests_running", "Sequences that hold KV pages", |it| &it.running)?;
    gauge("flotilla_requests_waiting", "Sequences in the queue, preempted ones included", |it| &it.load.waiting)?;
    gauge("flotilla_kv_pages", "Pages in the KV pool", |it| &it.load.pages)?;
    gauge("flotilla_kv_pages_used", "KV pages that running sequences hold", |it| &it.load.pages_used)?;
    gauge("flotilla_saved_states", "Recurrent states in the prefix cache", |it| &it.saved_states)?;
    gauge("flotilla_media_cache_bytes", "Pixels and features that a worker holds or awaits", |it| &it.media_bytes)?;
    gauge("flotilla_encoders_serving", "Separate encoders that take pictures", |it| &it.encoders)?;
    gauge("flotilla_draft_length", "Draft tokens that the last step made for a sequence", |it| &it.draft_length)?;
    let mut counter =
        |name, help, read: fn(&Figures) -> &Counter| scrape.counter(&rows, name, help, |it| read(it).get() as f64);
    counter("flotilla_steps", "Steps sent to the workers", |it| &it.steps)?;
    counter("flotilla_preemptions", "Sequences set aside for lack of KV pages", |it| &it.preemptions)?;
    counter("flotilla_computed_tokens", "Tokens run through the model", |it| &it.computed_tokens)?;
    counter("flotilla_cached_tokens", "Tokens taken from the prefix cache", |it| &it.cached_tokens)?;
    counter("flotilla_media_cache_hits", "Pictures that needed no upload and no encoding", |it| &it.media_hits)?;
    counter("flotilla_media_uploads", "Pictures, videos and embeddings taken from routers", |it| &it.media_uploads)?;
    counter("flotilla_drafts", "Drafts that were verified", |it| &it.drafts)?;
    counter("flotilla_draft_tokens", "Tokens in those drafts", |it| &it.draft_tokens)?;
    counter("flotilla_accepted_draft_tokens", "Draft tokens that were right", |it| &it.accepted_tokens)?;
    scrape.histogram(&rows, "flotilla_queue_seconds", "Time from the queue to a first step", |it| &it.queue_time)?;
    let stages: Vec<_> =
        replicas.iter().map(|it| (it.model.as_str(), it.id.as_str(), lock(&it.stages).clone())).collect();
    Stages::scrape(scrape, &stages)
}

pub struct EncoderMetrics(Arc<Figures>);

impl EncoderMetrics {
    pub fn count_serving(&self, encoders: usize) {
        self.0.encoders.set(encoders as i64);
    }

    pub fn observe_effort(&self, effort: &Effort) {
        lock(&self.0.stages).add(usize::MAX, effort);
    }
}

/// A replica's own handle on its series.
pub struct ReplicaMetrics {
    figures: Arc<Figures>,
    history: Arc<History>,
    /// The part of this epoch's totals that the counters hold.
    counted: Stats,
}

impl ReplicaMetrics {
    pub(super) fn new(figures: Arc<Figures>, history: Arc<History>) -> Self {
        Self { figures, history, counted: Stats::default() }
    }

    pub fn load(&self) -> Load {
        self.figures.load.clone()
    }

    pub fn epoch_began(&self, replica: &Assignment, pages: u32) {
        self.figures.load.pages.set(pages.into());
        lock(&self.figures.stages).lay_out(replica);
        self.history.epochs.inc();
    }

    pub fn observe(&mut self, stats: Stats) {
        let figures = &self.figures;
        figures.running.set(stats.running as i64);
        figures.load.waiting.set(stats.waiting as i64);
        figures.load.pages_used.set(stats.pages_used as i64);
        figures.load.generated_tokens.inc_by(stats.generated_tokens - self.counted.generated_tokens);
        figures.steps.inc_by(stats.steps - self.counted.steps);
        figures.preemptions.inc_by(stats.preemptions - self.counted.preemptions);
        figures.computed_tokens.inc_by(stats.computed_tokens - self.counted.computed_tokens);
        figures.cached_tokens.inc_by(stats.cached_tokens - self.counted.cached_tokens);
        figures.saved_states.set(stats.saved_states as i64);
        figures.media_bytes.set(stats.media.bytes as i64);
        figures.media_hits.inc_by(stats.media.hits - self.counted.media.hits);
        figures.media_uploads.inc_by(stats.media.uploads - self.counted.media.uploads);
        figures.drafts.inc_by(stats.drafts - self.counted.drafts);
        figures.draft_tokens.inc_by(stats.draft_tokens - self.counted.draft_tokens);
        figures.accepted_tokens.inc_by(stats.accepted_tokens - self.counted.accepted_tokens);
        figures.draft_length.set(stats.draft_length as i64);
        self.counted = stats;
    }

    pub fn encoders(&self) -> EncoderMetrics {
        EncoderMetrics(self.figures.clone())
    }

    pub fn observe_queue_time(&self, time: Duration) {
        self.figures.queue_time.observe(time);
    }

    /// `worker` is a place among the assignment's workers.
    pub fn observe_effort(&self, worker: usize, effort: &Effort) {
        lock(&self.figures.stages).add(worker, effort);
    }

    pub fn clear_load(&mut self) {
        self.counted = Stats::default();
        self.observe(Stats::default());
        self.figures.load.pages.set(0);
    }

    pub fn epoch_failed(&mut self, kind: FailureKind) {
        self.clear_load();
        if let Some(index) = FAILURE_KINDS.iter().position(|&(listed, _)| listed == kind) {
            self.history.failures[index].inc();
        }
    }
}
