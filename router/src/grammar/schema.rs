//! Prepares a JSON schema for llguidance.

use serde_json::{Map, Value, json};

/// Bounded, since a small model that may write whitespace for ever often does.
const WHITESPACE: &str = r"[ \t\r\n]{1,40}";
/// llguidance's key for its own options.
const OPTIONS: &str = "x-guidance";
/// Keywords whose value maps names to schemas.
const SCHEMA_MAPS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
/// Keywords whose value is a schema or a list of them.
const SCHEMAS: [&str; 6] = ["items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"];

/// vLLM's options for JSON.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    /// A regular expression for what may stand between two tokens of JSON. Empty allows nothing.
    pub whitespace: Option<String>,
    /// Objects that list their properties have no others, unless they say so.
    pub closes_objects: bool,
}

/// Lark for a value of this schema.
pub(super) fn lark(mut schema: Value, layout: &Layout) -> String {
    adapt(&mut schema, layout);
    if schema == true {
        schema = json!({});
    }
    if let Value::Object(keywords) = &mut schema {
        let options = match layout.whitespace.as_deref() {
            Some("") => json!({"whitespace_flexible": false}),
            pattern => json!({"whitespace_pattern": pattern.unwrap_or(WHITESPACE)}),
        };
        keywords.entry(OPTIONS).or_insert(options);
    }
    format!("%json {schema}")
}

pub(super) fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

fn adapt(schema: &mut Value, layout: &Layout) {
    match schema {
        Value::Array(schemas) => schemas.iter_mut().for_each(|schema| adapt(schema, layout)),
        Value::Object(keywords) => {
            adapt_keywords(keywords, layout);
            for (keyword, value) in keywords {
                match value {
                    Value::Object(named) if SCHEMA_MAPS.contains(&keyword.as_str()) => {
                        named.values_mut().for_each(|schema| adapt(schema, layout));
                    }
                    _ if SCHEMAS.contains(&keyword.as_str()) => adapt(value, layout),
                    _ => {}
                }
            }
        }
        _ => {}
    }
}

fn adapt_keywords(keywords: &mut Map<String, Value>, layout: &Layout) {
    // Pydantic's tagged unions: the tag keeps the alternatives apart, which llguidance cannot see through `$ref`.
    if keywords.contains_key("discriminator")
        && !keywords.contains_key("anyOf")
        && let Some(alternatives) = keywords.shift_remove("oneOf")
    {
        keywords.insert("anyOf".into(), alternatives);
    }
    if layout.closes_objects && (keywords.contains_key("properties") || keywords.contains_key("patternProperties")) {
        keywords.entry("additionalProperties").or_insert(false.into());
    }
}
