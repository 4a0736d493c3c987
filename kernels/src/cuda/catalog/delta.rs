//! The programs of the gated delta net.

use super::{ALIGNMENT_SLACK, program};
use crate::cuda::compile::{Program, Source, source};
use crate::{DeltaShape, Dtype, MAX_DRAFTS};

/// Tokens in one chunk of the delta net.
pub const DELTA_CHUNK: usize = 64;
/// The updates that a state's log holds: at least a token and its drafts.
pub const DELTA_LOG: usize = MAX_DRAFTS + 1;

fn delta(source: &'static Source, dtype: Dtype, shape: &DeltaShape, more: &[(&'static str, usize)]) -> Program {
    let sizes = [
        ("KEY_HEADS", shape.key_heads),
        ("VALUE_HEADS", shape.value_heads),
        ("KEY_SIZE", shape.key_size),
        ("VALUE_SIZE", shape.value_size),
        ("TAPS", shape.taps),
        ("LOGGED", DELTA_LOG),
    ];
    program(source, dtype, &[&sizes, more].concat())
}

pub fn delta_token(dtype: Dtype, shape: &DeltaShape, ring: usize, tokens: usize) -> Program {
    delta(source!("delta_token.cu"), dtype, shape, &[("RING", ring), ("TOKENS", tokens)])
}

/// `delta_chunks.cu`, and the blocks of its kernels.
pub struct DeltaChunks {
    pub program: Program,
    pub solve_bytes: usize,
    /// Hopper's, in place of that program's.
    pub own_scan: Option<Program>,
    pub scan: ScanBlock,
}

#[derive(Clone, Copy)]
pub struct ScanBlock {
    pub values: usize,
    pub threads: usize,
    pub shared_bytes: usize,
}

pub fn delta_chunks(dtype: Dtype, shape: &DeltaShape, ring: usize, hopper: bool) -> DeltaChunks {
    let tile = |width: usize| DELTA_CHUNK * (2 * width + 16);
    let (values, stages) = (shape.value_size.min(64), if hopper { 2 } else { 1 });
    let sizes = [("RING", ring), ("WARPS", values / 16), ("STAGES", stages)];
    let has_own_scan = hopper && shape.key_size == 128 && values == 64;
    let (threads, shared_bytes) = if has_own_scan {
        let stage_bytes = 3 * DELTA_CHUNK * 128 * 2 + tile(values) + 8 * DELTA_CHUNK;
        (256, 3 * stage_bytes.next_multiple_of(1024) + ALIGNMENT_SLACK)
    } else {
        (2 * values, stages * (2 * tile(shape.key_size) + tile(2 * DELTA_CHUNK) + tile(values) + 4 * DELTA_CHUNK))
    };
    DeltaChunks {
        program: delta(source!("delta_chunks.cu"), dtype, shape, &sizes),
        solve_bytes: (2 * tile(shape.key_size)).max(tile(2 * DELTA_CHUNK)),
        own_scan: has_own_scan.then(|| delta(source!("delta_scan_hopper.cu"), dtype, shape, &sizes[..1])),
        scan: ScanBlock { values, threads, shared_bytes },
    }
}
