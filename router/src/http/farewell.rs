//! Lets HTTP clients go without a failed request. One whose kept-alive connection closes unannounced may already have
//! sent its next request on it.

use std::{sync::Arc, time::Duration};

use axum::{
    body::Body,
    extract::State,
    http::{
        HeaderValue,
        header::{CONNECTION, CONTENT_TYPE},
    },
    response::Response,
};
use futures::StreamExt;
use tokio::time::sleep;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::service::Service;

/// How long a client has to send another request after its stream ends, and be told to leave.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Farewell {
    begun: CancellationToken,
    /// The streams whose headers went out before it began.
    unwarned: TaskTracker,
}

impl Farewell {
    pub fn begin(&self) {
        self.begun.cancel();
        self.unwarned.close();
    }

    pub fn has_begun(&self) -> bool {
        self.begun.is_cancelled()
    }

    /// If it has begun, this waits until every busy client has had the chance to hear of it.
    pub async fn finish(&self) {
        if self.has_begun() {
            self.unwarned.wait().await;
            sleep(LINGER).await;
        }
    }
}

pub async fn announce(State(service): State<Arc<Service>>, mut response: Response) -> Response {
    if service.farewell.has_begun() {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    } else if response.headers().get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"text/event-stream")) {
        let token = service.farewell.unwarned.token();
        return response.map(|body| Body::from_stream(body.into_data_stream().inspect(move |_| _ = &token)));
    }
    response
}
