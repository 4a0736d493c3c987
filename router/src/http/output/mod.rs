//! From a generation, or an error, to a response.

mod error;
mod logprobs;
mod shapes;
mod sse;

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use serde::Serialize;
pub use sse::stream;

use self::shapes::Body;
use crate::{error::ApiResult, generation::Generation, request::Tokenized, service::off_loop};

/// How the client wants its answer written.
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

pub async fn whole(mut generation: Generation, presentation: Presentation) -> ApiResult<Response> {
    let choices = generation.collect().await?;
    // With logprobs, an answer can run to hundreds of megabytes.
    off_loop(move || Ok(json(&Body::new(&generation, &choices, presentation)))).await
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
