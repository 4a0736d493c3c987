//! Takes the think block off the start of an answer.

use std::borrow::Cow;

use serde_json::Value;

use super::{ReasoningParser, Spacing, Wishes};

/// After more white space than this, an answer has begun without thinking.
const MAX_LEADING_BYTES: usize = 64;

pub struct Thinking {
    pub open: &'static str,
    pub close: &'static str,
    /// The answer starts inside the block. Otherwise the model may open one.
    pub is_open: bool,
    pub fate: Fate,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Separated,
    Dropped,
    LeftInContent,
}

#[derive(Default)]
pub struct ThoughtReader {
    phase: Phase,
    /// What may be the start of a marker.
    held: String,
    spacing: Spacing,
    pub was_thinking: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Opening,
    Thinking,
    /// Among the line ends that follow the block.
    Closed,
    Answering,
}

impl Thinking {
    /// `continued` is a message that the answer goes on from. `None` if that is past its reasoning.
    pub fn new(style: ReasoningParser, wishes: &Wishes, continued: Option<&Value>) -> Option<Self> {
        let (open, close) = style.markers()?;
        let fate = match (wishes.include_reasoning, wishes.separate_reasoning) {
            (Some(false), _) => Fate::Dropped,
            (_, Some(false)) => Fate::LeftInContent,
            _ => Fate::Separated,
        };
        let written = continued.map(text_of).unwrap_or_default();
        let is_open = match written.trim() {
            "" => style == ReasoningParser::AlwaysThinks,
            written if written.starts_with(open) && !written.contains(close) => true,
            _ => return None,
        };
        Some(Self { open, close, is_open, fate })
    }

    pub fn after(self, prompt: &str) -> Option<Self> {
        let end = prompt.trim_end();
        (!end.ends_with(self.close)).then(|| Self { is_open: self.is_open || end.ends_with(self.open), ..self })
    }
}

fn text_of(message: &Value) -> String {
    let text = |part: &Value| part.as_str().or(part["text"].as_str()).unwrap_or_default().to_owned();
    match &message["content"] {
        Value::Array(parts) => parts.iter().map(text).collect(),
        content => text(content),
    }
}

impl ThoughtReader {
    /// Returns what belongs to the answer proper. A block that is left in the content goes to `reasoning` unchanged.
    pub fn push<'a>(
        &mut self,
        rules: &Thinking,
        piece: &'a str,
        is_last: bool,
        reasoning: &mut String,
    ) -> Cow<'a, str> {
        self.was_thinking = false;
        if self.phase == Phase::Answering {
            return piece.into();
        }
        self.held.push_str(piece);
        if self.phase == Phase::Opening {
            self.open(rules, is_last, reasoning);
        }
        if self.phase == Phase::Thinking {
            self.was_thinking = rules.fate != Fate::LeftInContent;
            self.think(rules, is_last, reasoning);
        }
        if self.phase == Phase::Closed {
            self.held.drain(..self.held.len() - self.held.trim_start_matches('\n').len());
            if !self.held.is_empty() {
                self.phase = Phase::Answering;
            }
        }
        if self.phase == Phase::Answering { std::mem::take(&mut self.held).into() } else { "".into() }
    }

    /// A model may repeat the marker that its template wrote.
    fn open(&mut self, rules: &Thinking, is_last: bool, reasoning: &mut String) {
        let text = self.held.trim_start();
        let leading = self.held.len() - text.len();
        let is_in_reach = leading <= MAX_LEADING_BYTES;
        if is_in_reach && text.starts_with(rules.open) {
            let opening = self.held.drain(..leading + rules.open.len());
            if rules.fate == Fate::LeftInContent {
                reasoning.extend(opening);
            }
            self.phase = Phase::Thinking;
        } else if is_last || !is_in_reach || !rules.open.starts_with(text) {
            self.phase = if rules.is_open { Phase::Thinking } else { Phase::Answering };
        }
    }

    fn think(&mut self, rules: &Thinking, is_last: bool, reasoning: &mut String) {
        let (end, skipped) = match self.held.find(rules.close) {
            Some(end) => (end, rules.close.len()),
            None if is_last => (self.held.len(), 0),
            None => {
                let begun = (1..rules.close.len()).rev().find(|&bytes| self.held.ends_with(&rules.close[..bytes]));
                (self.held.len() - begun.unwrap_or(0), 0)
            }
        };
        match rules.fate {
            Fate::Separated => self.spacing.write(&self.held[..end], true, reasoning),
            Fate::LeftInContent => reasoning.push_str(&self.held[..end + skipped]),
            Fate::Dropped => {}
        }
        self.held.drain(..end + skipped);
        if skipped > 0 {
            self.phase = if rules.fate == Fate::LeftInContent { Phase::Answering } else { Phase::Closed };
        }
    }
}
