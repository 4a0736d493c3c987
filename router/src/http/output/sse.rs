//! Streams a generation as server-sent events.

use std::{io, slice, sync::Arc, time::Duration};

use axum::{
    http::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderName},
    response::{IntoResponse, Response},
};
use futures::{StreamExt, future::BoxFuture, stream};
use serde::Serialize;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

use super::{Delivery, Presentation, StreamedUsage, error, shapes::Body};
use crate::{
    error::ApiResult,
    generation::{Delta, Generation},
    service::Service,
};

/// Proxies close a connection that is silent for long.
const KEEP_ALIVE: Duration = Duration::from_secs(5);
const DONE: &[u8] = b"data: [DONE]\n\n";
const USUAL_EVENT_BYTES: usize = 384;

type Start = BoxFuture<'static, ApiResult<Generation>>;

enum Progress {
    Starting(Start),
    Running(Box<Generation>),
}

struct Events {
    progress: Progress,
    presentation: Presentation,
    keep_alive: Interval,
    has_ended: bool,
}

/// The status waits for the first event, so that an error before the first token is a real one.
pub async fn stream(service: Arc<Service>, start: Start, presentation: Presentation) -> ApiResult<Response> {
    let mut keep_alive = interval_at(Instant::now() + KEEP_ALIVE, KEEP_ALIVE);
    keep_alive.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut events =
        Box::new(Events { progress: Progress::Starting(start), presentation, keep_alive, has_ended: false });
    let first = events.next().await?;
    let rest = stream::unfold((events, service), |(mut events, service)| async {
        if events.has_ended {
            return None;
        }
        let bytes = events.next().await.unwrap_or_else(|failure| {
            service.metrics.count_error(failure.kind);
            events.end(Some(event(&error::body(&failure))))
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

impl Events {
    async fn next(&mut self) -> ApiResult<io::Result<Vec<u8>>> {
        let (delta, generation) = tokio::select! {
            biased;
            next = self.progress.next() => next?,
            _ = self.keep_alive.tick() => return Ok(Ok(b": keep-alive\n\n".to_vec())),
        };
        self.keep_alive.reset();
        let chunk = |deltas| event(&Body::new(generation, deltas, self.presentation));
        if let Some(delta) = &delta {
            return Ok(chunk(slice::from_ref(delta)));
        }
        let usage = (self.presentation.delivery != Delivery::Streamed(StreamedUsage::Never)).then(|| chunk(&[]));
        Ok(self.end(usage))
    }

    fn end(&mut self, last: Option<io::Result<Vec<u8>>>) -> io::Result<Vec<u8>> {
        self.has_ended = true;
        Ok([&last.transpose()?.unwrap_or_default(), DONE].concat())
    }
}

fn event(data: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(USUAL_EVENT_BYTES);
    bytes.extend_from_slice(b"data: ");
    serde_json::to_writer(&mut bytes, data)?;
    bytes.extend_from_slice(b"\n\n");
    Ok(bytes)
}
