//! The `tojson` filter of `transformers`, which is Python's `json.dumps`.

use minijinja::{
    Error, Value,
    value::{Kwargs, ValueKind},
};

use super::{jinja::invalid, python};

/// A template's fuel does not pay for the indent until it has been written.
const MAX_INDENT: usize = 64;

struct Writer {
    text: String,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

pub fn tojson(value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let option = |name| options.get::<Option<Value>>(name).map(|value| value.filter(|value| !value.is_none()));
    let indent = option("indent")?.map(|indent| match indent.as_str() {
        Some(text) => text.to_owned(),
        None => " ".repeat(indent.as_usize().unwrap_or(0).min(MAX_INDENT)),
    });
    let (item_separator, key_separator) = match option("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let ensure_ascii = option("ensure_ascii")?.or(ensure_ascii).is_some_and(|value| value.is_true());
    let sort_keys = option("sort_keys")?.is_some_and(|value| value.is_true());
    options.assert_all_used()?;
    let mut writer = Writer { text: String::new(), ensure_ascii, sort_keys, indent, item_separator, key_separator };
    writer.write(value, 0)?;
    Ok(writer.text)
}

impl Writer {
    fn write(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            _ if depth > python::MAX_DEPTH => return Err(invalid("the value is nested too deeply for JSON")),
            ValueKind::String => self.write_string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => {
                self.write_items(['[', ']'], value.try_iter()?, depth, |writer, item| writer.write(&item, depth + 1))?;
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                self.write_items(['{', '}'], keys.into_iter(), depth, |writer, key| {
                    writer.write_string(&key.as_str().map_or_else(|| scalar(&key), |key| Ok(key.to_owned()))?);
                    writer.text.push_str(&writer.key_separator);
                    writer.write(&value.get_item(&key)?, depth + 1)
                })?;
            }
            _ => self.text.push_str(&scalar(value)?),
        }
        Ok(())
    }

    fn write_items(
        &mut self,
        [open, close]: [char; 2],
        items: impl Iterator<Item = Value>,
        depth: usize,
        write_item: impl Fn(&mut Self, Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.text.push(open);
        let mut is_empty = true;
        for item in items {
            if !std::mem::take(&mut is_empty) {
                self.text.push_str(&self.item_separator);
            }
            self.break_line(depth + 1);
            write_item(self, item)?;
        }
        if !is_empty {
            self.break_line(depth);
        }
        self.text.push(close);
        Ok(())
    }

    fn break_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.text.push('\n');
            self.text.extend(std::iter::repeat_n(indent.as_str(), depth));
        }
    }

    fn write_string(&mut self, text: &str) {
        for letter in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && letter > '~' {
                self.text.extend(letter.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                self.text.push(letter);
            }
        }
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::None => Ok("null".to_owned()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number => Ok(python::string(value).replace("inf", "Infinity").replace("nan", "NaN")),
        kind => Err(invalid(format!("a value of type {kind} cannot be written as JSON"))),
    }
}
