//! Compiles every kernel at a spread of sizes, which needs no GPU.

use rayon::prelude::*;

use super::*;
use crate::{
    AttentionShape, CacheFormat, DeltaShape, ExpertGroups, LatentShape, Reach, Result, Routing, Scoring, SparseBlocks,
};

/// Compiles every kernel for a compute capability (80, 90, ...), and returns how many programs that was.
pub fn compile_catalog(capability: u32) -> Result<usize> {
    let hopper = capability == 90;
    let mut programs = vec![sample(), stopwatch()];
    programs.extend(crate::cuda::packed::catalog(hopper));
    for dtype in [Dtype::Bf16, Dtype::F16] {
        programs.extend([rowwise(dtype), norm(dtype), sheets(dtype), adapters(dtype)]);
        programs.extend(STREAM_TILES.into_iter().filter(|_| hopper).map(|tile| streamed_product(dtype, tile)));
        programs.extend([false, true].into_iter().filter(|_| hopper).map(|paired| tiled_gate(dtype, paired)));
        programs.extend(expert_tilings(hopper).into_iter().map(|tiling| expert_product(dtype, tiling, hopper).program));
        // The two types also stand for the two ends of the other choices.
        let plain = dtype == Dtype::Bf16;
        let (heads, latent_size, rope_size) = if plain { (128, 512, 64) } else { (5, 256, 32) };
        let cache = if plain { CacheFormat::Wide } else { CacheFormat::Fp8 };
        let latent = LatentShape { heads, latent_size, rope_size, key_size: 128, value_size: 128, scale: 1.0, cache };
        programs.extend(hopper_latent_attention(dtype, &latent).filter(|_| hopper).map(|kernel| kernel.program));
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
