//! The back end's operations against their definitions.

use super::{CpuBackend, CpuOptions};
use crate::{
    AttentionShape, Backend, Batch, Capacity, Input, Inspect, Linear, Norm, PageId, Residual, Span, WeightBlock, noise,
};

const CONTEXT: usize = 96;

pub fn random(seed: u64, length: usize) -> Vec<f32> {
    (0..length as u64).map(|index| noise::normal(seed, index)).collect()
}

#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!((actual - expected).abs() <= tolerance, "element {index} is {actual}, not {expected}");
    }
}

fn backend() -> CpuBackend {
    let capacity = Capacity { tokens: CONTEXT, sequences: 2, context: CONTEXT, vocabulary: 0 };
    CpuBackend::new(capacity, CpuOptions { threads: 2, ..CpuOptions::default() }).unwrap()
}

fn begin(cpu: &mut CpuBackend, tokens: &[u32], position: usize) {
    let pages = [5, 0, 3, 1, 4, 2].map(PageId);
    let spans = vec![Span { input: Input::Tokens(tokens), position, pages: &pages }];
    cpu.begin(&Batch { spans, ..Batch::default() }).unwrap();
}

fn dot(one: &[f32], other: &[f32]) -> f32 {
    one.iter().zip(other).map(|(x, y)| x * y).sum()
}

fn normalised(values: &[f32], norm: &Norm<CpuBackend>) -> Vec<f32> {
    let size = (dot(values, values) / values.len() as f32 + norm.epsilon).sqrt();
    values.iter().zip(&norm.weight).map(|(value, weight)| value / size * weight).collect()
}

fn attention_by_definition(shape: AttentionShape, qkv: &[f32], turns: &[f32], norms: &[Norm<CpuBackend>]) -> Vec<f32> {
    let AttentionShape { query_heads, kv_heads, head_size, scale, window } = shape;
    let head =
        |token: usize, head: usize| &qkv[(token * (query_heads + 2 * kv_heads) + head) * head_size..][..head_size];
    let turned = |token: usize, index: usize, norm| -> Vec<f32> {
        let (values, half) = (normalised(head(token, index), norm), head_size / 2);
        let element = |i: usize| {
            let pair = &turns[token * head_size + i % half * 2..];
            values[i] * pair[0] + if i < half { -values[i + half] } else { values[i - half] } * pair[1]
        };
        (0..head_size).map(element).collect()
    };
    let mut out = Vec::new();
    for (token, index) in (0..CONTEXT).flat_map(|token| (0..query_heads).map(move |index| (token, index))) {
        let (query, key_head) = (turned(token, index, &norms[0]), query_heads + index * kv_heads / query_heads);
        let seen = (token + 1).saturating_sub(window.unwrap_or(CONTEXT))..=token;
        let weights: Vec<f32> =
            seen.clone().map(|other| (scale * dot(&query, &turned(other, key_head, &norms[1]))).exp()).collect();
        out.extend((0..head_size).map(|i| {
            let values: Vec<f32> = seen.clone().map(|other| head(other, key_head + kv_heads)[i]).collect();
            dot(&weights, &values) / weights.iter().sum::<f32>()
        }));
    }
    out
}

#[test]
fn attention_in_any_chunks_equals_the_definition_and_ignores_stale_pages() {
    for (query_heads, kv_heads, head_size, window) in [(1, 1, 8, None), (14, 2, 40, None), (6, 2, 64, Some(24))] {
        let shape = AttentionShape { query_heads, kv_heads, head_size, scale: 0.1, window };
        let (width, out_width) = ((query_heads + 2 * kv_heads) * head_size, query_heads * head_size);
        let values = random(1, CONTEXT * width);
        let turns: Vec<f32> = random(2, CONTEXT * head_size / 2).iter().flat_map(|a| [a.cos(), a.sin()]).collect();
        let norms = [3, 4].map(|seed| Norm { weight: random(seed, head_size), epsilon: 1e-5 });

        let mut cpu = backend();
        let (mut qkv, mut out) = (cpu.activations(width).unwrap(), cpu.activations(out_width).unwrap());
        let mut pool = cpu.kv_pool(&shape, 6).unwrap();
        let mut run = |position: usize, rows: &[f32]| {
            begin(&mut cpu, &vec![0; rows.len() / width], position);
            cpu.write_activations(&mut qkv, rows).unwrap();
            cpu.attend(&shape, &turns, Some((&norms[0], &norms[1])), &mut qkv, &mut pool, &mut out).unwrap();
            cpu.read_activations(&out, rows.len() / width).unwrap()
        };
        run(0, &vec![f32::NAN; values.len()]);
        let cuts = [0, 1, 3, 16, 17, 22, 91, 95, CONTEXT];
        let actual: Vec<f32> =
            cuts.windows(2).flat_map(|cut| run(cut[0], &values[cut[0] * width..cut[1] * width])).collect();
        assert_close(&actual, &attention_by_definition(shape, &values, &turns, &norms), 1e-4);
    }
}

#[test]
fn an_embedding_and_a_feed_forward_block_equal_the_definition() {
    let (hidden_size, inner) = (21, 35);
    let mut cpu = backend();
    let mut linear = |seed, rows, columns| {
        let block = WeightBlock::Random { rows, seed, std: 1.0, first_index: 0, row_stride: columns };
        Linear::<CpuBackend> { weight: cpu.matrix(columns, &[block]).unwrap(), bias: Some(random(seed + 10, rows)) }
    };
    let (table, gate_up, down) =
        (linear(1, 20, hidden_size), linear(2, 2 * inner, hidden_size), linear(3, hidden_size, inner));
    let apply = |seed, rows, input: &[f32]| -> Vec<f32> {
        let weights = random(seed, rows * input.len());
        weights.chunks(input.len()).zip(random(seed + 10, rows)).map(|(row, bias)| dot(row, input) + bias).collect()
    };
    let norm = Norm { weight: random(4, hidden_size), epsilon: 1e-5 };
    let [mut hidden, mut normed, mut both, mut gated] =
        [hidden_size, hidden_size, 2 * inner, inner].map(|width| cpu.activations(width).unwrap());

    begin(&mut cpu, &[117, 99, 120], 0);
    cpu.embed(&table.weight, 100, &mut hidden).unwrap();
    cpu.normalise(&hidden, &norm, &mut normed).unwrap();
    cpu.project_gated(&normed, &gate_up, &mut both, &mut gated).unwrap();
    let residual = Residual { hidden: &mut hidden, group: None, next: Some((&norm, &mut normed)) };
    cpu.project_residual(&gated, &down, residual).unwrap();

    let entry = random(1, 18 * hidden_size).split_off(17 * hidden_size);
    for (row, start) in [entry, vec![0.0; hidden_size], vec![0.0; hidden_size]].iter().enumerate() {
        let both = apply(2, 2 * inner, &normalised(start, &norm));
        let gated: Vec<f32> = (0..inner).map(|i| both[i] / (1.0 + (-both[i]).exp()) * both[inner + i]).collect();
        let expected: Vec<f32> = apply(3, hidden_size, &gated).iter().zip(start).map(|(x, y)| x + y).collect();
        assert_close(hidden.row(row), &expected, 1e-3);
        assert_close(normed.row(row), &normalised(&expected, &norm), 1e-4);
    }
}

#[test]
fn a_pool_that_cannot_be_reserved_is_an_error() {
    let shape = AttentionShape { query_heads: 8, kv_heads: 8, head_size: 128, scale: 1.0, window: None };
    assert!(matches!(backend().kv_pool(&shape, usize::MAX / 4), Err(crate::Error::OutOfMemory(_))));
}
