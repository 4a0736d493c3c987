//! As `habits`, for what spans a conversation: tool calls, their results, and several system messages.

use std::collections::HashMap;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Conversation, Renderer};

const SHORT_ID: &str = "abcdefghi";

pub struct TurnHabits {
    form: CallForm,
    /// Mistral's templates refuse any id but nine letters and digits.
    needs_short_ids: bool,
    /// Llama 3's refuse a turn with several calls.
    needs_single_calls: bool,
    needs_single_system: bool,
    knows_function_role: bool,
}

#[derive(Clone, Copy, Default)]
struct CallForm {
    /// It writes a turn's calls only if the turn's content is null.
    has_null_content: bool,
    /// DeepSeek's add the arguments to a string.
    has_text_arguments: bool,
}

impl TurnHabits {
    pub(super) fn observe(renderer: &Renderer) -> Self {
        let shows = |messages: Vec<Value>, marks: &[&str]| {
            let text = renderer.render(&Conversation { messages, ..Conversation::default() }).unwrap_or_default();
            marks.iter().all(|mark| text.contains(mark))
        };
        let say = |role: &str, content: &str| json!({"role": role, "content": content});
        let shows_calls = |form: CallForm, id: &str, names: &[&str], marks: &[&str]| {
            let call = |name| {
                json!({"id": id, "type": "function", "function": {"name": name,
                "arguments": {"a": "Flotilla3"}}})
            };
            let mut turn =
                json!({"role": "assistant", "content": "", "tool_calls": names.iter().map(call).collect::<Value>()});
            form.apply(&mut turn);
            shows(vec![say("user", "?"), turn], marks)
        };
        let (one, two) = (&["Flotilla1"][..], &["Flotilla1", "Flotilla2"][..]);
        let forms = [(false, false), (true, false), (false, true), (true, true)]
            .map(|(has_null_content, has_text_arguments)| CallForm { has_null_content, has_text_arguments });
        let best = |marks: &[&str]| forms.into_iter().find(|&form| shows_calls(form, SHORT_ID, one, marks));
        let form = best(&["Flotilla1", "Flotilla3"]).or_else(|| best(one));
        let loses = |id, names| form.is_some_and(|form| !shows_calls(form, id, names, names));
        let shows_systems = |texts: &[&str]| {
            shows(texts.iter().map(|text| say("system", text)).chain([say("user", "?")]).collect(), texts)
        };
        Self {
            form: form.unwrap_or_default(),
            needs_short_ids: loses("call_0123456789", one),
            needs_single_calls: loses(SHORT_ID, two),
            needs_single_system: shows_systems(one) && !shows_systems(two),
            knows_function_role: shows(vec![say("user", "?"), say("function", one[0])], one),
        }
    }

    /// Comes before each message's own habits.
    pub fn rename_role(&self, message: &mut Value) {
        if message["role"] == "function" && !self.knows_function_role {
            message["role"] = json!("tool");
        }
    }

    pub fn adapt(&self, messages: &mut Vec<Value>) {
        if self.needs_single_system {
            join_systems(messages);
        }
        if self.needs_single_calls {
            *messages = one_call_a_turn(std::mem::take(messages));
        }
        for message in messages {
            self.form.apply(message);
            if self.needs_short_ids {
                calls_of(message).filter_map(|call| call.get_mut("id")).for_each(shorten);
                message.get_mut("tool_call_id").into_iter().for_each(shorten);
            }
        }
    }
}

impl CallForm {
    fn apply(self, message: &mut Value) {
        if self.has_null_content && message.get("tool_calls").is_some() && message["content"] == "" {
            message["content"] = Value::Null;
        }
        for arguments in calls_of(message).filter_map(|call| call.pointer_mut("/function/arguments")) {
            match (arguments.as_str(), self.has_text_arguments) {
                (None, true) => *arguments = arguments.to_string().into(),
                // What a model wrote may not be JSON, and is then replayed as it was.
                (Some(text), false) if let Ok(parsed) = serde_json::from_str(text) => *arguments = parsed,
                _ => {}
            }
        }
    }
}

fn calls_of(message: &mut Value) -> impl Iterator<Item = &mut Value> {
    message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten()
}

fn shorten(id: &mut Value) {
    let is_short = |id: &str| id.len() == SHORT_ID.len() && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
    if let Some(text) = id.as_str().filter(|text| !is_short(text)) {
        let digest = Sha256::digest(text);
        *id = digest.iter().take(SHORT_ID.len()).map(|byte| char::from(b'a' + byte % 26)).collect::<String>().into();
    }
}

fn join_systems(messages: &mut Vec<Value>) {
    let count = messages.iter().take_while(|message| message["role"] == "system").count();
    let later: Vec<_> = messages.drain(count.min(1)..count).collect();
    for mut message in later {
        let more = message["content"].take();
        match (&mut messages[0]["content"], more) {
            (Value::String(text), Value::String(more)) => text.extend(["\n\n", &more]),
            (content, more) => {
                let mut joined = parts(content.take());
                joined.extend(parts("\n\n".into()).into_iter().chain(parts(more)));
                *content = joined.into();
            }
        }
    }
}

fn parts(content: Value) -> Vec<Value> {
    if let Value::Array(parts) = content { parts } else { vec![json!({"type": "text", "text": content})] }
}

/// Each call becomes a turn, with its result right after it.
fn one_call_a_turn(messages: Vec<Value>) -> Vec<Value> {
    let (mut turns, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        if calls_of(&mut message).count() < 2 {
            turns.push(message);
            continue;
        }
        let calls: Vec<_> = calls_of(&mut message).map(Value::take).collect();
        let mut results: Vec<_> = std::iter::from_fn(|| messages.next_if(|next| next["role"] == "tool")).collect();
        let places: HashMap<_, _> = calls.iter().map(|call| &call["id"]).zip(0..).collect();
        results.sort_by_key(|result| places.get(&result["tool_call_id"]).copied().unwrap_or(usize::MAX));
        let (mut results, mut first) = (results.into_iter().peekable(), Some(message));
        for call in calls {
            let result = results.next_if(|result| result["tool_call_id"] == call["id"]);
            let mut turn = first.take().unwrap_or_else(|| json!({"role": "assistant", "content": ""}));
            turn["tool_calls"] = json!([call]);
            turns.extend([turn].into_iter().chain(result));
        }
        turns.extend(results);
    }
    turns
}
