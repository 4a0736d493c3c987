use flotilla_kernels::{CacheFormat, CacheScales, Dtype, Expansion, Inspect, LatentInputs, LatentShape, RopeShape};

use crate::schemes::{Scheme, stacked};
use crate::sequences::{DRAFTS, PAGES, grow, rope_table};
use crate::support::{CAPACITY, assert_close, cpu, cuda, norm, random};

fn attend<B: Inspect>(backend: &mut B, shape: LatentShape, schemes: &[Scheme]) -> Vec<Vec<f32>> {
    let LatentShape { heads, latent_size, rope_size, key_size, value_size, .. } = shape;
    backend.expect_drafts(DRAFTS);
    let attention = backend.latent_attention(shape).unwrap();
    let is_narrow = shape.cache == CacheFormat::Fp8;
    // Quarter turns are exact, so that no key lies on a tie between two levels on only one of the back ends.
    let table = rope_table(rope_size);
    let table =
        if is_narrow { [0.0, 1.0, -1.0, 0.0, 1.0, 0.0].into_iter().cycle().take(table.len()).collect() } else { table };
    let rope = backend.rope(RopeShape::single_axis(rope_size), &table).unwrap();
    let weight = stacked(backend, schemes, 1, [heads * (key_size + value_size), latent_size]);
    let expansion = Expansion { norm: norm(backend, 2, latent_size), weight };
    let mut pool = backend.kv_pool(&attention, PAGES).unwrap();
    backend.scale_cache(&mut pool, CacheScales { key: 0.25, value: 64.0 });
    let widths = [heads * (key_size + rope_size), latent_size + rope_size, heads * value_size];
    let inputs = |step: u64, positions: &[usize]| {
        let mut compressed = random(!step, positions.len() * widths[1], 1.0);
        for latent in compressed.chunks_mut(widths[1]).filter(|_| is_narrow) {
            // Likewise, every latent then has the same norm.
            latent[..latent_size].iter_mut().for_each(|element| *element = element.signum());
        }
        vec![random(step, positions.len() * widths[0], 1.0), compressed]
    };
    grow(backend, widths, inputs, |backend, [queries, compressed, out]| {
        backend.attend_latent(&attention, &rope, &expansion, LatentInputs { queries, compressed }, &mut pool, out)
    })
}

fn check([heads, latent_size, rope_size, key_size, value_size]: [usize; 5], cache: CacheFormat, dtype: Dtype) {
    let scale = ((key_size + rope_size) as f32).sqrt().recip();
    let shape = LatentShape { heads, latent_size, rope_size, key_size, value_size, scale, cache };
    check_expansion(shape, &[Scheme::Plain], dtype);
}

pub fn check_expansion(shape: LatentShape, schemes: &[Scheme], dtype: Dtype) {
    let expected = attend(&mut cpu(CAPACITY), shape, schemes);
    for hopper_paths in [true, false] {
        let actual = attend(&mut cuda(dtype, CAPACITY, hopper_paths), shape, schemes);
        for (step, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
            let case = format!("step {step}, {shape:?}, {dtype:?}, Hopper's paths {hopper_paths}");
            assert_close(actual, expected, shape.heads * shape.value_size, dtype, &case);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn published_latents_match_the_cpu() {
    check([5, 512, 64, 128, 128], CacheFormat::Wide, Dtype::Bf16);
    check([18, 256, 32, 64, 64], CacheFormat::Wide, Dtype::F16);
}

#[test]
#[ignore = "needs a GPU"]
fn many_heads_on_an_unusual_latent_match_the_cpu() {
    check([70, 72, 8, 16, 24], CacheFormat::Wide, Dtype::Bf16);
}

#[test]
#[ignore = "needs a GPU"]
fn latents_in_fp8_match_the_cpu() {
    check([5, 512, 64, 128, 128], CacheFormat::Fp8, Dtype::Bf16);
    check([18, 72, 8, 16, 24], CacheFormat::Fp8, Dtype::F16);
}
