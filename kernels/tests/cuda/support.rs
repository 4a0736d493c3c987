use flotilla_kernels::cpu::{CpuBackend, CpuOptions};
use flotilla_kernels::cuda::{CudaBackend, Tuning};
use flotilla_kernels::{
    Backend, Batch, Capacity, Dtype, Input, Linear, Norm, NormKind, PageId, Sampled, Sheets, Span, StoredBlock,
    WeightBlock, noise,
};
use half::bf16;

pub const CAPACITY: Capacity = Capacity { tokens: 1024, sequences: 160, context: 8192, vocabulary: 64 };
/// Large enough that leaving it out would show.
pub const EPSILON: f32 = 0.25;
/// For batches whose attention is not run.
pub static ANY_PAGES: [PageId; 64] = [PageId(0); 64];

pub fn cpu(capacity: Capacity) -> CpuBackend {
    CpuBackend::new(capacity, CpuOptions { threads: 2, ..CpuOptions::default() }).unwrap()
}

pub fn cuda(dtype: Dtype, capacity: Capacity, hopper_paths: bool) -> CudaBackend {
    CudaBackend::with_tuning(0, dtype, capacity, Tuning { hopper_paths, least_gate_share: 0.0, ..Tuning::default() })
        .unwrap()
}

/// Both types, on the card's own paths and on those that every card has.
pub fn each_cuda(mut test: impl FnMut(&mut CudaBackend, Dtype, &str)) {
    for dtype in [Dtype::Bf16, Dtype::F16] {
        for hopper_paths in [true, false] {
            test(&mut cuda(dtype, CAPACITY, hopper_paths), dtype, &format!("{dtype:?}, Hopper's paths {hopper_paths}"));
        }
    }
}

/// Normal values that bfloat16 holds exactly, so that both back ends start from the same numbers.
pub fn random(seed: u64, count: usize, deviation: f32) -> Vec<f32> {
    (0..count as u64).map(|index| bf16::from_f32(deviation * noise::normal(seed, index)).to_f32()).collect()
}

pub fn matrix<B: Backend>(backend: &mut B, seed: u64, rows: usize, columns: usize) -> B::Matrix {
    let values = random(seed, rows * columns, (columns as f32).sqrt().recip());
    backend.matrix(columns, &[block(&values, columns)]).unwrap()
}

pub fn block(values: &[f32], columns: usize) -> WeightBlock<'_> {
    WeightBlock::Stored(stored(values, columns))
}

pub fn stored(values: &[f32], columns: usize) -> StoredBlock<'_> {
    let (bytes, rows) = (bytemuck::cast_slice(values), values.len() / columns);
    StoredBlock { dtype: Dtype::F32, bytes, rows, row_stride: columns }
}

pub fn sheet<B: Sheets>(backend: &mut B, seed: u64, [rows, width]: [usize; 2]) -> B::Sheet {
    let mut sheet = backend.sheet(rows, width).unwrap();
    backend.load_sheet(stored(&random(seed, rows * width, 1.0), width), width, &mut sheet).unwrap();
    sheet
}

/// A batch of one prompt.
pub fn prompt(tokens: usize) -> Batch<'static> {
    static IDS: [u32; CAPACITY.tokens] = [0; CAPACITY.tokens];
    Batch { spans: vec![Span::new(Input::Tokens(&IDS[..tokens]), 0, &ANY_PAGES)], ..Batch::default() }
}

pub fn linear<B: Backend>(backend: &mut B, seed: u64, [rows, columns]: [usize; 2], biased: bool) -> Linear<B> {
    linear_of(matrix(backend, seed, rows, columns), backend, seed, rows, biased)
}

pub fn linear_of<B: Backend>(weight: B::Matrix, backend: &mut B, seed: u64, rows: usize, biased: bool) -> Linear<B> {
    let bias = biased.then(|| backend.vector(&random(seed + 100, rows, 1.0)).unwrap());
    Linear { weight, bias, scale: if biased { 0.75 } else { 1.0 }, adapters: None }
}

pub fn norm<B: Backend>(backend: &mut B, seed: u64, width: usize) -> Norm<B> {
    Norm {
        kind: NormKind::Rms,
        weight: backend.vector(&random(seed, width, 1.0)).unwrap(),
        bias: None,
        epsilon: EPSILON,
    }
}

pub fn finish<B: Backend>(backend: &mut B) -> Vec<Sampled> {
    let step = backend.finish().unwrap();
    loop {
        match backend.poll(step).unwrap() {
            Some(results) => return results,
            None => std::thread::yield_now(),
        }
    }
}

/// A result passes through up to four roundings, so each row may be off by three units of rounding in norm, and
/// one element by sixteen of its own size and the row's.
pub fn assert_close(actual: &[f32], expected: &[f32], width: usize, dtype: Dtype, case: &str) {
    assert_close_after(4, actual, expected, width, dtype, case);
}

/// Errors grow with the root of the number of roundings.
pub fn assert_close_after(roundings: u8, actual: &[f32], expected: &[f32], width: usize, dtype: Dtype, case: &str) {
    let rounding = (f32::from(roundings) / 4.0).sqrt() / if dtype == Dtype::Bf16 { 256.0 } else { 2048.0 };
    assert!(!expected.is_empty() && actual.len() == expected.len(), "{case}: lengths");
    for (row, (actual, expected)) in actual.chunks(width).zip(expected.chunks(width)).enumerate() {
        let rms = |squares: f32| (squares / width as f32).sqrt();
        let size = rms(expected.iter().map(|value| value * value).sum());
        let error = rms(actual.iter().zip(expected).map(|(a, e)| (a - e) * (a - e)).sum());
        assert!(error <= 3.0 * rounding * size, "{case}: row {row} is off by {error} in {size}");
        for (column, (a, e)) in actual.iter().zip(expected).enumerate() {
            assert!((a - e).abs() <= 16.0 * rounding * (size + e.abs()), "{case}: [{row}, {column}] is {a}, not {e}");
        }
    }
}

/// Named results, with their widths.
pub type Results = Vec<(String, usize, Vec<f32>)>;

pub fn assert_all_close(actual: &Results, expected: &Results, dtype: Dtype, case: &str) {
    assert!(!expected.is_empty() && actual.len() == expected.len(), "{case}: results");
    for ((name, width, actual), (_, _, expected)) in actual.iter().zip(expected) {
        assert_close(actual, expected, *width, dtype, &format!("{name}, {case}"));
    }
}
