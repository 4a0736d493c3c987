use flotilla_kernels::{AttentionShape, Backend, Batch, Dtype, Input, Inspect, PAGE_TOKENS, PageId, Span};
use half::{bf16, f16};

use crate::support::{CAPACITY, EPSILON, assert_close, cpu, cuda, finish, norm, random};

const SEQUENCES: usize = 5;
const PAGES_EACH: usize = 100;
/// The tokens that each sequence adds in each step: chunks that end inside pages and tiles, decoding beside
/// prompts, a first token alone, and sequences long enough to be split.
const STEPS: [[usize; SEQUENCES]; 7] = [
    [1, 15, 129, 700, 0],
    [1, 1, 2, 750, 256],
    [1, 1, 1, 1, 1],
    [0, 0, 0, 1, 0],
    [1, 1, 67, 33, 300],
    [1, 0, 1, 1, 1],
    [0, 0, 0, 0, 1],
];

fn rope_table(head_size: usize) -> Vec<f32> {
    let angle = |index: usize| (index / (head_size / 2)) as f32 * 0.8f32.powi((index % (head_size / 2)) as i32);
    (0..PAGES_EACH * PAGE_TOKENS * head_size / 2).flat_map(|index| [angle(index).cos(), angle(index).sin()]).collect()
}

/// The CPU keeps queries and keys in float32, while a GPU stores them rounded, and the softmax magnifies that
/// difference. So the CPU is given them already normalised, rotated and rounded.
struct Prepared {
    dtype: Dtype,
    head_norms: bool,
}

impl Prepared {
    fn apply(&self, shape: AttentionShape, table: &[f32], position: usize, row: &mut [f32]) {
        let (size, half) = (shape.head_size, shape.head_size / 2);
        let round = |x| if self.dtype == Dtype::Bf16 { bf16::from_f32(x).to_f32() } else { f16::from_f32(x).to_f32() };
        for (index, head) in row.chunks_mut(size).take(shape.query_heads + shape.kv_heads).enumerate() {
            if self.head_norms {
                let scale = (head.iter().map(|x| x * x).sum::<f32>() / size as f32 + EPSILON).sqrt().recip();
                let weights = random(if index < shape.query_heads { 1 } else { 2 }, size, 1.0);
                head.iter_mut().zip(weights).for_each(|(x, weight)| *x *= scale * weight);
            }
            for (i, turn) in table[position * size..][..size].chunks(2).enumerate() {
                let (x, y) = (head[i], head[half + i]);
                (head[i], head[half + i]) = (round(x * turn[0] - y * turn[1]), round(y * turn[0] + x * turn[1]));
            }
        }
    }
}

/// Each step's output. Where the back end has graphs, the decode steps replay one that was recorded empty.
fn attend<B: Inspect>(
    backend: &mut B,
    shape: AttentionShape,
    head_norms: bool,
    prepared: Option<Prepared>,
) -> Vec<Vec<f32>> {
    let (out_width, graph_size) = (shape.query_heads * shape.head_size, 8);
    let in_width = out_width + 2 * shape.kv_heads * shape.head_size;
    let attention = backend.attention(shape).unwrap();
    let table = rope_table(shape.head_size);
    let no_turns = [1.0, 0.0].repeat(table.len() / 2);
    let rope = backend.rope(shape.head_size, if prepared.is_some() { &no_turns } else { &table }).unwrap();
    let norms = head_norms.then(|| [1, 2].map(|seed| norm(backend, seed, shape.head_size)));
    let norms = norms.as_ref().map(|[query, key]| (query, key));
    let [mut qkv, mut out] = [in_width, out_width].map(|width| backend.activations(width).unwrap());
    let mut pool = backend.kv_pool(&attention, SEQUENCES * PAGES_EACH).unwrap();
    let scattered: Vec<_> =
        (0..SEQUENCES * PAGES_EACH).map(|i| PageId((i * 77 % (SEQUENCES * PAGES_EACH)) as u32)).collect();

    let graph = (!backend.graph_sizes().is_empty()).then(|| {
        backend.begin(&Batch { graph_size: Some(graph_size), ..Batch::default() }).unwrap();
        let mut operations = |backend: &mut B| backend.attend(&attention, &rope, norms, &mut qkv, &mut pool, &mut out);
        operations(backend).unwrap();
        backend.capture(operations).unwrap()
    });
    let (ids, mut lengths) = ([0; 1024], [0; SEQUENCES]);
    let run_step = |(step, counts): (usize, &[usize; SEQUENCES])| {
        let mut spans = Vec::new();
        for (sequence, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
            let pages = &scattered[sequence * PAGES_EACH..][..PAGES_EACH];
            spans.push(Span { input: Input::Tokens(&ids[..count]), position: lengths[sequence], pages });
            lengths[sequence] += count;
        }
        let rows: usize = counts.iter().sum();
        let graph = graph.as_ref().filter(|_| rows == spans.len());
        let mut inputs = random(step as u64, rows * in_width, 1.0);
        if let Some(prepared) = &prepared {
            let positions = spans.iter().flat_map(|span| span.position..span.position + span.tokens());
            positions
                .zip(inputs.chunks_mut(in_width))
                .for_each(|(position, row)| prepared.apply(shape, &table, position, row));
        }
        backend.write_activations(&mut qkv, &inputs).unwrap();
        backend.write_activations(&mut out, &vec![f32::NAN; rows * out_width]).unwrap();
        backend.begin(&Batch { spans, outputs: Vec::new(), graph_size: graph.map(|_| graph_size) }).unwrap();
        match graph {
            Some(graph) => backend.replay(graph).unwrap(),
            None => backend.attend(&attention, &rope, norms, &mut qkv, &mut pool, &mut out).unwrap(),
        }
        finish(backend);
        backend.read_activations(&out, rows).unwrap()
    };
    STEPS.iter().enumerate().map(run_step).collect()
}

