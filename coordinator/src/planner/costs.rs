//! The memory and the work of any run of layers, for one split on one kind of hardware.

use std::ops::Range;

use super::{
    Worker,
    stages::highest,
    width::{Sums, WeightBytes, Width},
};

/// A replica divides its room when it forms. This is near to what it then gives recurrent states.
const TOKENS_A_STATE: u64 = 1024;

/// A [`Width`] in bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Costs<'a> {
    pub width: &'a Width,
    pub weights: &'a WeightBytes,
    /// The `running` of those two, which planning reads in its innermost loop.
    pub running: (&'a [Sums], &'a [u64]),
    pub kv_per_layer: u64,
    /// Those of running sequences, and saved ones.
    pub most_states: u64,
    /// What the first stage needs beside its weights.
    pub working_bytes: u64,
    /// Of a device's memory, what is not for weights or KV.
    pub reserve: u64,
    pub utilization: f64,
}

impl Costs<'_> {
    /// The bytes that a worker has for weights and KV.
    pub fn budget(&self, worker: &Worker) -> u64 {
        let usable = ((worker.memory as f64 * self.utilization) as u64).saturating_sub(self.reserve);
        worker.memory_cap.map_or(usable, |cap| cap.min(usable))
    }

    pub fn layers(&self) -> usize {
        self.running.0.len() - 1
    }

    /// With the vision tower and the draft.
    pub fn tables(&self, is_first: bool, is_last: bool) -> u64 {
        let WeightBytes { embedding, head, tower, draft, .. } = *self.weights;
        let tables = match (is_first, is_last) {
            (true, true) if !self.width.is_tied => embedding + head,
            (_, true) => head,
            (true, false) => embedding,
            (false, false) => 0,
        };
        tables
            + u64::from(is_last) * draft[usize::from(is_first)]
            + if is_first { tower + self.working_bytes } else { 0 }
    }

    /// The weights of these layers, with spare slots if they have experts, and their pools for this many tokens.
    pub fn layers_with(&self, layers: Range<usize>, tokens: u64) -> u64 {
        let (before, after) = (&self.running.0[layers.start], &self.running.0[layers.end]);
        let spare = if after.with_experts > before.with_experts { self.weights.spare_slots } else { 0 };
        let pools = self.pools(after.kv_rows - before.kv_rows, after.state_bytes - before.state_bytes, tokens);
        let weights = self.running.1[layers.end] - self.running.1[layers.start];
        weights.saturating_add(spare).saturating_add(pools)
    }

    fn pools(&self, kv_rows: u64, state_bytes: u64, tokens: u64) -> u64 {
        let kv = tokens.saturating_mul(self.kv_per_layer * kv_rows);
        match state_bytes {
            0 => kv,
            _ => kv.saturating_add(tokens.div_ceil(TOKENS_A_STATE).min(self.most_states).saturating_mul(state_bytes)),
        }
    }

    /// The most tokens for which the pools of these layers fit `bytes`.
    pub fn tokens_within(&self, layers: &Range<usize>, bytes: u64) -> u64 {
        let (before, after) = (&self.running.0[layers.start], &self.running.0[layers.end]);
        let (kv_rows, state_bytes) = (after.kv_rows - before.kv_rows, after.state_bytes - before.state_bytes);
        let most = bytes.checked_div(kv_rows * self.kv_per_layer).unwrap_or(u32::MAX.into());
        if state_bytes == 0 {
            most
        } else {
            highest(0, most, |tokens| self.pools(kv_rows, state_bytes, tokens) <= bytes)
        }
    }

    /// The same for an average layer, without the spare slots.
    pub fn mean_layer_with(&self, tokens: u64) -> u64 {
        let layers = self.layers();
        let Sums { kv_rows, state_bytes, .. } = self.running.0[layers];
        let pools = self.pools(kv_rows, state_bytes, tokens) / layers as u64;
        (self.running.1[layers] / layers as u64).saturating_add(pools).max(1)
    }

    /// What a step reads in a stage that holds these layers. The embedding is only looked up, and a tower seldom runs.
    pub fn work(&self, layers: Range<usize>) -> u64 {
        self.weights.work[layers.end] - self.weights.work[layers.start]
    }

    /// The furthest that a stage gets from layer `start` with at most this much work.
    pub fn end_within(&self, start: usize, work: u64) -> usize {
        let most = self.weights.work[start].saturating_add(work);
        self.weights.work.partition_point(|&work| work <= most) - 1
    }

    pub fn weights(&self, layers: &Range<usize>) -> u64 {
        let tables = self.tables(layers.start == 0, layers.end == self.layers());
        let working_bytes = if layers.start == 0 { self.working_bytes } else { 0 };
        self.layers_with(layers.clone(), 0).saturating_add(tables - working_bytes)
    }
}
