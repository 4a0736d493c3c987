//! Tokenising for its own sake.

use std::sync::Arc;

use super::Chat;
use crate::{
    MediaLimits,
    catalog::Model,
    error::{ApiError, ApiResult, ErrorKind},
    media::{Parts, Planned, Target},
    text::{EncodeError, Overflow},
};

/// Clients count texts that do not fit the context, so the bound is only on the work and the memory.
const MAX_TOKENS: usize = 1 << 20;

pub struct TokenizeRequest {
    pub model: Option<String>,
    pub input: TokenizeInput,
    pub add_special_tokens: Option<bool>,
    pub return_token_strs: bool,
}

pub enum TokenizeInput {
    Text(String),
    Chat(Box<Chat>),
}

pub struct Tokenized {
    pub tokens: Vec<u32>,
    pub token_strs: Option<Vec<String>>,
    pub max_model_len: u32,
}

impl TokenizeInput {
    pub fn either(prompt: Option<String>, chat: Chat) -> ApiResult<Self> {
        match (prompt, chat.messages.is_empty()) {
            (Some(text), true) => Ok(Self::Text(text)),
            (None, false) => Ok(Self::Chat(Box::new(chat))),
            _ => Err(ApiError::field("prompt", "or `messages` must be given, and not both")),
        }
    }
}

impl TokenizeRequest {
    pub fn take_parts(&mut self, target: &Target, limits: &MediaLimits) -> ApiResult<Parts> {
        match &mut self.input {
            TokenizeInput::Text(_) => Ok(Parts::default()),
            TokenizeInput::Chat(chat) => Parts::of_chat(chat, target, limits),
        }
    }

    pub fn run(self, planned: &[Arc<Planned>], model: &Model, context: u32) -> ApiResult<Tokenized> {
        let (field, text, add_by_default) = match self.input {
            TokenizeInput::Text(text) => ("prompt", text, true),
            TokenizeInput::Chat(chat) => ("messages", chat.render(model)?, false),
        };
        let (tokenizer, limit) = (model.tokenizer_for(field)?, MAX_TOKENS.max(context as usize));
        let add_special_tokens = self.add_special_tokens.unwrap_or(add_by_default);
        let encode = |text: &str| {
            tokenizer.encode(text, add_special_tokens, Overflow::Refuse(limit)).map_err(|error| match error {
                EncodeError::TooLong { .. } => {
                    ApiError::field(field, format!("has more than {limit} tokens. Split it"))
                }
                EncodeError::Failed(_) => ErrorKind::Invalid.because(error.to_string()).at(field),
            })
        };
        let tokens = match model.sight.as_ref().ok().filter(|_| field == "messages") {
            Some(sight) => sight.markup.encode(&text, planned, None, field, encode)?.0,
            None => encode(&text)?,
        };
        let spell = |&id: &u32| tokenizer.spelling(id).unwrap_or_default();
        let token_strs = self.return_token_strs.then(|| tokens.iter().map(spell).collect());
        Ok(Tokenized { tokens, token_strs, max_model_len: context })
    }
}
