//! Python's behaviour where minijinja and its compatibility layer lack it or differ.

use minijinja::{
    Error, State, Value,
    value::{Tuple, ValueKind, from_args},
};
use minijinja_contrib::pycompat;

use super::jinja::invalid;

/// A template can build a value of any depth, and writing it must not exhaust the stack.
pub const MAX_DEPTH: usize = 200;

/// Python also counts the ASCII separators as white space.
pub fn is_space(letter: char) -> bool {
    letter.is_whitespace() || ('\u{1c}'..='\u{1f}').contains(&letter)
}

fn as_float(value: &Value) -> Option<f64> {
    (value.kind() == ValueKind::Number && !value.is_integer()).then(|| f64::try_from(value.clone()).ok()).flatten()
}

/// Python switches to an exponent where Rust's `Debug` does, but writes it with a sign and two digits.
fn float_repr(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

/// Python's `str`.
pub fn string(value: &Value) -> String {
    match value.kind() {
        ValueKind::Number | ValueKind::Seq | ValueKind::Map => repr(value, 0),
        _ => value.to_string(),
    }
}

fn repr(value: &Value, depth: usize) -> String {
    let join = |write: &dyn Fn(Value) -> String| {
        value.try_iter().into_iter().flatten().map(write).collect::<Vec<_>>().join(", ")
    };
    let inner = |item: &Value| repr(item, depth + 1);
    let entry = |key: Value| format!("{}: {}", inner(&key), inner(&value.get_item(&key).unwrap_or_default()));
    match value.kind() {
        _ if depth > MAX_DEPTH => "...".to_owned(),
        ValueKind::String => format!("{value:?}"),
        ValueKind::Seq if !value.is_tuple() => format!("[{}]", join(&|item| inner(&item))),
        ValueKind::Map => format!("{{{}}}", join(&entry)),
        _ => as_float(value).map_or_else(|| value.to_string(), float_repr),
    }
}

pub fn trim(value: &Value, letters: Option<&str>) -> String {
    let is_trimmed = |letter| letters.map_or_else(|| is_space(letter), |letters| letters.contains(letter));
    string(value).trim_matches(is_trimmed).to_owned()
}

pub fn call_method(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let result = match (value.as_str(), method) {
        (Some(text), _) => string_method(text, method, arguments)?,
        (None, "index") if value.kind() == ValueKind::Seq => {
            let (wanted,): (&Value,) = from_args(arguments)?;
            let position = value.try_iter()?.position(|item| item == *wanted);
            Some(position.ok_or_else(|| invalid("the value is not in the list"))?.into())
        }
        _ => None,
    };
    result.map_or_else(|| pycompat::unknown_method_callback(state, value, method, arguments), Ok)
}

fn string_method(text: &str, method: &str, arguments: &[Value]) -> Result<Option<Value>, Error> {
    let argument = || from_args::<(&str,)>(arguments).map(|(argument,)| argument);
    let triple = |parts: [&str; 3]| Value::from(Tuple::from(parts.map(Value::from)));
    Ok(Some(match method {
        "strip" if arguments.is_empty() => text.trim_matches(is_space).into(),
        "lstrip" if arguments.is_empty() => text.trim_start_matches(is_space).into(),
        "rstrip" if arguments.is_empty() => text.trim_end_matches(is_space).into(),
        "removeprefix" => text.strip_prefix(argument()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(argument()?).unwrap_or(text).into(),
        "index" => {
            let start = text.find(argument()?).ok_or_else(|| invalid("the substring was not found"))?;
            text[..start].chars().count().into()
        }
        "partition" => {
            let separator = argument()?;
            triple(text.split_once(separator).map_or([text, "", ""], |(head, tail)| [head, separator, tail]))
        }
        "rpartition" => {
            let separator = argument()?;
            triple(text.rsplit_once(separator).map_or(["", "", text], |(head, tail)| [head, separator, tail]))
        }
        "rsplit" => {
            let (separator, splits): (&str, Option<i64>) = from_args(arguments)?;
            let count = splits.and_then(|splits| usize::try_from(splits).ok()).map_or(usize::MAX, |splits| splits + 1);
            let parts: Vec<_> = text.rsplitn(count, separator).collect();
            parts.into_iter().rev().map(Value::from).collect()
        }
        _ => return Ok(None),
    }))
}
