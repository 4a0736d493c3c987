use flotilla_kernels::{
    AttentionShape, Backend, Batch, CacheFormat, CacheScales, Capacity, Dtype, Input, Inspect, PAGE_TOKENS, PageId,
    Reach, RopeShape, Sharpening, Span, SparseBlocks,
};
use half::{bf16, f16};

use crate::sequences::{DRAFTS, PAGES, grow, place, rope_table};
use crate::support::{CAPACITY, EPSILON, assert_close, cpu, cuda, finish, norm, random};

#[derive(Clone, Copy)]
struct Layer {
    head_norms: bool,
    rope: bool,
    /// Pairs follow the three axes in turn.
    interleaved_axes: bool,
}

const PLAIN: Layer = Layer { head_norms: false, rope: true, interleaved_axes: false };
const NORMED: Layer = Layer { head_norms: true, ..PLAIN };
const BARE: Layer = Layer { rope: false, ..PLAIN };

/// The CPU keeps queries and keys in float32, while a GPU stores them rounded, and the softmax magnifies that
/// difference. So the CPU is given them already normalised, rotated and rounded.
struct Prepared {
    dtype: Dtype,
    layer: Layer,
}

impl Prepared {
    fn apply(&self, shape: AttentionShape, table: &[f32], position: usize, row: &mut [f32]) {
        let (size, half) = (shape.head_size, shape.rope_size / 2);
        let round = |x| if self.dtype == Dtype::Bf16 { bf16::from_f32(x).to_f32() } else { f16::from_f32(x).to_f32() };
        for (index, head) in row.chunks_mut(size).take(shape.query_heads + shape.kv_heads).enumerate() {
            if self.layer.head_norms {
                let scale = (head.iter().map(|x| x * x).sum::<f32>() / size as f32 + EPSILON).sqrt().recip();
                let weights = random(if index < shape.query_heads { 1 } else { 2 }, size, 1.0);
                head.iter_mut().zip(weights).for_each(|(x, weight)| *x *= scale * weight);
            }
            if let Some(Sharpening { period, strength }) = shape.sharpening.filter(|_| index < shape.query_heads) {
                head.iter_mut().for_each(|x| *x *= 1.0 + strength * (((position + 1) / period) as f32).ln_1p());
            }
            for i in 0..half {
                let along = place(position)[if self.layer.interleaved_axes { i % 3 } else { 0 }] as usize;
                let turn = if self.layer.rope { &table[2 * (along * half + i)..][..2] } else { &[1.0, 0.0] };
                let (x, y) = (head[i], head[half + i]);
                (head[i], head[half + i]) = (x * turn[0] - y * turn[1], y * turn[0] + x * turn[1]);
            }
            head.iter_mut().for_each(|x| *x = round(*x));
        }
    }
}

fn attend<B: Inspect>(
    backend: &mut B,
    shape: AttentionShape,
    Layer { head_norms, rope, interleaved_axes }: Layer,
    prepared: Option<Prepared>,
) -> Vec<Vec<f32>> {
    let (in_width, out_width) = (shape.input_width(), shape.output_width());
    let sharpening = shape.sharpening.filter(|_| prepared.is_none());
    backend.expect_drafts(DRAFTS);
    let attention = backend.attention(AttentionShape { sharpening, ..shape }).unwrap();
    let table = rope_table(shape.rope_size);
    let axes: Vec<u8> = (0..3).cycle().take(if interleaved_axes { shape.rope_size / 2 } else { 0 }).collect();
    let rope = rope.then(|| backend.rope(RopeShape { size: shape.rope_size, axes: &axes }, &table).unwrap());
    let norms = head_norms.then(|| [1, 2].map(|seed| norm(backend, seed, shape.head_size)));
    let norms = norms.as_ref().map(|[query, key]| (query, key));
    let mut pool = backend.kv_pool(&attention, PAGES).unwrap();
    backend.scale_cache(&mut pool, CacheScales { key: 0.25, value: 1.0 / 256.0 });
    let inputs = |step, positions: &[usize]| {
        let mut inputs = random(step, positions.len() * in_width, 1.0);
        for (&position, row) in positions.iter().zip(inputs.chunks_mut(in_width)) {
            prepared.iter().for_each(|prepared| prepared.apply(shape, &table, position, row));
        }
        vec![inputs]
    };
    grow(backend, [in_width, out_width], inputs, |backend, [qkv, out]| {
        backend.attend(&attention, rope.as_ref(), norms, qkv, &mut pool, out)
    })
}

