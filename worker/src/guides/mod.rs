//! Grammars, and the masks that hold sequences to them. All the work is done beside the device's thread.

mod guide;
mod outlook;
mod workshop;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use flotilla_proto::internal::{GrammarLearned, LearnGrammar, report};
use llguidance::Matcher;

use crate::error::{Error, Result};
use crate::executor::Reporter;
pub use guide::Guide;
pub use outlook::Outlook;
pub use workshop::{Compiler, ReadCompiler, Workshop};

/// The grammars of an epoch, by number.
#[derive(Default)]
pub struct Library(HashMap<u64, Arc<Grammar>>);

struct Grammar {
    /// At the start of an answer. Each sequence has a copy.
    matcher: OnceLock<Mutex<Matcher>>,
    workshop: Arc<Workshop>,
    reporter: Reporter,
}

impl Library {
    /// A rank that does not sample has no workshop, and nothing to learn.
    pub fn learn(&mut self, order: LearnGrammar, workshop: Option<Arc<Workshop>>, reporter: &Reporter) {
        let LearnGrammar { number, lark } = order;
        let answer = move |failure| report::Kind::GrammarLearned(GrammarLearned { number, failure });
        let Some(workshop) = workshop else { return reporter.send(answer(String::new())) };
        let grammar = Arc::new(Grammar { matcher: OnceLock::new(), workshop, reporter: reporter.clone() });
        let wanted = Arc::downgrade(&grammar);
        self.0.insert(number, grammar.clone());
        grammar.workshop.compile_later(move || {
            let Some(grammar) = wanted.upgrade() else { return };
            let compiled = grammar.workshop.compile(&lark).map(|matcher| _ = grammar.matcher.set(Mutex::new(matcher)));
            grammar.reporter.send(answer(compiled.err().unwrap_or_default()));
        });
    }

    pub fn forget(&mut self, number: u64) {
        self.0.remove(&number);
    }

    /// Starts on the first mask of a sequence that has generated these tokens so far.
    pub fn guide(&self, number: u64, slot: u32, generated: &[u32], stop_tokens: &[u32]) -> Result<Arc<Guide>> {
        let unknown = || Error::Command(format!("slot {slot} names grammar {number}, which has not been learned"));
        Ok(Guide::start(self.0.get(&number).ok_or_else(unknown)?.clone(), slot, generated, stop_tokens))
    }
}
