//! Sorts the text of a chat's answer into reasoning, content and tool calls. However the text is cut into pieces, the
//! result is the same.

mod calls;
mod cursor;
mod dialect;
mod formats;
mod grammar;
mod parameters;
mod python;
mod splits;
#[cfg(test)]
mod tests;
mod thought;
mod tools;

pub use dialect::{Dialect, Parsers, ReasoningParser, ToolCallParser};
pub use splits::check_any_split;
pub use tools::ToolChoice;

use self::{
    calls::{CallReader, Calling, Duty},
    thought::{Fate, Thinking, ThoughtReader},
};
use crate::{catalog::Model, error::ApiResult, request::Chat};

/// What a chat request says about its answer's parts. `None` takes the default.
#[derive(Default)]
pub struct Wishes {
    pub tool_choice: Option<ToolChoice>,
    pub parallel_tool_calls: Option<bool>,
    pub include_reasoning: Option<bool>,
    pub separate_reasoning: Option<bool>,
    /// The operator's choice, not the client's.
    pub parsers: Parsers,
}

/// How to read the answers to one request. The default leaves all the text as content.
#[derive(Default)]
pub struct Reading {
    thinking: Option<Thinking>,
    calling: Option<Calling>,
    /// Special tokens that the parsers must see.
    marker_tokens: Vec<u32>,
}

/// What is taken out of an answer's text.
#[derive(Debug, Default, PartialEq)]
pub struct Aside {
    pub reasoning: String,
    pub calls: Vec<ToolCall>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    /// Its place among the answer's calls.
    pub index: u32,
    pub id: String,
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

/// The progress of one answer.
pub struct Reader {
    thought: ThoughtReader,
    calls: CallReader,
}

impl Reading {
    /// `has_constraint` says whether the client gave the answer a grammar of its own.
    pub fn new(chat: &Chat, model: &Model, has_constraint: bool) -> ApiResult<Self> {
        let (wishes, dialect) = (&chat.wishes, &model.dialect);
        let calling = Calling::new(chat.tools.as_ref(), wishes, dialect, has_constraint)?;
        let is_constrained = has_constraint || calling.as_ref().is_some_and(Calling::is_enforced);
        let style = dialect.reasoning(wishes.parsers.reasoning, is_constrained);
        let continued = chat.messages.last().filter(|_| chat.continue_final_message);
        let thinking = style.and_then(|style| Thinking::new(style, wishes, continued));
        let think_markers = thinking.iter().flat_map(|thinking| [thinking.open, thinking.close]);
        let markers = think_markers.chain(calling.iter().flat_map(|calling| calling.format.markers().iter().copied()));
        let marker_tokens = markers.filter_map(|marker| model.tokenizer.as_ref()?.id(marker)).collect();
        Ok(Self { thinking, calling, marker_tokens })
    }

    /// A template may open the think block, or open and close it.
    pub fn follow(&mut self, prompt: &str) {
        self.thinking = self.thinking.take().and_then(|thinking| thinking.after(prompt));
    }

    /// `None` if there is nothing to look for.
    pub fn reader(&self) -> Option<Reader> {
        (self.thinking.is_some() || self.calling.is_some())
            .then(|| Reader { thought: ThoughtReader::default(), calls: CallReader::default() })
    }

    pub fn may_call(&self) -> bool {
        self.calling.is_some()
    }

    /// The field that errors about the grammar name, unless it is the client's own.
    pub fn enforced_field(&self) -> Option<&'static str> {
        self.calling.as_ref().filter(|it| matches!(it.duty, Duty::ValidCalls | Duty::Calls)).map(|_| "tools")
    }

    pub fn is_marker(&self, token: u32) -> bool {
        self.marker_tokens.contains(&token)
    }
}

impl Reader {
    /// Appends what is now certain. The last piece, which may be empty, releases everything.
    pub fn push(&mut self, reading: &Reading, piece: &str, is_last: bool, content: &mut String, aside: &mut Aside) {
        let answer = match &reading.thinking {
            // Even so the block is kept from the call reader, for which an enforced call must come first.
            Some(thinking) if thinking.fate == Fate::LeftInContent => {
                self.thought.push(thinking, piece, is_last, content)
            }
            Some(thinking) => self.thought.push(thinking, piece, is_last, &mut aside.reasoning),
            None => piece.into(),
        };
        match &reading.calling {
            Some(calling) => self.calls.push(calling, &answer, is_last, content, &mut aside.calls),
            None => content.push_str(&answer),
        }
    }

    /// Whether the last piece belonged to the reasoning or its markers.
    pub fn was_thinking(&self) -> bool {
        self.thought.was_thinking
    }

    pub fn has_called(&self) -> bool {
        self.calls.count > 0
    }
}

impl Aside {
    pub fn append(&mut self, next: Self) {
        self.reasoning.push_str(&next.reasoning);
        self.calls.extend(next.calls);
    }

    pub fn is_empty(&self) -> bool {
        self.reasoning.is_empty() && self.calls.is_empty()
    }
}

/// Holds back white space until it is known to have text after it.
#[derive(Default)]
struct Spacing {
    held: String,
    has_text: bool,
}

impl Spacing {
    /// With `trims_start`, white space before the first text is dropped.
    fn write(&mut self, piece: &str, trims_start: bool, output: &mut String) {
        let (text, spaces) = piece.split_at(piece.trim_end().len());
        if !text.is_empty() {
            match trims_start && !self.has_text {
                true => output.push_str(text.trim_start()),
                false => output.extend([self.held.as_str(), text]),
            }
            self.held.clear();
            self.has_text = true;
        }
        self.held.push_str(spaces);
    }
}
