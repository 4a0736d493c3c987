//! Rebuilds, from a GGUF file's vocabulary, the tokenizer that it was converted from.

use serde_json::{Map, Value, json};

use super::Gguf;
use super::model::ARCHITECTURE;
use crate::json::Fields;
use crate::{Result, TokenizerConfig, TokenizerFile, TokenizerFormat};

const MODEL: &str = "tokenizer.ggml.model";
const SPLITTER: &str = "tokenizer.ggml.pre";
const TOKENS: &str = "tokenizer.ggml.tokens";
const TEMPLATE: &str = "tokenizer.chat_template";

/// Kinds of token, numbered as in SentencePiece.
const NORMAL: u64 = 1;
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;
const UNUSED: u64 = 5;
const BYTE: u64 = 6;

/// A file names one end token, and its model may have been trained with more. llama.cpp stops at these too.
pub const END_TOKENS: [&str; 5] = ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"];

struct Token<'a> {
    text: &'a str,
    kind: u64,
    score: f32,
}

/// How a byte-level tokenizer cuts text into words. A file has only its name.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Splitter {
    Gpt2,
    SingleDigits,
    Llama3,
    /// The same words, which the converter finds in many of Llama 3's fine-tunes.
    Smaug,
    Qwen2,
    Tekken,
}

impl Splitter {
    fn read(settings: &Fields<'_>) -> Result<Self> {
        Ok(match settings.text(SPLITTER)? {
            Some("gpt-2") => Self::Gpt2,
            Some("smollm" | "starcoder" | "refact") => Self::SingleDigits,
            Some("llama-bpe" | "llama3" | "llama-v3" | "falcon3") => Self::Llama3,
            Some("smaug-bpe") => Self::Smaug,
            Some("qwen2" | "deepseek-r1-qwen") => Self::Qwen2,
            // Files from before April 2024 name none.
            None if settings.text(ARCHITECTURE)? == Some("qwen2") => Self::Qwen2,
            Some("tekken") => Self::Tekken,
            _ => {
                let cure =
                    "the supported ones are llama-bpe, smaug-bpe, qwen2, smollm, tekken and gpt-2, so use safetensors";
                return Err(settings.refuse(SPLITTER, cure));
            }
        })
    }

    /// These also take a word that is in the vocabulary whole, whatever the merges would make of it.
    fn is_from_tiktoken(self) -> bool {
        matches!(self, Self::Llama3 | Self::Tekken)
    }

    fn steps(self) -> Vec<Value> {
        const WORD: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+";
        const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
        let (lead, upper, lower) =
            (r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
        let bytes = |splits: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits});
        let pattern = match self {
            Self::Gpt2 => return vec![bytes(true)],
            Self::SingleDigits => return vec![json!({"type": "Digits", "individual_digits": true}), bytes(true)],
            Self::Llama3 | Self::Smaug => format!(r"{WORD}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"),
            Self::Qwen2 => format!(r"{WORD}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"),
            Self::Tekken => {
                format!(
                    r"{lead}{upper}*{lower}+|{lead}{upper}+{lower}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
                )
            }
        };
        vec![
            json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}),
            bytes(false),
        ]
    }
}

/// Without the placeholders that fill the head's last rows.
fn tokens<'a>(settings: &Fields<'a>) -> Result<Vec<Token<'a>>> {
    let texts = settings.list(TOKENS, "strings", Value::as_str)?.unwrap_or_default();
    let kinds = settings.list("tokenizer.ggml.token_type", "kinds of token", Value::as_u64)?.unwrap_or_default();
    let scores = settings.list("tokenizer.ggml.scores", "numbers", Value::as_f64)?.unwrap_or_default();
    let token = |(id, text)| Token {
        text,
        kind: kinds.get(id).copied().unwrap_or(NORMAL),
        score: scores.get(id).map_or(0.0, |&score: &f64| score as f32),
    };
    let mut tokens: Vec<_> = texts.into_iter().enumerate().map(token).collect();
    while tokens.last().is_some_and(|last| last.kind == UNUSED || last.text == format!("[PAD{}]", tokens.len() - 1)) {
        tokens.pop();
    }
    Ok(tokens)
}

impl Gguf {
    /// Refuses a tokenizer that we cannot rebuild. It needs no lists.
    pub fn check_tokenizer(&self) -> Result<()> {
        self.splitter().map(drop)
    }

    /// None for SentencePiece, and for a file without a vocabulary.
    fn splitter(&self) -> Result<Option<Splitter>> {
        let settings = self.settings.fields();
        match settings.text(MODEL)? {
            Some("gpt2") => Splitter::read(&settings).map(Some),
            None | Some("llama" | "none" | "no_vocab") => Ok(None),
            Some(_) => Err(settings.refuse(MODEL, "the supported ones are gpt2 and llama")),
        }
    }

