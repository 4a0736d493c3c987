//! How a product with packed weights is divided. The choices depend only on sizes and the card.

use std::collections::HashMap;

use super::format::{Layout, TILE_ROWS};
use crate::cuda::tuning::Handover;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PackedPlan {
    /// A power of two from 8 to 64; on Hopper to 128, or 256 with `fp8_input`.
    pub tile_tokens: usize,
    /// Blocks that share out a task's columns, at most 8.
    pub split: usize,
    /// As in a [`StreamPlan`](crate::cuda::StreamPlan).
    pub ring_kib: usize,
    pub window_kib: usize,
    pub handover: Handover,
    /// Rounds the input to FP8, on Hopper and for weights that allow it.
    pub fp8_input: bool,
    pub warps: bool,
}

/// What the kernel tests and the kernel benchmark vary.
#[derive(Clone, Debug)]
pub struct PackedTuning {
    /// Inputs are rounded to FP8 only for matrices of this many weights. Smaller ones would gain no time.
    pub least_fp8_weights: usize,
    /// Overrides by a matrix's rows and columns.
    pub plans: HashMap<(usize, usize), PackedPlan>,
}

impl Default for PackedTuning {
    fn default() -> Self {
        Self { least_fp8_weights: 1 << 20, plans: HashMap::new() }
    }
}

/// Up to this many tokens, reading FP8 weights takes longer than multiplying them in 16 bits.
const MOST_EXACT_TOKENS: usize = 64;

/// The card's side of a plan.
#[derive(Clone, Copy)]
pub struct Card {
    pub multiprocessors: usize,
    pub hopper: bool,
}

impl Card {
    /// The narrowest tile that holds this many tokens, or the widest.
    pub fn tile_tokens(self, tokens: usize, fp8_input: bool) -> usize {
        tokens.next_power_of_two().clamp(
            8,
            if !self.hopper {
                64
            } else if fp8_input {
                256
            } else {
                128
            },
        )
    }

    /// For `tasks` tasks of this many blocks of columns.
    pub fn divide(self, tile_tokens: usize, tasks: usize, blocks: usize, fp8_input: bool) -> PackedPlan {
        let narrow = tile_tokens <= 32;
        // On Hopper half of each multiprocessor is left for the next kernel to start in.
        let room = if self.hopper { self.multiprocessors } else { 2 * self.multiprocessors };
        let split = 1 << (room / tasks).min(blocks / 2).clamp(1, if tile_tokens <= 16 { 8 } else { 4 }).ilog2();
        let (ring_kib, window_kib, handover) = match (narrow, tasks > self.multiprocessors) {
            (true, true) => (108, 36, Handover::Sums),
            (true, false) => (108, 72, Handover::LastCopy),
            (false, _) => (216, 216, Handover::LastCopy),
        };
        PackedPlan { tile_tokens, split, ring_kib, window_kib, handover, fp8_input, warps: false }
    }
}

impl PackedTuning {
    pub(super) fn rounds_input(&self, card: Card, layout: &Layout, weights: usize, tokens: usize) -> bool {
        card.hopper && layout.takes_fp8 && weights >= self.least_fp8_weights && tokens > MOST_EXACT_TOKENS
    }

    pub(super) fn plan(
        &self,
        card: Card,
        layout: &Layout,
        tokens: usize,
        (rows, columns): (usize, usize),
    ) -> PackedPlan {
        if let Some(&plan) = self.plans.get(&(rows, columns)) {
            return plan;
        }
        let fp8_input = self.rounds_input(card, layout, rows * columns, tokens);
        let tasks = |tile_tokens: usize| rows.div_ceil(TILE_ROWS) * tokens.div_ceil(tile_tokens);
        let mut tile_tokens = card.tile_tokens(tokens, fp8_input);
        if tile_tokens == 256 && 4 * tasks(256) < 3 * card.multiprocessors {
            tile_tokens = 128;
        }
        card.divide(tile_tokens, tasks(tile_tokens), layout.blocks, fp8_input)
    }
}
