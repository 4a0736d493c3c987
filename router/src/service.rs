//! What the router can do, whichever protocol asks.

use std::{borrow::Borrow, num::NonZero, sync::Arc, thread::available_parallelism};

use flotilla_cluster::monitoring::Metrics;
use tokio::sync::{Semaphore, watch};

use crate::{
    Limits,
    catalog::{Catalog, Entry, ModelCard},
    error::{ApiResult, ErrorKind},
    http::Farewell,
    media::Darkroom,
    metrics::RouterMetrics,
    request::{TokenizeRequest, Tokenized},
    text::{Detokenizer, SpecialTokens},
    waiting::{Reservation, WaitingRoom},
};

/// Work on more than this has its own, fewer turns, so that many large requests neither exhaust memory nor delay small ones.
const LARGE_BYTES: usize = 256 << 10;

pub struct Service {
    pub limits: Limits,
    pub catalog: watch::Sender<Catalog>,
    pub metrics: RouterMetrics,
    pub waiting_room: Arc<WaitingRoom>,
    pub farewell: Arc<Farewell>,
    pub darkroom: Arc<Darkroom>,
    small_jobs: Arc<Semaphore>,
    large_jobs: Arc<Semaphore>,
}

impl Service {
    pub fn new(limits: Limits, metrics: &Metrics) -> Self {
        let cores = available_parallelism().map_or(1, NonZero::get);
        let catalog = watch::Sender::default();
        let waiting_room = WaitingRoom::new(limits.max_waiting_bytes);
        waiting_room.watch(metrics);
        Self {
            metrics: RouterMetrics::register(metrics, catalog.subscribe()),
            catalog,
            waiting_room,
            farewell: Arc::default(),
            darkroom: Darkroom::new(limits.media.clone()),
            // With a thread for each request of a burst, those that carry tokens and pulses would starve.
            small_jobs: Arc::new(Semaphore::new(2 * cores)),
            large_jobs: Arc::new(Semaphore::new(cores.div_ceil(2))),
            limits,
        }
    }

    /// Runs `job` where it cannot hold up other requests' tokens. `input` is the size of what it works on.
    pub async fn work_on<T: Send + 'static>(
        self: &Arc<Self>,
        input: impl Borrow<Reservation> + Send + 'static,
        job: impl FnOnce(&Self) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let turns = if input.borrow().bytes() > LARGE_BYTES { &self.large_jobs } else { &self.small_jobs };
        let turn = turns.clone().acquire_owned().await.ok();
        let service = self.clone();
        off_loop(move || {
            let _held = (turn, input);
            job(&service)
        })
        .await
    }

    /// `read` and `write` are the protocol's, and may block.
    pub async fn tokenize<T: Send + 'static>(
        self: &Arc<Self>,
        body: Reservation,
        read: impl FnOnce(&Self) -> ApiResult<TokenizeRequest> + Send + 'static,
        write: fn(Tokenized) -> T,
    ) -> ApiResult<T> {
        let body = Arc::new(body);
        let job = self.work_on(body.clone(), |service| {
            let mut request = read(service)?;
            let target = service.entry(request.model.as_deref())?.version().target()?;
            Ok((request.take_parts(&target, &service.limits.media)?, request, target))
        });
        let (parts, request, target) = job.await?;
        let (planned, _fetched) = self.darkroom.plan(parts, &target, &self.waiting_room).await?;
        self.work_on(body, move |_| request.run(&planned, &target.model, target.context).map(write)).await
    }

    /// Blocks: call it in [`Self::work_on`].
    pub fn detokenize(&self, model: Option<&str>, tokens: &[i64]) -> ApiResult<String> {
        let entry = self.entry(model)?;
        let model = entry.version().model()?;
        let (tokenizer, mut text, mut start) = (model.tokenizer_for("tokens")?, String::new(), 0);
        let decode = |run: &[i64]| -> ApiResult<_> {
            Ok(Detokenizer::from_start(SpecialTokens::Keep).decode(tokenizer, &model.check_tokens("tokens", run)?))
        };
        for (at, &id) in tokens.iter().enumerate() {
            if let Some(id) = u32::try_from(id).ok().filter(|&id| model.is_picture_beyond_head(id)) {
                text.extend([decode(&tokens[start..at])?, tokenizer.spelling(id).unwrap_or_default()]);
                start = at + 1;
            }
        }
        Ok(text + &decode(&tokens[start..])?)
    }

    pub fn models(&self) -> Vec<ModelCard> {
        self.catalog.borrow().cards()
    }

    pub fn model(&self, name: Option<&str>) -> ApiResult<ModelCard> {
        let entry = self.entry(name)?;
        entry.card(name.unwrap_or(entry.name()))
    }

    pub fn entry(&self, name: Option<&str>) -> ApiResult<Arc<Entry>> {
        self.catalog.borrow().find(name).cloned()
    }
}

pub async fn off_loop<T: Send + 'static>(job: impl FnOnce() -> ApiResult<T> + Send + 'static) -> ApiResult<T> {
    let outcome = tokio::task::spawn_blocking(job).await;
    outcome.map_err(|error| ErrorKind::Internal.because(format!("handling the request failed: {error}")))?
}
