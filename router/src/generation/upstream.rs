//! One choice's calls to coordinators: the first, and another each time that its replica is lost.

use std::{error::Error, pin::Pin, sync::Arc, time::Duration};

use flotilla_cluster::trace::{KeyValue, Span, SpanKind, count};
use flotilla_proto::internal::{Form, GenerateRequest, GenerateUpdate, Sampling};
use futures::{Stream, stream};
use tokio::time::{Instant, sleep};
use tokio_util::sync::WaitForCancellationFutureOwned;
use tonic::{Code, Status, Streaming};

use super::{
    Delta,
    choice::Choice,
    supplies::{Failure, Supplies},
};
use crate::{
    account::Account,
    error::{ApiError, ApiResult, ErrorKind},
    pool::{Demand, Kind, Pool, Seat},
    request::ValidRequest,
};

/// A choice that loses this many replicas in a row without a token, over more than the pool's patience, gives up.
const FRUITLESS_LOSSES: u32 = 5;
/// The balancer offers the least loaded first, so there is little hope in the rest.
const FULL_REPLICAS_TRIED: usize = 3;
/// Before a resume that no replica had room for asks them again.
const ROOM_RETRY: Duration = Duration::from_millis(250);
const SILENT: &str = "its coordinator stopped answering";

/// Dropping it cancels the sequence.
pub struct Upstream {
    sequence: Sequence,
    call: Call,
}

/// What outlives a replica.
struct Sequence {
    pool: Arc<Pool>,
    /// Of the call that is open or being placed. It comes before the account, so that it ends first.
    span: Span,
    account: Account,
    request: Arc<ValidRequest>,
    index: u32,
    choice: Choice,
    was_accepted: bool,
    strikes: u32,
    /// Since its last token.
    losses: u32,
    first_lost_at: Instant,
    last_token_at: Option<Instant>,
}

struct Call {
    updates: Streaming<GenerateUpdate>,
    abandoned: Pin<Box<WaitForCancellationFutureOwned>>,
    seat: Seat,
    supplies: Supplies,
}

/// Why a call ended before its answer did.
enum Interruption {
    Lost(String),
    /// A worker faulted in a step that held it.
    Struck(String),
    Full(ApiError),
    Fatal(ApiError),
}

impl Upstream {
    /// Resolves once a replica has queued the sequence. Its patience counts from `arrival`.
    pub async fn open(
        pool: Arc<Pool>,
        account: Account,
        request: Arc<ValidRequest>,
        index: u32,
        arrival: Instant,
    ) -> ApiResult<Box<Self>> {
        let choice = Choice::new(request.clone(), index);
        let mut sequence = Sequence {
            pool,
            span: Span::default(),
            account,
            request,
            index,
            choice,
            was_accepted: false,
            strikes: 0,
            losses: 0,
            first_lost_at: arrival,
            last_token_at: None,
        };
        let call = Box::pin(sequence.place(arrival)).await?;
        (sequence.was_accepted, sequence.losses) = (true, 0);
        Ok(Box::new(Self { sequence, call }))
    }

    /// Ends after a finish or an error, and hangs up as it yields that.
    pub fn into_deltas(self: Box<Self>) -> impl Stream<Item = ApiResult<Delta>> {
        stream::unfold(Some(self), |upstream| async {
            Some(match upstream?.next_delta().await {
                Ok((delta, _)) if delta.finish.is_some() => (Ok(delta), None),
                Ok((delta, upstream)) => (Ok(delta), Some(upstream)),
                Err(error) => (Err(error), None),
            })
        })
    }

    async fn next_delta(mut self: Box<Self>) -> ApiResult<(Delta, Box<Self>)> {
        loop {
            match self.call.next_update().await {
                Ok(update) => {
                    for &want in &update.wanted {
                        self.call.supplies.start(want, &self.sequence.request, self.sequence.index, &self.call.seat);
                    }
                    if let Some(delta) = self.sequence.choice.absorb(update) {
                        self.call.seat.caught_up();
                        self.sequence.note_tokens(delta.tokens.len());
                        return Ok((delta, self));
                    }
                }
                // Boxed, so that the streams which never need it stay small.
                Err(interruption) => self = Box::pin(self.resume(interruption)).await?,
            }
        }
    }

