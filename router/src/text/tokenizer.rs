//! A checkpoint's tokenizer, with what `tokenizer_config.json` adds to it.

use std::str::FromStr;

use flotilla_models::{TokenizerConfig, TokenizerFormat};
use tokenizers::AddedToken;

use super::{sentencepiece::SentencePiece, tiktoken, vocabulary::Vocabulary};

/// A long text is measured in chunks of this size, so that one far too long is never tokenised whole.
const CHUNK_BYTES: usize = 64 << 10;
/// How many more tokens a text may seem to have for each place where it is cut.
const TOKENS_PER_CUT: usize = 64;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// Encodes in place of `inner`.
    sentencepiece: Option<SentencePiece>,
    pub(super) vocabulary: Vocabulary,
    /// What the tokenizer itself puts before and after a text.
    prefix: Vec<u32>,
    suffix: Vec<u32>,
}

/// What becomes of a text that is found to have more than so many tokens.
#[derive(Clone, Copy)]
pub enum Overflow {
    Refuse(usize),
    /// Only its end is wanted: at least this many tokens.
    KeepEnd(usize),
}

#[derive(Debug, thiserror::Error)]
pub enum EncodeError {
    #[error("the text has more than {at_least} tokens")]
    TooLong { at_least: usize },
    #[error("the text cannot be tokenised: {0}")]
    Failed(#[from] tokenizers::Error),
}

impl Tokenizer {
    /// `model_vocabulary` is the number of rows in the model's embedding.
    pub fn read(file: &TokenizerFormat, config: &TokenizerConfig, model_vocabulary: usize) -> tokenizers::Result<Self> {
        match file {
            TokenizerFormat::Json(json) => Self::new(json, config, model_vocabulary),
            TokenizerFormat::Tiktoken(dialect, ranks) => {
                Self::new(&tiktoken::to_json(*dialect, ranks)?.to_string(), config, model_vocabulary)
            }
            TokenizerFormat::SentencePiece(bytes) => {
                let (encoder, inner) = SentencePiece::read(bytes, config)?;
                // Llama's class adds a BOS unless it is told not to.
                let is_llama = config.class.as_ref().is_none_or(|class| class.starts_with("Llama"));
                let mut config =
                    TokenizerConfig { add_bos_token: config.add_bos_token.or(Some(is_llama)), ..config.clone() };
                config.special_tokens.entry("bos_token".to_owned()).or_insert_with(|| "<s>".to_owned());
                Ok(Self { sentencepiece: Some(encoder), ..Self::configure(inner, &config, model_vocabulary)? })
            }
        }
    }

    pub fn new(json: &str, config: &TokenizerConfig, model_vocabulary: usize) -> tokenizers::Result<Self> {
        Self::configure(tokenizers::Tokenizer::from_str(json)?, config, model_vocabulary)
    }

    fn configure(
        mut inner: tokenizers::Tokenizer,
        config: &TokenizerConfig,
        model_vocabulary: usize,
    ) -> tokenizers::Result<Self> {
        inner.with_padding(None).with_truncation(None)?;
        add_configured_tokens(&mut inner, config)?;

        let sample = inner.encode("a", true)?;
        let (ids, is_added) = (sample.get_ids(), sample.get_special_tokens_mask());
        let start = is_added.iter().take_while(|&&added| added == 1).count();
        let end = ids.len() - is_added[start..].iter().rev().take_while(|&&added| added == 1).count();
        let configured = |wanted: Option<bool>, name: &str, own: &[u32]| match wanted {
            Some(false) => Vec::new(),
            Some(true) if own.is_empty() => {
                config.special_tokens.get(name).and_then(|token| inner.token_to_id(token)).into_iter().collect()
            }
            _ => own.to_vec(),
        };
        Ok(Self {
            prefix: configured(config.add_bos_token, "bos_token", &ids[..start]),
            suffix: configured(config.add_eos_token, "eos_token", &ids[end..]),
            vocabulary: Vocabulary::new(&inner, model_vocabulary),
            inner,
            sentencepiece: None,
        })
    }

    /// A text that only just overflows is still returned whole, for the caller to count exactly.
    pub fn encode(&self, text: &str, add_special_tokens: bool, overflow: Overflow) -> Result<Vec<u32>, EncodeError> {
        let (Overflow::Refuse(limit) | Overflow::KeepEnd(limit)) = overflow;
        let text = match (self.overflowing_end(text, limit)?, overflow) {
            (None, _) => text,
            (Some((end, _)), Overflow::KeepEnd(_)) => end,
            (Some((_, at_least)), Overflow::Refuse(_)) => return Err(EncodeError::TooLong { at_least }),
        };
        let ids = self.ids(text)?;
        if !add_special_tokens {
            return Ok(ids);
        }
        // A template may have written the BOS already.
        let ids = ids.strip_prefix(&self.prefix[..]).unwrap_or(&ids);
        Ok([&self.prefix, ids, &self.suffix].concat())
    }

    fn ids(&self, text: &str) -> tokenizers::Result<Vec<u32>> {
        match &self.sentencepiece {
            Some(encoder) => Ok(encoder.encode(self.inner.get_added_vocabulary(), text)),
            None => Ok(self.inner.encode_fast(text, false)?.get_ids().to_vec()),
        }
    }

    /// An end of `text` that surely has more than `limit` tokens, and how many it has at least.
    fn overflowing_end<'a>(&self, text: &'a str, limit: usize) -> Result<Option<(&'a str, usize)>, EncodeError> {
        // Most text has about four bytes a token, and what plausibly fits is not worth tokenising twice.
        if text.len() <= CHUNK_BYTES.max(limit.saturating_mul(4)) {
            return Ok(None);
        }
        let (mut end, mut count) = (text.len(), 0);
        while end > 0 {
            let start = text.floor_char_boundary(end.saturating_sub(CHUNK_BYTES));
            count += self.ids(&text[start..end])?.len().saturating_sub(TOKENS_PER_CUT);
            if count > limit {
                return Ok(Some((&text[start..], count)));
            }
            end = start;
        }
        Ok(None)
    }

