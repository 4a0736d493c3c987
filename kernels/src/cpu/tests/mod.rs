//! The back end's operations against their definitions.

mod attention;
mod delta;
mod experts;
mod media;
mod rowwise;
mod sheets;

use super::group::Group;
use super::matrix::Matrix;
use super::{CpuBackend, CpuOptions};
use crate::{Backend, Batch, Capacity, Input, Norm, NormKind, PageId, Span, WeightBlock, noise};

const CONTEXT: usize = 96;
/// Of a matrix's values.
const STD: f32 = 0.3;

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
    let spans = vec![Span::new(Input::Tokens(tokens), position, &pages)];
    cpu.begin(&Batch { spans, ..Batch::default() }).unwrap();
}

fn dot(one: &[f32], other: &[f32]) -> f32 {
    one.iter().zip(other).map(|(x, y)| x * y).sum()
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

fn block(seed: u64, rows: usize, columns: usize) -> WeightBlock<'static> {
    WeightBlock::Random { rows, seed, std: STD, first_index: 0, row_stride: columns }
}

fn matrix(cpu: &mut CpuBackend, seed: u64, rows: usize, columns: usize) -> Matrix {
    cpu.matrix(columns, &[block(seed, rows, columns)]).unwrap()
}

/// The product with the [`matrix`] of this seed.
fn times(seed: u64, rows: usize, input: &[f32]) -> Vec<f32> {
    random(seed, rows * input.len()).chunks(input.len()).map(|row| STD * dot(row, input)).collect()
}

fn norm(kind: NormKind, seed: u64, size: usize) -> Norm<CpuBackend> {
    let bias = (kind == NormKind::Centred).then(|| random(seed + 10, size));
    Norm { kind, weight: random(seed, size), bias, epsilon: 1e-5 }
}

fn normalised(values: &[f32], norm: &Norm<CpuBackend>) -> Vec<f32> {
    let mean = match norm.kind {
        NormKind::Identity => return values.to_vec(),
        NormKind::Rms => 0.0,
        NormKind::Centred => values.iter().sum::<f32>() / values.len() as f32,
    };
    let centred: Vec<f32> = values.iter().map(|value| value - mean).collect();
    let size = (dot(&centred, &centred) / values.len() as f32 + norm.epsilon).sqrt();
    let bias = |i: usize| norm.bias.as_ref().map_or(0.0, |bias| bias[i]);
    (0..values.len()).map(|i| centred[i] / size * norm.weight[i] + bias(i)).collect()
}

/// Gives each rank a thread, a back end and its end of one group.
pub fn on_ranks(ranks: usize, run: impl Fn(usize, &mut CpuBackend, &mut Group) + Sync) {
    let mut host = backend();
    let (invitation, ticket) = host.invite().unwrap();
    std::thread::scope(|scope| {
        for rank in 1..ranks {
            let (ticket, run) = (&ticket, &run);
            scope.spawn(move || {
                let mut guest = backend();
                let mut group = guest.join(ticket, rank, ranks).unwrap();
                run(rank, &mut guest, &mut group);
            });
        }
        let mut group = host.host(invitation, ranks).unwrap();
        run(0, &mut host, &mut group);
    });
}
