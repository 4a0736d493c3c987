//! Takes in what a step produced.

use std::mem;

use flotilla_proto::internal::{Finish, GenerateUpdate, Logprobs, SlotLogprobs, StepDone};

use super::{Run, Scheduler, Sequence, SequenceId};

/// What one step did for one sequence.
#[derive(Debug)]
pub struct Output {
    pub id: SequenceId,
    pub token: Option<u32>,
    pub logprobs: Option<Logprobs>,
    pub prompt_logprobs: Vec<Logprobs>,
    pub cached_tokens: u32,
    pub row_sum: Vec<f32>,
    pub finish: Finish,
}

impl Output {
    pub fn append_to(self, update: &mut GenerateUpdate) {
        update.tokens.extend(self.token);
        update.logprobs.extend(self.logprobs);
        update.prompt_logprobs.extend(self.prompt_logprobs);
        update.cached_tokens = self.cached_tokens;
        update.row_sum.extend(self.row_sum);
        update.set_finish(self.finish);
    }
}

/// A worker's report does not match the step that it was sent. The scheduler is of no use afterwards.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Mismatch {
    #[error("it reported step {0} out of order")]
    Order(u64),
    #[error("it reported no token for slot {0}")]
    Token(u32),
    #[error("it reported the wrong number of logprobs for slot {0}")]
    Logprobs(u32),
}

impl Scheduler {
    pub fn absorb(&mut self, mut done: StepDone) -> Result<Vec<Output>, Mismatch> {
        if self.awaited_step() != Some(done.number) {
            return Err(Mismatch::Order(done.number));
        }
        let runs = self.in_flight.pop_front().unwrap_or_default();
        done.logprobs.sort_unstable_by_key(|logprobs| logprobs.slot);
        self.note_payoff(&done);
        let mut verdicts = mem::take(&mut done.verdicts).into_iter();
        let mut sampled = done.slots.iter().zip(&done.tokens);
        let mut outputs = Vec::with_capacity(runs.len());
        for run in runs {
            let token = match run.samples.then(|| sampled.next()) {
                None => None,
                Some(Some((&slot, &token))) if slot == run.slot.0 => Some(token),
                Some(_) => return Err(Mismatch::Token(run.slot.0)),
            };
            let is_judged = run.samples && self.speculation.is_some();
            let verdict = is_judged.then(|| verdicts.next().ok_or(Mismatch::Token(run.slot.0))).transpose()?;
            // A sequence that has since ended or been preempted has no use for the result.
            let Some(running) = self.running.get_mut(&run.id).filter(|it| it.admitted_in_step <= done.number) else {
                continue;
            };
            let mut logprobs = match done.logprobs.binary_search_by_key(&run.slot.0, |logprobs| logprobs.slot) {
                Ok(index) => {
                    let emptied = SlotLogprobs { slot: run.slot.0, ..SlotLogprobs::default() };
                    mem::replace(&mut done.logprobs[index], emptied)
                }
                Err(_) => SlotLogprobs::default(),
            };
            let later_logprobs = logprobs.sampled.split_off(logprobs.sampled.len().min(1));
            let mut output = advance(&mut running.sequence, &run, token, logprobs)?;
            if let Some(sum) = done.row_sums.iter_mut().find(|sum| sum.slot == run.slot.0) {
                output.row_sum = mem::take(&mut sum.values);
            }
            self.totals.generated_tokens += u64::from(output.token.is_some());
            running.samples_in_flight -= usize::from(run.samples);
            let ledger = (&mut self.totals, self.config.is_pipelined());
            let later = verdict.map(|verdict| running.accept((&run, verdict), &output, later_logprobs, ledger));
            let later = later.transpose()?.unwrap_or_default();
            running.publish(&mut self.pool);
            if later.last().unwrap_or(&output).finish != Finish::Unspecified {
                self.cancel(run.id);
            } else if run.samples {
                self.isolation.sampled(run.id);
            }
            if run.samples || !output.prompt_logprobs.is_empty() {
                outputs.push(output);
                outputs.extend(later);
            }
        }
        Ok(outputs)
    }
}

fn advance(
    sequence: &mut Sequence,
    run: &Run,
    token: Option<u32>,
    mut found: SlotLogprobs,
) -> Result<Output, Mismatch> {
    let mut output = Output {
        id: run.id,
        token: None,
        logprobs: None,
        prompt_logprobs: Vec::new(),
        row_sum: Vec::new(),
        cached_tokens: sequence.cached_tokens.unwrap_or(0),
        finish: Finish::Unspecified,
    };
    if sequence.owes_prompt_logprobs() {
        if run.positions.start + found.prompt.len() != run.positions.end.min(sequence.scored_prompt_len()) {
            return Err(Mismatch::Logprobs(run.slot.0));
        }
        // After a preemption the first of them come a second time.
        let repeated = sequence.prompt_logprobs_reported - run.positions.start;
        output.prompt_logprobs = found.prompt.split_off(repeated.min(found.prompt.len()));
        sequence.prompt_logprobs_reported += output.prompt_logprobs.len();
    }
    match token {
        None => {}
        Some(_) if sequence.tokens_left() == 0 => output.finish = Finish::Length,
        Some(token) => {
            if sequence.sampling.logprobs.is_some() {
                output.logprobs = Some(found.sampled.pop().ok_or(Mismatch::Logprobs(run.slot.0))?);
            }
            output.token = Some(token);
            output.finish = sequence.push(token);
        }
    }
    Ok(output)
}