    pub fn tokenizer_file(&self) -> Result<Option<TokenizerFile>> {
        let settings = self.settings.fields();
        let content = match (tokens(&settings)?, self.splitter()?) {
            (tokens, _) if tokens.is_empty() => return Ok(None),
            (tokens, Some(splitter)) => TokenizerFormat::Json(byte_level(&settings, &tokens, splitter)?.to_string()),
            (tokens, None) => {
                let adds_space = settings.flag("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
                TokenizerFormat::SentencePiece(sentencepiece(&tokens, adds_space))
            }
        };
        Ok(Some(TokenizerFile { path: self.paths[0].clone(), content }))
    }

    pub fn tokenizer_config(&self) -> Result<TokenizerConfig> {
        let settings = self.settings.fields();
        let adds_bos = self.splitter()?.is_none_or(Splitter::is_from_tiktoken);
        let mut config = TokenizerConfig {
            add_bos_token: Some(settings.flag("tokenizer.ggml.add_bos_token")?.unwrap_or(adds_bos)),
            add_eos_token: settings.flag("tokenizer.ggml.add_eos_token")?,
            ..TokenizerConfig::default()
        };
        let tokens = tokens(&settings)?;
        for (role, own) in [("bos", "bos"), ("eos", "eos"), ("unknown", "unk"), ("padding", "pad")] {
            let id = settings.get(&format!("tokenizer.ggml.{role}_token_id")).and_then(Value::as_u64);
            // Some files name an ordinary token, which must stay text.
            let token = id.and_then(|id| tokens.get(id as usize)).filter(|token| token.kind != NORMAL || role == "eos");
            config.special_tokens.extend(token.map(|token| (format!("{own}_token"), token.text.to_owned())));
        }
        for (name, key) in [("default", TEMPLATE.to_owned()), ("tool_use", format!("{TEMPLATE}.tool_use"))] {
            let template = settings.text(&key)?.filter(|template| !template.is_empty());
            config.chat_templates.extend(template.map(|template| (name.to_owned(), template.replace("\r\n", "\n"))));
        }
        Ok(config)
    }
}

fn byte_level(settings: &Fields<'_>, tokens: &[Token<'_>], splitter: Splitter) -> Result<Value> {
    let pair = |merge: &Value| merge.as_str()?.split_once(' ').map(|pair| json!(pair));
    let merges = settings.list("tokenizer.ggml.merges", "pairs of tokens", pair)?.unwrap_or_default();
    let vocabulary: Map<_, _> = tokens.iter().enumerate().map(|(id, token)| (token.text.into(), id.into())).collect();
    let added = tokens.iter().enumerate().filter(|(_, token)| matches!(token.kind, UNKNOWN | CONTROL | USER_DEFINED));
    let added = added.map(|(id, token)| {
        json!({"id": id, "content": token.text, "special": token.kind != USER_DEFINED,
            "normalized": false, "single_word": false, "lstrip": false, "rstrip": false})
    });
    Ok(json!({
        "version": "1.0",
        "added_tokens": added.collect::<Vec<_>>(),
        "normalizer": (splitter == Splitter::Qwen2).then(|| json!({"type": "NFC"})),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitter.steps()},
        "decoder": splitter.steps().last(),
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": splitter.is_from_tiktoken()},
    }))
}

/// The protocol buffer of a BPE model that changes no text but for its spaces.
fn sentencepiece(tokens: &[Token<'_>], adds_space: bool) -> Vec<u8> {
    fn varint(value: u64) -> Vec<u8> {
        if value < 0x80 { vec![value as u8] } else { [vec![value as u8 | 0x80], varint(value >> 7)].concat() }
    }
    let number = |field: u64, value: u64| [varint(field << 3), varint(value)].concat();
    let float = |field: u64, value: f32| [varint(field << 3 | 5), value.to_le_bytes().into()].concat();
    let bytes = |field: u64, value: &[u8]| [&varint(field << 3 | 2), &varint(value.len() as u64), value].concat();

    let piece = |token: &Token<'_>| [bytes(1, token.text.as_bytes()), float(2, token.score), number(3, token.kind)];
    let mut model: Vec<u8> = tokens.iter().flat_map(|token| bytes(1, &piece(token).concat())).collect();
    let (bpe, byte_fallback) = (number(3, 2), number(35, tokens.iter().any(|token| token.kind == BYTE).into()));
    let (prefix, keeps_spaces) = (number(3, adds_space.into()), number(4, 0));
    model.extend(bytes(2, &[bpe, byte_fallback].concat()));
    model.extend(bytes(3, &[prefix, keeps_spaces].concat()));
    model
}
