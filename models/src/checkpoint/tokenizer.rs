//! The settings that `transformers` keeps beside a tokenizer.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Checkpoint, Lists};
use crate::Result;
use crate::json::{Document, Fields, read_text};

const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const ADDED_TOKENS: &str = "added_tokens.json";
const TEMPLATE_JSON: &str = "chat_template.json";
const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";
const TEMPLATE_FILES: [(&str, &str); 2] =
    [(DEFAULT, "chat_template.jinja"), (TOOL_USE, "additional_chat_templates/tool_use.jinja")];

/// The conversation that the first Qwen's own code builds when its generation config says `"chat_format": "chatml"`.
const QWEN_CHATML: &str = "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n\
    {% endif %}{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// Every file that this module reads.
pub(super) const FILES: [&str; 6] =
    [TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, TEMPLATE_JSON, TEMPLATE_FILES[0].1, TEMPLATE_FILES[1].1];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TokenizerConfig {
    /// By name. A template without one is called `default`.
    pub chat_templates: BTreeMap<String, String>,
    /// From `bos_token` and the like to the token's text. Templates see these as variables.
    pub special_tokens: BTreeMap<String, String>,
    pub additional_special_tokens: Vec<String>,
    /// `added_tokens_decoder` or else `added_tokens.json`, by ascending id.
    pub added_tokens: Vec<AddedToken>,
    pub add_bos_token: Option<bool>,
    pub add_eos_token: Option<bool>,
    /// `tokenizer_class`.
    pub class: Option<String>,
    /// Whether SentencePiece starts the text after each added token with a space.
    pub legacy: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AddedToken {
    pub id: u32,
    pub content: String,
    pub special: bool,
    pub lstrip: bool,
    pub rstrip: bool,
    pub normalized: bool,
    pub single_word: bool,
}

impl TokenizerConfig {
    /// The template that `transformers` would choose.
    pub fn chat_template(&self, with_tools: bool) -> Option<&str> {
        let for_tools = self.chat_templates.get(TOOL_USE).filter(|_| with_tools);
        for_tools.or(self.chat_templates.get(DEFAULT)).map(String::as_str)
    }
}

impl Checkpoint {
    pub fn tokenizer_config(&self) -> Result<TokenizerConfig> {
        if let Some(gguf) = self.gguf(Lists::Kept)? {
            return gguf.tokenizer_config();
        }
        let config = Document::read_or_empty(&self.folder.join(TOKENIZER_CONFIG))?;
        let map = Document::read_or_empty(&self.folder.join(SPECIAL_TOKENS))?;
        let (config, map) = (config.fields(), map.fields());
        let mut result = TokenizerConfig {
            chat_templates: self.chat_templates(&config)?,
            added_tokens: added_tokens(&config)?,
            add_bos_token: config.flag("add_bos_token")?,
            add_eos_token: config.flag("add_eos_token")?,
            class: config.text("tokenizer_class")?.map(str::to_owned),
            legacy: config.flag("legacy")?,
            ..TokenizerConfig::default()
        };
        // The later one wins. In `transformers`, that is the map only for configs older than `added_tokens_decoder`.
        let sources = if config.get("added_tokens_decoder").is_some() { [&map, &config] } else { [&config, &map] };
        for source in sources {
            collect_special_tokens(source, &mut result)?;
        }
        if result.added_tokens.is_empty() {
            result.added_tokens = self.listed_tokens(&result)?;
        }
        Ok(result)
    }

    /// Those of `added_tokens.json`, which gives only their ids.
    fn listed_tokens(&self, config: &TokenizerConfig) -> Result<Vec<AddedToken>> {
        let document = Document::read_or_empty(&self.folder.join(ADDED_TOKENS))?;
        let mut tokens = Vec::new();
        for content in document.fields().keys() {
            let Some(id) = document.fields().count(content, 0..=i32::MAX as usize)? else { continue };
            let special =
                config.special_tokens.values().chain(&config.additional_special_tokens).any(|token| token == content);
            let (id, content) = (id as u32, content.to_owned());
            tokens.push(AddedToken {
                id,
                content,
                special,
                lstrip: false,
                rstrip: false,
                normalized: !special,
                single_word: false,
            });
        }
        tokens.sort_by_key(|token| token.id);
        Ok(tokens)
    }

    fn chat_templates(&self, config: &Fields<'_>) -> Result<BTreeMap<String, String>> {
        let mut templates = BTreeMap::new();
        for (name, file) in TEMPLATE_FILES {
            templates.extend(read_text(&self.folder.join(file))?.map(|text| (name.to_owned(), text)));
        }
        if templates.is_empty() {
            templates = inline_templates(config)?;
        }
        if templates.is_empty() {
            templates = inline_templates(&Document::read_or_empty(&self.folder.join(TEMPLATE_JSON))?.fields())?;
        }
        if templates.is_empty() && self.declares_chatml()? {
            templates.insert(DEFAULT.to_owned(), QWEN_CHATML.to_owned());
        }
        // Jinja2 reads every kind of line ending as a line feed.
        let normalise = |text: String| text.replace("\r\n", "\n").replace('\r', "\n");
        Ok(templates.into_iter().map(|(name, text)| (name, normalise(text))).collect())
    }
}

fn inline_templates(fields: &Fields<'_>) -> Result<BTreeMap<String, String>> {
    let named = |name: &str, template: &Value| Some((name.to_owned(), template.as_str()?.to_owned()));
    let kind = "a string, or a list of objects with `name` and `template`";
    let templates = fields.typed("chat_template", kind, |value| match value {
        Value::Array(list) => list.iter().map(|entry| named(entry["name"].as_str()?, &entry["template"])).collect(),
        Value::Object(map) => map.iter().map(|(name, template)| named(name, template)).collect(),
        template => Some(BTreeMap::from([named(DEFAULT, template)?])),
    })?;
    Ok(templates.unwrap_or_default().into_iter().filter(|(_, template)| !template.is_empty()).collect())
}

/// A token is its text, or an `AddedToken` object.
fn token_text(value: &Value) -> Option<String> {
    value.as_str().or(value["content"].as_str()).map(str::to_owned)
}

fn collect_special_tokens(source: &Fields<'_>, into: &mut TokenizerConfig) -> Result<()> {
    const STANDARD: [&str; 7] = ["bos", "eos", "unk", "sep", "pad", "cls", "mask"];
    for key in source.keys() {
        let token = match key.strip_suffix("_token") {
            Some(role) if STANDARD.contains(&role) => {
                source.typed(key, "a string, or an object with `content`", token_text)?
            }
            // A model's own, such as `image_token`, unless it is a flag such as `add_bos_token`.
            Some(_) => source.get(key).and_then(token_text),
            None => None,
        };
        into.special_tokens.extend(token.map(|token| (key.to_owned(), token)));
    }
    for key in ["additional_special_tokens", "extra_special_tokens"] {
        if let Some(Value::Object(named)) = source.get(key) {
            into.special_tokens
                .extend(named.iter().filter_map(|(name, token)| Some((name.clone(), token_text(token)?))));
        } else if let Some(tokens) = source.list(key, "tokens", token_text)?.filter(|tokens| !tokens.is_empty()) {
            into.additional_special_tokens = tokens;
        }
    }
    Ok(())
}

fn added_tokens(config: &Fields<'_>) -> Result<Vec<AddedToken>> {
    let Some(decoder) = config.object("added_tokens_decoder")? else { return Ok(Vec::new()) };
    let mut tokens = Vec::new();
    for key in decoder.keys() {
        let malformed = || decoder.refuse(key, "each entry must map a token id to an object with `content`");
        let token = decoder.object(key)?.ok_or_else(malformed)?;
        let special = token.flag("special")?.unwrap_or(false);
        tokens.push(AddedToken {
            id: key.parse().map_err(|_| malformed())?,
            content: token.text("content")?.ok_or_else(malformed)?.to_owned(),
            special,
            lstrip: token.flag("lstrip")?.unwrap_or(false),
            rstrip: token.flag("rstrip")?.unwrap_or(false),
            normalized: token.flag("normalized")?.unwrap_or(!special),
            single_word: token.flag("single_word")?.unwrap_or(false),
        });
    }
    tokens.sort_by_key(|token| token.id);
    Ok(tokens)
}
