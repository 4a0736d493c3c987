//! Finds where a prompt's conversation ends and its generation prompt begins.
//!
//! The next turn repeats the prompt up to there, and often no further, so a recurrent state is worth saving there.

use serde_json::json;

use super::{ChatTemplate, Conversation, Ending, Overflow, Tokenizer};

/// Enough to tell an assistant's turn from another, and short of what a template's variables change.
const TOKENS_COMPARED: usize = 2;

/// The first tokens of a template's generation prompt, if it has one.
#[derive(Default)]
pub struct TurnOpening(Vec<u32>);

impl TurnOpening {
    pub fn of(template: &ChatTemplate, tokenizer: &Tokenizer) -> Option<Self> {
        let tokens = |ending| {
            let messages = vec![json!({"role": "user", "content": "?"})];
            let text = template.render(Conversation { messages, ending, ..Conversation::default() }).ok()?;
            tokenizer.encode(&text, false, Overflow::Refuse(usize::MAX)).ok()
        };
        let (open, closed) = (tokens(Ending::GenerationPrompt)?, tokens(Ending::Closed)?);
        let shared = open.iter().zip(&closed).take_while(|(a, b)| a == b).count();
        Some(Self(open.into_iter().skip(shared).take(TOKENS_COMPARED).collect()))
    }

    /// The tokens before the last such opening, or all of them.
    pub fn tokens_before(&self, prompt: &[u32]) -> usize {
        let found = prompt.windows(self.0.len().max(1)).rposition(|tokens| tokens == self.0);
        found.unwrap_or(prompt.len())
    }
}
