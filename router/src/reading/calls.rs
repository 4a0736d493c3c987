//! Takes the tool calls out of an answer. A call is released whole, since until its end it may turn out to be content.

use rand::distr::{Alphanumeric, SampleString};
use serde_json::Value;

use super::{
    Dialect, Spacing, ToolCall, ToolChoice, Wishes,
    cursor::{Cursor, Halt, Parsed},
    formats::{Call, Format},
    tools::Tools,
};
use crate::error::{ApiError, ApiResult};

/// A call is parsed again once it has grown by this fraction, which keeps the work linear in its length.
const GROWTH_DIVISOR: usize = 64;

pub struct Calling {
    pub format: Format,
    pub tools: Tools,
    pub duty: Duty,
    pub is_parallel: bool,
}

/// What the answer must be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Duty {
    /// Anything: there is no grammar.
    Free,
    /// Any text, and then any valid calls.
    ValidCalls,
    /// Valid calls, or else what the client's own grammar allows.
    CallsOrConstraint,
    Calls,
}

#[derive(Default)]
pub struct CallReader {
    /// What may be the start of a call.
    held: String,
    retry_at: usize,
    spacing: Spacing,
    follows_call: bool,
    pub count: u32,
}

impl Calling {
    /// `None` if no tool may be called.
    pub fn new(
        tools: Option<&Value>,
        wishes: &Wishes,
        dialect: &Dialect,
        has_constraint: bool,
    ) -> ApiResult<Option<Self>> {
        let choice = wishes.tool_choice.as_ref().unwrap_or(&ToolChoice::Auto);
        let tools = match (tools.and_then(Value::as_array), choice) {
            (_, ToolChoice::None) | (None, ToolChoice::Auto) => return Ok(None),
            (None, _) => return Err(ApiError::field("tool_choice", "needs `tools`, unless it is `none` or `auto`")),
            (Some(definitions), _) => Tools::new(definitions)?,
        };
        let optional = if has_constraint { Duty::CallsOrConstraint } else { Duty::ValidCalls };
        let (duty, tools) = match choice {
            ToolChoice::Required => (Duty::Calls, tools),
            ToolChoice::Named(name) => (Duty::Calls, tools.only(std::slice::from_ref(name))?),
            ToolChoice::Among { names, is_required: true } => (Duty::Calls, tools.only(names)?),
            ToolChoice::Among { names, is_required: false } => (optional, tools.only(names)?),
            _ if has_constraint || tools.all.iter().any(|tool| tool.is_strict) => (optional, tools),
            _ => (Duty::Free, tools),
        };
        let is_parallel = wishes.parallel_tool_calls != Some(false) && !matches!(choice, ToolChoice::Named(_));
        Ok(Some(Self { format: dialect.format(wishes.parsers.tool_call), tools, duty, is_parallel }))
    }

    pub fn is_enforced(&self) -> bool {
        self.duty != Duty::Free
    }

    /// Under a grammar, only what the grammar has checked is a call. `is_first` says that no content comes just before.
    fn parse(&self, cursor: &mut Cursor, is_first: bool, follows_call: bool) -> Parsed<Vec<Call>> {
        let openers = self.format.openers();
        let mut is_checked = self.duty == Duty::Free || follows_call;
        if !is_checked && (is_first || self.duty == Duty::ValidCalls) {
            for opener in if openers.is_empty() { &["{"] } else { openers } {
                is_checked = is_checked || cursor.sees(opener)?;
            }
        }
        if is_checked { self.format.parse(cursor, &self.tools, is_first) } else { Err(Halt::Misfit) }
    }

    /// Mistral's templates refuse any id but nine letters and digits.
    fn new_id(&self) -> String {
        match self.format {
            Format::MistralList | Format::MistralNamed => Alphanumeric.sample_string(&mut rand::rng(), 9),
            _ => format!("call_{}", Alphanumeric.sample_string(&mut rand::rng(), 24)),
        }
    }
}

impl CallReader {
    pub fn push(
        &mut self,
        rules: &Calling,
        piece: &str,
        is_last: bool,
        content: &mut String,
        calls: &mut Vec<ToolCall>,
    ) {
        self.held.push_str(piece);
        if self.held.len() < self.retry_at && !is_last {
            return;
        }
        let mut held = std::mem::take(&mut self.held);
        let mut rest = held.as_str();
        loop {
            let is_first = self.follows_call || !self.spacing.has_text;
            let may_start = |letter: char| if is_first { !letter.is_whitespace() } else { matches!(letter, '<' | '[') };
            let (plain, candidate) = rest.split_at(rest.find(may_start).unwrap_or(rest.len()));
            self.say(plain, content);
            rest = candidate;
            let Some(letter) = rest.chars().next() else { break };
            let mut cursor = Cursor::new(rest, is_last);
            match rules.parse(&mut cursor, is_first, self.follows_call) {
                Ok(found) => {
                    found.into_iter().for_each(|call| self.call(rules, call, calls));
                    rest = cursor.rest;
                }
                Err(Halt::Misfit) => {
                    let (misfit, after) = rest.split_at((rest.len() - cursor.rest.len()).max(letter.len_utf8()));
                    self.say(misfit, content);
                    rest = after;
                }
                Err(Halt::More) => break,
            }
        }
        self.retry_at = rest.len() + rest.len() / GROWTH_DIVISOR;
        held.drain(..held.len() - rest.len());
        self.held = held;
        if is_last && !self.follows_call {
            content.push_str(&std::mem::take(&mut self.spacing.held));
        }
    }

    fn say(&mut self, text: &str, content: &mut String) {
        self.spacing.write(text, self.follows_call, content);
        self.follows_call &= text.trim().is_empty();
    }

    /// The white space before a call is part of it.
    fn call(&mut self, rules: &Calling, (name, arguments): Call, calls: &mut Vec<ToolCall>) {
        self.spacing.held.clear();
        self.follows_call = true;
        if rules.is_parallel || self.count == 0 {
            calls.push(ToolCall { index: self.count, id: rules.new_id(), name, arguments });
            self.count += 1;
        }
    }
}
