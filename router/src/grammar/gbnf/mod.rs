//! Translates GBNF, the grammar notation of llama.cpp and XGrammar, into Lark.
//!
//! GBNF has no lexer, and a parser that took one character at a time would be too slow for a mask. So all that does
//! not recurse becomes terminals, which llguidance compiles into automata.

mod parse;

use std::collections::HashMap;

use parse::{Atom, Body, Item, Parser};

use crate::error::excerpt;

pub fn is_gbnf(text: &str) -> bool {
    Parser::new(text).head().is_some()
}

pub fn to_lark(text: &str) -> Result<String, String> {
    let rules = Parser::new(text).rules()?;
    let mut numbers = HashMap::new();
    for (number, (name, _)) in rules.iter().enumerate() {
        if numbers.insert(*name, number).is_some() {
            return Err(format!("the rule `{}` is defined twice", excerpt(name)));
        }
    }
    let root = *numbers.get("root").ok_or("it has no rule called `root`")?;
    let is_regular = regular_rules(&rules, &numbers)?;
    let mut writer = Writer { numbers, is_regular, lines: Vec::new() };
    for (number, (_, body)) in rules.iter().enumerate() {
        let line = format!("{}: {}", writer.name(number), writer.body(body, writer.is_regular[number]));
        writer.lines.push(line);
    }
    Ok(format!("start: {}\n{}", writer.name(root), writer.lines.join("\n")))
}

/// Whether each rule reaches no recursion: those that use no rule do not, nor those that use only such.
fn regular_rules(rules: &[(&str, Body<'_>)], numbers: &HashMap<&str, usize>) -> Result<Vec<bool>, String> {
    let (mut users, mut unsettled) = (vec![Vec::new(); rules.len()], vec![0_usize; rules.len()]);
    for (user, (_, body)) in rules.iter().enumerate() {
        let mut items: Vec<_> = body.iter().flatten().collect();
        while let Some(item) = items.pop() {
            match &item.atom {
                Atom::Text(_) => {}
                Atom::Group(body) => items.extend(body.iter().flatten()),
                Atom::Rule(name) => {
                    let used = numbers.get(name).ok_or_else(|| format!("there is no rule `{}`", excerpt(name)))?;
                    users[*used].push(user);
                    unsettled[user] += 1;
                }
            }
        }
    }
    let mut settled: Vec<_> = (0..rules.len()).filter(|&rule| unsettled[rule] == 0).collect();
    while let Some(rule) = settled.pop() {
        for &user in &users[rule] {
            unsettled[user] -= 1;
            settled.extend((unsettled[user] == 0).then_some(user));
        }
    }
    Ok(unsettled.into_iter().map(|count| count == 0).collect())
}

struct Writer<'a> {
    numbers: HashMap<&'a str, usize>,
    is_regular: Vec<bool>,
    lines: Vec<String>,
}

impl Writer<'_> {
    fn name(&self, rule: usize) -> String {
        format!("{}{rule}", if self.is_regular[rule] { 'T' } else { 'r' })
    }

    fn body(&mut self, body: &Body<'_>, in_terminal: bool) -> String {
        body.iter().map(|sequence| self.sequence(sequence, in_terminal)).collect::<Vec<_>>().join(" | ")
    }

    fn sequence(&mut self, sequence: &[Item<'_>], in_terminal: bool) -> String {
        if sequence.is_empty() {
            return r#""""#.into();
        }
        if in_terminal {
            return sequence.iter().map(|item| self.item(item, true)).collect::<Vec<_>>().join(" ");
        }
        let runs: Vec<_> = sequence.chunk_by(|one, next| self.is_plain(one) && self.is_plain(next)).collect();
        runs.into_iter().map(|run| self.run(run)).collect::<Vec<_>>().join(" ")
    }

    /// One item that recurses, or as many as stand together that do not.
    fn run(&mut self, run: &[Item<'_>]) -> String {
        if !self.is_plain(&run[0]) {
            return self.item(&run[0], false);
        }
        let (terminal, name) = (self.sequence(run, true), format!("RUN{}", self.lines.len()));
        self.lines.push(format!("{name}: {terminal}"));
        name
    }

    fn item(&mut self, Item { atom, repetition }: &Item<'_>, in_terminal: bool) -> String {
        match atom {
            Atom::Text(text) => format!("{text}{repetition}"),
            Atom::Rule(name) => format!("{}{repetition}", self.name(self.numbers[name])),
            Atom::Group(body) => format!("({}){repetition}", self.body(body, in_terminal)),
        }
    }

    fn is_plain(&self, item: &Item<'_>) -> bool {
        match &item.atom {
            Atom::Text(_) => true,
            Atom::Rule(name) => self.is_regular[self.numbers[name]],
            Atom::Group(body) => body.iter().flatten().all(|item| self.is_plain(item)),
        }
    }
}
