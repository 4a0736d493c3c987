//! Gives each call, in either protocol, the id that its response, its logs and its trace carry.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use axum::http::{HeaderMap, HeaderName, HeaderValue, Request, Response};
use futures::{TryFutureExt, future::BoxFuture};
use tower::Service;

const HEADER: HeaderName = HeaderName::from_static("x-request-id");
const MOST_BYTES: usize = 128;

#[derive(Clone)]
pub struct RequestId {
    /// The client's, if it sent a plain one, and otherwise `unique`.
    pub shown: Arc<str>,
    /// The router's own, which no client can make two requests share.
    pub unique: Arc<str>,
}

impl RequestId {
    pub fn new(headers: &HeaderMap) -> Self {
        let unique = Arc::<str>::from(format!("{:032x}", rand::random::<u128>()));
        let given = headers.get(HEADER).and_then(|value| value.to_str().ok()).filter(|id| is_plain(id));
        Self { shown: given.map_or_else(|| unique.clone(), Arc::from), unique }
    }
}

fn is_plain(id: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:/+=@".contains(&byte);
    (1..=MOST_BYTES).contains(&id.len()) && id.bytes().all(allowed)
}

/// Puts a [`RequestId`] among each request's extensions, and in its response's headers.
#[derive(Clone)]
pub struct Identify<S>(pub S);

impl<S, In, Out> Service<Request<In>> for Identify<S>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send + 'static>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<In>) -> Self::Future {
        let id = RequestId::new(request.headers());
        let header = HeaderValue::from_str(&id.shown);
        request.extensions_mut().insert(id);
        Box::pin(self.0.call(request).map_ok(|mut response| {
            response.headers_mut().extend(header.map(|value| (HEADER, value)));
            response
        }))
    }
}
