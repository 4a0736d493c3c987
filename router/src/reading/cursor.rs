//! Steps through a text that may not be complete. No verdict other than [`Halt::More`] changes when the text grows.

use serde_json::Value;

const MAX_NAME_BYTES: usize = 256;

#[derive(Debug, PartialEq, Eq)]
pub enum Halt {
    /// It depends on what comes next.
    More,
    Misfit,
}

pub type Parsed<T> = Result<T, Halt>;

pub struct Cursor<'a> {
    pub rest: &'a str,
    is_whole: bool,
}

/// What a function or a parameter may be called, so that every format can tell where the name ends.
pub fn is_name(text: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&text.len()) && text.trim() == text && !text.contains(ends_name)
}

fn ends_name(letter: char) -> bool {
    letter.is_control() || "<>[{".contains(letter)
}

impl<'a> Cursor<'a> {
    pub fn new(rest: &'a str, is_whole: bool) -> Self {
        Self { rest, is_whole }
    }

    /// The verdict on running out of text.
    pub fn short(&self) -> Halt {
        if self.is_whole { Halt::Misfit } else { Halt::More }
    }

    /// Whether `marker` is next, after any white space.
    pub fn sees(&self, marker: &str) -> Parsed<bool> {
        let rest = self.rest.trim_start();
        match rest.starts_with(marker) {
            false if !self.is_whole && marker.starts_with(rest) => Err(Halt::More),
            is_next => Ok(is_next),
        }
    }

    pub fn take(&mut self, marker: &str) -> Parsed<bool> {
        let is_next = self.sees(marker)?;
        if is_next {
            self.rest = &self.rest.trim_start()[marker.len()..];
        }
        Ok(is_next)
    }

    pub fn expect(&mut self, marker: &str) -> Parsed<()> {
        self.take(marker)?.then_some(()).ok_or(Halt::Misfit)
    }

    /// As [`Self::take`], for a marker that models leave out or cut short at the end of their answer.
    pub fn take_closing(&mut self, marker: &str) -> Parsed<bool> {
        if self.is_whole && marker.starts_with(self.rest.trim_start()) {
            self.rest = "";
            return Ok(true);
        }
        self.take(marker)
    }

    pub fn close(&mut self, marker: &str) -> Parsed<()> {
        self.take_closing(marker)?.then_some(()).ok_or(Halt::Misfit)
    }

    /// The text before `marker`, which is passed too.
    pub fn until(&mut self, marker: &str) -> Parsed<&'a str> {
        // Without the marker all the rest is passed, so that it is not searched again.
        let (text, rest) = self.rest.split_once(marker).unzip();
        self.rest = rest.unwrap_or_default();
        text.ok_or(self.short())
    }

    /// The letters before the first that `ends` accepts.
    pub fn word(&mut self, ends: impl Fn(char) -> bool) -> Parsed<&'a str> {
        let rest = self.rest.trim_start();
        let reach = &rest[..rest.ceil_char_boundary(MAX_NAME_BYTES + 1)];
        let end = match reach.find(ends) {
            Some(end) => end,
            None if reach.len() > MAX_NAME_BYTES => return Err(Halt::Misfit),
            None if self.is_whole => reach.len(),
            None => return Err(Halt::More),
        };
        self.rest = &rest[end..];
        Some(rest[..end].trim_end()).filter(|word| !word.is_empty()).ok_or(Halt::Misfit)
    }

    pub fn name(&mut self) -> Parsed<&'a str> {
        self.word(ends_name)
    }

    /// A JSON value, and the text that spells it.
    pub fn json(&mut self) -> Parsed<(Value, &'a str)> {
        let rest = self.rest.trim_start();
        // The start of a number is no guide to the whole.
        let settled = match self.is_whole {
            true => rest,
            false => rest.trim_end_matches(|letter| matches!(letter, '0'..='9' | '.' | 'e' | 'E' | '+' | '-')),
        };
        let mut values = serde_json::Deserializer::from_str(settled).into_iter::<Value>();
        match values.next() {
            // What follows a bare word may yet spoil it.
            Some(Ok(Value::Null | Value::Bool(_))) if !self.is_whole && values.byte_offset() == settled.len() => {
                Err(Halt::More)
            }
            Some(Ok(value)) => {
                let (text, rest) = rest.split_at(values.byte_offset());
                self.rest = rest;
                Ok((value, text))
            }
            Some(Err(error)) if !error.is_eof() => Err(Halt::Misfit),
            _ => Err(self.short()),
        }
    }

    /// Items with commas between them, and perhaps one after, up to `close`.
    pub fn list<T>(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = Vec::new();
        while !self.take(close)? {
            items.push(item(self)?);
            if !self.take(",")? {
                self.expect(close)?;
                break;
            }
        }
        Ok(items)
    }
}
