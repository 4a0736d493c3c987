//! Finds the file that defines a checkpoint's tokens.

use std::path::PathBuf;

use super::{Checkpoint, Lists};
use crate::json::{read_bytes, read_text};
use crate::{Error, Result};

pub(super) const JSON: &str = "tokenizer.json";
const QWEN: &str = "qwen.tiktoken";
const PHI3_SMALL: &str = "cl100k_base.tiktoken";
const SENTENCEPIECE: &str = "tokenizer.model";
/// What stands in for `tokenizer.json`, and from the fourth on what cannot.
pub(super) const OTHER_FORMATS: [&str; 6] =
    [QWEN, PHI3_SMALL, SENTENCEPIECE, "vocab.json", "tekken.json", "tiktoken.model"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenizerFile {
    pub path: PathBuf,
    pub content: TokenizerFormat,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TokenizerFormat {
    Json(String),
    Tiktoken(TiktokenDialect, String),
    SentencePiece(Vec<u8>),
}

/// A tiktoken file has only ranks. Its pattern and its special tokens are in the Python code that comes with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TiktokenDialect {
    Qwen,
    Phi3Small,
}

impl Checkpoint {
    /// None for a checkpoint that has no tokenizer at all.
    pub fn tokenizer_file(&self) -> Result<Option<TokenizerFile>> {
        if let Some(gguf) = self.gguf(Lists::Kept)? {
            return gguf.tokenizer_file();
        }
        let is_there = |name: &&str| self.folder.join(name).symlink_metadata().is_ok();
        let Some(name) = [JSON].into_iter().chain(OTHER_FORMATS).find(is_there) else { return Ok(None) };
        let path = self.folder.join(name);
        let tiktoken = |dialect| read_text(&path).map(|text| text.map(|text| TokenizerFormat::Tiktoken(dialect, text)));
        let content = match name {
            JSON => read_text(&path)?.map(TokenizerFormat::Json),
            QWEN => tiktoken(TiktokenDialect::Qwen)?,
            PHI3_SMALL => tiktoken(TiktokenDialect::Phi3Small)?,
            SENTENCEPIECE => read_bytes(&path)?.map(TokenizerFormat::SentencePiece),
            _ => {
                let cure =
                    "write it with `AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)` in transformers";
                return Err(Error::file(
                    &self.folder.join(JSON),
                    format!("is missing, and {name} cannot stand in for it; {cure}"),
                ));
            }
        };
        Ok(content.map(|content| TokenizerFile { path, content }))
    }
}
