//! Turns a step's samples into its report.

use flotilla_kernels::{Sampled, Slot};
use flotilla_proto::internal::{Logprobs, SlotLogprobs, StepDone};

/// What an output was for.
#[derive(Clone, Copy)]
pub enum Purpose {
    Token,
    TokenWithLogprobs,
    PromptLogprobs,
}

/// A slot's outputs are consecutive.
pub fn step_done(number: u64, purposes: &[(Slot, Purpose)], samples: Vec<Sampled>) -> StepDone {
    let mut done = StepDone { number, ..StepDone::default() };
    for (&(Slot(slot), purpose), sample) in purposes.iter().zip(samples) {
        if !matches!(purpose, Purpose::PromptLogprobs) {
            done.slots.push(slot);
            done.tokens.push(sample.token);
        }
        if !matches!(purpose, Purpose::Token) {
            let earlier = done.logprobs.pop_if(|entry| entry.slot == slot);
            let mut entry = earlier.unwrap_or(SlotLogprobs { slot, ..SlotLogprobs::default() });
            let list = if matches!(purpose, Purpose::PromptLogprobs) { &mut entry.prompt } else { &mut entry.sampled };
            let (top_tokens, top_logprobs) = sample.top.into_iter().unzip();
            list.push(Logprobs { logprob: sample.logprob, top_tokens, top_logprobs });
            done.logprobs.push(entry);
        }
    }
    done
}
