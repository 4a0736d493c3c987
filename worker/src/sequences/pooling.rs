//! Adds up the final hidden states of prompts that are to be embedded, chunk by chunk.

use std::collections::HashMap;
use std::ops::Range;

use flotilla_kernels::Slot;
use flotilla_proto::internal::RowSum;

/// A sequence's part of a step, where it has rows to pool or reaches its prompt's end.
pub struct Pooled {
    slot: Slot,
    /// Among the step's token rows.
    pub rows: Range<usize>,
    is_first: bool,
    ends_prompt: bool,
}

impl Pooled {
    /// `pooled` and `run` are positions in the sequence, and the run begins at `first_row` of the step.
    pub fn new(slot: Slot, pooled: Range<usize>, run: Range<usize>, first_row: usize, prompt: usize) -> Option<Self> {
        let row = |position: usize| first_row + position.clamp(run.start, run.end) - run.start;
        let (rows, ends_prompt) = (row(pooled.start)..row(pooled.end), run.end == prompt);
        let is_first = run.contains(&pooled.start);
        (!pooled.is_empty() && (ends_prompt || !rows.is_empty())).then_some(Self { slot, rows, is_first, ends_prompt })
    }
}

/// By slot. A sequence that is cancelled half way leaves its sum to be overwritten.
#[derive(Default)]
pub struct Sums(HashMap<u32, Vec<f32>>);

impl Sums {
    /// `sums` has one for each of `parts` that has rows. Returns those of the prompts that have ended.
    pub fn add(&mut self, parts: &[Pooled], sums: Vec<Vec<f32>>) -> Vec<RowSum> {
        for (part, sum) in parts.iter().filter(|part| !part.rows.is_empty()).zip(sums) {
            match self.0.get_mut(&part.slot.0).filter(|_| !part.is_first) {
                Some(total) => total.iter_mut().zip(sum).for_each(|(total, value)| *total += value),
                None => drop(self.0.insert(part.slot.0, sum)),
            }
        }
        let ended = parts.iter().filter(|part| part.ends_prompt).map(|part| part.slot.0);
        ended.map(|slot| RowSum { slot, values: self.0.remove(&slot).unwrap_or_default() }).collect()
    }
}
