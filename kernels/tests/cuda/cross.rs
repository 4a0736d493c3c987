use flotilla_kernels::{AttentionShape, Dtype, Inspect, Reach, Sheets};

use crate::sequences::{CROSS_KEYS, DRAFTS, PAGES, SEQUENCES, grow, pages_of};
use crate::support::{CAPACITY, assert_close, cpu, cuda, norm, random, sheet};

fn attend<B: Inspect + Sheets>(backend: &mut B, shape: AttentionShape, masks: bool) -> Vec<Vec<f32>> {
    backend.expect_drafts(DRAFTS);
    let attention = backend.attention(shape).unwrap();
    let [query_norm, key_norm] = [1, 2].map(|seed| norm(backend, seed, shape.head_size));
    let mut pool = backend.kv_pool(&attention, PAGES).unwrap();
    for sequence in 0..SEQUENCES {
        for keys in [0..1001, 1001..CROSS_KEYS] {
            let rows = sheet(backend, (sequence + keys.end) as u64, [keys.len(), 2 * shape.kv_heads * shape.head_size]);
            backend
                .store_cross(&attention, Some(&key_norm), &rows, keys.start, &pages_of(sequence), &mut pool)
                .unwrap();
        }
    }
    let width = shape.output_width();
    let inputs = |step, positions: &[usize]| vec![random(step, positions.len() * width, 1.0)];
    grow(backend, [width, width], inputs, |backend, [queries, out]| {
        backend.attend_cross(&attention, Some(&query_norm), queries, &pool, out)?;
        if masks { backend.mask_unfed(out) } else { Ok(()) }
    })
}

#[test]
#[ignore = "needs a GPU"]
fn cross_attention_matches_the_cpu() {
    for ([query_heads, kv_heads, head_size], dtype, masks) in
        [([8, 2, 128], Dtype::Bf16, false), ([6, 1, 64], Dtype::F16, true)]
    {
        // Mild scores, since the CPU does not round the normalised queries and keys.
        let shape = AttentionShape {
            reach: Reach::Cross,
            scale: 0.05,
            ..AttentionShape::plain(query_heads, kv_heads, head_size)
        };
        let expected = attend(&mut cpu(CAPACITY), shape, masks);
        for hopper_paths in [true, false] {
            let actual = attend(&mut cuda(dtype, CAPACITY, hopper_paths), shape, masks);
            for (step, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
                let case = format!("step {step}, {shape:?}, {dtype:?}, Hopper's paths {hopper_paths}");
                assert_close(actual, expected, shape.output_width(), dtype, &case);
            }
        }
    }
}
