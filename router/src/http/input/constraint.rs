//! The many fields in which OpenAI's, vLLM's and SGLang's clients ask for structured output.

use serde_json::Value;

use super::{Fields, fields::array_of};
use crate::{
    error::{ApiError, ApiResult, excerpt},
    grammar::{Constraint, Form, Layout},
    http::input::fields::FromJson,
};

/// The names of a schema, a regular expression, a grammar and a list of choices.
type Names = [&'static str; 4];

const VLLM: Names = ["json", "regex", "grammar", "choice"];
const OLD_VLLM: Names = ["guided_json", "guided_regex", "guided_grammar", "guided_choice"];
const SGLANG: [&str; 3] = ["json_schema", "regex", "ebnf"];

pub fn constraint(fields: &mut Fields) -> ApiResult<Option<Constraint>> {
    let mut nested = fields.nested("structured_outputs")?;
    if nested.peek("structural_tag").is_some() {
        return Err(super::unsupported("structured_outputs.structural_tag"));
    }
    let pattern = nested.optional("whitespace_pattern")?.or(fields.optional("guided_whitespace_pattern")?);
    let layout = Layout {
        whitespace: if nested.or_default("disable_any_whitespace")? { Some(String::new()) } else { pattern },
        closes_objects: nested.or_default("disable_additional_properties")?,
    };
    let mut found = Vec::from_iter(format(fields.nested("response_format")?, &layout)?);
    if nested.or_default("json_object")? {
        found.push(Constraint::any_object(nested.path("json_object"), layout.clone()));
    }
    gather(&mut nested, &VLLM, &layout, &mut found)?;
    gather(fields, &OLD_VLLM, &layout, &mut found)?;
    gather(fields, &SGLANG, &layout, &mut found)?;
    // Clients pair `{"type": "json_object"}` with a schema in another field, which only narrows it.
    if let [Constraint { form: Form::Json(first, _), .. }, Constraint { form: Form::Json(..), .. }] = &found[..]
        && *first == serde_json::json!({"type": "object"})
    {
        found.remove(0);
    }
    match &found[..] {
        [first, second, ..] => {
            Err(ApiError::field(&second.field, format!("cannot be used together with `{}`. Give one", first.field)))
        }
        _ => Ok(found.pop()),
    }
}

/// One format object, with its schema under `json_schema` or beside its type.
pub fn response_format(fields: Fields) -> ApiResult<Option<Constraint>> {
    format(fields, &Layout::default())
}

fn format(mut fields: Fields, layout: &Layout) -> ApiResult<Option<Constraint>> {
    let kind = fields.optional::<String>("type")?;
    if kind.as_deref() == Some("text") {
        return Ok(None);
    }
    let mut nested = fields.nested("json_schema")?;
    let holder = if fields.peek("schema").is_some() { &mut fields } else { &mut nested };
    let (schema, field) = (holder.optional::<Value>("schema")?, holder.path("schema"));
    match (kind.as_deref(), schema) {
        (None, None) => Ok(None),
        (Some("json_object"), None) => Ok(Some(Constraint::any_object(fields.path("type"), layout.clone()))),
        (Some("json_schema"), None) => Err(ApiError::field(field, "is required when the type is \"json_schema\"")),
        (Some("json_schema" | "json_object"), Some(schema)) => {
            Constraint::schema(field, schema, layout.clone()).map(Some)
        }
        (kind, _) => {
            let kind = excerpt(kind.unwrap_or_default());
            let complaint = format!("must be \"json_schema\", \"json_object\" or \"text\", but is {kind:?}");
            Err(ApiError::field(fields.path("type"), complaint))
        }
    }
}

/// `names` are in the order of [`Names`]. An empty string asks for nothing, as when a client sends all its defaults.
fn gather(fields: &mut Fields, names: &[&str], layout: &Layout, found: &mut Vec<Constraint>) -> ApiResult<()> {
    if let Some(schema) = fields.optional::<Value>(names[0])?.filter(|schema| schema != "") {
        found.push(Constraint::schema(fields.path(names[0]), schema, layout.clone())?);
    }
    for (name, form) in [(names[1], Form::Regex as fn(_) -> _), (names[2], Form::Grammar)] {
        let text = fields.optional::<String>(name)?.filter(|text| !text.is_empty());
        found.extend(text.map(|text| Constraint::new(fields.path(name), form(text))));
    }
    if let Some(name) = names.get(3)
        && let Some(Choices(choices)) = fields.optional(name)?
        && !choices.is_empty()
    {
        found.push(Constraint::new(fields.path(name), Form::Choice(choices)));
    }
    Ok(())
}

struct Choices(Vec<String>);

impl FromJson for Choices {
    const EXPECTED: &'static str = "an array of strings";

    fn from_json(value: Value) -> Result<Self, Value> {
        array_of(value).map(Self)
    }
}
