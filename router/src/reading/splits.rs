//! The property that tests and the fuzzer check: how an answer is cut into pieces changes nothing.

use serde_json::{Value, json};

use super::{
    Aside, Reading,
    calls::{Calling, Duty},
    formats::Format,
    thought::{Fate, Thinking},
    tools::Tools,
};

/// Reasoning, content, and each call's name and arguments.
pub type Sorted = (String, String, Vec<(String, String)>);

pub fn sample_tools() -> Value {
    let unit = json!({"enum": ["C", "F", "7"]});
    let properties = json!({"city": {"type": "string"}, "days": {"type": "integer"}, "unit": {"$ref": "#/$defs/Unit"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "exact": {"type": "boolean"},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/Unit"}}, "zip": {"type": "string",
        "pattern": "^[0-9]{4}$"}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["city"], "$defs": {"Unit": unit}});
    json!([
        {"type": "function", "function": {"name": "weather", "parameters": parameters}},
        {"type": "function", "function": {"name": "now"}},
    ])
}

/// `is_open` says whether the answer starts inside a think block, and is `None` for a model that has none.
pub fn sample_reading(format: Format, duty: Duty, is_open: Option<bool>) -> Reading {
    let tools = sample_tools().as_array().and_then(|tools| Tools::new(tools).ok()).unwrap_or_default();
    Reading {
        thinking: is_open.map(|is_open| Thinking {
            open: "<think>",
            close: "</think>",
            is_open,
            fate: Fate::Separated,
        }),
        calling: Some(Calling { format, tools, duty, is_parallel: true }),
        marker_tokens: Vec::new(),
    }
}

/// `None` if there is nothing to look for.
pub fn sort<'a>(reading: &Reading, pieces: impl IntoIterator<Item = &'a str>, last: &str) -> Option<Sorted> {
    let (mut reader, mut content, mut aside) = (reading.reader()?, String::new(), Aside::default());
    pieces.into_iter().for_each(|piece| reader.push(reading, piece, false, &mut content, &mut aside));
    reader.push(reading, last, true, &mut content, &mut aside);
    Some((aside.reasoning, content, aside.calls.into_iter().map(|call| (call.name, call.arguments)).collect()))
}

/// Panics unless `text` reads the same whole, letter by letter, and cut at each of `cuts`.
pub fn check_splits(reading: &Reading, text: &str, cuts: impl IntoIterator<Item = usize>) -> Sorted {
    let whole = sort(reading, [], text);
    assert_eq!(sort(reading, text.split_inclusive(|_| true), ""), whole, "{text:?}, letter by letter");
    for (head, tail) in cuts.into_iter().map(|cut| text.split_at(text.floor_char_boundary(cut))) {
        assert_eq!(sort(reading, [head, tail], ""), whole, "{head:?}, then {tail:?}");
    }
    let (reasoning, content, calls) = whole.unwrap_or_default();
    for (_, arguments) in &calls {
        let parsed = serde_json::from_str::<serde::de::IgnoredAny>(arguments);
        assert!(parsed.is_ok() && arguments.trim_start().starts_with('{'), "{text:?} gave the arguments {arguments}");
    }
    if calls.is_empty() && reading.thinking.is_none() {
        assert_eq!(content, text);
    }
    (reasoning, content, calls)
}

/// The first byte chooses the parsers, the second a cut, and the rest is an answer.
pub fn check_any_split(data: &[u8]) {
    let [choice, cut, text @ ..] = data else { return };
    let choice = usize::from(*choice);
    let duty = [Duty::Free, Duty::ValidCalls, Duty::CallsOrConstraint, Duty::Calls][choice / 8 % 4];
    let reading = sample_reading(Format::ALL[choice % 8], duty, [None, Some(false), Some(true)][choice / 32 % 3]);
    check_splits(&reading, &String::from_utf8_lossy(text), [usize::from(*cut)]);
}
