//! The bytes of every token, worked out once so that decoding a token is a look-up.

use std::collections::HashMap;

use serde_json::{Value, json};
use tokenizers::{Decoder, DecoderWrapper};

/// Decoders treat the first token apart, so each token is decoded after this one.
const ANCHOR: &str = "a";

#[derive(Default)]
pub struct Piece {
    pub bytes: Box<[u8]>,
    pub is_special: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scheme {
    /// Every character of a token stands for one byte, as in GPT-2.
    ByteLevel,
    /// Tokens are text, except for those like `<0x0A>`, as in SentencePiece.
    ByteFallback,
    Text,
}

pub struct Vocabulary {
    pieces: Vec<Piece>,
    pub scheme: Scheme,
}

impl Vocabulary {
    /// Holds the ids below `limit`.
    pub fn new(tokenizer: &tokenizers::Tokenizer, limit: usize) -> Self {
        let decoder = tokenizer.get_decoder();
        let scheme = decoder.map_or(Scheme::Text, scheme_of);
        let alphabet = byte_level_alphabet();
        let bytes_of = |token: String| match scheme {
            Scheme::ByteLevel => {
                let bytes = token.chars().map(|letter| alphabet.get(&letter).copied()).collect::<Option<Vec<_>>>();
                bytes.unwrap_or_else(|| token.into_bytes())
            }
            Scheme::ByteFallback if let Some(byte) = fallback_byte(&token) => vec![byte],
            _ => text_after_anchor(decoder, token).into_bytes(),
        };
        let is_special = |token: &str| tokenizer.get_added_vocabulary().is_special_token(token);
        let mut pieces = Vec::new();
        let mut size = 0;
        for token in (0..limit as u32).map(|id| tokenizer.id_to_token(id)) {
            if token.is_some() {
                size = pieces.len() + 1;
            }
            let piece = token.map(|token| Piece { is_special: is_special(&token), bytes: bytes_of(token).into() });
            pieces.push(piece.unwrap_or_default());
        }
        pieces.truncate(size);
        Self { pieces, scheme }
    }

    /// One more than the highest id that has a token.
    pub fn size(&self) -> usize {
        self.pieces.len()
    }

    pub fn piece(&self, id: u32) -> Option<&Piece> {
        self.pieces.get(id as usize)
    }
}

fn scheme_of(decoder: &DecoderWrapper) -> Scheme {
    match decoder {
        DecoderWrapper::ByteLevel(_) => Scheme::ByteLevel,
        DecoderWrapper::ByteFallback(_) => Scheme::ByteFallback,
        DecoderWrapper::Sequence(sequence) => {
            let mut schemes = sequence.get_decoders().iter().map(scheme_of);
            schemes.find(|&scheme| scheme != Scheme::Text).unwrap_or(Scheme::Text)
        }
        _ => Scheme::Text,
    }
}

/// Printable Latin-1 bytes stand for themselves, and the others take the code points from 256 on, in order.
pub(super) fn byte_level_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=u8::MAX).partition(|byte| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF));
    printable.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(others)).collect()
}

/// An entry of `added_tokens` in `tokenizer.json`.
pub(super) fn special_token_json(id: usize, content: &str) -> Value {
    json!({"id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false,
        "normalized": false})
}

fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

fn text_after_anchor(decoder: Option<&DecoderWrapper>, token: String) -> String {
    let Some(decoder) = decoder else { return format!(" {token}") };
    let decoded = decoder.decode(vec![ANCHOR.to_owned(), token.clone()]).ok();
    decoded.and_then(|text| text.strip_prefix(ANCHOR).map(str::to_owned)).unwrap_or(token)
}
