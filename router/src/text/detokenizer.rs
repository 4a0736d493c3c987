//! Turns tokens into text one at a time, holding back a character until all its bytes have come.

use std::iter;

use super::{Tokenizer, vocabulary::Scheme};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpecialTokens {
    Keep,
    Skip,
}

pub struct Detokenizer {
    special_tokens: SpecialTokens,
    at_start: bool,
    unfinished: Vec<u8>,
}

impl Detokenizer {
    /// For a whole text, whose first token loses the space that a SentencePiece tokenizer gave it.
    pub fn from_start(special_tokens: SpecialTokens) -> Self {
        Self { special_tokens, at_start: true, unfinished: Vec::new() }
    }

    /// For what follows a prompt, where a leading space is part of the text.
    pub fn continuing(special_tokens: SpecialTokens) -> Self {
        Self { at_start: false, ..Self::from_start(special_tokens) }
    }

    /// Appends to `text` the characters that this token completes.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32, text: &mut String) {
        if self.special_tokens == SpecialTokens::Keep || !tokenizer.is_special(id) {
            self.keep(tokenizer, id, text);
        }
    }

    /// The same, even for a special token.
    pub fn keep(&mut self, tokenizer: &Tokenizer, id: u32, text: &mut String) {
        let Some(piece) = tokenizer.vocabulary.piece(id) else { return };
        let is_first = std::mem::take(&mut self.at_start);
        if self.unfinished.is_empty()
            && let Ok(whole) = str::from_utf8(&piece.bytes)
        {
            let opening = if is_first { tokenizer.decode_whole(&[id]) } else { None };
            return text.push_str(opening.as_deref().unwrap_or(whole));
        }
        self.unfinished.extend_from_slice(&piece.bytes);
        let mut rest = &self.unfinished[..];
        while let Some(chunk) = rest.utf8_chunks().next() {
            text.push_str(chunk.valid());
            rest = &rest[chunk.valid().len()..];
            let Some(invalid) = str::from_utf8(rest).err().and_then(|error| error.error_len()) else { break };
            replace_invalid(tokenizer, invalid, text);
            rest = &rest[invalid..];
        }
        let consumed = self.unfinished.len() - rest.len();
        self.unfinished.drain(..consumed);
    }

    /// Ends the text, which may be in the middle of a character.
    pub fn finish(&mut self, tokenizer: &Tokenizer, text: &mut String) {
        if !self.unfinished.is_empty() {
            replace_invalid(tokenizer, self.unfinished.len(), text);
            self.unfinished.clear();
        }
    }

    pub fn decode(mut self, tokenizer: &Tokenizer, ids: &[u32]) -> String {
        let mut text = String::new();
        for &id in ids {
            self.push(tokenizer, id, &mut text);
        }
        self.finish(tokenizer, &mut text);
        text
    }
}

/// Byte fallback replaces each invalid byte. Unlike the `tokenizers` crate, we spare the whole characters in the
/// same run of byte tokens: they have been sent already, and holding them would delay every newline.
fn replace_invalid(tokenizer: &Tokenizer, bytes: usize, text: &mut String) {
    let count = if tokenizer.vocabulary.scheme == Scheme::ByteFallback { bytes } else { 1 };
    text.extend(iter::repeat_n(char::REPLACEMENT_CHARACTER, count));
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::text::samples::{self, BOS, EOS, MODEL_VOCABULARY, WORD};

    static BYTE_LEVEL: LazyLock<Tokenizer> = LazyLock::new(samples::byte_level);
    static SENTENCEPIECE: LazyLock<Tokenizer> = LazyLock::new(samples::sentencepiece);

    fn whole(tokenizer: &Tokenizer, ids: &[u32]) -> String {
        Detokenizer::from_start(SpecialTokens::Keep).decode(tokenizer, ids)
    }

    fn character() -> impl Strategy<Value = Vec<u32>> {
        // The tokenizer cannot tell a typed U+2581 from a space.
        let letter = any::<char>().prop_filter("not the space mark", |&letter| letter != '▁');
        letter.prop_map(|letter| letter.to_string().bytes().map(u32::from).collect())
    }

    fn word() -> impl Strategy<Value = Vec<u32>> {
        (BOS..MODEL_VOCABULARY as u32).prop_map(|id| vec![id])
    }

    proptest! {
        #[test]
        fn byte_level_text_equals_the_tokenizers_own(
            parts in vec(prop_oneof![character(), word(), vec(0..256u32, 1..3)], 0..12),
        ) {
            let ids = parts.concat();
            prop_assert_eq!(whole(&BYTE_LEVEL, &ids), BYTE_LEVEL.decode_whole(&ids).unwrap());
        }

        #[test]
        fn sentencepiece_text_equals_the_tokenizers_own(
            parts in vec(prop_oneof![character(), word(), Just(vec![WORD, 0xF0, 0x9F, WORD])], 0..12),
        ) {
            let ids = parts.concat();
            prop_assert_eq!(whole(&SENTENCEPIECE, &ids), SENTENCEPIECE.decode_whole(&ids).unwrap());
        }
    }

    #[test]
    fn a_split_character_waits_for_its_last_byte() {
        for tokenizer in [&*BYTE_LEVEL, &*SENTENCEPIECE] {
            let mut detokenizer = Detokenizer::continuing(SpecialTokens::Skip);
            let pieces = [0xE2, 0x82, 0xAC, 0x0A].map(|id| {
                let mut text = String::new();
                detokenizer.push(tokenizer, id, &mut text);
                text
            });
            assert_eq!(pieces, ["", "", "€", "\n"]);
        }
    }

    #[test]
    fn a_cut_character_is_replaced_and_its_neighbours_are_kept() {
        assert_eq!(whole(&BYTE_LEVEL, &[0x0A, 0xE2, 0x82]), "\n\u{FFFD}");
        assert_eq!(whole(&SENTENCEPIECE, &[0x0A, 0xE2, 0x82]), "\n\u{FFFD}\u{FFFD}");
    }

    #[test]
    fn only_a_continuation_keeps_sentencepieces_leading_space() {
        let ids = [BOS, WORD, WORD, EOS];
        assert_eq!(Detokenizer::from_start(SpecialTokens::Skip).decode(&SENTENCEPIECE, &ids), "word word");
        assert_eq!(Detokenizer::continuing(SpecialTokens::Skip).decode(&SENTENCEPIECE, &ids), " word word");
        assert_eq!(Detokenizer::from_start(SpecialTokens::Skip).decode(&BYTE_LEVEL, &ids), " word word");
    }
}
