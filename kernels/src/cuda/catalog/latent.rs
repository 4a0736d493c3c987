//! The programs of latent attention.

use super::{ALIGNMENT_SLACK, Blocked, program};
use crate::cuda::compile::{Program, Source, source};
use crate::{CacheFormat, Dtype, LatentShape, PAGE_TOKENS};

/// The teams of four warps in a block of latent attention while decoding; each takes 16 heads.
pub fn latent_teams(shape: &LatentShape) -> usize {
    shape.heads.div_ceil(16).min(4)
}

fn latent(source: &'static Source, dtype: Dtype, shape: &LatentShape) -> Program {
    let sizes = [
        ("HEADS", shape.heads),
        ("LATENT", shape.latent_size),
        ("ROPE", shape.rope_size),
        ("KEY", shape.key_size),
        ("FP8_CACHE", usize::from(shape.cache == CacheFormat::Fp8)),
        ("DECODE_TEAMS", latent_teams(shape)),
    ];
    program(source, dtype, &sizes)
}

pub fn latent_attention(dtype: Dtype, shape: &LatentShape) -> Program {
    latent(source!("latent_attention.cu"), dtype, shape)
}

/// A page of latents in 16 bits.
pub fn latent_tile_bytes(shape: &LatentShape) -> usize {
    PAGE_TOKENS * (shape.latent_size.next_multiple_of(64) + shape.rope_size.next_multiple_of(64)) * 2
}

/// None for the shapes that it does not take.
pub fn hopper_latent_attention(dtype: Dtype, shape: &LatentShape) -> Option<Blocked> {
    let halves_fit = [128, 256, 512].contains(&shape.latent_size.next_multiple_of(64));
    (halves_fit && shape.rope_size <= 64 && shape.cache == CacheFormat::Wide).then(|| Blocked {
        program: latent(source!("latent_attention_hopper.cu"), dtype, shape),
        threads: 256,
        shared_bytes: 3 * 4 * latent_tile_bytes(shape) + 128 * 72 + ALIGNMENT_SLACK,
    })
}
