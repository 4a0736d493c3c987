//! The three shapes that logprobs have: OpenAI's for chat and for completions, and vLLM's for a prompt.

use std::{borrow::Cow, fmt::Write};

use serde::{Serialize, Serializer};

use super::{Endpoint, TokenNames};
use crate::{catalog::Model, generation::ScoredToken};

#[derive(Serialize)]
#[serde(untagged)]
pub enum Logprobs<'a> {
    Chat {
        content: Vec<ChatToken<'a>>,
    },
    Completion {
        tokens: Vec<Cow<'a, str>>,
        token_logprobs: Vec<Option<f32>>,
        top_logprobs: Vec<Option<Object<Cow<'a, str>, f32>>>,
        text_offset: Vec<usize>,
    },
}

#[derive(Serialize)]
pub struct ChatToken<'a> {
    token: Cow<'a, str>,
    logprob: Option<f32>,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<ChatToken<'a>>>,
}

pub type PromptLogprobs<'a> = Vec<Option<Object<u32, RankedToken<'a>>>>;

#[derive(Serialize)]
pub struct RankedToken<'a> {
    logprob: f32,
    /// Unknown for a token outside the alternatives.
    rank: Option<usize>,
    decoded_token: Cow<'a, str>,
}

/// A JSON object that keeps its order, and the first value given for each key.
pub struct Object<K, V>(Vec<(K, V)>);

impl<K: PartialEq, V> FromIterator<(K, V)> for Object<K, V> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let mut distinct: Vec<(K, V)> = Vec::new();
        for (key, value) in entries {
            if distinct.iter().all(|(seen, _)| *seen != key) {
                distinct.push((key, value));
            }
        }
        Self(distinct)
    }
}

impl<K: Serialize, V: Serialize> Serialize for Object<K, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

#[derive(Clone, Copy)]
pub struct Speller<'a> {
    pub model: &'a Model,
    pub names: TokenNames,
}

impl<'a> Speller<'a> {
    pub fn logprobs(self, endpoint: Endpoint, tokens: &[ScoredToken]) -> Logprobs<'a> {
        let alternatives =
            |token| candidates(token).map(|all| all.map(|(id, logprob)| (self.key(id), logprob)).collect());
        match endpoint {
            Endpoint::Chat => Logprobs::Chat { content: tokens.iter().map(|token| self.chat_token(token)).collect() },
            Endpoint::Completion => Logprobs::Completion {
                tokens: tokens.iter().map(|token| self.key(token.id)).collect(),
                token_logprobs: tokens.iter().map(|token| token.logprob).collect(),
                top_logprobs: tokens.iter().map(alternatives).collect(),
                text_offset: tokens.iter().map(|token| token.offset).collect(),
            },
        }
    }

    pub fn prompt_logprobs(self, tokens: &[ScoredToken]) -> PromptLogprobs<'a> {
        let ranked = |token: &ScoredToken| {
            let entry = |((id, logprob), rank)| {
                let rank = Some(rank).filter(|&rank| rank <= token.alternatives.len());
                (id, RankedToken { logprob, rank, decoded_token: self.name(id) })
            };
            Some(candidates(token)?.zip(1..).map(entry).collect())
        };
        tokens.iter().map(ranked).collect()
    }

    pub fn chat_token(self, token: &ScoredToken) -> ChatToken<'a> {
        let entry = |id, logprob, top_logprobs| ChatToken {
            token: self.name(id),
            logprob,
            bytes: self.model.token_bytes(id),
            top_logprobs,
        };
        let alternatives = token.alternatives.iter().map(|&(id, logprob)| entry(id, Some(logprob), None));
        entry(token.id, token.logprob, Some(alternatives.collect()))
    }

    fn name(self, id: u32) -> Cow<'a, str> {
        match (self.names, self.model.token_bytes(id)) {
            (TokenNames::Ids, _) | (_, []) => format!("token_id:{id}").into(),
            (TokenNames::Text, bytes) => String::from_utf8_lossy(bytes),
        }
    }

    /// A name to use as a key, where all parts of characters must not become the same U+FFFD. The spelling is OpenAI's.
    fn key(self, id: u32) -> Cow<'a, str> {
        let bytes = self.model.token_bytes(id);
        if self.names == TokenNames::Ids || str::from_utf8(bytes).is_ok() {
            return self.name(id);
        }
        let mut key = "bytes:".to_owned();
        for byte in bytes {
            let _infallible = write!(key, "\\x{byte:02x}");
        }
        key.into()
    }
}

/// The alternatives, then the token itself.
fn candidates(token: &ScoredToken) -> Option<impl Iterator<Item = (u32, f32)>> {
    Some(token.alternatives.iter().copied().chain([(token.id, token.logprob?)]))
}
