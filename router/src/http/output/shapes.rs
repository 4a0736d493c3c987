//! OpenAI's response bodies and stream chunks. They borrow from the generation, so writing a token copies it once.

use axum::response::Response;
use serde::Serialize;

use super::{
    Batch, Delivery, Endpoint, Presentation, Shape, StreamedUsage, json,
    logprobs::{Logprobs, PromptLogprobs, Speller},
};
use crate::generation::{self, Delta, Finish, Generation};

#[derive(Serialize)]
struct Body<'a> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    choices: Vec<Choice<'a>>,
    /// Null in the chunks before the one that has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Option<Usage>>,
    #[serde(flatten)]
    prompt: Option<PromptDetails<'a>>,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: u32,
    #[serde(flatten)]
    content: Content<'a>,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_reason: Option<Option<StopReason<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<&'a [u32]>,
    #[serde(flatten)]
    prompt: Option<PromptDetails<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Content<'a> {
    Text(&'a str),
    Message(Message<'a>),
    Delta(Message<'a>),
}

#[derive(Serialize)]
struct Message<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    /// Null in a whole message that is only calls or reasoning, and absent from such a delta.
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<Option<&'a str>>,
    /// vLLM's older name and SGLang's, then vLLM's newer.
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning_content: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ToolCall<'a>>,
}

#[derive(Serialize)]
struct ToolCall<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<u32>,
    id: &'a str,
    r#type: &'static str,
    function: Function<'a>,
}

#[derive(Serialize)]
struct Function<'a> {
    name: &'a str,
    arguments: &'a str,
}

#[derive(Serialize)]
#[serde(untagged)]
enum StopReason<'a> {
    Text(&'a str),
    Token(u32),
}

/// vLLM puts these in each choice of a completion, and at the top of a chat's body.
#[derive(Serialize)]
struct PromptDetails<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs<'a>>,
}

#[derive(Serialize)]
struct Usage {
    prompt_tokens: u32,
    completion_tokens: u32,
    total_tokens: u32,
    prompt_tokens_details: PromptTokensDetails,
    #[serde(skip_serializing_if = "Option::is_none")]
    completion_tokens_details: Option<CompletionTokensDetails>,
}

#[derive(Serialize)]
struct CompletionTokensDetails {
    reasoning_tokens: u32,
}

#[derive(Serialize)]
struct PromptTokensDetails {
    cached_tokens: u32,
}

impl Shape for Presentation {
    fn is_streamed(&self) -> bool {
        self.delivery != Delivery::Whole
    }

    fn whole(self, generation: &Generation, choices: Vec<Delta>) -> Response {
        json(&Body::new(generation, &choices, self))
    }

    fn advance(&mut self, generation: &Generation, delta: Delta, batch: &mut Batch) {
        batch.data(&Body::new(generation, &[delta], *self));
    }

    fn end(&mut self, generation: &Generation, batch: &mut Batch) {
        if self.delivery != Delivery::Streamed(StreamedUsage::Never) {
            batch.data(&Body::new(generation, &[], *self));
        }
        batch.done();
    }
}

impl<'a> Body<'a> {
    /// With no deltas, it is the chunk that ends a stream with its usage.
    fn new(generation: &'a Generation, deltas: &'a [Delta], presentation: Presentation) -> Self {
        let mut choices: Vec<_> = deltas.iter().map(|delta| Choice::new(generation, delta, presentation)).collect();
        let prompt = match presentation.endpoint {
            Endpoint::Chat => choices.iter_mut().map(|choice| choice.prompt.take()).reduce(Option::or).flatten(),
            Endpoint::Completion => None,
        };
        Self {
            id: &generation.identity.id,
            object: match (presentation.endpoint, presentation.delivery) {
                (Endpoint::Chat, Delivery::Whole) => "chat.completion",
                (Endpoint::Chat, Delivery::Streamed(_)) => "chat.completion.chunk",
                (Endpoint::Completion, _) => "text_completion",
            },
            created: generation.identity.created,
            model: &generation.identity.model,
            choices,
            usage: match presentation.delivery {
                Delivery::Streamed(StreamedUsage::Never) => None,
                Delivery::Streamed(StreamedUsage::AtEnd) if !deltas.is_empty() => Some(None),
                _ => Some(Some(generation.usage.into())),
            },
            prompt,
        }
    }
}

impl<'a> Choice<'a> {
    fn new(generation: &'a Generation, delta: &'a Delta, presentation: Presentation) -> Self {
        let request = &generation.request;
        let speller = Speller { model: &request.model, names: presentation.token_names };
        let message = Message::new(delta, presentation.is_streamed(), request.reading.may_call());
        Self {
            index: delta.index,
            content: match (presentation.endpoint, presentation.delivery) {
                (Endpoint::Chat, Delivery::Whole) => Content::Message(message),
                (Endpoint::Chat, Delivery::Streamed(_)) => Content::Delta(message),
                (Endpoint::Completion, _) => Content::Text(&delta.text),
            },
            logprobs: request.sampling.logprobs.map(|_| speller.logprobs(presentation.endpoint, &delta.logprobs)),
            finish_reason: delta.finish.as_ref().map(Finish::reason),
            stop_reason: delta.finish.as_ref().map(|finish| match finish {
                Finish::StopString(text) => Some(StopReason::Text(text)),
                Finish::StopToken(id) => Some(StopReason::Token(*id)),
                Finish::EndToken | Finish::Length | Finish::ToolCalls => None,
            }),
            token_ids: request.return_token_ids.then_some(&delta.tokens),
            prompt: delta.opening.as_ref().map(|opening| PromptDetails {
                prompt_token_ids: generation.prompt_token_ids(delta),
                prompt_logprobs: request.prompt_logprobs.map(|_| speller.prompt_logprobs(&opening.prompt_logprobs)),
            }),
        }
    }
}

impl<'a> Message<'a> {
    fn new(delta: &'a Delta, is_streamed: bool, may_call: bool) -> Self {
        let call = |call: &'a crate::reading::ToolCall| ToolCall {
            index: is_streamed.then_some(call.index),
            id: &call.id,
            r#type: "function",
            function: Function { name: &call.name, arguments: &call.arguments },
        };
        let has_content = !delta.text.is_empty() || (delta.aside.is_empty() && !(is_streamed && may_call));
        Self {
            role: delta.opening.as_ref().map(|_| "assistant"),
            content: (has_content || !is_streamed).then_some(has_content.then_some(&delta.text)),
            reasoning_content: &delta.aside.reasoning,
            reasoning: &delta.aside.reasoning,
            tool_calls: delta.aside.calls.iter().map(call).collect(),
        }
    }
}

impl From<generation::Usage> for Usage {
    fn from(usage: generation::Usage) -> Self {
        Self {
            prompt_tokens: usage.prompt_tokens,
            completion_tokens: usage.completion_tokens,
            total_tokens: usage.total_tokens(),
            prompt_tokens_details: PromptTokensDetails { cached_tokens: usage.cached_tokens },
            completion_tokens_details: (usage.reasoning_tokens > 0)
                .then_some(CompletionTokensDetails { reasoning_tokens: usage.reasoning_tokens }),
        }
    }
}
