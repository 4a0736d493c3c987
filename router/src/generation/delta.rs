//! The events of a generation. Appending all the deltas of a choice gives its whole answer.

use flotilla_proto::internal::Logprobs;

use crate::reading::Aside;

/// JSON has no infinity, and this is what OpenAI reports in its place.
const LEAST_LOGPROB: f32 = -9999.0;

#[derive(Debug, Default, PartialEq)]
pub struct Delta {
    pub index: u32,
    /// In a choice's first delta.
    pub opening: Option<Opening>,
    pub text: String,
    /// A chat's reasoning and tool calls, which are not in its text.
    pub aside: Aside,
    pub tokens: Vec<u32>,
    pub reasoning_tokens: u32,
    /// When asked for, one for each token, after those of an echoed prompt.
    pub logprobs: Vec<ScoredToken>,
    /// In a choice's last delta.
    pub finish: Option<Finish>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Opening {
    pub cached_tokens: u32,
    /// When asked for, one for each token of the prompt.
    pub prompt_logprobs: Vec<ScoredToken>,
    /// For an embedding: the sum of the pooled rows.
    pub row_sum: Vec<f32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ScoredToken {
    pub id: u32,
    /// Where it starts in the choice's text, in characters.
    pub offset: usize,
    /// The first token of a prompt has none.
    pub logprob: Option<f32>,
    /// Best first.
    pub alternatives: Vec<(u32, f32)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Finish {
    EndToken,
    StopToken(u32),
    StopString(String),
    Length,
    /// Any end but `Length`, of an answer with calls.
    ToolCalls,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub prompt_tokens: u32,
    pub cached_tokens: u32,
    pub completion_tokens: u32,
    pub reasoning_tokens: u32,
}

impl Delta {
    /// Adds the next delta of the same choice.
    pub fn append(&mut self, next: Self) {
        self.opening = self.opening.take().or(next.opening);
        self.text.push_str(&next.text);
        self.aside.append(next.aside);
        self.tokens.extend(next.tokens);
        self.reasoning_tokens += next.reasoning_tokens;
        self.logprobs.extend(next.logprobs);
        self.finish = next.finish;
    }
}

impl Finish {
    /// As OpenAI calls it.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::EndToken | Self::StopToken(_) | Self::StopString(_) => "stop",
            Self::Length => "length",
            Self::ToolCalls => "tool_calls",
        }
    }
}

impl ScoredToken {
    pub fn new(id: u32, offset: usize, scores: Option<&Logprobs>, alternatives: u32) -> Self {
        let top = scores.into_iter().flat_map(|scores| scores.top_tokens.iter().zip(&scores.top_logprobs));
        Self {
            id,
            offset,
            logprob: scores.map(|scores| scores.logprob.max(LEAST_LOGPROB)),
            alternatives: top.take(alternatives as usize).map(|(&id, top)| (id, top.max(LEAST_LOGPROB))).collect(),
        }
    }
}

impl Usage {
    pub fn total_tokens(&self) -> u32 {
        self.prompt_tokens.saturating_add(self.completion_tokens)
    }
}
