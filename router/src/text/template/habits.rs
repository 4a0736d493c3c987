//! OpenAI's API allows several forms of the same message, and a template silently mangles those it does not expect.
//! So each template is tried on samples, and a message changes form only where it would otherwise be lost.

use serde_json::{Value, json};

use super::{Conversation, Renderer};

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];
const FIRST: &str = "Flotilla1";
const SECOND: &str = "Flotilla2";

pub struct Habits {
    roles_that_take_parts: Vec<&'static str>,
    roles_that_need_parts: Vec<&'static str>,
    knows_developer: bool,
}

impl Habits {
    pub(super) fn observe(renderer: &Renderer) -> Self {
        let keeps = |message: Value| {
            let user = json!({"role": "user", "content": "?"});
            let messages = match message["role"].as_str() {
                Some("system" | "developer") => vec![message, user],
                Some("user") => vec![message],
                _ => vec![user, message],
            };
            let text = renderer.render(&Conversation { messages, ..Conversation::default() }).unwrap_or_default();
            let dumps_parts = text.contains("'type': 'text'") || text.contains(r#""type": "text""#);
            text.contains(FIRST) && text.contains(SECOND) && !dumps_parts
        };
        let keeps_text = |role: &str| keeps(json!({"role": role, "content": format!("{FIRST} {SECOND}")}));
        let keeps_parts = |role: &str| keeps(json!({"role": role, "content": [part(FIRST), part(SECOND)]}));
        let roles_that_take_parts: Vec<_> = ROLES.into_iter().filter(|role| keeps_parts(role)).collect();
        Self {
            roles_that_need_parts: roles_that_take_parts.iter().copied().filter(|role| !keeps_text(role)).collect(),
            knows_developer: keeps_text("developer") || roles_that_take_parts.contains(&"developer"),
            roles_that_take_parts,
        }
    }

    pub fn adapt(&self, message: &mut Value) {
        if message["role"] == "developer" && !self.knows_developer {
            message["role"] = json!("system");
        }
        let role = message["role"].as_str().unwrap_or_default();
        let takes_parts = self.roles_that_take_parts.contains(&role);
        let needs_parts = self.roles_that_need_parts.contains(&role);
        let content = &mut message["content"];
        match content {
            Value::Array(parts) if !takes_parts => {
                *content = parts.iter().filter_map(|part| part["text"].as_str()).collect::<Vec<_>>().join("\n").into();
            }
            Value::Null => *content = json!(""),
            _ => {}
        }
        if let Value::String(text) = content
            && needs_parts
        {
            *content = json!([part(text)]);
        }
    }
}

fn part(text: &str) -> Value {
    json!({"type": "text", "text": text})
}
