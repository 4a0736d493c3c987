//! The one form that both protocols give a request, and the checks that make it a [`ValidRequest`].
//! Numbers are wide here, so that each range is checked in one place.

mod conversation;
mod embedded;
mod embedding;
mod prompt;
mod sampling;
mod tokenize;
mod valid;

use serde_json::{Map, Value};

pub use embedded::Embedded;
pub use embedding::{Embedding, EmbeddingOptions};
pub use tokenize::{TokenizeInput, TokenizeRequest, Tokenized};
pub use valid::{ValidPrompt, ValidRequest};

use crate::{
    MediaLimits,
    error::ApiResult,
    media::{MediaInput, Parts, Target},
};

pub struct Request {
    pub model: Option<String>,
    pub input: Input,
    pub options: Options,
}

pub enum Input {
    Chat(Box<Chat>),
    Prompts {
        prompts: Vec<Prompt>,
        echo: bool,
    },
    /// A text whose placeholders stand for these content parts, which the client gave as `field`.
    Illustrated {
        text: String,
        parts: Vec<Value>,
        field: &'static str,
    },
}

pub enum Prompt {
    Text(String),
    Tokens(Vec<i64>),
    Embedded(Embedded),
}

#[derive(Default)]
pub struct Chat {
    /// In OpenAI's form, not yet checked.
    pub messages: Vec<Value>,
    /// An array in OpenAI's form, not yet checked.
    pub tools: Option<Value>,
    pub wishes: crate::reading::Wishes,
    pub variables: Map<String, Value>,
    pub reasoning_effort: Option<String>,
    pub add_generation_prompt: Option<bool>,
    pub continue_final_message: bool,
    pub media: MediaInput,
}

/// `None` takes the default.
#[derive(Default)]
pub struct Options {
    pub max_tokens: Option<i64>,
    pub min_tokens: Option<i64>,
    pub n: Option<i64>,
    pub seed: Option<i64>,
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    pub top_k: Option<i64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    pub presence_penalty: Option<f64>,
    pub frequency_penalty: Option<f64>,
    pub logit_bias: Vec<(i64, f64)>,
    pub stop: Vec<String>,
    pub stop_token_ids: Vec<i64>,
    pub ignore_eos: bool,
    pub include_stop_str_in_output: bool,
    /// The number of alternatives to report with each token's logprob.
    pub logprobs: Option<i64>,
    pub prompt_logprobs: Option<i64>,
    pub add_special_tokens: Option<bool>,
    pub skip_special_tokens: Option<bool>,
    pub truncate_prompt_tokens: Option<i64>,
    pub cache_salt: String,
    pub forced_token_ids: Vec<i64>,
    pub return_token_ids: bool,
    pub constraint: Option<crate::grammar::Constraint>,
    /// The request wants a vector for each prompt, and no answer.
    pub embedding: Option<EmbeddingOptions>,
    pub priority: i64,
    pub deadline_ms: Option<i64>,
    /// A route's own, in place of those of a chat or a completion.
    pub default_max_tokens: Option<u32>,
    pub id_prefix: Option<&'static str>,
}

impl Input {
    /// The field that errors about the prompt name.
    fn field(&self) -> &'static str {
        match self {
            Self::Chat(_) => "messages",
            Self::Prompts { .. } | Self::Illustrated { .. } => "prompt",
        }
    }

    /// Must come before the request is validated. It may block.
    pub fn take_parts(&mut self, target: &Target, limits: &MediaLimits) -> ApiResult<Parts> {
        match self {
            Self::Chat(chat) => Parts::of_chat(chat, target, limits),
            Self::Prompts { .. } => Ok(Parts::default()),
            Self::Illustrated { parts, field, .. } => Parts::of_list(&std::mem::take(parts), field, target, limits),
        }
    }
}
