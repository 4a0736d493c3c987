//! Which kernel runs a product, and how it is divided. The choices depend only on sizes and the card.

use std::collections::HashMap;

/// The most tokens that the streamed product takes.
pub const MAX_STREAMED_TOKENS: usize = 256;

/// How the streamed product divides one matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamPlan {
    pub tile_tokens: usize,
    pub tile_rows: usize,
    /// Blocks that share out a tile's columns, at most 8.
    pub split: usize,
    /// Shared memory for copies in flight. What it leaves lets the next kernel start early.
    pub ring_kib: usize,
    /// Runs of 64 columns that a block fetches into L2 beyond its ring while it waits for its input.
    pub prefetch_blocks: usize,
}

/// What the kernel tests and the kernel benchmark vary.
#[derive(Clone, Debug)]
pub struct Tuning {
    /// Off, a Hopper card runs what other cards do.
    pub hopper_paths: bool,
    /// Larger batches go to cuBLASLt.
    pub streamed_tokens: usize,
    pub decode_blocks_a_multiprocessor: usize,
    /// Overrides by a matrix's rows and columns.
    pub plans: HashMap<(usize, usize), StreamPlan>,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { hopper_paths: true, streamed_tokens: 128, decode_blocks_a_multiprocessor: 2, plans: HashMap::new() }
    }
}

impl Tuning {
    pub fn plan(&self, multiprocessors: usize, tokens: usize, rows: usize, columns: usize) -> StreamPlan {
        if let Some(&plan) = self.plans.get(&(rows, columns)) {
            return plan;
        }
        let tile_tokens = tokens.next_power_of_two().clamp(8, 128);
        let tile_rows = if rows >= 128 * multiprocessors { 128 } else { 64 };
        let tiles = rows.div_ceil(tile_rows) * tokens.div_ceil(tile_tokens);
        let split = (multiprocessors / tiles).min(columns / 512).clamp(1, 8);
        StreamPlan { tile_tokens, tile_rows, split, ring_kib: 108, prefetch_blocks: 0 }
    }
}
