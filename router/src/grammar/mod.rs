//! Structured output. Whatever a client asks for becomes one grammar in llguidance's Lark, which the router checks and
//! the sampling workers follow.

mod compiler;
mod expansion;
mod gbnf;
mod schema;
#[cfg(test)]
mod tests;

pub use compiler::{check, check_size, factory, worker_compiler};
pub use schema::Layout;
use serde_json::Value;

use crate::error::{ApiError, ApiResult};

/// What a client wants its answer to look like.
#[derive(Debug)]
pub struct Constraint {
    /// The field that errors name.
    pub field: String,
    pub form: Form,
}

#[derive(Debug)]
pub enum Form {
    Json(Value, Layout),
    Regex(String),
    Choice(Vec<String>),
    /// In Lark or GBNF.
    Grammar(String),
}

impl Constraint {
    pub fn new(field: impl Into<String>, form: Form) -> Self {
        Self { field: field.into(), form }
    }

    /// A schema may come as the text of one.
    pub fn schema(field: impl Into<String>, schema: Value, layout: Layout) -> ApiResult<Self> {
        let field = field.into();
        let schema = match schema {
            Value::String(text) => {
                compiler::check_size(&text, &field)?;
                let parsed = serde_json::from_str(text.trim_start_matches('\u{feff}'));
                parsed.map_err(|error| ApiError::field(&field, format!("is not a JSON schema: {error}")))?
            }
            schema => schema,
        };
        if !schema.is_object() && schema != true {
            return Err(ApiError::field(field, "must be a JSON schema: an object, or the text of one"));
        }
        Ok(Self::new(field, Form::Json(schema, layout)))
    }

    pub fn any_object(field: impl Into<String>, layout: Layout) -> Self {
        Self::new(field, Form::Json(serde_json::json!({"type": "object"}), layout))
    }

    /// A schema that came as text has escaped the check of the body.
    pub fn check_depth(&self, most: usize) -> ApiResult<()> {
        match &self.form {
            Form::Json(schema, _) if schema::depth(schema) > most => {
                Err(ApiError::field(&self.field, format!("nests deeper than {most} levels (--max-json-depth)")))
            }
            _ => Ok(()),
        }
    }

    /// It has a rule called `start`, and has yet to pass [`check`].
    pub fn lark(self) -> ApiResult<String> {
        let Self { field, form } = self;
        // Translating takes time, and only adds to the size.
        let bytes = match &form {
            Form::Json(..) => 0,
            Form::Regex(text) | Form::Grammar(text) => text.len(),
            Form::Choice(choices) => choices.iter().map(|choice| choice.len() + 1).sum(),
        };
        compiler::check_bytes(bytes, &field)?;
        match form {
            Form::Json(schema, layout) => Ok(format!("start: {}", schema::lark(schema, &layout))),
            Form::Regex(pattern) => Ok(format!("start: /{}/", regex(&pattern))),
            Form::Choice(choices) if choices.is_empty() => Err(ApiError::field(field, "must have at least one choice")),
            Form::Choice(choices) => {
                let choices: Vec<_> = choices.iter().map(|choice| literal(choice)).collect();
                Ok(format!("start: CHOICE\nCHOICE: {}", choices.join(" | ")))
            }
            Form::Grammar(text) => {
                let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
                if !gbnf::is_gbnf(&text) {
                    return Ok(text);
                }
                gbnf::to_lark(&text).map_err(|fault| ApiError::field(field, format!("is not valid GBNF: {fault}")))
            }
        }
    }
}

/// Lark for exactly this text.
pub fn literal(text: &str) -> String {
    // Lark's strings may not hold DEL, which JSON leaves as it is.
    Value::from(text).to_string().replace('\u{7f}', "\\u007f")
}

/// For use between Lark's slashes. The whole answer must match, so anchors at the ends say nothing.
fn regex(pattern: &str) -> String {
    let pattern = pattern.strip_prefix('^').unwrap_or(pattern);
    let is_anchor = |rest: &&str| rest.bytes().rev().take_while(|&byte| byte == b'\\').count() % 2 == 0;
    let pattern = pattern.strip_suffix('$').filter(is_anchor).unwrap_or(pattern);
    // As in JSON Schema, `\d` and `\w` are ASCII: whoever asks for digits does not expect Devanagari's.
    format!("(?:{})", llguidance::regex_to_lark(pattern, "dw"))
}
