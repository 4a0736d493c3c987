//! Every program, and the sizes that it is compiled for.

use rayon::prelude::*;

use super::compile::{Program, Source, source};
use crate::{AttentionShape, Dtype, PAGE_TOKENS, Result};

/// Tokens and weight rows in one block of the streamed product.
pub const STREAM_TILES: [(usize, usize); 8] =
    [(8, 64), (8, 128), (16, 64), (16, 128), (32, 64), (32, 128), (64, 64), (64, 128)];
/// Query rows in one block of prompt attention.
pub const PROMPT_ROWS: usize = 128;
/// Kernels that use `aligned_shared` need this much more shared memory.
pub const ALIGNMENT_SLACK: usize = 1024;

fn program(source: &'static Source, dtype: Dtype, sizes: &[(&'static str, usize)]) -> Program {
    Program { source, defines: [&[("BFLOAT16", usize::from(dtype == Dtype::Bf16))], sizes].concat() }
}

pub fn rowwise(dtype: Dtype) -> Program {
    program(source!("rowwise.cu"), dtype, &[])
}

pub fn sample() -> Program {
    program(source!("sample.cu"), Dtype::Bf16, &[])
}

pub fn streamed_product(dtype: Dtype, (tokens, rows): (usize, usize)) -> Program {
    program(source!("streamed_product.cu"), dtype, &[("TOKENS", tokens), ("ROWS", rows)])
}

pub fn tiled_gate(dtype: Dtype, paired: bool) -> Program {
    program(source!("tiled_gate.cu"), dtype, &[("PAIRED", usize::from(paired))])
}

/// A program with the block that it must be launched with.
pub struct Blocked {
    pub program: Program,
    pub threads: usize,
    pub shared_bytes: usize,
}

pub fn padded_head_size(shape: &AttentionShape) -> usize {
    shape.head_size.next_multiple_of(64)
}

/// The keys and values of one head in one page.
pub fn head_page_bytes(shape: &AttentionShape) -> usize {
    2 * PAGE_TOKENS * padded_head_size(shape) * 2
}

fn attention(source: &'static Source, dtype: Dtype, shape: &AttentionShape, more: &[(&'static str, usize)]) -> Program {
    let sizes = [("HEAD_SIZE", shape.head_size), ("QUERY_HEADS", shape.query_heads), ("KV_HEADS", shape.kv_heads)];
    program(source, dtype, &[&sizes, more].concat())
}

/// Outside Hopper's own paths a block stays under 99 KiB of shared memory, the least that any card offers.
pub fn decode_attention(dtype: Dtype, shape: &AttentionShape, hopper: bool) -> Blocked {
    let (warps, stages) = match padded_head_size(shape) {
        64 => (4, 3),
        128 => (4, if hopper { 3 } else { 2 }),
        _ => (2, 2),
    };
    let program = attention(source!("decode_attention.cu"), dtype, shape, &[("WARPS", warps), ("STAGES", stages)]);
    Blocked { program, threads: 32 * warps, shared_bytes: warps * stages * head_page_bytes(shape) }
}

pub fn prompt_store(dtype: Dtype, shape: &AttentionShape) -> Blocked {
    Blocked { program: attention(source!("prompt_store.cu"), dtype, shape, &[]), threads: 128, shared_bytes: 0 }
}

/// Whether prompts take Hopper's kernel, whose blocks stay resident.
pub fn resident_prompt_attention(shape: &AttentionShape, hopper: bool) -> bool {
    hopper && padded_head_size(shape) <= 128
}

pub fn prompt_attention(dtype: Dtype, shape: &AttentionShape, hopper: bool) -> Blocked {
    let (narrow, page_bytes) = (padded_head_size(shape) <= 128, head_page_bytes(shape));
    let query_bytes = PROMPT_ROWS * padded_head_size(shape) * 2;
    if resident_prompt_attention(shape, hopper) {
        let (stages, stage_pages) = (if padded_head_size(shape) == 64 { 3 } else { 2 }, 8);
        let program = attention(source!("prompt_attention_hopper.cu"), dtype, shape, &[("STAGES", stages)]);
        Blocked {
            program,
            threads: 384,
            shared_bytes: 2 * query_bytes + stages * stage_pages * page_bytes + ALIGNMENT_SLACK,
        }
    } else {
        let stage_pages = if narrow { 4 } else { 1 };
        let program = attention(source!("prompt_attention.cu"), dtype, shape, &[("STAGE_PAGES", stage_pages)]);
        Blocked { program, threads: 256, shared_bytes: query_bytes + 2 * stage_pages * page_bytes }
    }
}

/// Compiles every kernel for a compute capability (80, 90, ...) at a spread of sizes, and returns how many
/// programs that was. It needs NVRTC but no GPU.
pub fn compile_catalog(capability: u32) -> Result<usize> {
    let hopper = capability == 90;
    let mut programs = vec![sample()];
    for dtype in [Dtype::Bf16, Dtype::F16] {
        programs.push(rowwise(dtype));
        programs.extend(STREAM_TILES.into_iter().filter(|_| hopper).map(|tile| streamed_product(dtype, tile)));
        programs.extend([false, true].into_iter().filter(|_| hopper).map(|paired| tiled_gate(dtype, paired)));
        for (query_heads, kv_heads, head_size) in [(32, 8, 128), (14, 2, 64), (20, 1, 80), (2, 2, 256)] {
            let shape = AttentionShape { query_heads, kv_heads, head_size, scale: 1.0, window: None };
            let kernels = [
                decode_attention(dtype, &shape, hopper),
                prompt_store(dtype, &shape),
                prompt_attention(dtype, &shape, hopper),
            ];
            programs.extend(kernels.map(|kernel| kernel.program));
        }
    }
    programs.par_iter().try_for_each(|program| program.compile(capability).map(drop))?;
    Ok(programs.len())
}
