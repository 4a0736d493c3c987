//! `scale * x Wᵀ + bias`, widening weights in registers. A few rows are bound by memory, and many by the multipliers.

use std::cell::Cell;
use std::ops::Range;

use super::CpuBackend;
use super::buffer::{Rows, SharedRows};
use super::matrix::{BAND_ROWS, Matrix, Panels};
use super::panel::{Panel, TILE_ROWS, accumulate};
use super::simd::{Element, InstructionSet, Kernel, LANES, Simd};
use super::team::Team;
use crate::Linear;

/// Input rows that pass over a band while it is in the cache.
const TASK_ROWS: usize = 16 * TILE_ROWS;
/// More tasks than threads even out a late start.
const TASKS_A_THREAD: usize = 8;
const BAND_PANELS: usize = BAND_ROWS / LANES;

thread_local! {
    static WIDENED_BAND: Cell<Vec<[f32; LANES]>> = const { Cell::new(Vec::new()) };
}

pub struct Product<'a> {
    /// Dense rows of the matrix's width.
    pub input: &'a [f32],
    pub matrix: &'a Matrix,
    pub bias: Option<&'a [f32]>,
    pub scale: f32,
}

impl<'a> Product<'a> {
    pub fn plain(input: &'a [f32], matrix: &'a Matrix) -> Self {
        Self { input, matrix, bias: None, scale: 1.0 }
    }

    pub fn linear(input: &'a Rows, rows: usize, linear: &'a Linear<CpuBackend>) -> Self {
        assert_eq!(input.width, linear.weight.columns, "a product's input must be as wide as its matrix");
        Self { input: input.first(rows), matrix: &linear.weight, bias: linear.bias.as_deref(), scale: linear.scale }
    }

    /// Fills the leading rows and columns of `out`.
    pub fn write(&self, team: &mut Team, instructions: InstructionSet, out: &mut Rows) {
        write_stacked(std::slice::from_ref(self), team, instructions, out);
    }
}

/// Writes each product's rows below those of the one before. The threads share all of them at once.
pub fn write_stacked(products: &[Product<'_>], team: &mut Team, instructions: InstructionSet, out: &mut Rows) {
    let bands = |product: &Product<'_>| product.matrix.rows.div_ceil(BAND_ROWS);
    let task_bands = products.iter().map(bands).sum::<usize>().div_ceil(team.threads() * TASKS_A_THREAD);
    let out = &SharedRows::new(out);
    let mut end = 0;
    let tasks = products.iter().flat_map(|product| {
        let (rows, first_out_row) = (product.input.len() / product.matrix.columns, end);
        end += rows;
        pieces(0..rows, TASK_ROWS).flat_map(move |rows| {
            let task = move |bands| Task { product, rows: rows.clone(), bands, out, first_out_row };
            pieces(0..bands(product), task_bands).map(task)
        })
    });
    let work = products.iter().map(|product| product.input.len() * product.matrix.rows).sum();
    team.for_each(work, tasks, |task| instructions.run(task));
}

pub fn pieces(whole: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    whole.clone().step_by(size).map(move |start| start..whole.end.min(start + size))
}

struct Task<'a> {
    product: &'a Product<'a>,
    rows: Range<usize>,
    bands: Range<usize>,
    out: &'a SharedRows<'a>,
    first_out_row: usize,
}

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        match &self.product.matrix.panels {
            Panels::Bf16(panels) => self.multiply(simd, panels),
            Panels::F16(panels) => self.multiply(simd, panels),
            Panels::F32(panels) => self.multiply(simd, panels),
            Panels::Packed(packed) => {
                let mut panels = WIDENED_BAND.take();
                panels.resize(BAND_PANELS * self.product.matrix.columns, [0.0; LANES]);
                for band in self.bands.clone() {
                    packed.widen(band * BAND_PANELS, &mut panels);
                    self.multiply_band(simd, &panels, band);
                }
                WIDENED_BAND.set(panels);
            }
        }
    }
}

