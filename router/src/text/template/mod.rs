//! Renders a conversation with the checkpoint's chat template, byte for byte as `transformers` does.

mod habits;
mod jinja;
mod python;
#[cfg(test)]
mod tests;
mod tojson;
mod turns;

use std::collections::BTreeMap;

use flotilla_models::TokenizerConfig;
use minijinja::{Environment, Error, ErrorKind, value::Serde};
use serde_json::{Map, Value};

use self::{habits::Habits, turns::TurnHabits};

const PLAIN: &str = "chat_template";
const WITH_TOOLS: &str = "tool_use";
/// Put after the last message to find where it ends. Its space shows whether the template trims messages.
const END_MARK: &str = "FLOTILLA_END_OF_FINAL_MESSAGE ";

/// Messages in OpenAI's form. Each is an object with a role, and content that is text, text parts or null.
#[derive(Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Option<Value>,
    pub variables: Map<String, Value>,
    pub ending: Ending,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    /// An assistant turn is opened.
    #[default]
    GenerationPrompt,
    /// The last message is left open.
    FinalMessage,
    Closed,
}

pub struct ChatTemplate {
    renderer: Renderer,
    habits: Habits,
    turn_habits: TurnHabits,
    source: String,
}

struct Renderer {
    environment: Environment<'static>,
    special_tokens: BTreeMap<String, String>,
}

impl ChatTemplate {
    /// An error says why this checkpoint cannot chat.
    pub fn new(config: &TokenizerConfig) -> Result<Self, String> {
        let source = config.chat_template(false).ok_or("the checkpoint has no chat template")?;
        let mut environment = jinja::environment().map_err(|error| error.to_string())?;
        for (name, source) in [(PLAIN, source), (WITH_TOOLS, config.chat_template(true).unwrap_or(source))] {
            environment
                .add_template_owned(name, jinja::translate(source))
                .map_err(|error| format!("the checkpoint's chat template is not valid: {error}"))?;
        }
        let sources = [source, config.chat_template(true).unwrap_or_default()].join("\n");
        let renderer = Renderer { environment, special_tokens: config.special_tokens.clone() };
        Ok(Self {
            habits: Habits::observe(&renderer),
            turn_habits: TurnHabits::observe(&renderer),
            renderer,
            source: sources,
        })
    }

    /// A template that never mentions a role or a variable has no use for it.
    pub fn mentions(&self, text: &str) -> bool {
        self.source.contains(text)
    }

    pub fn render(&self, mut conversation: Conversation) -> Result<String, String> {
        for message in &mut conversation.messages {
            self.turn_habits.rename_role(message);
            self.habits.adapt(message);
        }
        self.turn_habits.adapt(&mut conversation.messages);
        if conversation.ending == Ending::FinalMessage {
            mark_end(&mut conversation.messages).ok_or("the last message has no text to continue")?;
        }
        let text = self.renderer.render(&conversation).map_err(|error| describe(&error))?;
        if conversation.ending != Ending::FinalMessage {
            return Ok(text);
        }
        let end = text.rfind(END_MARK.trim_end()).ok_or("the chat template drops the message to be continued")?;
        let (kept, mark) = text.split_at(end);
        Ok(if mark.starts_with(END_MARK) { kept } else { kept.trim_end_matches(python::is_space) }.to_owned())
    }
}

impl Renderer {
    fn render(&self, conversation: &Conversation) -> Result<String, Error> {
        let mut variables: BTreeMap<&str, minijinja::Value> = BTreeMap::new();
        variables.extend(self.special_tokens.iter().map(|(name, token)| (name.as_str(), token.as_str().into())));
        variables.insert("tools", Serde(&conversation.tools).into());
        variables.insert("documents", ().into());
        variables.insert("add_generation_prompt", (conversation.ending == Ending::GenerationPrompt).into());
        variables.extend(conversation.variables.iter().map(|(name, value)| (name.as_str(), Serde(value).into())));
        variables.insert("messages", Serde(&conversation.messages).into());
        let name = if conversation.tools.is_some() { WITH_TOOLS } else { PLAIN };
        self.environment.get_template(name)?.render(minijinja::Value::from_pairs(variables))
    }
}

fn mark_end(messages: &mut [Value]) -> Option<()> {
    let text = match messages.last_mut()?.get_mut("content")? {
        Value::Array(parts) => parts.last_mut()?.get_mut("text")?,
        text => text,
    };
    let Value::String(text) = text else { return None };
    text.push_str(END_MARK);
    Some(())
}

fn describe(error: &Error) -> String {
    match error.kind() {
        ErrorKind::OutOfFuel => "the chat template needs too much work for this conversation".to_owned(),
        _ => format!("the chat template refused the conversation: {error}"),
    }
}
