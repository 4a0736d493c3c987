//! Streams a generation as server-sent events.

use std::{io, sync::Arc, time::Duration};

use axum::{
    http::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderName},
    response::{IntoResponse, Response},
};
use futures::{StreamExt, future::BoxFuture, stream};
use serde::Serialize;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

use super::Shape;
use crate::{
    error::ApiResult,
    generation::{Delta, Generation},
    service::Service,
};

/// Proxies close a connection that is silent for long.
const KEEP_ALIVE: Duration = Duration::from_secs(5);
const USUAL_EVENT_BYTES: usize = 384;

type Start = BoxFuture<'static, ApiResult<Generation>>;

enum Progress {
    Starting(Start),
    Running(Box<Generation>),
}

struct Events<S> {
    progress: Progress,
    shape: S,
    keep_alive: Interval,
    has_ended: bool,
}

/// Events that go out together.
pub struct Batch(io::Result<Vec<u8>>);

/// The status waits for the first event, so that an error before the first token is a real one.
pub async fn stream(service: Arc<Service>, start: Start, shape: impl Shape) -> ApiResult<Response> {
    let mut keep_alive = interval_at(Instant::now() + KEEP_ALIVE, KEEP_ALIVE);
    keep_alive.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut events = Box::new(Events { progress: Progress::Starting(start), shape, keep_alive, has_ended: false });
    let first = events.next().await?;
    let rest = stream::unfold((events, service), |(mut events, service)| async {
        if events.has_ended {
            return None;
        }
        let bytes = events.next().await.unwrap_or_else(|failure| {
            service.metrics.count_error(failure.kind);
            let mut batch = Batch::new();
            events.shape.fail(&failure, &mut batch);
            events.has_ended = true;
            batch.0
        });
        Some((bytes, (events, service)))
    });
    let headers = [
        (CONTENT_TYPE, "text/event-stream; charset=utf-8"),
        (CACHE_CONTROL, "no-cache"),
        (HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    Ok((headers, axum::body::Body::from_stream(stream::iter([first]).chain(rest))).into_response())
}

impl Progress {
    /// Nothing is lost if the future is dropped.
    async fn next(&mut self) -> ApiResult<(Option<Delta>, &Generation)> {
        loop {
            match self {
                Self::Starting(start) => *self = Self::Running(Box::new(start.await?)),
                Self::Running(generation) => return Ok((generation.next().await?, generation)),
            }
        }
    }
}

impl<S: Shape> Events<S> {
    async fn next(&mut self) -> ApiResult<io::Result<Vec<u8>>> {
        let mut batch = Batch::new();
        while batch.0.as_ref().is_ok_and(Vec::is_empty) && !self.has_ended {
            let (delta, generation) = tokio::select! {
                biased;
                next = self.progress.next() => next?,
                _ = self.keep_alive.tick() => return Ok(Ok(b": keep-alive\n\n".to_vec())),
            };
            self.has_ended = delta.is_none();
            match delta {
                Some(delta) => self.shape.advance(generation, delta, &mut batch),
                None => self.shape.end(generation, &mut batch),
            }
        }
        self.keep_alive.reset();
        Ok(batch.0)
    }
}

impl Batch {
    fn new() -> Self {
        Self(Ok(Vec::with_capacity(USUAL_EVENT_BYTES)))
    }

    pub fn data(&mut self, data: &impl Serialize) {
        self.write("data: ");
        if let Ok(bytes) = &mut self.0
            && let Err(error) = serde_json::to_writer(bytes, data)
        {
            self.0 = Err(error.into());
        }
        self.write("\n\n");
    }

    pub fn named(&mut self, name: &str, data: &impl Serialize) {
        self.write(&format!("event: {name}\n"));
        self.data(data);
    }

    pub fn done(&mut self) {
        self.write("data: [DONE]\n\n");
    }

    fn write(&mut self, text: &str) {
        if let Ok(bytes) = &mut self.0 {
            bytes.extend_from_slice(text.as_bytes());
        }
    }
}
