//! Qwen3.5 writes each argument as bare text, so only the tool's schema says whether `42` is a number or a string.

use serde_json::Value;

use super::{cursor::Cursor, python};

/// References may form a cycle, or fan out.
const MAX_SCHEMAS_VISITED: usize = 256;
/// What a plain string's schema may say.
const SHAPING_KEYWORDS: [&str; 3] = ["pattern", "format", "allOf"];

/// How a parameter's values are written.
#[derive(Debug, PartialEq)]
pub enum Spelling<'a> {
    /// Any text of so many characters.
    Text {
        least: u64,
        most: Option<u64>,
    },
    Words(Vec<&'a str>),
    Json,
}

/// The alternatives that a parameter's schema allows, with its references followed.
pub struct Parameter<'a> {
    branches: Vec<&'a Value>,
    is_shaped: bool,
}

impl<'a> Parameter<'a> {
    pub fn of(root: &'a Value, name: &str) -> Self {
        let (mut pending, mut branches, mut is_shaped) = (vec![&root["properties"][name]], Vec::new(), false);
        for _ in 0..MAX_SCHEMAS_VISITED {
            let Some(schema) = pending.pop() else { break };
            is_shaped |= SHAPING_KEYWORDS.iter().any(|&keyword| schema.get(keyword).is_some());
            let target = schema["$ref"].as_str().and_then(|target| root.pointer(target.strip_prefix('#')?));
            let listed = ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
            let before = pending.len();
            pending.extend(listed.chain(target).take(MAX_SCHEMAS_VISITED));
            if pending.len() == before {
                branches.push(schema);
            }
        }
        Self { branches, is_shaped: is_shaped || !pending.is_empty() }
    }

    pub fn spelling(&self) -> Spelling<'a> {
        let mut branches = self.branches.iter().filter(|branch| branch["type"] != "null");
        let (Some(&only), None, false) = (branches.next(), branches.next(), self.is_shaped) else {
            return Spelling::Json;
        };
        if let Some(values) = listed_values(only) {
            let words = values.iter().map(|value| value.as_str().filter(|word| !word.contains("</parameter>")));
            return words
                .collect::<Option<Vec<_>>>()
                .filter(|all| !all.is_empty())
                .map_or(Spelling::Json, Spelling::Words);
        }
        match types(only).filter(|&name| name != "null").eq(["string"]) {
            true => Spelling::Text { least: only["minLength"].as_u64().unwrap_or(0), most: only["maxLength"].as_u64() },
            false => Spelling::Json,
        }
    }

    /// As JSON. What is not a value of the parameter's type is a string.
    pub fn read(&self, text: &str) -> String {
        let spelling = self.spelling();
        let is_word = matches!(&spelling, Spelling::Words(words) if words.contains(&text));
        let fits = |(value, _): &(Value, String)| self.allows(value) && (spelling == Spelling::Json || value.is_null());
        literal(text).filter(|found| !is_word && fits(found)).map_or_else(|| Value::from(text).to_string(), |it| it.1)
    }

    fn allows(&self, value: &Value) -> bool {
        let is_of = |name: &str| match value {
            Value::Null => name == "null",
            Value::Bool(_) => name == "boolean",
            Value::Number(_) => name == "number" || name == "integer",
            Value::String(_) => name == "string",
            Value::Array(_) => name == "array",
            Value::Object(_) => name == "object",
        };
        let admits = |branch: &&Value| match listed_values(branch) {
            Some(values) => values.contains(value),
            None => types(branch).next().is_none() || types(branch).any(is_of),
        };
        self.branches.is_empty() || self.branches.iter().any(admits)
    }
}

fn types(schema: &Value) -> impl Iterator<Item = &str> {
    let named = &schema["type"];
    named.as_array().into_iter().flatten().chain([named]).filter_map(Value::as_str)
}

fn listed_values(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
}

/// The template replays `true` as Python's `True`, and so the model writes either.
fn literal(text: &str) -> Option<(Value, String)> {
    if let Ok(value) = serde_json::from_str(text) {
        return Some((value, text.trim().to_owned()));
    }
    let mut cursor = Cursor::new(text, true);
    let json = python::literal(&mut cursor).ok().filter(|_| cursor.rest.trim().is_empty())?;
    Some((serde_json::from_str(&json).ok()?, json))
}
