//! Structured output, as a gRPC message asks for it.

use flotilla_proto::v1::{StructuredOutput, structured_output::Kind};

use crate::{
    error::ApiResult,
    grammar::{Constraint, Form, Layout},
};

pub fn constraint(wanted: StructuredOutput) -> ApiResult<Option<Constraint>> {
    let layout = Layout { whitespace: wanted.whitespace_pattern, closes_objects: wanted.disable_additional_properties };
    let field = |name| format!("structured_output.{name}");
    Ok(match wanted.kind {
        None | Some(Kind::JsonObject(false)) => None,
        Some(Kind::JsonObject(true)) => Some(Constraint::any_object(field("json_object"), layout)),
        Some(Kind::JsonSchema(text)) => Some(Constraint::schema(field("json_schema"), text.into(), layout)?),
        Some(Kind::Regex(pattern)) => Some(Constraint::new(field("regex"), Form::Regex(pattern))),
        Some(Kind::Choice(choices)) => Some(Constraint::new(field("choice"), Form::Choice(choices.texts))),
        Some(Kind::Grammar(text)) => Some(Constraint::new(field("grammar"), Form::Grammar(text))),
    })
}