    async fn resume(self: Box<Self>, interruption: Interruption) -> ApiResult<Box<Self>> {
        let Self { mut sequence, call: Call { updates, seat, supplies, .. } } = *self;
        drop((updates, supplies));
        sequence.leave(seat, interruption)?;
        sequence.choice.rewind();
        let call = sequence.place(Instant::now()).await?;
        sequence.pool.metrics.resumes.inc();
        sequence.account.resumed();
        let (request_id, replica) = (&*sequence.account.id().shown, &call.seat.replica.id);
        tracing::debug!(request_id, choice = sequence.index, replica, "resumed");
        Ok(Box::new(Self { sequence, call }))
    }
}

impl Sequence {
    async fn place(&mut self, since: Instant) -> ApiResult<Call> {
        let (request, mut full) = (self.request.clone(), Vec::new());
        let prompt = request.prompt_of(self.index);
        let known_tokens = prompt.tokens.len() + self.choice.generated().len();
        let has_media = prompt.media.iter().any(|media| media.description.form() == Form::Pixels);
        let kind = if self.was_accepted { Kind::Resume(known_tokens) } else { Kind::New };
        // When a replica first had no room for this resume, and what it said.
        let mut refusal: Option<(Instant, String)> = None;
        loop {
            self.begin_span();
            let context = prompt.tokens.len() + prompt.max_tokens as usize;
            let demand = Demand { prefixes: &prompt.prefixes, context, kind, has_media, full: &full };
            let seat = match (self.pool.seat(&demand, since).await, &refusal) {
                (Err(error), Some((at, cause))) if error.kind == ErrorKind::Overloaded => {
                    self.await_room(*at, cause).await?;
                    full.clear();
                    continue;
                }
                (seat, _) => seat?,
            };
            self.span.describe(|| [KeyValue::new("flotilla.replica", seat.replica.id.clone())]);
            let (message, connection) = (self.message(&seat)?, &seat.replica.connection);
            let (mut client, mut abandoned) = (connection.client(), Box::pin(connection.abandoned()));
            let interruption = tokio::select! {
                biased;
                () = &mut abandoned => Interruption::Lost(SILENT.into()),
                response = client.generate(message) => match response {
                    Ok(response) => return Ok(Call { updates: response.into_inner(), abandoned, seat, supplies: Supplies::default() }),
                    Err(status) => status.into(),
                },
            };
            match interruption {
                Interruption::Full(error) if self.was_accepted || full.len() + 1 < FULL_REPLICAS_TRIED => {
                    self.span.fail(&error.message);
                    full.push(seat.replica_key);
                    refusal = refusal.or_else(|| self.was_accepted.then(|| (Instant::now(), error.message)));
                }
                interruption => self.leave(seat, interruption)?,
            }
        }
    }

    /// A rollout may yet bring room, as for an adapter. The resume waits outside the pool's line, to hold nobody up.
    async fn await_room(&self, refused_at: Instant, cause: &str) -> ApiResult<()> {
        let patience = self.pool.patience;
        if refused_at.elapsed() >= patience {
            let message = format!("{cause}. The request waited {patience:?} (--resume-timeout)");
            return Err(ErrorKind::Unavailable.because(message));
        }
        sleep(ROOM_RETRY).await;
        Ok(())
    }

    fn begin_span(&mut self) {
        let name = if self.was_accepted { "resume" } else { "generate" };
        self.span = self.account.trace().span(name, SpanKind::Client, Instant::now().into_std());
        let generated = self.choice.generated().len();
        self.span.describe(|| [count("flotilla.choice", self.index), count("flotilla.generated_tokens", generated)]);
    }

