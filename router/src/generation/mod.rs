//! Runs a valid request on a replica, as the one stream of events that both protocols read.

mod choice;
mod delta;
mod relay;
mod upstream;

use std::{sync::Arc, time::Duration};

pub use delta::{Delta, Finish, Opening, ScoredToken, Usage};
use futures::{StreamExt, future::try_join_all, stream::select_all};
use tokio::{sync::mpsc, task::JoinHandle, time::Instant};
use upstream::Upstream;

use crate::{
    catalog::unix_time,
    error::{ApiResult, ErrorKind},
    pool::Pool,
    request::ValidRequest,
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
    pub fn new(prefix: &str, model: String) -> Self {
        Self { id: format!("{prefix}-{:032x}", rand::random::<u128>()), model, created: unix_time() }
    }
}

/// Dropping it cancels whatever is still running.
pub struct Generation {
    pub identity: Identity,
    pub request: Arc<ValidRequest>,
    /// Of the deltas taken so far.
    pub usage: Usage,
    deltas: mpsc::Receiver<Delta>,
    relay: Option<JoinHandle<ApiResult<()>>>,
}

impl Generation {
    /// Resolves once replicas have queued every choice. `reservation` is held until each has its first token.
    pub async fn start(
        pool: &Arc<Pool>,
        identity: Identity,
        request: ValidRequest,
        reservation: Reservation,
        arrival: Instant,
        reader_patience: Duration,
    ) -> ApiResult<Self> {
        let (request, id, metrics) = (Arc::new(request), Arc::<str>::from(&*identity.id), pool.metrics.clone());
        let open = |index| Upstream::open(pool.clone(), id.clone(), request.clone(), index, arrival);
        let upstreams = try_join_all((0..request.choices() as u32).map(open)).await?;
        let usage = Usage { prompt_tokens: request.prompt_tokens() as u32, ..Usage::default() };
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
                    metrics.first_token_seconds.observe(arrival.elapsed().as_secs_f64());
                }
                reservation.take_if(|_| opened == choices);
            }
        });
        let (sender, deltas) = mpsc::channel(relay::QUEUED_DELTAS);
        let relay = tokio::spawn(async move { relay::relay(counted, &sender, reader_patience).await });
        Ok(Self { identity, request, usage, deltas, relay: Some(relay) })
    }

    /// `None` once every choice has finished. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> ApiResult<Option<Delta>> {
        if let Some(delta) = self.deltas.recv().await {
            self.usage.completion_tokens += delta.tokens.len() as u32;
            if let Some(opening) = delta.opening.as_ref().filter(|_| delta.index.is_multiple_of(self.request.n)) {
                self.usage.cached_tokens += opening.cached_tokens;
            }
            return Ok(Some(delta));
        }
        if let Some(relay) = &mut self.relay {
            let outcome = relay.await;
            self.relay = None;
            outcome.map_err(|error| ErrorKind::Internal.because(format!("relaying the answer failed: {error}")))??;
        }
        Ok(None)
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

    /// The prompt's ids, if the client asked for them and this delta is the one to carry them.
    pub fn prompt_token_ids(&self, delta: &Delta) -> Option<&[u32]> {
        (self.request.return_token_ids && delta.opening.is_some())
            .then(|| &self.request.prompt_of(delta.index).tokens[..])
    }
}
