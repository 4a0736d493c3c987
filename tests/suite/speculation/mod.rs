//! Speculative decoding: drafts are the recorded ones, and no answer changes.

mod composed;
mod heads;
pub mod recorded;
mod refusals;
mod unchanged;

use flotilla_tests::{Checkpoint, Choice, Server, TOLERANCE, serve};

pub const FIXED: &str = "--draft-length fixed";

/// A model's fixture, and that of its draft or the name of another drafter.
pub struct Pair {
    target: Checkpoint,
    draft: Result<Checkpoint, &'static str>,
}

impl Pair {
    pub fn new(target: &str, drafter: &str) -> Self {
        let built_in = ["mtp", "ngram", "none"].into_iter().find(|&name| name == drafter);
        Self { target: Checkpoint::of(target), draft: built_in.map_or_else(|| Ok(Checkpoint::of(drafter)), Err) }
    }

    fn command(&self, flags: &str) -> tokio::process::Command {
        let mut command = serve(self.target.path(), flags);
        command.arg("--speculative").arg(self.draft.as_ref().map_or_else(|name| name.as_ref(), Checkpoint::path));
        command
    }

    /// The pair must outlive it.
    pub async fn serve(&self, flags: &str) -> Server {
        Server::launch(&mut self.command(flags)).await
    }
}

/// The drafts that were verified, their tokens, and those that were accepted.
pub async fn counts(server: &Server) -> [f64; 3] {
    [
        server.metric("flotilla_drafts_total").await,
        server.metric("flotilla_draft_tokens_total").await,
        server.metric("flotilla_accepted_draft_tokens_total").await,
    ]
}

#[track_caller]
fn assert_same(found: &Choice, expected: &Choice, what: &str) {
    let outline = |it: &Choice| {
        let lengths = (it.logprobs.len(), it.prompt_logprobs.len(), it.usage["completion_tokens"].clone());
        (it.ids.clone(), it.text.clone(), it.finish_reason.clone(), lengths)
    };
    assert_eq!(outline(found), outline(expected), "{what}");
    for (found, expected) in found.logprobs.iter().zip(&expected.logprobs) {
        assert!((found.logprob - expected.logprob).abs() <= TOLERANCE, "{what}: {found:?} is not {expected:?}");
    }
}
