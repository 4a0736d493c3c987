//! Runs a valid request on a replica, as the one stream of events that both protocols read.

mod choice;
mod deadline;
mod delta;
mod relay;
mod supplies;
mod upstream;

use std::{sync::Arc, time::Duration};

pub use delta::{Delta, Finish, Opening, ScoredToken, Usage};
use futures::{StreamExt, future::try_join_all, stream::select_all};
use tokio::{sync::mpsc, task::JoinHandle, time::Instant};
use upstream::Upstream;

use crate::{
    account::Account,
    catalog::unix_time,
    error::{ApiResult, ErrorKind},
    metrics::ModelMetrics,
    pool::Pool,
    request::ValidRequest,
    request_id::RequestId,
    waiting::Reservation,
};

/// What every response to a request repeats.
pub struct Identity {
    pub id: String,
    /// The name that the client used.
    pub model: String,
    pub created: i64,
}

impl Identity {
    pub fn new(prefix: &str, id: &RequestId, model: String) -> Self {
        Self { id: format!("{prefix}-{}", id.unique), model, created: unix_time() }
    }
}

/// Dropping it cancels whatever is still running.
pub struct Generation {
    pub identity: Identity,
    pub request: Arc<ValidRequest>,
    /// Of the deltas taken so far.
    pub usage: Usage,
    /// For each prompt, how many of its choices have begun, and the fewest cached tokens among them.
    openings: Vec<(u32, u32)>,
    account: Account,
    metrics: Arc<ModelMetrics>,
    deltas: mpsc::Receiver<Delta>,
    relay: Option<JoinHandle<ApiResult<()>>>,
}

impl Generation {
    /// Resolves once replicas have queued every choice. `reservation` is held until each has its first token.
    pub async fn start(
        pool: &Arc<Pool>,
        account: &Account,
        identity: Identity,
        request: ValidRequest,
        reservation: Reservation,
        arrival: Instant,
        reader_patience: Duration,
    ) -> ApiResult<Self> {
        let (request, metrics) = (Arc::new(request), pool.metrics.clone());
        let open = |index| Upstream::open(pool.clone(), account.clone(), request.clone(), index, arrival);
        let allowed = request.deadline;
        let upstreams =
            deadline::within(allowed, arrival, try_join_all((0..request.choices() as u32).map(open))).await?;
        let usage = Usage { prompt_tokens: request.prompt_tokens() as u32, ..Usage::default() };
        account.accepted(&identity, &request);
        metrics.requests.inc();
        metrics.prompt_tokens.inc_by(usage.prompt_tokens.into());

        let (choices, mut opened, mut reservation) = (upstreams.len(), 0, Some(reservation));
        let merged = select_all(upstreams.into_iter().map(|upstream| upstream.into_deltas().boxed()));
        let counted = merged.inspect(move |delta| {
            let Ok(delta) = delta else { return };
            metrics.completion_tokens.inc_by(delta.tokens.len() as u64);
            if delta.opening.is_some() {
                opened += 1;
                if opened == 1 {
                    metrics.first_token_time.observe(arrival.elapsed());
                }
                reservation.take_if(|_| opened == choices);
            }
        });
        let (sender, deltas) = mpsc::channel(relay::QUEUED_DELTAS);
        let relay = tokio::spawn(async move {
            deadline::within(allowed, arrival, relay::relay(counted, &sender, reader_patience)).await
        });
        let (account, metrics) = (account.clone(), pool.metrics.clone());
        let openings = vec![(0, u32::MAX); request.prompts.len()];
        Ok(Self { identity, request, usage, openings, account, metrics, deltas, relay: Some(relay) })
    }

    /// `None` once every choice has finished. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> ApiResult<Option<Delta>> {
        if let Some(delta) = self.deltas.recv().await {
            self.usage.completion_tokens += delta.tokens.len() as u32;
            self.usage.reasoning_tokens += delta.reasoning_tokens;
            if let Some(opening) = &delta.opening {
                self.note_cached(delta.index, opening.cached_tokens);
            }
            if let Some(finish) = &delta.finish {
                self.account.finished(finish, self.request.choices());
            }
            return Ok(Some(delta));
        }
        if let Some(relay) = &mut self.relay {
            let outcome = relay.await;
            self.relay = None;
            let broke = |error| Err(ErrorKind::Internal.because(format!("relaying the answer failed: {error}")));
            outcome.unwrap_or_else(broke).inspect_err(|error| self.account.failed(error))?;
        }
        Ok(None)
    }

    /// Whichever choice runs first computes the prompt for the others, so only the least was in the cache before.
    fn note_cached(&mut self, choice: u32, cached_tokens: u32) {
        let (opened, least) = &mut self.openings[(choice / self.request.n) as usize];
        (*opened, *least) = (*opened + 1, cached_tokens.min(*least));
        if *opened == self.request.n {
            self.usage.cached_tokens += *least;
            self.metrics.cached_tokens.inc_by((*least).into());
        }
    }

    /// Each choice as one delta, in order.
    pub async fn collect(&mut self) -> ApiResult<Vec<Delta>> {
        let indices = 0..self.request.choices() as u32;
        let mut choices: Vec<_> = indices.map(|index| Delta { index, ..Delta::default() }).collect();
        while let Some(delta) = self.next().await? {
            choices[delta.index as usize].append(delta);
        }
        Ok(choices)
    }

    /// One for each prompt, if the request is for embeddings.
    pub async fn embeddings(&mut self) -> ApiResult<Vec<Vec<f32>>> {
        let Some(embedding) = self.request.embedding else { return Ok(Vec::new()) };
        let sums = self.collect().await?.into_iter().map(|delta| delta.opening.unwrap_or_default().row_sum);
        let vectors = sums.zip(&self.request.prompts).map(|(sum, prompt)| embedding.vector(sum, prompt.tokens.len()));
        vectors.collect::<ApiResult<_>>().inspect_err(|error| self.account.failed(error))
    }

    /// The prompt's ids, if the client asked for them and this delta is the one to carry them.
    pub fn prompt_token_ids(&self, delta: &Delta) -> Option<&[u32]> {
        (self.request.return_token_ids && delta.opening.is_some())
            .then(|| &self.request.prompt_of(delta.index).tokens[..])
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        self.account.charge(self.usage);
    }
}