fn shape([query_heads, kv_heads, head_size]: [usize; 3], reach: Reach) -> AttentionShape {
    AttentionShape { reach, ..AttentionShape::plain(query_heads, kv_heads, head_size) }
}

fn check(shape: AttentionShape, layer: Layer, dtype: Dtype) {
    let expected = attend(&mut cpu(CAPACITY), shape, BARE, Some(Prepared { dtype, layer }));
    for hopper_paths in [true, false] {
        let actual = attend(&mut cuda(dtype, CAPACITY, hopper_paths), shape, layer, None);
        for (step, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
            let case = format!("step {step}, {shape:?}, {dtype:?}, Hopper's paths {hopper_paths}");
            assert_close(actual, expected, shape.query_heads * shape.head_size, dtype, &case);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn common_heads_match_the_cpu() {
    check(shape([8, 2, 128], Reach::All), PLAIN, Dtype::Bf16);
    check(shape([14, 2, 64], Reach::All), NORMED, Dtype::Bf16);
    check(shape([3, 3, 128], Reach::All), NORMED, Dtype::F16);
}

#[test]
#[ignore = "needs a GPU"]
fn windows_match_the_cpu() {
    check(shape([4, 2, 64], Reach::Window(24)), PLAIN, Dtype::F16);
    check(shape([4, 1, 128], Reach::Window(301)), PLAIN, Dtype::Bf16);
}

#[test]
#[ignore = "needs a GPU"]
fn chunks_and_layers_without_rope_match_the_cpu() {
    check(shape([5, 1, 128], Reach::Chunk(200)), NORMED, Dtype::Bf16);
    let sharpening = Some(Sharpening { period: 16, strength: 0.25 });
    check(AttentionShape { sharpening, ..shape([4, 2, 64], Reach::All) }, BARE, Dtype::Bf16);
}

#[test]
#[ignore = "needs a GPU"]
fn sparse_blocks_match_the_cpu() {
    let blocks = SparseBlocks { tokens: 24, local: 2, stride: 7, head_step: 2, first_head: 3 };
    check(shape([10, 1, 64], Reach::Blocks(blocks)), PLAIN, Dtype::Bf16);
}

#[test]
#[ignore = "needs a GPU"]
fn unusual_heads_match_the_cpu() {
    check(shape([20, 1, 80], Reach::All), NORMED, Dtype::Bf16);
    check(shape([2, 1, 256], Reach::All), NORMED, Dtype::Bf16);
    check(shape([9, 1, 8], Reach::All), PLAIN, Dtype::F16);
}

#[test]
#[ignore = "needs a GPU"]
fn gates_and_partial_rope_on_three_axes_match_the_cpu() {
    let layer = Layer { interleaved_axes: true, ..NORMED };
    check(AttentionShape { rope_size: 64, gated: true, ..shape([16, 4, 256], Reach::All) }, layer, Dtype::Bf16);
    check(AttentionShape { rope_size: 12, gated: true, ..shape([3, 1, 64], Reach::All) }, layer, Dtype::F16);
    check(shape([2, 1, 192], Reach::All), layer, Dtype::Bf16);
}

#[test]
#[ignore = "needs a GPU"]
fn an_fp8_cache_matches_the_cpu() {
    let narrow = |sizes| AttentionShape { cache: CacheFormat::Fp8, ..shape(sizes, Reach::All) };
    // Without rope, so that no key lies on a tie between two levels on only one of the back ends.
    check(narrow([8, 2, 128]), BARE, Dtype::Bf16);
    check(AttentionShape { reach: Reach::Window(301), ..narrow([14, 2, 64]) }, BARE, Dtype::Bf16);
    check(narrow([7, 1, 72]), BARE, Dtype::F16);
    check(AttentionShape { gated: true, rope_size: 64, ..narrow([2, 1, 256]) }, BARE, Dtype::Bf16);
}

const FAR: Capacity = Capacity { tokens: 550, sequences: 1, context: 8400, vocabulary: 0 };

/// Grows one long sequence, and decodes a token after each chunk.
fn decode_far<B: Inspect>(backend: &mut B, shape: AttentionShape) -> Vec<f32> {
    let (in_width, out_width) = (shape.input_width(), shape.output_width());
    let attention = backend.attention(shape).unwrap();
    let pages: Vec<_> = (0..FAR.context.div_ceil(PAGE_TOKENS) as u32).rev().map(PageId).collect();
    let mut pool = backend.kv_pool(&attention, pages.len()).unwrap();
    let [mut qkv, mut out] = [in_width, out_width].map(|width| backend.activations(width).unwrap());
    let (mut position, mut decoded) = (0, Vec::new());
    while position + 1 + FAR.tokens < FAR.context {
        for tokens in [FAR.tokens, 1] {
            backend.write_activations(&mut qkv, &random(position as u64, tokens * in_width, 1.0)).unwrap();
            let spans = vec![Span::new(Input::Tokens(&[0; FAR.tokens][..tokens]), position, &pages)];
            backend.begin(&Batch { spans, ..Batch::default() }).unwrap();
            backend.attend(&attention, None, None, &mut qkv, &mut pool, &mut out).unwrap();
            finish(backend);
            position += tokens;
        }
        decoded.extend(backend.read_activations(&out, 1).unwrap());
    }
    decoded
}

#[test]
#[ignore = "needs a GPU"]
fn sequences_of_up_to_64_shares_match_the_cpu() {
    let gated = AttentionShape { gated: true, ..shape([4, 1, 256], Reach::All) };
    for shape in [shape([4, 2, 64], Reach::All), shape([8, 1, 128], Reach::All), gated] {
        let (actual, expected) =
            (decode_far(&mut cuda(Dtype::Bf16, FAR, true), shape), decode_far(&mut cpu(FAR), shape));
        assert_close(&actual, &expected, shape.output_width(), Dtype::Bf16, &format!("{shape:?}"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_step_with_a_million_pages_reaches_the_device() {
    let (context, window) = (PAGE_TOKENS << 21, Reach::Window(3));
    let backend = &mut cuda(Dtype::Bf16, Capacity { sequences: 1, context, ..CAPACITY }, true);
    let attention = backend.attention(shape([1, 1, 64], window)).unwrap();
    let mut pool = backend.kv_pool(&attention, 1).unwrap();
    let [mut qkv, mut out] = [192, 64].map(|width| backend.activations(width).unwrap());
    // With keys of zero, the new value is averaged with the two empty places before it.
    backend.write_activations(&mut qkv, &[[0.0; 64], [0.0; 64], [3.0; 64]].concat()).unwrap();
    let pages = vec![PageId(0); context / PAGE_TOKENS];
    backend
        .begin(&Batch { spans: vec![Span::new(Input::Tokens(&[0]), context - 1, &pages)], ..Batch::default() })
        .unwrap();
    backend.attend(&attention, None, None, &mut qkv, &mut pool, &mut out).unwrap();
    finish(backend);
    assert_eq!(backend.read_activations(&out, 1).unwrap(), [1.0; 64]);
}

#[test]
#[ignore = "needs a GPU"]
fn an_overflow_left_in_a_page_does_not_reach_its_next_owner() {
    let backend = &mut cuda(Dtype::F16, CAPACITY, true);
    let attention = backend.attention(shape([1, 1, 64], Reach::All)).unwrap();
    let rope = backend.rope(RopeShape::single_axis(64), &rope_table(64)).unwrap();
    let mut pool = backend.kv_pool(&attention, 1).unwrap();
    let [mut qkv, mut out] = [192, 64].map(|width| backend.activations(width).unwrap());
    for (tokens, value) in [(16, f32::NAN), (3, 0.5), (16, f32::INFINITY), (1, 0.5)] {
        backend.write_activations(&mut qkv, &vec![value; tokens * 192]).unwrap();
        let spans = vec![Span::new(Input::Tokens(&[0; 16][..tokens]), 0, &[PageId(0)])];
        backend.begin(&Batch { spans, ..Batch::default() }).unwrap();
        backend.attend(&attention, Some(&rope), None, &mut qkv, &mut pool, &mut out).unwrap();
        if value.is_finite() {
            assert_close(
                &backend.read_activations(&out, tokens).unwrap(),
                &vec![value; tokens * 64],
                64,
                Dtype::F16,
                "reuse",
            );
        }
        finish(backend);
    }
}
