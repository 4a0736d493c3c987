//! Writes the Lark grammar that makes an answer call tools, and that lets a model think first.

use serde_json::{Value, json};

use super::{
    Reading,
    calls::{Calling, Duty},
    cursor::is_name,
    formats::{
        DEEPSEEK_CALL, DEEPSEEK_CALL_END, DEEPSEEK_CALLS_END, DEEPSEEK_SEPARATOR, FUNCTION, Format, MISTRAL_ARGUMENTS,
        MISTRAL_CALLS, TOOL_CALL, TOOL_CALL_END,
    },
    parameters::{Parameter, Spelling},
    thought::Thinking,
    tools::Tool,
};
use crate::{
    catalog::Model,
    error::{ApiError, ApiResult, excerpt},
    grammar::{check_size, literal},
};

const ANY_TEXT: &str = "/(?s:.*)/";

struct Writer<'a> {
    model: &'a Model,
    thinking: Option<&'a Thinking>,
    lark: String,
    rules: usize,
}

impl Reading {
    /// The grammar of the whole answer. `constraint` is the client's own, for the content.
    pub fn grammar(&self, constraint: Option<String>, model: &Model) -> ApiResult<Option<String>> {
        let calling = self.calling.as_ref().filter(|calling| calling.is_enforced());
        let mut writer = Writer { model, thinking: self.thinking.as_ref(), lark: String::new(), rules: 0 };
        let nested = |constraint: String| format!("%lark {{\n{constraint}\n}}");
        let answer = match (calling, constraint) {
            (None, Some(constraint)) if self.thinking.is_some() => writer.rule(nested(constraint)),
            (None, constraint) => return Ok(constraint),
            (Some(calling), Some(constraint)) if calling.duty == Duty::CallsOrConstraint => {
                format!("({} | {})", writer.calls(calling)?, writer.rule(nested(constraint)))
            }
            (Some(calling), _) => writer.calls(calling)?,
        };
        let thought = writer.thought();
        Ok(Some(format!("start: {thought} {answer}\n{}", writer.lark)))
    }
}