    /// `Ok` if the sequence is to try elsewhere.
    fn leave(&mut self, seat: Seat, interruption: Interruption) -> ApiResult<()> {
        let cause = match interruption {
            Interruption::Lost(cause) => cause,
            Interruption::Struck(cause) => {
                self.strikes += 1;
                cause
            }
            Interruption::Full(error) if self.was_accepted => error.message,
            Interruption::Full(error) | Interruption::Fatal(error) => return Err(error),
        };
        self.span.fail(&cause);
        seat.fail(&cause);
        self.losses += 1;
        if self.losses == 1 {
            self.first_lost_at = Instant::now();
        }
        if self.losses >= FRUITLESS_LOSSES && self.first_lost_at.elapsed() >= self.pool.patience {
            return Err(ErrorKind::Unavailable.because(format!(
                "the request lost its replica {} times in a row, over more than {:?} (--resume-timeout): {cause}",
                self.losses, self.pool.patience
            )));
        }
        Ok(())
    }

    /// Tokens that come together share the time since the last. Those that come with the first took no time.
    fn note_tokens(&mut self, count: usize) {
        let now = Instant::now();
        let (time, gaps) = match self.last_token_at.replace(now) {
            Some(last) => (now - last, count),
            None => (Duration::ZERO, count.saturating_sub(1)),
        };
        self.pool.metrics.inter_token_time.observe_shares(time, gaps as u64);
        if self.losses > 0 {
            self.losses = 0;
            self.pool.metrics.resume_pause.observe(now - self.first_lost_at);
        }
    }

    fn message(&self, seat: &Seat) -> ApiResult<GenerateRequest> {
        let (request, generated) = (&self.request, self.choice.generated());
        let prompt = request.prompt_of(self.index);
        // A replica that formed again on less memory may have a shorter context than the request was checked against.
        let (context, known_tokens) = (seat.replica.context_length as usize, prompt.tokens.len() + generated.len());
        if known_tokens + usize::from(prompt.max_tokens > 0) > context {
            return Err(ErrorKind::ContextExceeded.because(format!(
                "This model's maximum context length has fallen to {context} tokens, and the request already has \
                 {known_tokens}"
            )));
        }
        let prompt_logprobs = request.sampling.prompt_logprobs.filter(|_| generated.is_empty());
        Ok(GenerateRequest {
            replica: seat.replica.id.clone(),
            request_id: self.account.id().shown.to_string(),
            choice: self.index % request.n,
            prompt: prompt.tokens.clone(),
            generated: generated.to_vec(),
            max_tokens: prompt.max_tokens.min((context - prompt.tokens.len()) as u32),
            sampling: Some(Sampling { seed: prompt.seed, prompt_logprobs, ..request.sampling.clone() }),
            cache_salt: request.cache_salt.clone().into_bytes(),
            commit: request.model.commit.clone(),
            resumed: self.was_accepted,
            strikes: self.strikes,
            traceparent: self.span.traceparent(),
            media: prompt.media.iter().map(|media| media.description.clone()).collect(),
            conversation_tokens: prompt.conversation_tokens,
            choices: request.n,
            grammar: request.grammar.clone(),
            priority: request.priority,
            adapter: request.adapter.clone(),
        })
    }
}

impl Call {
    async fn next_update(&mut self) -> Result<GenerateUpdate, Interruption> {
        let update = tokio::select! {
            biased;
            update = self.updates.message() => update?,
            () = &mut self.abandoned => return Err(Interruption::Lost(SILENT.into())),
            failure = self.supplies.failure() => return Err(match failure {
                Failure::Content(error) => Interruption::Fatal(error),
                Failure::Delivery(status) => status.into(),
            }),
        };
        self.seat.replica.connection.note_message();
        update.ok_or_else(|| Interruption::Lost("the replica went away before the answer ended".into()))
    }
}

impl From<Status> for Interruption {
    fn from(status: Status) -> Self {
        let cause = status.message();
        // A broken connection may have any code, but only it has a source.
        if status.source().is_some() {
            return Self::Lost(format!("its coordinator cannot be reached: {cause}"));
        }
        match status.code() {
            Code::InvalidArgument => Self::Fatal(ErrorKind::Invalid.because(cause)),
            Code::Internal => Self::Fatal(ErrorKind::Internal.because(format!("generation failed: {cause}"))),
            Code::NotFound => Self::Fatal(ErrorKind::Unavailable.because(cause)),
            Code::ResourceExhausted => Self::Full(ErrorKind::Overloaded.because(cause)),
            Code::Aborted => Self::Struck(cause.into()),
            _ => Self::Lost(cause.into()),
        }
    }
}
