//! From text to tokens and back. Nothing here is asynchronous or knows a protocol.

mod detokenizer;
mod opening;
#[cfg(test)]
pub mod samples;
mod sentencepiece;
mod stop;
mod template;
mod tiktoken;
mod tokenizer;
mod vocabulary;

pub use detokenizer::{Detokenizer, SpecialTokens};
pub use opening::TurnOpening;
pub use stop::{StopMatcher, StopStrings};
pub use template::{ChatTemplate, Conversation, Ending};
pub use tokenizer::{EncodeError, Overflow, Tokenizer};
