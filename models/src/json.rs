//! Reads a checkpoint's text and JSON files as Python and editors write them, with errors that name the key.

use std::io::ErrorKind;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::{Error, Result};

pub(crate) const LFS_POINTER_START: &str = "version https://git-lfs";
pub(crate) const LFS_CURE: &str =
    "is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder, or serve the model by its Hub name";

/// None if there is no such file.
pub(crate) fn read_bytes(path: &Path) -> Result<Option<Vec<u8>>> {
    let bytes = match std::fs::read(path) {
        Ok(bytes) => bytes,
        Err(error) if error.kind() == ErrorKind::NotFound && path.is_symlink() => {
            return Err(Error::file(path, "is a broken link; copy or download the file again"));
        }
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(Error::unreadable(path, &error)),
    };
    if bytes.starts_with(LFS_POINTER_START.as_bytes()) {
        return Err(Error::file(path, LFS_CURE));
    }
    Ok(Some(bytes))
}

/// The file's text without a byte order mark, or None if there is no such file.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>> {
    let Some(bytes) = read_bytes(path)? else { return Ok(None) };
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        String::from_utf16(&pairs.iter().map(|&pair| unit(pair)).collect::<Vec<_>>()).ok().filter(|_| odd.is_empty())
    };
    let text = match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] => String::from_utf8(rest.to_vec()).ok(),
        _ => String::from_utf8(bytes).ok(),
    };
    text.map(Some).ok_or_else(|| Error::file(path, "is not UTF-8 text; save it as UTF-8, or download it again"))
}

/// A file that holds one JSON object.
pub(crate) struct Document {
    path: PathBuf,
    object: Map<String, Value>,
}

impl Document {
    /// Of settings that the file holds in another form.
    pub fn new(path: &Path, object: Map<String, Value>) -> Self {
        Self { path: path.to_owned(), object }
    }

    pub fn read(path: &Path) -> Result<Option<Self>> {
        read_text(path)?.map(|text| Self::parse(path, &text)).transpose()
    }

    /// A file that does not exist reads as an object without keys.
    pub fn read_or_empty(path: &Path) -> Result<Self> {
        Ok(Self::read(path)?.unwrap_or_else(|| Self { path: path.to_owned(), object: Map::new() }))
    }

    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        match serde_json::from_str(text).or_else(|_| serde_json::from_str(&quote_non_finite(text))) {
            Ok(Value::Object(object)) => Ok(Self { path: path.to_owned(), object }),
            Ok(other) => Err(Error::file(path, format!("must hold a JSON object, but holds {}", brief(&other)))),
            Err(error) => Err(Error::file(path, format!("is not valid JSON ({error}); fix it or download it again"))),
        }
    }

    pub fn fields(&self) -> Fields<'_> {
        Fields { path: &self.path, prefix: String::new(), object: &self.object }
    }
}

/// Python writes these bare. As strings they pass in keys that we never read, and are refused in those we do.
fn quote_non_finite(text: &str) -> String {
    let mut quoted = String::with_capacity(text.len());
    let (mut in_string, mut escaped) = (false, false);
    let mut rest = text;
    while let Some(next) = rest.chars().next() {
        let word = ["NaN", "Infinity", "-Infinity"].into_iter().find(|word| !in_string && rest.starts_with(word));
        if let Some(word) = word {
            quoted.extend(["\"", word, "\""]);
            rest = &rest[word.len()..];
            continue;
        }
        in_string ^= next == '"' && !escaped;
        escaped = in_string && next == '\\' && !escaped;
        quoted.push(next);
        rest = &rest[next.len_utf8()..];
    }
    quoted
}

fn brief(value: &Value) -> String {
    let text = value.to_string();
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}

/// Takes 8.0 for 8.
pub(crate) fn as_integer(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64))
}

