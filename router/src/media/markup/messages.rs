//! Readies messages for a chat template, so that it writes one placeholder for each picture and no other.

use flotilla_proto::internal::MediaKind;
use serde_json::{Value, json};

use super::{Markup, TYPED};
use crate::{
    media::parts::kind_of,
    text::{ChatTemplate, Conversation},
};

impl Markup {
    /// Its pictures and videos are bare parts by now.
    pub fn adapt(&self, message: &mut Value, template: &ChatTemplate) {
        self.disguise(message);
        let role = message["role"].clone();
        let Some(Value::Array(parts)) = message.get_mut("content") else { return };
        let mut must_flatten = false;
        for kind in [MediaKind::Picture, MediaKind::Video] {
            let Some(part) = parts.iter().find(|part| kind_of(part) == Some(kind)).cloned() else { continue };
            let is_shown = || self.is_shown(&role, part, kind, template);
            must_flatten |= !self.move_to_typed_places(parts, kind) && !is_shown();
        }
        if let Some(text) = must_flatten.then(|| self.flatten(parts)).flatten() {
            message["content"] = text.into();
        }
    }

    fn disguise(&self, value: &mut Value) {
        match value {
            Value::String(text) => {
                for (index, token) in self.tokens.iter().enumerate() {
                    if text.contains(&token.spelling) {
                        *text = text.replace(&token.spelling, &format!("{TYPED}{index};"));
                    }
                }
            }
            Value::Array(values) => values.iter_mut().for_each(|value| self.disguise(value)),
            Value::Object(fields) => fields.values_mut().for_each(|value| self.disguise(value)),
            _ => {}
        }
    }

    /// A message that spells out one whole placeholder for each of its pictures has said where they go.
    fn move_to_typed_places(&self, parts: &mut Vec<Value>, kind: MediaKind) -> bool {
        let [start, end] = &self.wrapper;
        let typed = format!("{start}{TYPED}{};{end}", self.placeholder(kind));
        let places: usize = parts.iter().filter_map(text_of).map(|text| text.matches(&typed).count()).sum();
        if places != parts.iter().filter(|part| kind_of(part) == Some(kind)).count() {
            return false;
        }
        parts.retain(|part| kind_of(part) != Some(kind));
        for part in parts {
            if let Some(text) = text_of(part).filter(|text| text.contains(&typed)) {
                *part = json!({"type": "text", "text": text.replace(&typed, &self.wrapped(kind))});
            }
        }
        true
    }

    /// Whether the template writes a placeholder for such a part in a message of this role.
    fn is_shown(&self, role: &Value, part: Value, kind: MediaKind, template: &ChatTemplate) -> bool {
        let (question, message) = (json!({"role": "user", "content": "?"}), json!({"role": role, "content": [part]}));
        let messages = match role.as_str() {
            Some("user") => vec![message],
            Some("system" | "developer") => vec![message, question],
            _ => vec![question, message],
        };
        let text = template.render(Conversation { messages, ..Conversation::default() }).unwrap_or_default();
        text.contains(&self.tokens[self.placeholder(kind)].spelling)
    }

    /// None if a part is not valid, which is for the conversation's checks to say.
    fn flatten(&self, parts: &[Value]) -> Option<String> {
        let (mut text, mut follows_text) = (String::new(), false);
        for part in parts {
            match kind_of(part) {
                Some(kind) => text += &self.wrapped(kind),
                None => text.extend([if follows_text { "\n" } else { "" }, text_of(part)?]),
            }
            follows_text = kind_of(part).is_none();
        }
        Some(text)
    }
}

fn text_of(part: &Value) -> Option<&str> {
    part.get("text").unwrap_or(part).as_str()
}
