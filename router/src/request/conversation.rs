//! Checks a conversation, and renders it as a prompt.

use serde_json::{Map, Value, json};

use super::Chat;
use crate::{
    catalog::Model,
    error::{ApiError, ApiResult, ErrorKind, excerpt},
    text::{ChatTemplate, Conversation, Ending},
};

const EFFORT: &str = "reasoning_effort";
/// Qwen's name for the variable that turns thinking on, and DeepSeek's.
const THINKING_SWITCHES: [(&str, &str); 2] =
    [("enable_thinking", "enable_thinking"), ("thinking", "thinking is defined")];
const STANDARD_ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "function"];

impl Chat {
    pub(super) fn render(mut self, model: &Model) -> ApiResult<String> {
        model.tokenizer_for("messages")?;
        let template = model.template.as_ref().map_err(|cause| {
            ApiError::field("messages", format!("cannot be rendered: {cause}. Send a completion request instead"))
        })?;
        if self.messages.is_empty() {
            return Err(ApiError::field("messages", "must hold at least one message"));
        }
        for (index, message) in self.messages.iter_mut().enumerate() {
            normalise_message(message, template)
                .map_err(|(path, complaint)| ApiError::field(format!("messages[{index}]{path}"), complaint))?;
        }
        if let Some(name) = ["messages", "chat_template"].iter().find(|&&name| self.variables.contains_key(name)) {
            return Err(ApiError::field("chat_template_kwargs", format!("may not set `{name}`")));
        }
        match self.reasoning_effort {
            Some(effort) if template.mentions(EFFORT) => drop(self.variables.entry(EFFORT).or_insert(effort.into())),
            Some(effort)
                if let Some((name, _)) = THINKING_SWITCHES.iter().find(|(_, sign)| template.mentions(sign)) =>
            {
                self.variables.entry(*name).or_insert((effort != "none").into());
            }
            Some(effort) if effort == "none" && !template.mentions("think") => {}
            Some(_) => return Err(ApiError::field(EFFORT, "has no effect on this model's template. Leave it out")),
            None => {}
        }
        let ending = match (self.continue_final_message, self.add_generation_prompt) {
            (true, Some(true)) => {
                return Err(ApiError::field("continue_final_message", "cannot be true with `add_generation_prompt`"));
            }
            (true, _) => Ending::FinalMessage,
            (false, Some(false)) => Ending::Closed,
            (false, _) => Ending::GenerationPrompt,
        };
        template
            .render(Conversation { messages: self.messages, tools: self.tools, variables: self.variables, ending })
            .map_err(|cause| ErrorKind::Invalid.because(cause).at("messages"))
    }
}

/// The path inside a message, and what is wrong there.
type Fault = (String, String);

fn fault<T>(path: impl Into<String>, complaint: impl Into<String>) -> Result<T, Fault> {
    Err((path.into(), complaint.into()))
}

fn normalise_message(message: &mut Value, template: &ChatTemplate) -> Result<(), Fault> {
    let Value::Object(fields) = message else { return fault("", "must be an object with a `role` and `content`") };
    // Clients replay a response with all its empty fields, and templates test for a field's presence.
    fields.retain(|name, value| name == "content" || !(value.is_null() || value.as_array().is_some_and(Vec::is_empty)));
    let Some(role) = fields.get("role").and_then(Value::as_str) else { return fault(".role", "must be a string") };
    let is_named = || ['\'', '"'].iter().any(|quote| template.mentions(&format!("{quote}{role}{quote}")));
    if !STANDARD_ROLES.contains(&role) && !is_named() {
        return fault(".role", format!("is `{}`, but must be one of: {}", excerpt(role), STANDARD_ROLES.join(", ")));
    }
    let may_be_empty = matches!(role, "assistant" | "tool" | "function");
    match fields.get_mut("content") {
        Some(Value::String(_)) => {}
        Some(Value::Array(parts)) => {
            for (index, part) in parts.iter_mut().enumerate() {
                normalise_part(part).or_else(|complaint| fault(format!(".content[{index}]"), complaint))?;
            }
        }
        Some(Value::Null) | None if may_be_empty => {}
        _ => return fault(".content", "must be a string or an array of content parts"),
    }
    if fields.contains_key("audio") {
        return fault(".audio", "is not supported");
    }
    if let Some(function) = fields.shift_remove("function_call") {
        fields.entry("tool_calls").or_insert(json!([{"type": "function", "function": function}]));
    }
    if let Some(reasoning) = fields.get("reasoning").filter(|_| template.mentions("reasoning_content")).cloned() {
        fields.entry("reasoning_content").or_insert(reasoning);
    }
    normalise_tool_calls(fields)
}

fn normalise_part(part: &mut Value) -> Result<(), String> {
    let text = match part.get("type").and_then(Value::as_str) {
        _ if part.is_string() => Some(part.take()),
        Some("text" | "input_text" | "output_text") | None => part.get_mut("text").map(Value::take),
        // These are all that is left of pictures and videos by now.
        Some("image" | "video") => return Ok(()),
        Some("refusal") => part.get_mut("refusal").map(Value::take),
        Some(kind) => {
            return Err(format!("has the type `{}`, but only text, pictures and video are supported", excerpt(kind)));
        }
    };
    *part = json!({"type": "text", "text": text.filter(Value::is_string).ok_or("must have a string as its `text`")?});
    Ok(())
}

fn normalise_tool_calls(message: &mut Map<String, Value>) -> Result<(), Fault> {
    let Some(calls) = message.get_mut("tool_calls") else { return Ok(()) };
    let Value::Array(calls) = calls else { return fault(".tool_calls", "must be an array") };
    for (index, call) in calls.iter_mut().enumerate() {
        let Some(function) = call.get_mut("function").filter(|function| function["name"].is_string()) else {
            return fault(format!(".tool_calls[{index}].function"), "must be an object with a `name`");
        };
        let arguments = &mut function["arguments"];
        if arguments.is_null() || arguments.as_str().is_some_and(|text| text.trim().is_empty()) {
            *arguments = json!({});
        }
        if call.get("type").is_none() {
            call["type"] = json!("function");
        }
    }
    Ok(())
}
