//! From a generation, or an error, to gRPC messages.

use flotilla_proto::v1::{self, FinishReason, choice::StopReason};
use tonic::{Code, Status};

use crate::{
    catalog::{Model, ModelCard},
    error::{ApiError, ErrorKind},
    generation::{Delta, Finish, Generation, ScoredToken, Usage},
    reading::ToolCall,
    request::Tokenized,
};

/// The message travels in a header, where clients allow 8 KiB and a byte may take three.
const MAX_STATUS_BYTES: usize = 2000;

pub trait Reply: Send + 'static {
    fn new(generation: &Generation, deltas: Vec<Delta>, usage: Option<Usage>) -> Self;
}

macro_rules! reply {
    ($($response:ty),*) => {$(
        impl Reply for $response {
            fn new(generation: &Generation, deltas: Vec<Delta>, usage: Option<Usage>) -> Self {
                Self {
                    id: generation.identity.id.clone(),
                    model: generation.identity.model.clone(),
                    created: generation.identity.created,
                    choices: deltas.into_iter().map(|delta| choice(generation, delta)).collect(),
                    usage: usage.map(counts),
                }
            }
        }
    )*};
}

reply!(v1::ChatResponse, v1::CompleteResponse);

fn choice(generation: &Generation, delta: Delta) -> v1::Choice {
    let (request, prompt_token_ids) = (&generation.request, generation.prompt_token_ids(&delta));
    let (finish_reason, stop_reason) = match delta.finish {
        None => (FinishReason::Unspecified, None),
        Some(Finish::Length) => (FinishReason::Length, None),
        Some(Finish::ToolCalls) => (FinishReason::ToolCalls, None),
        Some(Finish::EndToken) => (FinishReason::Stop, None),
        Some(Finish::StopToken(id)) => (FinishReason::Stop, Some(StopReason::StopTokenId(id))),
        Some(Finish::StopString(text)) => (FinishReason::Stop, Some(StopReason::StopString(text))),
    };
    let call = |ToolCall { id, name, arguments, .. }| v1::ToolCall { id, name, arguments };
    v1::Choice {
        index: delta.index,
        text: delta.text,
        reasoning_content: delta.aside.reasoning,
        tool_calls: delta.aside.calls.into_iter().map(call).collect(),
        finish_reason: finish_reason.into(),
        stop_reason,
        token_ids: if request.return_token_ids { delta.tokens } else { Vec::new() },
        logprobs: logprobs(&request.model, &delta.logprobs),
        prompt_token_ids: prompt_token_ids.unwrap_or_default().to_vec(),
        prompt_logprobs: logprobs(&request.model, &delta.opening.unwrap_or_default().prompt_logprobs),
    }
}

fn logprobs(model: &Model, tokens: &[ScoredToken]) -> Vec<v1::TokenLogprobs> {
    let token = |id, logprob| {
        let bytes = model.token_bytes(id);
        v1::Token { id, text: String::from_utf8_lossy(bytes).into_owned(), bytes: bytes.to_vec(), logprob }
    };
    let position = |scored: &ScoredToken| v1::TokenLogprobs {
        token: Some(token(scored.id, scored.logprob)),
        top_logprobs: scored.alternatives.iter().map(|&(id, logprob)| token(id, Some(logprob))).collect(),
    };
    tokens.iter().map(position).collect()
}

fn counts(usage: Usage) -> v1::Usage {
    let Usage { prompt_tokens, cached_tokens, completion_tokens, reasoning_tokens } = usage;
    v1::Usage { prompt_tokens, completion_tokens, total_tokens: usage.total_tokens(), cached_tokens, reasoning_tokens }
}

pub fn embedded(generation: &Generation, vectors: Vec<Vec<f32>>) -> v1::EmbedResponse {
    let v1::CompleteResponse { id, model, created, usage, .. } =
        Reply::new(generation, Vec::new(), Some(generation.usage));
    let embeddings = vectors.into_iter().map(|values| v1::Embedding { values }).collect();
    v1::EmbedResponse { id, model, created, embeddings, usage }
}

pub fn model(ModelCard { id, created, max_model_len, parent }: ModelCard) -> v1::Model {
    v1::Model { id, max_model_len, created, parent: parent.unwrap_or_default() }
}

pub fn tokenized(Tokenized { tokens, token_strs, max_model_len }: Tokenized) -> v1::TokenizeResponse {
    v1::TokenizeResponse { tokens, token_strs: token_strs.unwrap_or_default(), max_model_len }
}

pub fn status(ApiError { kind, message, .. }: ApiError) -> Status {
    let code = match kind {
        ErrorKind::Invalid | ErrorKind::ContextExceeded => Code::InvalidArgument,
        ErrorKind::Unauthenticated => Code::Unauthenticated,
        ErrorKind::UnknownModel => Code::NotFound,
        ErrorKind::UnknownRoute | ErrorKind::WrongMethod => Code::Unimplemented,
        ErrorKind::DeadlineExceeded => Code::DeadlineExceeded,
        ErrorKind::TooLarge => Code::OutOfRange,
        ErrorKind::Stalled => Code::Aborted,
        ErrorKind::Overloaded => Code::ResourceExhausted,
        ErrorKind::Unavailable => Code::Unavailable,
        ErrorKind::Internal => Code::Internal,
    };
    Status::new(code, &message[..message.floor_char_boundary(MAX_STATUS_BYTES)])
}
