//! From gRPC's tools to the form that templates expect.

use flotilla_proto::v1::{self, tool_choice::Mode};
use serde_json::{Value, json};

use crate::{
    error::{ApiError, ApiResult},
    reading::ToolChoice,
};

pub fn definitions(tools: Vec<v1::Tool>) -> ApiResult<Option<Value>> {
    let definition = |(index, tool): (usize, v1::Tool)| {
        let mut function = json!({"name": tool.name});
        if !tool.description.is_empty() {
            function["description"] = tool.description.into();
        }
        if !tool.parameters.is_empty() {
            function["parameters"] = serde_json::from_str(&tool.parameters).map_err(|error| {
                ApiError::field(format!("tools[{index}].parameters"), format!("is not JSON: {error}"))
            })?;
        }
        if tool.strict {
            function["strict"] = true.into();
        }
        Ok(json!({"type": "function", "function": function}))
    };
    (!tools.is_empty()).then(|| tools.into_iter().enumerate().map(definition).collect()).transpose()
}

pub fn choice(v1::ToolChoice { mode, mut names }: v1::ToolChoice) -> ApiResult<ToolChoice> {
    let unknown = |_| ApiError::field("tool_choice.mode", format!("is {mode}, which this server does not know"));
    Ok(match (Mode::try_from(mode).map_err(unknown)?, names.len()) {
        (Mode::None, _) => ToolChoice::None,
        (Mode::Auto, 0) => ToolChoice::Auto,
        (Mode::Required, 0) => ToolChoice::Required,
        (Mode::Named, 1) => ToolChoice::Named(names.remove(0)),
        (Mode::Named, count) => {
            return Err(ApiError::field("tool_choice.names", format!("must have one name, but has {count}")));
        }
        (mode, _) => ToolChoice::Among { names, is_required: mode == Mode::Required },
    })
}
