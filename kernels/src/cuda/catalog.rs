//! Every program, and the sizes that it is compiled for.

use rayon::prelude::*;

use super::compile::{Program, Source, source};
use crate::{
    AttentionShape, Dtype, ExpertGroups, LatentShape, PAGE_TOKENS, Reach, Result, Routing, Scoring, SparseBlocks,
};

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

pub fn norm(dtype: Dtype) -> Program {
    program(source!("norm.cu"), dtype, &[])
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

pub fn padded_head_size(shape: &AttentionShape) -> usize {
    shape.head_size.next_multiple_of(64)
}

/// The keys and values of one head in one page.
pub fn head_page_bytes(shape: &AttentionShape) -> usize {
    2 * PAGE_TOKENS * padded_head_size(shape) * 2
}

fn attention(source: &'static Source, dtype: Dtype, shape: &AttentionShape, more: &[(&'static str, usize)]) -> Program {
    let reach = match shape.reach {
        Reach::All | Reach::Window(_) => 0,
        Reach::Chunk(_) => 1,
        Reach::Blocks(_) => 2,
    };
    let AttentionShape { head_size, query_heads, kv_heads, .. } = *shape;
    let sizes = [("HEAD_SIZE", head_size), ("QUERY_HEADS", query_heads), ("KV_HEADS", kv_heads), ("REACH", reach)];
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

/// The teams of four warps in a block of latent attention while decoding; each takes 16 heads.
pub fn latent_teams(shape: &LatentShape) -> usize {
    shape.heads.div_ceil(16).min(4)
}

pub fn latent_attention(dtype: Dtype, shape: &LatentShape) -> Program {
    let sizes = [
        ("HEADS", shape.heads),
        ("LATENT", shape.latent_size),
        ("ROPE", shape.rope_size),
        ("KEY", shape.key_size),
        ("DECODE_TEAMS", latent_teams(shape)),
    ];
    program(source!("latent_attention.cu"), dtype, &sizes)
}

pub fn expert_routing(dtype: Dtype, hidden_size: usize, routing: &Routing) -> Program {
    let groups = routing.groups.unwrap_or(ExpertGroups { count: 1, kept: 1, judged_by: 1 });
    let sizes = [
        ("HIDDEN", hidden_size),
        ("EXPERTS", routing.experts),
        ("CHOSEN", routing.chosen),
        ("GROUPS", groups.count),
        ("KEPT_GROUPS", groups.kept),
        ("JUDGED_BY", groups.judged_by),
        ("SIGMOID", usize::from(routing.scoring == Scoring::Sigmoid)),
        ("RENORMALISE", usize::from(routing.renormalise)),
        ("WEIGH_INPUT", usize::from(routing.weigh_input)),
        ("SHARED_GATE", usize::from(routing.shared_gate)),
    ];
    program(source!("expert_routing.cu"), dtype, &sizes)
}

/// How one kernel for the experts' products divides its work.
#[derive(Clone, Copy)]
pub struct ExpertTiling {
    /// The most in a tile.
    pub tokens: usize,
    /// Tokens are fetched this many at a time.
    pub box_tokens: usize,
    stages: usize,
    /// Blocks that share a tile.
    pub cluster: usize,
}

/// Weight rows in one task of an expert product.
pub const EXPERT_TILE_ROWS: usize = 128;

/// Narrowest first. The first of Hopper's leaves room for the next kernel to start beside it.
pub fn expert_tilings(hopper: bool) -> Vec<ExpertTiling> {
    let sizes: &[_] =
        if hopper { &[(32, 8, 5, 1), (64, 16, 8, 1), (256, 32, 4, 2)] } else { &[(32, 16, 4, 1), (128, 16, 3, 1)] };
    sizes
        .iter()
        .map(|&(tokens, box_tokens, stages, cluster)| ExpertTiling { tokens, box_tokens, stages, cluster })
        .collect()
}

pub fn expert_product(dtype: Dtype, tiling: ExpertTiling, hopper: bool) -> Blocked {
    let sizes = [("TOKENS", tiling.tokens), ("BOX_TOKENS", tiling.box_tokens), ("STAGES", tiling.stages)];
    let ring_bytes = tiling.stages * (EXPERT_TILE_ROWS + tiling.tokens) * 128;
    let (source, threads, more_bytes) = match (hopper, tiling.cluster) {
        (false, _) => (source!("expert_product.cu"), 256, 0),
        (true, 1) => (source!("expert_product_hopper.cu"), 320, ALIGNMENT_SLACK),
        (true, _) => (source!("expert_product_hopper.cu"), 384, 2 * 128 * 128 + ALIGNMENT_SLACK),
    };
    Blocked { program: program(source, dtype, &sizes), threads, shared_bytes: ring_bytes + more_bytes }
}

/// Compiles every kernel for a compute capability (80, 90, ...) at a spread of sizes, and returns how many
/// programs that was. It needs NVRTC but no GPU.
pub fn compile_catalog(capability: u32) -> Result<usize> {
    let hopper = capability == 90;
    let mut programs = vec![sample(), stopwatch()];
    for dtype in [Dtype::Bf16, Dtype::F16] {
        programs.extend([rowwise(dtype), norm(dtype)]);
        programs.extend(STREAM_TILES.into_iter().filter(|_| hopper).map(|tile| streamed_product(dtype, tile)));
        programs.extend([false, true].into_iter().filter(|_| hopper).map(|paired| tiled_gate(dtype, paired)));
        programs.extend(expert_tilings(hopper).into_iter().map(|tiling| expert_product(dtype, tiling, hopper).program));
        // The two types also stand for the two ends of the other choices.
        let plain = dtype == Dtype::Bf16;
        let (heads, latent_size, rope_size) = if plain { (128, 512, 64) } else { (5, 256, 32) };
        let latent = LatentShape { heads, latent_size, rope_size, key_size: 128, value_size: 128, scale: 1.0 };
        let routing = Routing {
            experts: if plain { 60 } else { 256 },
            chosen: 8,
            scoring: if plain { Scoring::Softmax } else { Scoring::Sigmoid },
            groups: (!plain).then_some(ExpertGroups { count: 8, kept: 4, judged_by: 2 }),
            renormalise: plain,
            scale: 1.0,
            weigh_input: !plain,
            shared_gate: plain,
        };
        programs.extend([latent_attention(dtype, &latent), expert_routing(dtype, 7168, &routing)]);
        let sparse = Reach::Blocks(SparseBlocks { tokens: 64, local: 16, stride: 8, head_step: 1, first_head: 0 });
        for (query_heads, kv_heads, head_size, reach) in
            [(32, 8, 128, Reach::All), (14, 2, 64, sparse), (20, 1, 80, Reach::Chunk(32)), (2, 2, 256, Reach::All)]
        {
            let shape = AttentionShape { query_heads, kv_heads, head_size, scale: 1.0, reach, sharpening: None };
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
