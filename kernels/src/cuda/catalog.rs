//! Every program, and the sizes that it is compiled for.

use rayon::prelude::*;

use super::compile::{Program, Source, source};
use crate::{
    AttentionShape, CacheFormat, DeltaShape, Dtype, ExpertGroups, LatentShape, MAX_DRAFTS, PAGE_TOKENS, Reach, Result,
    Routing, Scoring, SparseBlocks,
};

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

pub fn padded_head_size(shape: &AttentionShape) -> usize {
    shape.head_size.next_multiple_of(64)
}

/// The keys and values of one head in one page.
pub fn head_page_bytes(shape: &AttentionShape) -> usize {
    2 * PAGE_TOKENS * padded_head_size(shape) * if shape.cache == CacheFormat::Fp8 { 1 } else { 2 }
}

/// All that attention's kernels are compiled for.
#[derive(Clone, Copy)]
pub struct AttentionKind {
    pub dtype: Dtype,
    pub shape: AttentionShape,
    /// Its keys are the rows of a sheet.
    pub within_sheets: bool,
    pub hopper: bool,
}

impl AttentionKind {
    fn is_narrow(&self) -> bool {
        self.shape.cache == CacheFormat::Fp8
    }

    fn program(&self, source: &'static Source, more: &[(&'static str, usize)]) -> Program {
        let shape = &self.shape;
        let reach = match shape.reach {
            _ if self.within_sheets => 4,
            Reach::All | Reach::Window(_) => 0,
            Reach::Chunk(_) => 1,
            Reach::Blocks(_) => 2,
            Reach::Cross => 3,
        };
        let sizes = [
            ("HEAD_SIZE", shape.head_size),
            ("QUERY_HEADS", shape.query_heads),
            ("KV_HEADS", shape.kv_heads),
            ("REACH", reach),
            ("ROPE_SIZE", shape.rope_size),
            ("GATED", shape.gated.into()),
            ("FP8_CACHE", self.is_narrow().into()),
        ];
        program(source, self.dtype, &[&sizes, more].concat())
    }

    /// Outside Hopper's own paths a block stays under 99 KiB of shared memory, the least that any card offers.
    pub fn decode(&self, tokens: usize) -> Blocked {
        let (warps, stages) = match padded_head_size(&self.shape) {
            64 => (4, 3),
            128 => (4, if self.hopper { 3 } else { 2 }),
            _ => (2, 2),
        };
        let stages = if self.is_narrow() { 2 * stages } else { stages };
        let program =
            self.program(source!("decode_attention.cu"), &[("WARPS", warps), ("STAGES", stages), ("TOKENS", tokens)]);
        Blocked { program, threads: 32 * warps, shared_bytes: warps * stages * head_page_bytes(&self.shape) }
    }

    pub fn store(&self) -> Blocked {
        Blocked { program: self.program(source!("prompt_store.cu"), &[]), threads: 128, shared_bytes: 0 }
    }

    /// Whether prompts take Hopper's kernel, whose blocks stay resident.
    pub fn is_resident(&self) -> bool {
        self.hopper && padded_head_size(&self.shape).is_power_of_two()
    }

    pub fn prompt(&self) -> Blocked {
        let (padded, page_bytes) = (padded_head_size(&self.shape), head_page_bytes(&self.shape));
        let query_bytes = PROMPT_ROWS * padded * 2;
        if self.is_resident() {
            let (stages, pages, query_buffers) = match padded {
                64 => (3, 8, 2),
                128 => (2, 8, 2),
                _ => (2, 5, 1),
            };
            let widened_page_bytes = 2 * PAGE_TOKENS * padded * 2;
            let sizes = [("STAGES", stages), ("PAGES", pages), ("QUERY_BUFFERS", query_buffers)];
            let shared_bytes = query_buffers * query_bytes + stages * pages * widened_page_bytes + ALIGNMENT_SLACK;
            Blocked { program: self.program(source!("prompt_attention_hopper.cu"), &sizes), threads: 384, shared_bytes }
        } else {
            let stage_pages = if padded <= 128 { 4 } else { 1 };
            let program = self.program(source!("prompt_attention.cu"), &[("STAGE_PAGES", stage_pages)]);
            Blocked { program, threads: 256, shared_bytes: query_bytes + 2 * stage_pages * page_bytes }
        }
    }
}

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

impl ExpertTiling {
    /// For the products with packed weights, which size their own stages.
    pub fn of_tokens(tokens: usize) -> Self {
        Self { tokens, box_tokens: 8, stages: 0, cluster: 1 }
    }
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
    programs.extend(super::packed::catalog(hopper));
    for dtype in [Dtype::Bf16, Dtype::F16] {
        programs.extend([rowwise(dtype), norm(dtype), sheets(dtype), adapters(dtype)]);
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
        let heads = |query, kv, size, reach| AttentionShape { reach, ..AttentionShape::plain(query, kv, size) };
        let gated = AttentionShape { rope_size: 64, gated: true, ..heads(2, 2, 256, Reach::All) };
        let narrow =
            AttentionShape { cache: CacheFormat::Fp8, ..heads(2, 1, if plain { 128 } else { 192 }, Reach::All) };
        let tokens = if plain { 1 } else { 5 };
        let shapes = match plain {
            true => vec![heads(32, 8, 128, Reach::All), heads(14, 2, 64, sparse), gated, narrow],
            false => vec![heads(20, 1, 80, Reach::Chunk(32)), heads(32, 8, 128, Reach::Cross), narrow],
        };
        for kind in shapes.into_iter().map(|shape| AttentionKind { dtype, shape, within_sheets: false, hopper }) {
            programs.extend([kind.decode(tokens), kind.store(), kind.prompt()].map(|kernel| kernel.program));
        }
        let sheet = AttentionKind { dtype, shape: heads(16, 16, 72, Reach::Cross), within_sheets: true, hopper };
        programs.extend([sheet.store().program, sheet.prompt().program]);
        let (key_size, value_size) = if plain { (128, 128) } else { (16, 32) };
        let delta = DeltaShape { key_heads: 2, value_heads: 6, key_size, value_size, taps: 4 };
        let DeltaChunks { program, own_scan, .. } = delta_chunks(dtype, &delta, 8, hopper);
        programs.extend([delta_token(dtype, &delta, 8, tokens), program].into_iter().chain(own_scan));
    }
    programs.par_iter().try_for_each(|program| program.compile(capability).map(drop))?;
    Ok(programs.len())
}