    /// How many of the tokens at the start of `ids` the tokenizer added to `text`.
    pub fn added_prefix_length(&self, text: &str, ids: &[u32]) -> usize {
        let typed = self.prefix.first().is_some_and(|&id| text.as_bytes().starts_with(self.bytes(id)));
        if !typed && ids.starts_with(&self.prefix) { self.prefix.len() } else { 0 }
    }

    /// Ids from here on have no token.
    pub fn size(&self) -> usize {
        self.vocabulary.size()
    }

    pub fn id(&self, spelling: &str) -> Option<u32> {
        self.inner.token_to_id(spelling)
    }

    /// The token as the vocabulary writes it, such as `Ġthe`.
    pub fn spelling(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    /// What the token adds to a text, which may be part of a character. Empty for an id without a token.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.vocabulary.piece(id).map_or(&[], |piece| &piece.bytes)
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.vocabulary.piece(id).is_some_and(|piece| piece.is_special)
    }

    /// The tokenizer's own decoding, with special tokens.
    pub(super) fn decode_whole(&self, ids: &[u32]) -> Option<String> {
        self.inner.decode(ids, false).ok()
    }
}

fn add_configured_tokens(tokenizer: &mut tokenizers::Tokenizer, config: &TokenizerConfig) -> tokenizers::Result<()> {
    let is_added = |tokenizer: &tokenizers::Tokenizer, content: &str| {
        tokenizer.get_added_vocabulary().get_vocab().contains_key(content)
    };
    let missing = config.added_tokens.iter().filter(|token| !is_added(tokenizer, &token.content));
    let missing: Vec<_> = missing
        .map(|token| {
            AddedToken::from(token.content.clone(), token.special)
                .lstrip(token.lstrip)
                .rstrip(token.rstrip)
                .normalized(token.normalized)
                .single_word(token.single_word)
        })
        .collect();
    if !missing.is_empty() {
        tokenizer.add_tokens(missing)?;
    }
    let named = config.special_tokens.values().chain(&config.additional_special_tokens);
    let unmarked = named.filter(|token| !is_added(tokenizer, token) && tokenizer.token_to_id(token).is_some());
    let unmarked: Vec<_> = unmarked.map(|token| AddedToken::from(token.clone(), true)).collect();
    if !unmarked.is_empty() {
        tokenizer.add_special_tokens(unmarked)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::text::samples::{self, BOS, EOS};

    const UNLIMITED: Overflow = Overflow::Refuse(usize::MAX);

    #[test]
    fn a_text_that_starts_with_bos_gets_no_second_one() {
        let tokenizer = samples::byte_level();
        for text in ["hi", "<s>hi"] {
            assert_eq!(tokenizer.encode(text, true, UNLIMITED).unwrap(), [BOS, 104, 105]);
        }
        assert_eq!(tokenizer.encode("hi", false, UNLIMITED).unwrap(), [104, 105]);
        assert_eq!(tokenizer.added_prefix_length("hi", &[BOS, 104, 105]), 1);
        assert_eq!(tokenizer.added_prefix_length("<s>hi", &[BOS, 104, 105]), 0);
    }

    #[test]
    fn the_files_own_truncation_and_padding_are_off() {
        let mut file = samples::byte_level_json();
        file["truncation"] = json!({"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"});
        file["padding"] = json!({"strategy": {"Fixed": 9}, "direction": "Right", "pad_to_multiple_of": null,
            "pad_id": 0, "pad_type_id": 0, "pad_token": "x"});
        let tokenizer = Tokenizer::new(&file.to_string(), &TokenizerConfig::default(), 300).unwrap();
        assert_eq!(tokenizer.encode("abcdef", true, UNLIMITED).unwrap(), [BOS, 97, 98, 99, 100, 101, 102]);
    }

    #[test]
    fn the_config_adds_tokens_and_decides_on_bos_and_eos() {
        let id = samples::byte_level().size() as u32;
        let (content, special) = ("<tool>".to_owned(), true);
        let (lstrip, rstrip, normalized, single_word) = (false, false, false, false);
        let config = TokenizerConfig {
            special_tokens: [("eos_token".to_owned(), "</s>".to_owned())].into(),
            added_tokens: vec![flotilla_models::AddedToken {
                id,
                content,
                special,
                lstrip,
                rstrip,
                normalized,
                single_word,
            }],
            add_bos_token: Some(false),
            add_eos_token: Some(true),
            ..TokenizerConfig::default()
        };
        let tokenizer = Tokenizer::new(&samples::byte_level_json().to_string(), &config, 300).unwrap();
        assert_eq!(tokenizer.encode("a<tool>", true, UNLIMITED).unwrap(), [97, id, EOS]);
    }

    #[test]
    fn a_text_far_too_long_is_judged_by_its_end() {
        let (tokenizer, text) = (samples::byte_level(), "é ".repeat(10 << 20) + "z");
        let refused = tokenizer.encode(&text, true, Overflow::Refuse(100));
        assert!(matches!(refused, Err(EncodeError::TooLong { at_least }) if (101..=CHUNK_BYTES).contains(&at_least)));
        let end = tokenizer.encode(&text, false, Overflow::KeepEnd(100)).unwrap();
        assert!(end.len() < 2 * CHUNK_BYTES && end.ends_with(&[0xC3, 0xA9, 32, 122]));
    }
}
