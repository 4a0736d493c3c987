//! Makes minijinja behave as the Jinja2 environment of `transformers`.

use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value, syntax::SyntaxConfig, value::ValueKind};

use super::{python, tojson::tojson};

/// One unit is an instruction or 64 bytes of data, so a template that loops forever ends within seconds.
const FUEL: u64 = 20_000_000;

pub fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_debug(false);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(python::call_method);
    environment.set_formatter(|output, _, value| Ok(output.write_str(&python::string(value))?));
    environment.add_filter("tojson", tojson);
    environment.add_filter("trim", python::trim);
    environment.add_filter("string", python::string);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        // A slice of a list is lazy here, and so reports as an iterable.
        matches!(value.kind(), Seq | Map | String | Undefined) || (value.kind() == Iterable && value.len().is_some())
    });
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(|error| invalid(error.to_string()))
    });
    Ok(environment)
}

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Jinja2 reads every kind of line end as `\n`. `{% generation %}` only marks text for training, in a scope of its own.
pub fn translate(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let is_padding = |letter: char| letter.is_whitespace() || matches!(letter, '-' | '+');
    let translate_tag = |tag: &str| match tag.split_once("%}").map(|(inside, _)| inside.trim_matches(is_padding)) {
        Some("generation" | "endgeneration") => tag.replacen("generation", "with", 1),
        _ => tag.to_owned(),
    };
    source.split("{%").map(translate_tag).collect::<Vec<_>>().join("{%")
}
