//! Turns one prompt into tokens that fit the context, with the length that its answer may have.

use std::sync::Arc;

use super::{Prompt, ValidPrompt, valid::Echo};
use crate::{
    balance::Prefixes,
    catalog::Model,
    error::{ApiError, ApiResult, ErrorKind},
    media::{Attached, Planned},
    text::{Detokenizer, EncodeError, Overflow, SpecialTokens},
};

/// What holds for all the prompts of a request.
pub struct PromptRules<'a> {
    pub model: &'a Model,
    pub field: &'static str,
    pub context: u32,
    pub add_special_tokens: bool,
    pub echo: bool,
    pub keep_last: Option<usize>,
    pub cache_salt: &'a str,
    pub max_tokens: Option<u32>,
    /// In place of `max_tokens`, as far as the context allows.
    pub default_max_tokens: u32,
    pub seed: Option<u64>,
    pub is_chat: bool,
    pub planned: &'a [Arc<Planned>],
}

impl PromptRules<'_> {
    pub fn apply(&self, prompt: Prompt) -> ApiResult<ValidPrompt> {
        let (sight, mut media) = (self.model.sight.as_ref().ok(), Vec::new());
        let (mut tokens, mut text) = match prompt {
            Prompt::Text(text) if let Some(sight) = sight.filter(|_| self.is_chat || !self.planned.is_empty()) => {
                let tokens;
                (tokens, media) =
                    sight.markup.encode(&text, self.planned, self.keep_last, self.field, |text| self.encode(text))?;
                (tokens, None)
            }
            Prompt::Text(text) => (self.encode(&text)?, Some(text)),
            Prompt::Embedded(embedded) => {
                let (tokens, rows) = embedded.attach(self.model, self.keep_last)?;
                media.push(rows);
                (tokens, None)
            }
            Prompt::Tokens(ids) => (self.model.check_tokens(self.field, &ids)?, None),
        };
        if let Some(kept) = self.keep_last.filter(|&kept| kept < tokens.len()) {
            tokens.drain(..tokens.len() - kept);
            text = None;
        }
        if tokens.is_empty() {
            return Err(ApiError::field(self.field, "must have at least one token"));
        }
        if tokens.len() + self.max_tokens.unwrap_or(1) as usize > self.context as usize {
            return Err(self.too_long(&tokens.len().to_string(), &media));
        }
        Ok(ValidPrompt {
            max_tokens: self.max_tokens.unwrap_or(self.default_max_tokens.min(self.context - tokens.len() as u32)),
            seed: self.seed.unwrap_or_else(rand::random),
            echo: self.echo.then(|| self.echo_of(text, &tokens)),
            prefixes: prefixes(self.model, &tokens, self.cache_salt, &media),
            conversation_tokens: if self.is_chat { self.model.turn_opening.tokens_before(&tokens) as u32 } else { 0 },
            media,
            tokens,
        })
    }

    fn encode(&self, text: &str) -> ApiResult<Vec<u32>> {
        let overflow = self.keep_last.map_or(Overflow::Refuse(self.context as usize), Overflow::KeepEnd);
        let encoded = self.model.tokenizer_for(self.field)?.encode(text, self.add_special_tokens, overflow);
        let tokens = encoded.map_err(|error| match error {
            EncodeError::TooLong { at_least } => self.too_long(&format!("at least {at_least}"), &[]),
            EncodeError::Failed(_) => ErrorKind::Invalid.because(error.to_string()).at(self.field),
        })?;
        // A tokenizer may have tokens that the model lacks.
        let mut ordinary = tokens.iter().filter(|&&id| !self.model.is_picture_beyond_head(id));
        ordinary.try_for_each(|&id| self.model.check_token(self.field, id.into()).map(drop))?;
        Ok(tokens)
    }

    fn too_long(&self, prompt_tokens: &str, media: &[Attached]) -> ApiError {
        let ranges = media.iter().flat_map(|media| &media.description.ranges);
        let pictures = match ranges.map(|range| range.end - range.start).sum() {
            0_u32 => String::new(),
            _ if self.planned.is_empty() => String::new(),
            tokens => format!(". Pictures and video take {tokens} of the tokens, and `max_pixels` makes them smaller"),
        };
        let (context, answer) = (self.context, self.max_tokens.unwrap_or(1));
        let message = format!(
            "This model's maximum context length is {context} tokens, but the request needs {prompt_tokens} for the \
             prompt and {answer} for the answer. Shorten the prompt or lower `max_tokens`{pictures}"
        );
        ErrorKind::ContextExceeded.because(message).at(self.field)
    }

    /// The client's own text comes back unchanged, even where the tokenizer normalises it.
    fn echo_of(&self, original: Option<String>, tokens: &[u32]) -> Echo {
        let Some(tokenizer) = &self.model.tokenizer else { return Echo::new(String::new(), vec![0; tokens.len()]) };
        let added = original.as_ref().map_or(0, |text| tokenizer.added_prefix_length(text, tokens));
        let mut detokenizer = Detokenizer::from_start(SpecialTokens::Keep);
        let (mut text, mut offsets, mut characters) = (String::new(), vec![0; added], 0);
        for &id in &tokens[added..] {
            offsets.push(characters);
            let start = text.len();
            detokenizer.push(tokenizer, id, &mut text);
            characters += text[start..].chars().count();
        }
        detokenizer.finish(tokenizer, &mut text);
        Echo::new(original.unwrap_or(text), offsets)
    }
}

/// Under cross-attention, every token depends on every picture.
pub fn prefixes(model: &Model, tokens: &[u32], cache_salt: &str, media: &[Attached]) -> Prefixes {
    let reaches_back = model.sight.as_ref().is_ok_and(|sight| sight.vision.uses_cross_attention());
    let hashes = media.iter().map(|Attached { description, .. }| {
        let first = description.ranges.first().filter(|_| !reaches_back);
        (first.map_or(0, |range| range.start as usize), &description.hash[..])
    });
    Prefixes::of(tokens, cache_salt, &hashes.collect::<Vec<_>>())
}
