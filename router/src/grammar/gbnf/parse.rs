//! Reads GBNF into rules.

use std::fmt::Write;

use crate::{error::excerpt, grammar::literal};

const MAX_NESTING: usize = 24;

/// Alternatives, each a sequence.
pub type Body<'a> = Vec<Vec<Item<'a>>>;

pub struct Item<'a> {
    pub atom: Atom<'a>,
    /// As Lark writes it; empty for exactly once.
    pub repetition: String,
}

pub enum Atom<'a> {
    /// A string or a set of characters, as Lark writes it.
    Text(String),
    Rule(&'a str),
    Group(Body<'a>),
}

pub struct Parser<'a> {
    text: &'a str,
    rest: &'a str,
}

impl<'a> Parser<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, rest: text }
    }

    pub fn rules(mut self) -> Result<Vec<(&'a str, Body<'a>)>, String> {
        let mut rules = Vec::new();
        while self.peek().is_some() {
            let name = self.head().ok_or_else(|| self.fault("a rule, such as `name ::= ...`"))?;
            rules.push((name, self.body(0)?));
        }
        Ok(rules)
    }

    /// Takes `name ::=`, if that comes next.
    pub fn head(&mut self) -> Option<&'a str> {
        let (before, name) = (self.rest, self.name());
        self.peek();
        let after = self.rest.strip_prefix("::=").filter(|_| !name.is_empty());
        self.rest = after.unwrap_or(before);
        after.map(|_| name)
    }

    fn body(&mut self, depth: usize) -> Result<Body<'a>, String> {
        let (mut body, mut sequence) = (Vec::new(), Vec::new());
        while self.peek().is_some_and(|next| next != ')') && (Self { ..*self }).head().is_none() {
            if self.eat('|') {
                body.push(std::mem::take(&mut sequence));
            } else {
                sequence.push(Item { atom: self.atom(depth)?, repetition: self.repetition()? });
            }
        }
        body.push(sequence);
        Ok(body)
    }

    fn atom(&mut self, depth: usize) -> Result<Atom<'a>, String> {
        if self.eat('(') {
            if depth == MAX_NESTING {
                return Err(self.fault(&format!("at most {MAX_NESTING} levels of parentheses")));
            }
            let body = self.body(depth + 1)?;
            return if self.eat(')') { Ok(Atom::Group(body)) } else { Err(self.fault("`)`")) };
        }
        if self.eat('"') {
            let mut text = String::new();
            while !self.eat_adjacent('"') {
                text.push(self.character("a closing quote")?);
            }
            return Ok(Atom::Text(literal(&text)));
        }
        if self.eat('[') {
            return self.set().map(Atom::Text);
        }
        if self.eat('.') {
            return Ok(Atom::Text("/(?s:.)/".into()));
        }
        let name = Some(self.name()).filter(|name| !name.is_empty());
        name.map(Atom::Rule).ok_or_else(|| self.fault("a string, a set of characters, a rule or `(`"))
    }

    fn set(&mut self) -> Result<String, String> {
        let mut set = String::from(if self.eat_adjacent('^') { "/[^" } else { "/[" });
        while !self.eat_adjacent(']') {
            let first = self.character("`]`")?;
            let is_range = !self.rest.starts_with("-]") && self.eat_adjacent('-');
            let last = if is_range { self.character("`]`")? } else { first };
            // Writing to a string cannot fail.
            let _ = write!(set, r"\x{{{:x}}}-\x{{{:x}}}", u32::from(first), u32::from(last));
        }
        Ok(set + "]/")
    }

    fn character(&mut self, expected: &str) -> Result<char, String> {
        let digits = match self.next(expected)? {
            '\\' => match self.next(expected)? {
                'n' => return Ok('\n'),
                'r' => return Ok('\r'),
                't' => return Ok('\t'),
                'x' => 2,
                'u' => 4,
                'U' => 8,
                other if other.is_ascii_punctuation() => return Ok(other),
                _ => return Err(self.fault(r"one of the escapes \n, \r, \t, \x, \u and \U")),
            },
            plain => return Ok(plain),
        };
        let code = self.rest.get(..digits).and_then(|digits| u32::from_str_radix(digits, 16).ok());
        let character = code.and_then(char::from_u32).ok_or_else(|| self.fault("the hex code of a character"))?;
        self.rest = &self.rest[digits..];
        Ok(character)
    }

    fn repetition(&mut self) -> Result<String, String> {
        if let Some(sign) = ['*', '+', '?'].into_iter().find(|&sign| self.eat(sign)) {
            return Ok(sign.into());
        }
        if !self.eat('{') {
            return Ok(String::new());
        }
        let least = self.name();
        let most = if self.eat(',') { self.name() } else { least };
        let is_number = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
        if !(is_number(least) && is_number(most) && self.eat('}')) {
            return Err(self.fault("a count, such as {2}, {2,} or {2,5}"));
        }
        Ok(format!("{{{},{most}}}", if least.is_empty() { "0" } else { least }))
    }

    fn name(&mut self) -> &'a str {
        self.peek();
        let end = self.rest.find(|letter: char| !letter.is_ascii_alphanumeric() && !"-_".contains(letter));
        let name;
        (name, self.rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        name
    }

    /// Passes over whitespace and comments.
    fn peek(&mut self) -> Option<char> {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = self.rest.split_once('\n').map_or("", |(_, rest)| rest.trim_start());
        }
        self.rest.chars().next()
    }

    fn next(&mut self, expected: &str) -> Result<char, String> {
        let next = self.rest.chars().next().ok_or_else(|| self.fault(expected))?;
        self.rest = &self.rest[next.len_utf8()..];
        Ok(next)
    }

    fn eat(&mut self, sign: char) -> bool {
        self.peek() == Some(sign) && self.eat_adjacent(sign)
    }

    fn eat_adjacent(&mut self, sign: char) -> bool {
        self.rest.strip_prefix(sign).map(|rest| self.rest = rest).is_some()
    }

    fn fault(&self, expected: &str) -> String {
        let line = self.text[..self.text.len() - self.rest.len()].matches('\n').count() + 1;
        format!("line {line} needs {expected}, but goes on with {:?}", excerpt(self.rest.lines().next().unwrap_or("")))
    }
}
