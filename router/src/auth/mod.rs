//! Who is asking: API keys, on both public protocols.

mod file;
mod keys;

use std::{sync::Arc, time::Duration};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, header::AUTHORIZATION},
    middleware::Next,
    response::Response,
};
use futures::StreamExt;
use tokio::time::timeout;

pub use self::keys::ApiKeys;
use crate::error::{ApiError, ApiResult, ErrorKind};

/// How long the body of a refused request is read and thrown away.
const DISCARD_TIME: Duration = Duration::from_secs(2);

/// The name of the key that a request came with. It is an extension of every request that needed one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyName(Arc<str>);

impl KeyName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// What a protocol tells [`require_key`].
#[derive(Clone)]
pub(crate) struct Gate {
    pub keys: Option<ApiKeys>,
    /// The paths that need no key. Any other does, whether or not it exists.
    pub is_open: fn(&str) -> bool,
    pub refuse: Arc<dyn Fn(ApiError) -> Response + Send + Sync>,
}

pub(crate) async fn require_key(State(gate): State<Gate>, mut request: Request, next: Next) -> Response {
    let Some(keys) = gate.keys.as_ref().filter(|_| !(gate.is_open)(request.uri().path())) else {
        return next.run(request).await;
    };
    match identify(keys, request.headers()) {
        Ok(name) => {
            // Nothing further in can then log it.
            request.headers_mut().remove(AUTHORIZATION);
            request.extensions_mut().insert(name);
            next.run(request).await
        }
        Err(error) => {
            // Most clients read the answer only once they have sent everything, and would otherwise see a reset.
            let mut chunks = request.into_body().into_data_stream();
            tokio::spawn(timeout(DISCARD_TIME, async move { while let Some(Ok(_)) = chunks.next().await {} }));
            (gate.refuse)(error)
        }
    }
}

fn identify(keys: &ApiKeys, headers: &HeaderMap) -> ApiResult<KeyName> {
    let refusal = |message| ErrorKind::Unauthenticated.because(message);
    let key = headers.get(AUTHORIZATION).and_then(|header| bearer_token(header.as_bytes()));
    let key =
        key.ok_or_else(|| refusal("this server needs an API key. Send the header `Authorization: Bearer KEY`"))?;
    keys.name_of(key).ok_or_else(|| refusal("the API key is incorrect, or has been withdrawn"))
}

fn bearer_token(header: &[u8]) -> Option<&[u8]> {
    let (scheme, token) = header.trim_ascii().split_at_checked("bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"bearer ").then(|| token.trim_ascii())
}
