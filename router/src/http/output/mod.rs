//! From a generation, or an error, to a response.

mod error;
mod logprobs;
mod responses;
mod sglang;
mod shapes;
mod sse;

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use serde::Serialize;

use self::sse::Batch;
pub use self::{responses::Responder, sglang::Native, sse::stream};
use crate::{
    error::{ApiError, ApiResult},
    generation::{Delta, Generation},
    request::Tokenized,
    service::off_loop,
};

/// How one of the APIs writes an answer, whole or as events.
pub trait Shape: Send + 'static {
    /// Its own names for fields that errors mention.
    const FIELD_NAMES: &[(&str, &str)] = &[];

    fn is_streamed(&self) -> bool;

    fn whole(self, generation: &Generation, choices: Vec<Delta>) -> Response;

    fn advance(&mut self, generation: &Generation, delta: Delta, batch: &mut Batch);

    fn end(&mut self, generation: &Generation, batch: &mut Batch);

    /// Ends a stream that has begun.
    fn fail(&mut self, failure: &ApiError, batch: &mut Batch) {
        batch.data(&error::body(failure));
        batch.done();
    }
}

/// How the client of a chat or a completion wants its answer written.
#[derive(Clone, Copy)]
pub struct Presentation {
    pub endpoint: Endpoint,
    pub delivery: Delivery,
    pub token_names: TokenNames,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Completion,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    Whole,
    Streamed(StreamedUsage),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StreamedUsage {
    Never,
    AtEnd,
    Always,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TokenNames {
    Text,
    Ids,
}

pub async fn whole(mut generation: Generation, shape: impl Shape) -> ApiResult<Response> {
    let choices = generation.collect().await?;
    // With logprobs, an answer can run to hundreds of megabytes.
    off_loop(move || Ok(shape.whole(&generation, choices))).await
}

pub fn tokenized(tokenized: &Tokenized) -> Response {
    #[derive(Serialize)]
    struct Body<'a> {
        count: usize,
        max_model_len: u32,
        tokens: &'a [u32],
        token_strs: Option<&'a [String]>,
    }
    let Tokenized { tokens, token_strs, max_model_len } = tokenized;
    json(&Body { count: tokens.len(), max_model_len: *max_model_len, tokens, token_strs: token_strs.as_deref() })
}

pub fn json(body: &impl Serialize) -> Response {
    Json(body).into_response()
}
