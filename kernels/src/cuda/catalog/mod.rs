//! Every program, and the sizes that it is compiled for.

mod attention;
mod delta;
mod experts;
mod latent;
mod spread;

pub use attention::*;
pub use delta::*;
pub use experts::*;
pub use latent::*;
pub use spread::compile_catalog;

use super::compile::{Program, Source, source};
use crate::Dtype;

/// Tokens and weight rows in one block of the streamed product.
pub const STREAM_TILES: [(usize, usize); 8] =
    [(8, 64), (8, 128), (16, 64), (16, 128), (32, 64), (32, 128), (64, 64), (64, 128)];
/// Query rows in one block of prompt attention.
pub const PROMPT_ROWS: usize = 128;
/// Kernels that use `aligned_shared` need this much more shared memory.
pub const ALIGNMENT_SLACK: usize = 1024;

pub fn program(source: &'static Source, dtype: Dtype, sizes: &[(&'static str, usize)]) -> Program {
    Program { source, defines: [&[("BFLOAT16", usize::from(dtype == Dtype::Bf16))], sizes].concat() }
}

pub fn rowwise(dtype: Dtype) -> Program {
    program(source!("rowwise.cu"), dtype, &[])
}

pub fn norm(dtype: Dtype) -> Program {
    program(source!("norm.cu"), dtype, &[])
}

pub fn sheets(dtype: Dtype) -> Program {
    program(source!("sheets.cu"), dtype, &[])
}

pub fn adapters(dtype: Dtype) -> Program {
    program(source!("adapters.cu"), dtype, &[])
}

pub fn sample() -> Program {
    program(source!("sample.cu"), Dtype::Bf16, &[])
}

pub fn stopwatch() -> Program {
    program(source!("stopwatch.cu"), Dtype::Bf16, &[])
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
