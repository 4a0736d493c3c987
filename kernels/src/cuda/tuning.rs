//! Which kernel runs a product, and how it is divided. The choices depend only on sizes and the card.

use std::collections::HashMap;

use super::packed::PackedTuning;

/// The most tokens that the streamed product takes.
pub const MAX_STREAMED_TOKENS: usize = 64;

/// How the streamed product divides one matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamPlan {
    pub tile_tokens: usize,
    pub tile_rows: usize,
    /// Blocks that share out a tile's columns, at most 8.
    pub split: usize,
    /// Shared memory for copies. What it leaves lets the next kernel start early.
    pub ring_kib: usize,
    /// The most weights that a block has asked for and not yet received.
    pub window_kib: usize,
    pub handover: Handover,
}

/// When a streamed product lets the next kernel start. Sooner hides more of that kernel's start, but its blocks
/// then crowd onto the few multiprocessors that have room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Handover {
    Start,
    Input,
    LastCopy,
    Sums,
}

/// What the kernel tests and the kernel benchmark vary.
#[derive(Clone, Debug)]
pub struct Tuning {
    /// Off, a Hopper card runs what other cards do.
    pub hopper_paths: bool,
    /// Larger batches go to cuBLASLt.
    pub streamed_tokens: usize,
    /// The tiled gate needs work for this share of the multiprocessors, since each tile goes through all the columns.
    pub least_gate_share: f32,
    /// Off, cuBLASLt's first suggestion is taken.
    pub timed_algorithms: bool,
    /// The narrowest tiles are taken that hold this many times an expert's mean share of the tokens.
    pub expert_tile_room: f32,
    /// Overrides by a matrix's rows and columns.
    pub plans: HashMap<(usize, usize), StreamPlan>,
    pub packed: PackedTuning,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            hopper_paths: true,
            streamed_tokens: MAX_STREAMED_TOKENS,
            least_gate_share: 0.5,
            timed_algorithms: true,
            expert_tile_room: 2.0,
            plans: HashMap::new(),
            packed: PackedTuning::default(),
        }
    }
}

impl Tuning {
    pub fn plan(&self, multiprocessors: usize, tokens: usize, rows: usize, columns: usize) -> StreamPlan {
        if let Some(&plan) = self.plans.get(&(rows, columns)) {
            return plan;
        }
        let tile_tokens = tokens.next_power_of_two().clamp(8, MAX_STREAMED_TOKENS);
        // A large matrix is bound by bandwidth, a small one by the delays between its kernel and its neighbours.
        let large = rows * columns >= 12 << 20;
        let tile_rows = if large || rows >= 64 * multiprocessors { 128 } else { 64 };
        let tiles = rows.div_ceil(tile_rows);
        let widest_split = if tile_tokens <= 16 { 8 } else { 4 };
        let split = 1 << (multiprocessors / tiles).min(columns / 192).clamp(1, widest_split).ilog2();
        let (ring_kib, window_kib, handover) = if tiles > multiprocessors {
            if tile_tokens == 32 { (200, 64, Handover::Input) } else { (108, 32, Handover::Sums) }
        } else if large {
            (108, if columns / split <= 1024 { 32 } else { 64 }, Handover::LastCopy)
        } else {
            (108, 64, if columns / split <= 256 { Handover::Input } else { Handover::LastCopy })
        };
        StreamPlan { tile_tokens, tile_rows, split, ring_kib, window_kib, handover }
    }
}
