//! The ways in which models write tool calls.

use serde_json::Value;

use super::{
    cursor::{Cursor, Halt, Parsed},
    parameters::Parameter,
    python,
    tools::Tools,
};

pub const TOOL_CALL: &str = "<tool_call>";
pub const TOOL_CALL_END: &str = "</tool_call>";
pub const FUNCTION: &str = "<function=";
pub const PYTHON_TAG: &str = "<|python_tag|>";
pub const PYTHON_START: &str = "<|python_start|>";
const PYTHON_END: &str = "<|python_end|>";
pub const MISTRAL_CALLS: &str = "[TOOL_CALLS]";
pub const MISTRAL_ARGUMENTS: &str = "[ARGS]";
const MISTRAL_ID: &str = "[CALL_ID]";
pub const GRANITE_CALLS: &str = "<|tool_call|>";
pub const DEEPSEEK_CALLS: &str = "<｜tool▁calls▁begin｜>";
pub const DEEPSEEK_CALLS_END: &str = "<｜tool▁calls▁end｜>";
pub const DEEPSEEK_CALL: &str = "<｜tool▁call▁begin｜>";
pub const DEEPSEEK_CALL_END: &str = "<｜tool▁call▁end｜>";
pub const DEEPSEEK_SEPARATOR: &str = "<｜tool▁sep｜>";

/// The two Mistral formats read each other's calls, as do the two of DeepSeek. They differ in what a grammar writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Hermes,
    QwenXml,
    Llama,
    MistralList,
    MistralNamed,
    DeepSeekV3,
    DeepSeekV31,
    Granite,
}

/// A function's name, and its arguments as a JSON object.
pub type Call = (String, String);

impl Format {
    pub const ALL: [Self; 8] = [
        Self::Hermes,
        Self::QwenXml,
        Self::Llama,
        Self::MistralList,
        Self::MistralNamed,
        Self::DeepSeekV3,
        Self::DeepSeekV31,
        Self::Granite,
    ];

    /// Those that may be special tokens.
    pub fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes | Self::QwenXml => &[TOOL_CALL, TOOL_CALL_END],
            Self::Llama => &[PYTHON_TAG, PYTHON_START, PYTHON_END],
            Self::MistralList | Self::MistralNamed => &[MISTRAL_CALLS, MISTRAL_ARGUMENTS, MISTRAL_ID],
            Self::DeepSeekV3 | Self::DeepSeekV31 => {
                &[DEEPSEEK_CALLS, DEEPSEEK_CALLS_END, DEEPSEEK_CALL, DEEPSEEK_CALL_END, DEEPSEEK_SEPARATOR]
            }
            Self::Granite => &[GRANITE_CALLS, TOOL_CALL, TOOL_CALL_END],
        }
    }

    /// What a grammar allows before the first call. Llama needs nothing, and Granite often spells its marker wrongly.
    pub fn openers(self) -> &'static [&'static str] {
        match self {
            Self::Llama => &[],
            Self::Granite => &[GRANITE_CALLS, TOOL_CALL],
            _ => &self.markers()[..1],
        }
    }

    /// One or more calls that start at the cursor. Where `may_be_bare`, some formats need no marker.
    pub fn parse(self, cursor: &mut Cursor, tools: &Tools, may_be_bare: bool) -> Parsed<Vec<Call>> {
        let calls = match self {
            Self::Hermes => tagged(cursor, |cursor| json_calls(cursor, None)),
            Self::QwenXml if cursor.sees(FUNCTION)? => {
                let call = xml_call(cursor, tools)?;
                cursor.take(TOOL_CALL_END).map(|_| vec![call])
            }
            Self::QwenXml => tagged(cursor, |cursor| match cursor.sees(FUNCTION)? {
                true => xml_calls(cursor, tools),
                false => json_calls(cursor, None),
            }),
            Self::Llama => llama(cursor, tools, may_be_bare),
            Self::MistralList | Self::MistralNamed => mistral(cursor),
            Self::DeepSeekV3 | Self::DeepSeekV31 => deepseek(cursor),
            Self::Granite => granite(cursor, tools, may_be_bare),
        }?;
        if calls.is_empty() { Err(Halt::Misfit) } else { Ok(calls) }
    }
}

fn tagged(cursor: &mut Cursor, inside: impl FnOnce(&mut Cursor) -> Parsed<Vec<Call>>) -> Parsed<Vec<Call>> {
    cursor.expect(TOOL_CALL)?;
    let calls = inside(cursor)?;
    if !cursor.take_closing(TOOL_CALL_END)? && !cursor.sees(TOOL_CALL)? {
        return Err(Halt::Misfit);
    }
    Ok(calls)
}

/// One call, or a list. JSON that no marker announces is a call only if it plainly is one of the `known` tools.
fn json_calls(cursor: &mut Cursor, known: Option<&Tools>) -> Parsed<Vec<Call>> {
    match cursor.take("[")? {
        true => cursor.list("]", |cursor| json_call(cursor, known)),
        false => Ok(vec![json_call(cursor, known)?]),
    }
}

