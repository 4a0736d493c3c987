use flotilla_kernels::{Dtype, Expansion, Inspect, LatentInputs, LatentShape, RopeShape};

use crate::schemes::{Scheme, stacked};
use crate::sequences::{DRAFTS, PAGES, grow, rope_table};
use crate::support::{CAPACITY, assert_close, cpu, cuda, norm, random};

fn attend<B: Inspect>(backend: &mut B, shape: LatentShape, schemes: &[Scheme]) -> Vec<Vec<f32>> {
    let LatentShape { heads, latent_size, rope_size, key_size, value_size, .. } = shape;
    backend.expect_drafts(DRAFTS);
    let attention = backend.latent_attention(shape).unwrap();
    let rope = backend.rope(RopeShape::single_axis(rope_size), &rope_table(rope_size)).unwrap();
    let weight = stacked(backend, schemes, 1, [heads * (key_size + value_size), latent_size]);
    let expansion = Expansion { norm: norm(backend, 2, latent_size), weight };
    let mut pool = backend.kv_pool(&attention, PAGES).unwrap();
    let widths = [heads * (key_size + rope_size), latent_size + rope_size, heads * value_size];
    let inputs = |step, positions: &[usize]| {
        vec![random(step, positions.len() * widths[0], 1.0), random(!step, positions.len() * widths[1], 1.0)]
    };
    grow(backend, widths, inputs, |backend, [queries, compressed, out]| {
        backend.attend_latent(&attention, &rope, &expansion, LatentInputs { queries, compressed }, &mut pool, out)
    })
}

fn check([heads, latent_size, rope_size, key_size, value_size]: [usize; 5], dtype: Dtype) {
    let scale = ((key_size + rope_size) as f32).sqrt().recip();
    let shape = LatentShape { heads, latent_size, rope_size, key_size, value_size, scale };
    check_expansion(shape, &[Scheme::Plain], dtype);
}

pub fn check_expansion(shape: LatentShape, schemes: &[Scheme], dtype: Dtype) {
    let (expected, actual) =
        (attend(&mut cpu(CAPACITY), shape, schemes), attend(&mut cuda(dtype, CAPACITY, true), shape, schemes));
    for (step, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
        assert_close(
            actual,
            expected,
            shape.heads * shape.value_size,
            dtype,
            &format!("step {step}, {shape:?}, {dtype:?}"),
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn published_latents_match_the_cpu() {
    check([5, 512, 64, 128, 128], Dtype::Bf16);
    check([18, 256, 32, 64, 64], Dtype::F16);
}

#[test]
#[ignore = "needs a GPU"]
fn many_heads_on_an_unusual_latent_match_the_cpu() {
    check([70, 72, 8, 16, 24], Dtype::Bf16);
}
