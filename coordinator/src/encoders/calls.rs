//! Has pictures encoded by whichever encoder is free, and by another if that one fails.

use std::time::Duration;

use flotilla_proto::internal::{Content, EncodeRequest, Epoch, Media, worker_client::WorkerClient};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, transport::Channel};

use super::{Encoders, Post};
use crate::{replica::describe, ticks::TICK};

/// One is encoded while the next travels.
const CALLS_AT_ONCE: u32 = 2;
const ATTEMPTS: u32 = 4;
/// A call may fail a moment before its encoder's stream says why.
const WAIT_FOR_VERDICT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Deadlines {
    /// For an encoder's answer.
    pub call: Duration,
    /// While no encoder serves or is loading.
    pub absence: Duration,
}

/// An encoder in one epoch.
#[derive(Clone)]
pub struct Line {
    pub epoch: Epoch,
    pub client: WorkerClient<Channel>,
    pub calls: u32,
    pub ended: CancellationToken,
    /// A call has missed its deadline.
    pub stuck: CancellationToken,
}

/// Some of a line's calls, given back on drop.
struct Booking<'a> {
    encoders: &'a Encoders,
    worker: String,
    line: Line,
    calls: u32,
}

impl Encoders {
    /// An error is for the requests that hold the picture.
    pub async fn encode(&self, media: Media, pixels: Content, deadlines: Deadlines) -> Result<Content, Status> {
        let mut cause = String::new();
        for attempt in 0..ATTEMPTS {
            // A picture that was there when an encoder failed goes alone, so that it takes no other with it.
            let mut booking = self.book(if attempt == 0 { 1 } else { CALLS_AT_ONCE }, deadlines.absence).await?;
            let Line { epoch, client, ended, stuck, .. } = &mut booking.line;
            let request =
                EncodeRequest { epoch: Some(*epoch), media: Some(media.clone()), pixels: Some(pixels.clone()) };
            cause = match ended.run_until_cancelled(timeout(deadlines.call, client.encode(request))).await {
                Some(Ok(Ok(features))) => return Ok(features.into_inner()),
                Some(Ok(Err(status))) if status.code() == Code::InvalidArgument => return Err(status),
                Some(Ok(Err(status))) => describe(&status),
                Some(Err(_)) => {
                    stuck.cancel();
                    format!("it did not answer within {:?}", deadlines.call)
                }
                None => "it was lost".to_owned(),
            };
            let _ = timeout(WAIT_FOR_VERDICT, ended.cancelled()).await;
        }
        Err(Status::internal(format!("{ATTEMPTS} encoders in a row failed on a picture of this request: {cause}")))
    }

    async fn book(&self, calls: u32, patience: Duration) -> Result<Booking<'_>, Status> {
        let (began, mut posts) = (Instant::now(), self.posts.subscribe());
        let mut last_hope = self.turnstile.lock().await;
        loop {
            let mut booking = None;
            self.posts.send_if_modified(|posts| {
                let lines = posts.iter_mut().filter_map(|post| Some((&post.record.worker, post.line.as_mut()?)));
                let free = lines.filter(|(_, line)| line.calls + calls <= CALLS_AT_ONCE);
                if let Some((worker, line)) = free.min_by_key(|(_, line)| line.calls) {
                    line.calls += calls;
                    booking = Some(Booking { encoders: self, worker: worker.clone(), line: line.clone(), calls });
                }
                false
            });
            if posts.borrow_and_update().iter().any(|post| post.record.failure.is_none()) {
                *last_hope = Instant::now();
            }
            if let Some(booking) = booking {
                return Ok(booking);
            }
            if last_hope.max(began).elapsed() >= patience {
                return Err(absence(&posts.borrow(), patience));
            }
            let _ = timeout(TICK, posts.changed()).await;
        }
    }
}

fn absence(posts: &[Post], patience: Duration) -> Status {
    let failure = posts.iter().find_map(|post| post.record.failure.as_ref());
    let cause = failure.map_or("there is no worker for one; add workers", |failure| &failure.cause);
    Status::not_found(format!(
        "no encoder has served the model's pictures for {patience:?} (--resume-timeout): {cause}"
    ))
}

impl Drop for Booking<'_> {
    fn drop(&mut self) {
        self.encoders.posts.send_modify(|posts| {
            let lines = posts.iter_mut().filter(|post| post.record.worker == self.worker).flat_map(|it| &mut it.line);
            lines.filter(|line| line.epoch == self.line.epoch).for_each(|line| line.calls -= self.calls);
        });
    }
}
