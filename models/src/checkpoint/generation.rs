//! When to stop and how to sample, as the checkpoint's authors set it.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Checkpoint, gguf};
use crate::Result;
use crate::json::{Document, Fields, as_integer};

pub(super) const GENERATION_CONFIG: &str = "generation_config.json";

/// Each is None where the checkpoint has no opinion.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SamplingDefaults {
    /// 0 if the checkpoint turns sampling off.
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<u32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub max_new_tokens: Option<u32>,
}

impl Checkpoint {
    /// The tokens that end an answer, ascending. Checkpoints often disagree with themselves, so this is the union of
    /// the config's, the generation config's and the tokenizer's.
    pub fn eos_token_ids(&self, token_to_id: impl Fn(&str) -> Option<u32>) -> Result<Vec<u32>> {
        let mut ids = BTreeSet::new();
        let (config, generation) = (self.config()?, self.generation_config()?);
        let others = [generation.as_ref().map(Document::fields), config.fields().object("text_config")?];
        for fields in others.into_iter().flatten().chain([config.fields()]) {
            // A negative id is how some configs say that there is none.
            ids.extend(eos_ids(&fields)?.into_iter().filter_map(|id| u32::try_from(id).ok()));
        }
        ids.extend(self.tokenizer_config()?.special_tokens.get("eos_token").and_then(|token| token_to_id(token)));
        if self.declares_chatml()? {
            ids.extend(["<|im_start|>", "<|im_end|>"].into_iter().filter_map(&token_to_id));
        }
        if self.gguf_file.is_some() {
            ids.extend(gguf::END_TOKENS.into_iter().filter_map(&token_to_id));
        }
        let vocabulary = self.architecture()?.vocabulary;
        Ok(ids.into_iter().filter(|&id| (id as usize) < vocabulary).collect())
    }

    /// This is how the first Qwen's chat models give their template and their end tokens.
    pub(super) fn declares_chatml(&self) -> Result<bool> {
        let is_chatml = |document: Document| document.fields().get("chat_format").is_some_and(|name| name == "chatml");
        Ok(self.generation_config()?.is_some_and(is_chatml))
    }

    /// One that lies beside a GGUF file may be another model's.
    fn generation_config(&self) -> Result<Option<Document>> {
        if self.gguf_file.is_some() { Ok(None) } else { Document::read(&self.folder.join(GENERATION_CONFIG)) }
    }

    /// From the generation config or, as in `transformers`, from the config if there is none.
    pub fn sampling_defaults(&self) -> Result<SamplingDefaults> {
        let document = self.generation_config()?.map_or_else(|| self.config(), Ok)?;
        let fields = document.fields();
        let number = |key, range| -> Result<_> { Ok(fields.number(key, range)?.map(|number| number as f32)) };
        // 0 and -1 both mean no limit.
        let limit = |key| -> Result<_> {
            let count = fields.typed(key, "a whole number of at least -1", |v| as_integer(v).filter(|&n| n >= -1))?;
            Ok(count.and_then(|count| u32::try_from(count).ok()).filter(|&count| count > 0))
        };
        let temperature = number("temperature", 0.0..=100.0)?;
        Ok(SamplingDefaults {
            temperature: if fields.flag("do_sample")? == Some(false) { Some(0.0) } else { temperature },
            // 0 keeps only the best token, as any tiny share does.
            top_p: number("top_p", 0.0..=1.0)?.map(|share| share.max(1e-6)),
            top_k: limit("top_k")?,
            min_p: number("min_p", 0.0..=1.0)?,
            repetition_penalty: number("repetition_penalty", 0.01..=100.0)?,
            max_new_tokens: limit("max_new_tokens")?,
        })
    }
}

fn eos_ids(fields: &Fields<'_>) -> Result<Vec<i64>> {
    let ids = fields.typed("eos_token_id", "a token id or a list of them", |value| match value {
        Value::Array(ids) => ids.iter().filter(|id| !id.is_null()).map(as_integer).collect(),
        id => Some(vec![as_integer(id)?]),
    })?;
    Ok(ids.unwrap_or_default())
}