impl Writer<'_> {
    fn define(&mut self, kind: &str, options: &str, body: String) -> String {
        self.rules += 1;
        let name = format!("{kind}{}", self.rules);
        self.lark += &format!("{name}{options}: {body}\n");
        name
    }

    fn rule(&mut self, body: String) -> String {
        self.define("rule", "", body)
    }

    fn terminal(&mut self, body: String) -> String {
        self.define("TERMINAL", "", body)
    }

    fn token(&self, marker: &str) -> Option<u32> {
        self.model.tokenizer.as_ref()?.id(marker).filter(|&id| self.model.token_bytes(id) == marker.as_bytes())
    }

    fn marker(&self, marker: &str) -> String {
        self.token(marker).map_or_else(|| literal(marker), |id| format!("<[{id}]>"))
    }

    /// Any tokens but these markers and the model's ends. That is far cheaper to mask than any text.
    fn tokens_but(&self, markers: &[&str]) -> String {
        let ids = markers.iter().filter_map(|marker| self.token(marker)).chain(self.model.eos_tokens.iter().copied());
        format!("<[^{}]>*", ids.map(|id| id.to_string()).collect::<Vec<_>>().join(","))
    }

    fn thought(&mut self) -> String {
        let Some(&Thinking { open, close, is_open, .. }) = self.thinking else { return String::new() };
        let block = match self.token(close) {
            Some(_) => {
                let opening = if is_open { String::new() } else { self.marker(open) };
                format!("{opening} {} {}", self.tokens_but(&[close]), self.marker(close))
            }
            None => {
                let opening = if is_open { String::new() } else { literal(open) };
                self.define("rule", "[lazy]", format!("{opening} {ANY_TEXT} {}", literal(close)))
            }
        };
        format!("({block} /\\n{{1,2}}/?){}", if is_open { "" } else { "?" })
    }

    fn calls(&mut self, calling: &Calling) -> ApiResult<String> {
        let format = calling.format;
        let each = calling.tools.all.iter().map(|tool| self.call(format, tool)).collect::<ApiResult<Vec<_>>>()?;
        let call = self.rule(each.join(" | "));
        let (line, tag_end) = (literal("\n"), self.marker(TOOL_CALL_END));
        let none = String::new;
        let (before, between, after) = match format {
            Format::Hermes | Format::QwenXml => {
                let between = format!("{line} {tag_end} {line} {} {line}", self.marker(TOOL_CALL));
                (line.clone(), between, format!("{line} {tag_end}"))
            }
            Format::Llama => (none(), literal("; "), none()),
            Format::MistralList | Format::Granite => ("/ ?\\[/".to_owned(), literal(", "), literal("]")),
            Format::MistralNamed => (none(), self.marker(MISTRAL_CALLS), none()),
            Format::DeepSeekV3 => (none(), line, self.marker(DEEPSEEK_CALLS_END)),
            Format::DeepSeekV31 => (none(), none(), self.marker(DEEPSEEK_CALLS_END)),
        };
        let more = if calling.is_parallel { format!("({between} {call})*") } else { none() };
        let calls = self.rule(format!("{before} {call} {more} {after}"));
        let openers = format.openers();
        Ok(match (calling.duty, openers) {
            (Duty::ValidCalls, _) => self.text_then(openers, &calls),
            (_, []) => calls,
            _ => format!("({}) {calls}", openers.iter().map(|it| self.marker(it)).collect::<Vec<_>>().join(" | ")),
        })
    }

    /// Free text, in which an opener commits the model to `calls`.
    fn text_then(&mut self, openers: &[&str], calls: &str) -> String {
        let think = self.thinking.map(|thinking| thinking.open);
        if let &[opener] = openers
            && self.token(opener).is_some()
        {
            let excluded: Vec<_> = [opener].into_iter().chain(think).collect();
            return format!("{} ({} {calls})?", self.tokens_but(&excluded), self.marker(opener));
        }
        // Where calls have no marker, text may not start as one does.
        let text = if openers.is_empty() { r"/\s*[^{\[\s](?s:.*)/" } else { ANY_TEXT };
        let unthinking = think.map(|open| format!("& ~({} {ANY_TEXT})", literal(open))).unwrap_or_default();
        let text = self.terminal(format!("{text} {unthinking}"));
        let tokenizer = self.model.tokenizer.as_ref();
        let lead = |opener: &&str| match self.token(opener).zip(tokenizer) {
            Some((id, tokenizer)) if tokenizer.is_special(id) => format!("{text}? <[{id}]>"),
            _ => self.define("rule", "[lazy]", format!("{text} {}", literal(opener))),
        };
        match &openers.iter().map(lead).collect::<Vec<_>>()[..] {
            [] => format!("({text} | {calls})"),
            leads => format!("({text} | ({}) {calls})", leads.join(" | ")),
        }
    }

    fn call(&mut self, format: Format, tool: &Tool) -> ApiResult<String> {
        let name = &tool.name;
        let arguments = match format {
            Format::QwenXml => self.xml_arguments(tool)?,
            _ => self.json(tool.parameters.to_string(), tool)?,
        };
        let object = |key: &str| {
            let head = format!("{{\"name\": {}, \"{key}\": ", Value::from(name.as_str()));
            format!("{} {arguments} \"}}\"", literal(&head))
        };
        let [begin, separator, end] = [DEEPSEEK_CALL, DEEPSEEK_SEPARATOR, DEEPSEEK_CALL_END].map(|it| self.marker(it));
        Ok(match format {
            Format::Hermes | Format::MistralList | Format::Granite => object("arguments"),
            Format::Llama => object("parameters"),
            Format::QwenXml => format!("{} {arguments} \"</function>\"", literal(&format!("{FUNCTION}{name}>\n"))),
            Format::MistralNamed => format!("{} {} {arguments}", literal(name), self.marker(MISTRAL_ARGUMENTS)),
            Format::DeepSeekV3 => {
                let head = literal(&format!("{name}\n```json\n"));
                format!("{begin} \"function\" {separator} {head} {arguments} \"\\n```\" {end}")
            }
            Format::DeepSeekV31 => format!("{begin} {} {separator} {arguments} {end}", literal(name)),
        })
    }

    /// `schema` is a JSON object with at least one member. Only a strict tool is refused for a keyword that cannot be
    /// enforced.
    fn json(&mut self, schema: String, tool: &Tool) -> ApiResult<String> {
        // Each XML parameter with a reference repeats its tool's schema, so a grammar can far outgrow its request.
        check_size(&self.lark, "tools")?;
        let options = json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?",
            "coerce_one_of": true, "lenient": !tool.is_strict});
        Ok(self.rule(format!("%json {}, \"x-guidance\": {options}}}", &schema[..schema.len() - 1])))
    }

    fn xml_arguments(&mut self, tool: &Tool) -> ApiResult<String> {
        let root = &tool.parameters;
        let required: Vec<_> = root["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        let listed = root["properties"].as_object().into_iter().flatten().map(|(key, _)| key.as_str());
        let unlisted = required.iter().copied().filter(|&key| root["properties"].get(key).is_none());
        let required: std::collections::HashSet<_> = required.iter().copied().collect();
        let mut arguments = String::new();
        for key in listed.chain(unlisted) {
            if !is_name(key) {
                let complaint = format!("have a parameter {:?}, which this model's format cannot spell", excerpt(key));
                return Err(ApiError::field("tools", complaint));
            }
            let (head, value) = (literal(&format!("<parameter={key}>\n")), self.xml_value(tool, key)?);
            arguments += &format!(" ({head} {value}){}", if required.contains(key) { "" } else { "?" });
        }
        Ok(arguments)
    }

    fn xml_value(&mut self, tool: &Tool, key: &str) -> ApiResult<String> {
        let end = literal("\n</parameter>\n");
        let text = match Parameter::of(&tool.parameters, key).spelling() {
            Spelling::Words(words) => words.into_iter().map(literal).collect::<Vec<_>>().join(" | "),
            Spelling::Text { least, most } => {
                let most = most.map(|most| most.to_string()).unwrap_or_default();
                format!("/(?s:.{{{least},{most}}})/ & ~({ANY_TEXT} \"</parameter>\" {ANY_TEXT})")
            }
            Spelling::Json => {
                let own = tool.parameters["properties"].get(key).unwrap_or(&Value::Bool(true)).to_string();
                let whole = if own.contains("\"$ref\"") { tool.parameters.to_string() } else { "true".to_owned() };
                let schema = format!(r#"{{"allOf":[{own}],"$defs":{{"tool":{whole}}}}}"#);
                let schema = schema.replace(r##""$ref":"#"##, r##""$ref":"#/$defs/tool"##);
                return Ok(format!("{} {end}", self.json(schema, tool)?));
            }
        };
        Ok(self.terminal(format!("({text}) {end}")))
    }
}
