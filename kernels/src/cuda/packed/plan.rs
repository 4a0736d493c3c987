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

    pub fn divide(self, tile_tokens: usize, tasks: usize, layout: &Layout, fp8_input: bool) -> PackedPlan {
        let Self { multiprocessors, hopper } = self;
        let sharers = |room: usize, most: usize| (room / tasks).min(layout.blocks / 2).clamp(1, most);
        let plan = |split, ring_kib, window_kib, handover| PackedPlan {
            tile_tokens,
            split,
            ring_kib,
            window_kib,
            handover,
            fp8_input,
        };
        if !hopper {
            return plan(sharers(2 * multiprocessors, 8), 0, 0, Handover::Start);
        }
        if tile_tokens > 32 {
            // Such a block has a multiprocessor to itself, and clusters of four then leave too many of them over.
            return plan(sharers(multiprocessors, 3), 216, 216, Handover::Sums);
        }
        // Half of each multiprocessor is left for the next kernel to start in, unless unpacking a long row needs it.
        // Clusters of eight would then no longer all fit at once.
        let few_bits = layout.kind.0.is_some_and(|codes| codes.bits() < 8);
        let (most, most_when_crowded) = if tile_tokens <= 16 { (8, 6) } else { (4, 4) };
        let mut split = 1 << sharers(multiprocessors, most).ilog2();
        if (few_bits || tile_tokens <= 16) && layout.blocks > 8 * split {
            split = split.max(sharers(2 * multiprocessors, most_when_crowded) & !1);
        }
        let ring_kib = if few_bits || tile_tokens == 8 { 72 } else { 108 };
        let late = tasks > multiprocessors && !few_bits && tile_tokens > 8;
        plan(split, ring_kib, 36, if late { Handover::Sums } else { Handover::LastCopy })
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
        card.divide(tile_tokens, tasks(tile_tokens), layout, fp8_input)
    }
}