fn shape([query_heads, kv_heads, head_size]: [usize; 3], window: Option<usize>) -> AttentionShape {
    AttentionShape { query_heads, kv_heads, head_size, scale: (head_size as f32).sqrt().recip(), window }
}

fn check(shape: AttentionShape, head_norms: bool, dtype: Dtype) {
    let expected = attend(&mut cpu(CAPACITY), shape, false, Some(Prepared { dtype, head_norms }));
    for hopper_paths in [true, false] {
        let actual = attend(&mut cuda(dtype, CAPACITY, hopper_paths), shape, head_norms, None);
        for (step, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
            let case = format!("step {step}, {shape:?}, {dtype:?}, Hopper's paths {hopper_paths}");
            assert_close(actual, expected, shape.query_heads * shape.head_size, dtype, &case);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn common_heads_match_the_cpu() {
    check(shape([8, 2, 128], None), false, Dtype::Bf16);
    check(shape([14, 2, 64], None), true, Dtype::Bf16);
    check(shape([3, 3, 128], None), true, Dtype::F16);
}

#[test]
#[ignore = "needs a GPU"]
fn windows_match_the_cpu() {
    check(shape([4, 2, 64], Some(24)), false, Dtype::F16);
    check(shape([4, 1, 128], Some(301)), false, Dtype::Bf16);
}

#[test]
#[ignore = "needs a GPU"]
fn unusual_heads_match_the_cpu() {
    check(shape([20, 1, 80], None), true, Dtype::Bf16);
    check(shape([2, 1, 256], None), true, Dtype::Bf16);
    check(shape([9, 1, 8], None), false, Dtype::F16);
}

#[test]
#[ignore = "needs a GPU"]
fn an_overflow_left_in_a_page_does_not_reach_its_next_owner() {
    let backend = &mut cuda(Dtype::F16, CAPACITY, true);
    let attention = backend.attention(shape([1, 1, 64], None)).unwrap();
    let rope = backend.rope(64, &rope_table(64)).unwrap();
    let mut pool = backend.kv_pool(&attention, 1).unwrap();
    let [mut qkv, mut out] = [192, 64].map(|width| backend.activations(width).unwrap());
    for (tokens, value) in [(16, f32::NAN), (3, 0.5), (16, f32::INFINITY), (1, 0.5)] {
        backend.write_activations(&mut qkv, &vec![value; tokens * 192]).unwrap();
        let spans = vec![Span { input: Input::Tokens(&[0; 16][..tokens]), position: 0, pages: &[PageId(0)] }];
        backend.begin(&Batch { spans, ..Batch::default() }).unwrap();
        backend.attend(&attention, &rope, None, &mut qkv, &mut pool, &mut out).unwrap();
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