fn json_call(cursor: &mut Cursor, known: Option<&Tools>) -> Parsed<Call> {
    let (mut name, mut arguments) = (None, None);
    cursor.expect("{")?;
    cursor.list("}", |cursor| {
        let (key, _) = cursor.json()?;
        cursor.expect(":")?;
        match key.as_str().ok_or(Halt::Misfit)? {
            "name" => match cursor.json()?.0 {
                Value::String(text) if known.is_none_or(|tools| tools.find(&text).is_some()) => name = Some(text),
                _ => return Err(Halt::Misfit),
            },
            "arguments" | "parameters" => arguments = Some(json_arguments(cursor)?),
            key if known.is_some() && !matches!(key, "type" | "id") => return Err(Halt::Misfit),
            _ => drop(cursor.json()?),
        }
        Ok(())
    })?;
    let arguments = arguments.or_else(|| known.is_none().then(|| "{}".to_owned()));
    name.filter(|name| !name.is_empty()).zip(arguments).ok_or(Halt::Misfit)
}

/// As the model spelled them, so that no number is rounded.
fn json_arguments(cursor: &mut Cursor) -> Parsed<String> {
    match cursor.json()? {
        (Value::Object(_), text) => Ok(text.to_owned()),
        (Value::Null, _) => Ok("{}".to_owned()),
        (Value::String(text), _) if matches!(serde_json::from_str(&text), Ok(Value::Object(_))) => Ok(text),
        _ => Err(Halt::Misfit),
    }
}

fn xml_calls(cursor: &mut Cursor, tools: &Tools) -> Parsed<Vec<Call>> {
    let mut calls = Vec::new();
    while cursor.sees(FUNCTION)? {
        calls.push(xml_call(cursor, tools)?);
    }
    Ok(calls)
}

fn xml_call(cursor: &mut Cursor, tools: &Tools) -> Parsed<Call> {
    cursor.expect(FUNCTION)?;
    let name = cursor.name()?;
    cursor.expect(">")?;
    let mut written = Vec::new();
    while cursor.take("<parameter=")? {
        let key = cursor.name()?;
        cursor.expect(">")?;
        let text = cursor.until("</parameter>")?;
        let text = text.strip_prefix('\n').unwrap_or(text);
        written.push((key, text.strip_suffix('\n').unwrap_or(text)));
    }
    cursor.expect("</function>")?;
    let schema = tools.find(name).map_or(&Value::Null, |tool| &tool.parameters);
    let members = written.into_iter().map(|(key, text)| (key, Parameter::of(schema, key).read(text)));
    Ok((name.to_owned(), python::object(members.collect())))
}

fn llama(cursor: &mut Cursor, tools: &Tools, may_be_bare: bool) -> Parsed<Vec<Call>> {
    let is_marked = cursor.take(PYTHON_TAG)? || cursor.take(PYTHON_START)?;
    match is_marked {
        true => drop(cursor.take(PYTHON_END)?),
        false if may_be_bare => {}
        false => return Err(Halt::Misfit),
    }
    let known = (!is_marked).then_some(tools);
    let calls = match cursor.take("[")? {
        true if cursor.sees("{")? => cursor.list("]", |cursor| json_call(cursor, known))?,
        true => cursor.list("]", |cursor| python_call(cursor, known))?,
        false => vec![json_call(cursor, known)?],
    };
    for end in [";", ",", PYTHON_END] {
        cursor.take(end)?;
    }
    Ok(calls)
}

fn python_call(cursor: &mut Cursor, known: Option<&Tools>) -> Parsed<Call> {
    let ends_word = |letter: char| !letter.is_alphanumeric() && !"_-.".contains(letter);
    let name = cursor.word(ends_word)?;
    if known.is_some_and(|tools| tools.find(name).is_none()) {
        return Err(Halt::Misfit);
    }
    cursor.expect("(")?;
    let members = cursor.list(")", |cursor| {
        let key = cursor.word(ends_word)?;
        cursor.expect("=")?;
        Ok((key, python::literal(cursor)?))
    })?;
    Ok((name.to_owned(), python::object(members)))
}

fn mistral(cursor: &mut Cursor) -> Parsed<Vec<Call>> {
    cursor.expect(MISTRAL_CALLS)?;
    if cursor.sees("[")? || cursor.sees("{")? {
        return json_calls(cursor, None);
    }
    let name = cursor.name()?;
    if cursor.take(MISTRAL_ID)? {
        cursor.name()?;
    }
    cursor.take(MISTRAL_ARGUMENTS)?;
    Ok(vec![(name.to_owned(), json_arguments(cursor)?)])
}

fn deepseek(cursor: &mut Cursor) -> Parsed<Vec<Call>> {
    // The later calls of a group are read on their own.
    cursor.take(DEEPSEEK_CALLS)?;
    cursor.expect(DEEPSEEK_CALL)?;
    let first = cursor.name()?;
    cursor.expect(DEEPSEEK_SEPARATOR)?;
    // V3 puts the call's type where V3.1 has its name.
    let name = if first == "function" && !cursor.sees("{")? { cursor.name()? } else { first };
    let is_fenced = cursor.take("```json")?;
    let arguments = json_arguments(cursor)?;
    if is_fenced {
        cursor.close("```")?;
    }
    cursor.close(DEEPSEEK_CALL_END)?;
    cursor.take_closing(DEEPSEEK_CALLS_END)?;
    Ok(vec![(name.to_owned(), arguments)])
}

fn granite(cursor: &mut Cursor, tools: &Tools, may_be_bare: bool) -> Parsed<Vec<Call>> {
    let is_marked = cursor.take(GRANITE_CALLS)? || cursor.take(TOOL_CALL)?;
    if !is_marked && !may_be_bare {
        return Err(Halt::Misfit);
    }
    let calls = json_calls(cursor, (!is_marked).then_some(tools))?;
    cursor.take(TOOL_CALL_END)?;
    Ok(calls)
}