impl Task<'_> {
    #[inline(always)]
    fn multiply<S: Simd, W: Element>(&self, simd: S, panels: &Panel<W>) {
        for band in self.bands.clone() {
            self.multiply_band(simd, &panels[band * BAND_PANELS * self.product.matrix.columns..], band);
        }
    }

    /// `panels` starts at the band.
    #[inline(always)]
    fn multiply_band<S: Simd, W: Element>(&self, simd: S, panels: &Panel<W>, band: usize) {
        for rows in pieces(self.rows.clone(), TILE_ROWS) {
            match rows.len() {
                1 => self.tile::<S, W, 1, 2>(simd, panels, band, rows.start),
                2 => self.tile::<S, W, 2, 2>(simd, panels, band, rows.start),
                3 => self.tile::<S, W, 3, 1>(simd, panels, band, rows.start),
                4 => self.tile::<S, W, 4, 1>(simd, panels, band, rows.start),
                5 => self.tile::<S, W, 5, 1>(simd, panels, band, rows.start),
                _ => self.tile::<S, W, TILE_ROWS, 1>(simd, panels, band, rows.start),
            }
        }
    }

    #[inline(always)]
    fn tile<S: Simd, W: Element, const ROWS: usize, const PANELS: usize>(
        &self,
        simd: S,
        panels: &Panel<W>,
        band: usize,
        first_row: usize,
    ) {
        let columns = self.product.matrix.columns;
        let inputs = std::array::from_fn(|row| &self.product.input[(first_row + row) * columns..]);
        let next_band = (BAND_ROWS * columns * size_of::<W>()) as isize;
        for first_panel in (0..BAND_PANELS).step_by(PANELS) {
            let panels = std::array::from_fn(|panel| &panels[(first_panel + panel) * columns..][..columns]);
            let mut sums = [[simd.splat(0.0); PANELS]; ROWS];
            accumulate(simd, &mut sums, inputs, panels, Some(next_band));
            for (row, sums) in sums.into_iter().enumerate() {
                for (panel, sums) in sums.into_iter().enumerate() {
                    self.store(first_row + row, band * BAND_ROWS + (first_panel + panel) * LANES, simd.store(sums));
                }
            }
        }
    }

    #[allow(unsafe_code)]
    #[inline(always)]
    fn store(&self, row: usize, first_column: usize, sums: [f32; LANES]) {
        let width = self.product.matrix.rows;
        let columns = first_column.min(width)..(first_column + LANES).min(width);
        // SAFETY: no two tasks have both a row and a band in common.
        let cells = unsafe { self.out.cells(self.first_out_row + row, columns.clone()) };
        let sums = sums.map(|sum| sum * self.product.scale);
        match <&mut [f32; LANES]>::try_from(&mut *cells) {
            Ok(whole) => *whole = sums,
            Err(_) => cells.copy_from_slice(&sums[..columns.len()]),
        }
        if let Some(bias) = self.product.bias {
            cells.iter_mut().zip(&bias[columns]).for_each(|(cell, bias)| *cell += bias);
        }
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;
    use crate::cpu::tests::{assert_close, random};
    use crate::{Dtype, StoredBlock, WeightBlock};

    fn encode(dtype: Dtype, values: &[f32]) -> Vec<u8> {
        let encode = |value: &f32| match dtype {
            Dtype::Bf16 => bf16::from_f32(*value).to_le_bytes().to_vec(),
            Dtype::F16 => f16::from_f32(*value).to_le_bytes().to_vec(),
            Dtype::F32 => value.to_le_bytes().to_vec(),
        };
        values.iter().flat_map(encode).collect()
    }

    #[test]
    fn equals_the_definition_for_every_type_size_and_instruction_set() {
        use Dtype::{Bf16, F16, F32};
        let mut team = Team::new(2).unwrap();
        let (block_rows, columns, row_stride) = (37, 45, 50);
        let bias = random(1, 2 * block_rows);
        for dtypes in [[Bf16, Bf16], [F16, F16], [F32, F32], [Bf16, F16]] {
            let bytes = [0, 1].map(|block| encode(dtypes[block], &random(2 + block as u64, block_rows * row_stride)));
            let stored =
                [0, 1].map(|i| StoredBlock { dtype: dtypes[i], bytes: &bytes[i], rows: block_rows, row_stride });
            let matrix = Matrix::new(&mut team, None, columns, &stored.map(WeightBlock::Stored)).unwrap();
            let weights: Vec<Vec<f32>> = (stored.iter())
                .flat_map(|block| (0..block_rows).map(|row| block.dtype.widen(block.row(row, columns)).collect()))
                .collect();
            for instructions in [InstructionSet::Portable, InstructionSet::detect()] {
                for rows in [0, 1, 2, 3, 4, 5, 6, 7, 203] {
                    let input = random(4, rows * columns);
                    let mut out = Rows::new(rows, matrix.rows + 3).unwrap();
                    Product { input: &input, matrix: &matrix, bias: Some(&bias), scale: 0.5 }.write(
                        &mut team,
                        instructions,
                        &mut out,
                    );
                    for (row, input) in input.chunks(columns).enumerate() {
                        let dot = |weights: &Vec<f32>| weights.iter().zip(input).map(|(w, x)| w * x).sum::<f32>();
                        let expected = weights.iter().zip(&bias).map(|(weights, bias)| 0.5 * dot(weights) + bias);
                        assert_close(out.row(row), &expected.chain([0.0; 3]).collect::<Vec<_>>(), 1e-4);
                    }
                }
            }
        }
    }

    #[test]
    fn a_row_does_not_depend_on_its_neighbours() {
        let mut team = Team::new(2).unwrap();
        let block = WeightBlock::Random { rows: 70, seed: 1, std: 1.0, first_index: 0, row_stride: 300 };
        let matrix = Matrix::new(&mut team, Some(Dtype::Bf16), 300, &[block]).unwrap();
        let input = random(2, 20 * 300);
        let [alone, crowded] = [1, 20].map(|rows| {
            let mut out = Rows::new(rows, 70).unwrap();
            let product = Product::plain(&input[..rows * 300], &matrix);
            product.write(&mut team, InstructionSet::detect(), &mut out);
            out.row(0).to_vec()
        });
        assert_eq!(alone, crowded);
    }
}
