//! Random weights in each packed form.

use flotilla_kernels::{Backend, Codes, Groups, PackedBlock, Quantisation, WeightBlock, noise};

use crate::support::{block, random};

#[derive(Clone, Copy, Debug)]
pub enum Scheme {
    Plain,
    Rounded(Quantisation),
    /// With offsets or without.
    Coded(Codes, Groups<'static>, bool),
    /// Groups of this many columns on average, in no order.
    Scattered(Codes, usize),
}

pub const fn even(columns: usize) -> Groups<'static> {
    Groups::Even { columns, skipped: 0 }
}

/// Weights that keep the size of their input.
pub struct Weights {
    scheme: Scheme,
    rows: usize,
    columns: usize,
    values: Vec<f32>,
    codes: Vec<u8>,
    listed: Vec<u32>,
    offsets: Vec<f32>,
}

fn draw(seed: u64, index: usize) -> usize {
    (noise::key(seed, 0, index as u32) >> 32) as usize
}

impl Weights {
    /// Matrices with equal `order` scatter their groups alike.
    pub fn new(scheme: Scheme, seed: u64, order: u64, rows: usize, columns: usize) -> Self {
        let deviation = (columns as f32).sqrt().recip();
        let (codes, listed, offsets) = Default::default();
        let mut weights = Self { scheme, rows, columns, values: Vec::new(), codes, listed, offsets };
        let (codes, groups) = match scheme {
            Scheme::Plain | Scheme::Rounded(_) => {
                // Large matrices repeat, with a period that no row's length shares.
                let values = random(seed, (rows * columns).min(1_000_003), deviation);
                return Self { values: values.into_iter().cycle().take(rows * columns).collect(), ..weights };
            }
            Scheme::Coded(codes, groups, _) => (codes, groups.of(columns - 1) + 1),
            Scheme::Scattered(codes, size) => {
                weights.listed =
                    (0..columns).map(|column| (draw(order, column) % columns.div_ceil(size)) as u32).collect();
                (codes, columns.div_ceil(size))
            }
        };
        let finite = |code: u8| if codes.level(code).is_nan() { 0 } else { code };
        weights.codes = (0..rows * (columns + 3)).map(|index| finite(draw(seed, index) as u8)).collect();
        let level = ((0..=255).map(|code| codes.level(finite(code)).powi(2)).sum::<f32>() / 256.0).sqrt();
        // Scales have either sign, and some groups have none. Rows stay about equally large, as `assert_close` assumes.
        let scale = |index| {
            let size = 0.7 + (draw(!seed, index as usize) % 1000) as f32 / 2500.0;
            if groups > 1 && index % 23 == 5 { 0.0 } else { size.copysign(noise::normal(seed, index)) }
        };
        weights.values = (0..(rows * groups) as u64).map(|index| scale(index) * deviation / level).collect();
        weights.offsets = random(!seed, rows * groups, 0.25 * deviation);
        weights
    }

    /// As they are before any rounding.
    pub fn source(&self) -> WeightBlock<'_> {
        let (codes, groups, offsets) = match self.scheme {
            Scheme::Plain | Scheme::Rounded(_) => return block(&self.values, self.columns),
            Scheme::Coded(codes, groups, offsets) => (codes, groups, offsets),
            Scheme::Scattered(codes, _) => (codes, Groups::Listed(&self.listed), true),
        };
        let (bytes, rows, row_stride, offsets) =
            (&self.codes, self.rows, self.columns + 3, offsets.then_some(&self.offsets[..]));
        WeightBlock::Packed(PackedBlock { codes, bytes, rows, row_stride, groups, scales: &self.values, offsets })
    }
}

pub fn with_blocks<T>(all: &[Weights], act: impl FnOnce(&[WeightBlock<'_>]) -> T) -> T {
    let sources: Vec<_> = all.iter().map(Weights::source).collect();
    let mut blocks = sources.clone();
    for ((block, source), weights) in blocks.iter_mut().zip(&sources).zip(all) {
        if let Scheme::Rounded(to) = weights.scheme {
            *block = source.quantised(to);
        }
    }
    act(&blocks)
}

/// Blocks in these schemes, of which all but the last have 20 rows.
pub fn stacked<B: Backend>(backend: &mut B, schemes: &[Scheme], seed: u64, [rows, columns]: [usize; 2]) -> B::Matrix {
    let height = |index| if index + 1 < schemes.len() { 20 } else { rows - 20 * index };
    let weights = |(index, &scheme)| Weights::new(scheme, seed + 1000 * index as u64, seed, height(index), columns);
    let all: Vec<_> = schemes.iter().enumerate().map(weights).collect();
    with_blocks(&all, |blocks| backend.matrix(columns, blocks).unwrap())
}
