//! Checks the tools that a request offers.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::cursor::is_name;
use crate::error::{ApiError, ApiResult, excerpt};

/// With any of these, a schema may allow more properties than it lists.
const WIDENING_KEYWORDS: [&str; 7] =
    ["additionalProperties", "patternProperties", "unevaluatedProperties", "allOf", "anyOf", "oneOf", "$ref"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ToolChoice {
    None,
    Auto,
    Required,
    Named(String),
    Among { names: Vec<String>, is_required: bool },
}

pub struct Tool {
    pub name: String,
    /// The schema of an object.
    pub parameters: Value,
    pub is_strict: bool,
}

#[derive(Default)]
pub struct Tools {
    pub all: Vec<Tool>,
    places: HashMap<String, usize>,
}

impl Tools {
    pub fn new(definitions: &[Value]) -> ApiResult<Self> {
        let mut tools = Self::default();
        for (index, definition) in definitions.iter().enumerate() {
            let fault = |path: &str, complaint: &str| ApiError::field(format!("tools[{index}]{path}"), complaint);
            let tool = Tool::new(definition).map_err(|(path, complaint)| fault(path, &complaint))?;
            if let Some(earlier) = tools.places.insert(tool.name.clone(), index) {
                let complaint = format!("is `{}`, like that of tools[{earlier}]. Rename one", excerpt(&tool.name));
                return Err(fault(".function.name", &complaint));
            }
            tools.all.push(tool);
        }
        Ok(tools)
    }

    pub fn find(&self, name: &str) -> Option<&Tool> {
        self.places.get(name).map(|&place| &self.all[place])
    }

    /// The ones that `tool_choice` names.
    pub fn only(self, names: &[String]) -> ApiResult<Self> {
        let mut chosen = Self::default();
        for name in names {
            if self.find(name).is_none() {
                return Err(ApiError::field(
                    "tool_choice",
                    format!("names `{}`, which is not in `tools`", excerpt(name)),
                ));
            }
            chosen.places.insert(name.clone(), 0);
        }
        for tool in self.all {
            if let Some(place) = chosen.places.get_mut(&tool.name) {
                *place = chosen.all.len();
                chosen.all.push(tool);
            }
        }
        if chosen.all.is_empty() {
            Err(ApiError::field("tool_choice", "must allow at least one tool"))
        } else {
            Ok(chosen)
        }
    }
}

impl Tool {
    /// An error holds the path inside the definition, and what is wrong there.
    fn new(definition: &Value) -> Result<Self, (&'static str, String)> {
        if let Some(kind) = definition["type"].as_str().filter(|&kind| kind != "function") {
            return Err((".type", format!("is `{}`, but only `function` is supported", excerpt(kind))));
        }
        let function = &definition["function"];
        let name = function["name"].as_str().ok_or((".function", "must be an object with a `name`".to_owned()))?;
        if !is_name(name) {
            let rule = "must have 1 to 256 bytes, without control characters, outer spaces or any of < > [ {";
            return Err((".function.name", format!("is {:?}, but {rule}", excerpt(name))));
        }
        let schema = match &function["parameters"] {
            Value::Null => Map::new(),
            Value::Object(schema) if schema.get("type").is_none_or(|kind| kind == "object") => schema.clone(),
            _ => return Err((".function.parameters", "must be a JSON schema of the type `object`".to_owned())),
        };
        let is_strict = match function["strict"] {
            Value::Null => false,
            Value::Bool(is_strict) => is_strict,
            _ => return Err((".function.strict", "must be true or false".to_owned())),
        };
        Ok(Self { name: name.to_owned(), parameters: closed(schema), is_strict })
    }
}

/// A function takes no arguments beyond those that it lists, unless it says so or is just any object.
fn closed(mut schema: Map<String, Value>) -> Value {
    let listed = schema.get("properties").and_then(Value::as_object);
    let mut required = schema.get("required").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
    let lists_all = listed.is_some_and(|listed| required.all(|name| listed.contains_key(name)));
    if schema.is_empty() || (lists_all && !WIDENING_KEYWORDS.iter().any(|&keyword| schema.contains_key(keyword))) {
        schema.insert("additionalProperties".to_owned(), json!(false));
    }
    schema.insert("type".to_owned(), json!("object"));
    Value::Object(schema)
}
