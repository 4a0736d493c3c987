//! What a request says about tool calls and reasoning, in the form of a chat or of the Responses API.

use serde_json::Value;

use super::{Fields, fields::FromJson};
use crate::{
    error::ApiResult,
    reading::{ToolChoice, Wishes},
};

pub fn wishes(fields: &mut Fields) -> ApiResult<Wishes> {
    Ok(Wishes {
        tool_choice: fields.optional("tool_choice")?,
        parallel_tool_calls: fields.optional("parallel_tool_calls")?,
        include_reasoning: fields.optional("include_reasoning")?,
        separate_reasoning: fields.optional("separate_reasoning")?,
        ..Wishes::default()
    })
}

impl FromJson for ToolChoice {
    const EXPECTED: &'static str = "`none`, `auto`, `required`, a function with its `name`, or `allowed_tools`";

    fn from_json(value: Value) -> Result<Self, Value> {
        let choice = match (value.as_str(), value["type"].as_str()) {
            (Some("none"), _) => Some(Self::None),
            (Some("auto"), _) => Some(Self::Auto),
            (Some("required"), _) => Some(Self::Required),
            (_, Some("allowed_tools")) => among(value.get("allowed_tools").unwrap_or(&value)),
            _ => name_of(&value).map(Self::Named),
        };
        choice.ok_or(value)
    }
}

fn among(allowed: &Value) -> Option<ToolChoice> {
    let names = allowed["tools"].as_array()?.iter().map(name_of).collect::<Option<_>>()?;
    let mode = allowed["mode"].as_str().filter(|mode| matches!(*mode, "auto" | "required"))?;
    Some(ToolChoice::Among { names, is_required: mode == "required" })
}

fn name_of(tool: &Value) -> Option<String> {
    let is_function = tool["type"].is_null() || tool["type"] == "function";
    Some(tool.get("function").unwrap_or(tool)["name"].as_str().filter(|_| is_function)?.to_owned())
}