/// Typed access to an object's keys. A null reads as an absent key.
#[derive(Clone)]
pub(crate) struct Fields<'a> {
    path: &'a Path,
    prefix: String,
    object: &'a Map<String, Value>,
}

impl<'a> Fields<'a> {
    pub fn get(&self, key: &str) -> Option<&'a Value> {
        self.object.get(key).filter(|value| !value.is_null())
    }

    /// For the few keys where null and absence differ.
    pub fn is_null(&self, key: &str) -> bool {
        self.object.get(key).is_some_and(Value::is_null)
    }

    pub fn keys(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.object.keys().map(String::as_str)
    }

    /// An error that quotes the key and its value, then `cure`.
    pub fn refuse(&self, key: &str, cure: impl AsRef<str>) -> Error {
        let value = self.object.get(key).map_or_else(|| "missing".to_owned(), brief);
        Error::file(self.path, format!("`{}{key}` is {value}; {}", self.prefix, cure.as_ref()))
    }

    pub fn typed<T>(&self, key: &str, kind: &str, read: impl FnOnce(&'a Value) -> Option<T>) -> Result<Option<T>> {
        self.get(key).map(|value| read(value).ok_or_else(|| self.refuse(key, format!("it must be {kind}")))).transpose()
    }

    pub fn text(&self, key: &str) -> Result<Option<&'a str>> {
        self.typed(key, "a string", Value::as_str)
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", |value| match as_integer(value) {
            Some(number @ 0..=1) => Some(number == 1),
            _ => value.as_bool(),
        })
    }

    pub fn count(&self, key: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        self.typed(key, &format!("a whole number from {} to {}", range.start(), range.end()), |value| {
            usize::try_from(as_integer(value)?).ok().filter(|count| range.contains(count))
        })
    }

    pub fn number(&self, key: &str, range: RangeInclusive<f64>) -> Result<Option<f64>> {
        self.typed(key, &format!("a number from {:?} to {:?}", range.start(), range.end()), |value| {
            value.as_f64().filter(|number| range.contains(number))
        })
    }

    /// A list, each of whose items `read` accepts.
    pub fn list<T>(&self, key: &str, items: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<Option<Vec<T>>> {
        self.typed(key, &format!("a list of {items}"), |value| value.as_array()?.iter().map(read).collect())
    }

    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        let object = self.typed(key, "an object", Value::as_object)?;
        Ok(object.map(|object| Self { path: self.path, prefix: format!("{}{key}.", self.prefix), object }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<Document> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("config.json");
        std::fs::write(&path, bytes).unwrap();
        Document::read(&path).map(Option::unwrap)
    }

    #[test]
    fn reads_files_as_editors_save_them() {
        let text = "\u{feff}{\r\n\"name\": \"é\", \"size\": 8.0\r\n}";
        let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes(), &little, &big] {
            let document = read(bytes).unwrap();
            assert_eq!(document.fields().text("name").unwrap(), Some("é"));
            assert_eq!(document.fields().count("size", 1..=8).unwrap(), Some(8));
        }
    }

    #[test]
    fn pythons_non_finite_numbers_load_but_are_never_used() {
        let document = read(br#"{"a": [-Infinity, Infinity], "text": "\\\"NaN\\", "eps": NaN}"#).unwrap();
        assert_eq!(document.fields().text("text").unwrap(), Some("\\\"NaN\\"));
        let error = document.fields().number("eps", 0.0..=1.0).unwrap_err().to_string();
        assert!(error.contains("`eps` is \"NaN\""), "{error}");
    }

    #[test]
    fn damaged_files_are_named_with_a_cure() {
        for (bytes, cause) in [
            (&b"{\"a\": "[..], "not valid JSON"),
            (b"[1]", "must hold a JSON object"),
            (b"\xe9{}", "not UTF-8"),
            (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ] {
            let error = read(bytes).err().unwrap().to_string();
            assert!(error.contains("config.json") && error.contains(cause), "{error}");
        }
    }
}
