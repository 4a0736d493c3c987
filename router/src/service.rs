//! What the router can do, whichever protocol asks.

use std::{borrow::Borrow, num::NonZero, sync::Arc, thread::available_parallelism};

use flotilla_cluster::monitoring::Metrics;
use tokio::sync::{Semaphore, watch};

use crate::{
    Limits,
    catalog::{Catalog, Entry, ModelCard},
    error::{ApiResult, ErrorKind},
    http::Farewell,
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
    small_jobs: Arc<Semaphore>,
    large_jobs: Arc<Semaphore>,
}

impl Service {
    pub fn new(limits: Limits, metrics: &Metrics) -> Self {
        let cores = available_parallelism().map_or(1, NonZero::get);
        let catalog = watch::Sender::default();
        Self {
            metrics: RouterMetrics::register(metrics, catalog.subscribe()),
            catalog,
            waiting_room: WaitingRoom::new(limits.max_waiting_bytes),
            farewell: Arc::default(),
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

    /// Blocks, as does [`Self::detokenize`]: call them in [`Self::work_on`].
    pub fn tokenize(&self, request: TokenizeRequest) -> ApiResult<Tokenized> {
        let entry = self.entry(request.model.as_deref())?;
        let version = entry.version();
        request.run(version.model()?, version.context_length()?)
    }

    pub fn detokenize(&self, model: Option<&str>, tokens: &[i64]) -> ApiResult<String> {
        let entry = self.entry(model)?;
        let model = entry.version().model()?;
        let (tokenizer, tokens) = (model.tokenizer_for("tokens")?, model.check_tokens("tokens", tokens)?);
        Ok(Detokenizer::from_start(SpecialTokens::Keep).decode(tokenizer, &tokens))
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
