//! Small tokenizers of both kinds, for tests. In each, ids below 256 are those bytes.

use flotilla_models::TokenizerConfig;
use serde_json::{Map, Value, json};

use super::{
    Tokenizer,
    vocabulary::{byte_level_alphabet, special_token_json},
};

pub const BOS: u32 = 256;
pub const EOS: u32 = 257;
/// The id of ` word`.
pub const WORD: u32 = 258;
pub const MODEL_VOCABULARY: usize = 272;

fn file(bytes: impl Iterator<Item = (String, u8)>, words: &[&str], pre_tokenizer: Value, decoder: Value) -> Value {
    let mut vocabulary: Map<_, _> = bytes.map(|(token, byte)| (token, json!(byte))).collect();
    vocabulary.extend(["<s>", "</s>"].iter().chain(words).zip(BOS..).map(|(&token, id)| (token.into(), json!(id))));
    let special = |id: u32, content| special_token_json(id as usize, content);
    let template = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    json!({
        "version": "1.0",
        "added_tokens": [special(BOS, "<s>"), special(EOS, "</s>")],
        "pre_tokenizer": pre_tokenizer,
        "post_processor": {"type": "TemplateProcessing", "single": template, "pair": template,
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}}},
        "decoder": decoder,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": true},
    })
}

fn load(file: &Value) -> Tokenizer {
    Tokenizer::new(&file.to_string(), &TokenizerConfig::default(), MODEL_VOCABULARY).unwrap()
}

pub fn byte_level_json() -> Value {
    let scheme = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false});
    let bytes = byte_level_alphabet().into_iter().map(|(letter, byte)| (letter.to_string(), byte));
    // The last two hold the end of one character and the start of another.
    file(bytes, &["Ġword", "DE", "FG", "©â", "Ĥ¬ðŁ"], scheme.clone(), scheme)
}

pub fn byte_level() -> Tokenizer {
    load(&byte_level_json())
}

pub fn sentencepiece() -> Tokenizer {
    let decoder = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]});
    let spaces = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
    let bytes = (0..=u8::MAX).map(|byte| (format!("<0x{byte:02X}>"), byte));
    load(&file(bytes, &["▁word", "▁", "▁▁", "a", "é"], spaces, decoder))
}
