//! From the Responses API's request to a chat. Nothing is stored, so the client sends every earlier item again.

use serde_json::{Map, Value, json};

use super::{
    Fields, conversation, model, options, response_format,
    unsupported::{is_off, refuse_switches, refuse_unsupported, unsupported},
};
use crate::{
    error::{ApiError, ApiResult, excerpt},
    http::output::Responder,
    request::{Chat, Input, Request},
};

/// These need what an earlier request left behind, or leave something for a later one.
const STATEFUL: [&str; 5] = ["background", "conversation", "previous_response_id", "prompt", "store"];
const UNSUPPORTED: [&str; 1] = ["context_management"];
const ROLES: [&str; 4] = ["system", "developer", "user", "assistant"];

pub fn responses(fields: &mut Fields) -> ApiResult<(Request, Responder)> {
    if let Some(&name) = STATEFUL.iter().find(|name| fields.peek(name).is_some_and(|value| !is_off(value))) {
        return Err(ApiError::field(
            name,
            "needs stored state, and none is kept. Leave it out, and send every item as `input`",
        ));
    }
    refuse_switches(fields, &UNSUPPORTED)?;
    refuse_unsupported(fields)?;
    let settings = settings(fields);
    let instructions = fields.optional::<String>("instructions")?.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| json!({"role": "system", "content": text})));
    match fields.required("input")? {
        Value::String(text) => messages.push(json!({"role": "user", "content": text})),
        Value::Array(items) => messages.extend(turns(items)?),
        _ => return Err(ApiError::field("input", "must be a string or an array of items")),
    }
    let mut chat = conversation(fields, messages)?;
    chat.tools.iter_mut().filter_map(Value::as_array_mut).flatten().for_each(nest_function);
    let reasoning_effort = fields.nested("reasoning")?.optional("effort")?.or(chat.reasoning_effort.take());

    let includes = fields.or_default::<Vec<String>>("include")?;
    let wants_logprobs = includes.iter().any(|name| name == "message.output_text.logprobs");
    let alternatives = fields.or_default("top_logprobs")?;
    let mut options = options(fields, (wants_logprobs || alternatives != 0).then_some(alternatives))?;
    if options.n.is_some_and(|n| n != 1) {
        return Err(unsupported("n"));
    }
    options.max_tokens = fields.optional("max_output_tokens")?.or(options.max_tokens);
    options.id_prefix = Some("resp");
    let mut text = fields.nested("text")?;
    if text.peek("verbosity").is_some_and(|verbosity| verbosity != "medium") {
        return Err(unsupported("text.verbosity"));
    }
    if let Some(format) = response_format(text.nested("format")?)?
        && let Some(other) = options.constraint.replace(format)
    {
        return Err(ApiError::field(other.field, "cannot be used together with `text.format`. Give one"));
    }
    match fields.optional::<String>("truncation")?.as_deref() {
        None | Some("disabled") => {}
        Some("auto") => options.truncate_prompt_tokens = options.truncate_prompt_tokens.or(Some(-1)),
        Some(other) => {
            return Err(ApiError::field(
                "truncation",
                format!("must be `auto` or `disabled`, but is `{}`", excerpt(other)),
            ));
        }
    }
    let request =
        Request { model: model(fields)?, input: Input::Chat(Box::new(Chat { reasoning_effort, ..chat })), options };
    Ok((request, Responder::new(settings, fields.or_default("stream")?)))
}

/// What a response repeats of its request, with the defaults.
fn settings(fields: &Fields) -> Map<String, Value> {
    let defaults = [
        ("instructions", Value::Null),
        ("max_output_tokens", Value::Null),
        ("metadata", json!({})),
        ("parallel_tool_calls", json!(true)),
        ("previous_response_id", Value::Null),
        ("reasoning", Value::Null),
        ("text", json!({"format": {"type": "text"}})),
        ("tool_choice", json!("auto")),
        ("tools", json!([])),
        ("truncation", json!("disabled")),
        ("user", Value::Null),
    ];
    defaults
        .into_iter()
        .map(|(name, default)| (name.to_owned(), fields.peek(name).cloned().unwrap_or(default)))
        .collect()
}

/// Templates expect a function in a chat's form.
fn nest_function(tool: &mut Value) {
    if let Value::Object(function) = tool
        && function.get("type").is_some_and(|kind| kind == "function")
        && !function.contains_key("function")
    {
        function.retain(|name, value| name != "type" && !value.is_null());
        *tool = json!({"type": "function", "function": tool.take()});
    }
}

/// An assistant's reasoning, message and calls are items of their own here, and one turn of a chat.
fn turns(items: Vec<Value>) -> ApiResult<Vec<Value>> {
    let mut turns = Vec::new();
    for (index, item) in items.into_iter().enumerate() {
        let Value::Object(item) = item else {
            return Err(ApiError::field(format!("input[{index}]"), "must be an object"));
        };
        let mut item = Fields::within(&format!("input[{index}]"), item);
        match item.optional::<String>("type")?.as_deref().unwrap_or("message") {
            "message" => match (role(&mut item)?, content(&mut item, "content")?) {
                ("assistant", content) => assistant_turn(&mut turns, &["content"])["content"] = content,
                (role, content) => turns.push(json!({"role": role, "content": content})),
            },
            "reasoning" => {
                let texts = [item.or_default::<Vec<Value>>("content")?, item.or_default("summary")?];
                let Some(parts) = texts.iter().find(|parts| !parts.is_empty()) else { continue };
                let text = parts.iter().filter_map(|part| part["text"].as_str()).collect::<Vec<_>>().join("\n");
                assistant_turn(&mut turns, &["reasoning_content", "content", "tool_calls"])["reasoning_content"] =
                    text.into();
            }
            "function_call" => {
                let (name, arguments): (String, String) = (item.required("name")?, item.or_default("arguments")?);
                let call = json!({"id": item.required::<String>("call_id")?, "type": "function",
                    "function": {"name": name, "arguments": arguments}});
                match &mut assistant_turn(&mut turns, &[])["tool_calls"] {
                    Value::Array(calls) => calls.push(call),
                    calls => *calls = json!([call]),
                }
            }
            "function_call_output" => {
                let id: String = item.required("call_id")?;
                turns.push(json!({"role": "tool", "tool_call_id": id, "content": content(&mut item, "output")?}));
            }
            kind => {
                let kinds = "message, reasoning, function_call or function_call_output";
                return Err(ApiError::field(item.path("type"), format!("is `{}`, but must be {kinds}", excerpt(kind))));
            }
        }
    }
    Ok(turns)
}

/// The last turn, if it is an assistant's that has none of `absent` yet, or else a new one.
fn assistant_turn<'a>(turns: &'a mut Vec<Value>, absent: &[&str]) -> &'a mut Value {
    let is_open = |turn: &Value| turn["role"] == "assistant" && absent.iter().all(|&name| turn.get(name).is_none());
    if !turns.last().is_some_and(is_open) {
        turns.push(json!({"role": "assistant"}));
    }
    let last = turns.len() - 1;
    &mut turns[last]
}

fn role(item: &mut Fields) -> ApiResult<&'static str> {
    let role: String = item.required("role")?;
    let misfit = || format!("is `{}`, but must be one of: {}", excerpt(&role), ROLES.join(", "));
    ROLES.into_iter().find(|&known| known == role).ok_or_else(|| ApiError::field(item.path("role"), misfit()))
}

fn content(item: &mut Fields, name: &str) -> ApiResult<Value> {
    let path = item.path(name);
    let part = |(index, mut part): (usize, Value)| match part["type"].as_str() {
        Some("input_image") if part["image_url"].is_string() => {
            Ok(json!({"type": "image_url", "image_url": {"url": part["image_url"].take(),
                "detail": part["detail"].take()}}))
        }
        Some("input_image" | "input_file") => {
            let complaint = "needs a stored file. Send text, or a picture with a string as its `image_url`";
            Err(ApiError::field(format!("{path}[{index}]"), complaint))
        }
        _ => Ok(part),
    };
    match item.required(name)? {
        Value::Array(parts) => parts.into_iter().enumerate().map(part).collect(),
        text @ Value::String(_) => Ok(text),
        _ => Err(ApiError::field(&path, "must be a string or an array of parts")),
    }
}
