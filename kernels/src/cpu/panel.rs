//! The inner loop of every product, attention's two included.
//!
//! A panel holds [`LANES`] rows of the right-hand matrix, transposed: one vector for each column. An output is then
//! summed in column order whatever tile it falls in, so a row's result does not depend on its neighbours in a batch.

use super::simd::{Element, LANES, Simd};

/// The most input rows whose sums fit in AVX2's sixteen registers beside a panel's vector.
pub const TILE_ROWS: usize = 6;

pub type Panel<W> = [[W; LANES]];

/// Adds `inputs[r] · panels[p]` to `sums[r][p]`, over the panels' columns. Meanwhile it prefetches what lies
/// `ahead` bytes past each vector.
#[allow(unsafe_code, clippy::needless_range_loop)]
#[inline(always)]
pub fn accumulate<S: Simd, W: Element, const ROWS: usize, const PANELS: usize>(
    simd: S,
    sums: &mut [[S::Vector; PANELS]; ROWS],
    inputs: [&[f32]; ROWS],
    panels: [&Panel<W>; PANELS],
    ahead: Option<isize>,
) {
    let columns = panels[0].len();
    assert!(panels.iter().all(|panel| panel.len() == columns) && inputs.iter().all(|input| input.len() >= columns));
    for column in 0..columns {
        for panel in 0..PANELS {
            // SAFETY: every panel has `columns` vectors.
            let stored = unsafe { panels[panel].get_unchecked(column) };
            if let Some(ahead) = ahead {
                simd.prefetch(stored.as_ptr().cast::<u8>().wrapping_offset(ahead));
            }
            let weights = W::load(simd, stored);
            for row in 0..ROWS {
                // SAFETY: every input has at least `columns` values.
                let input = simd.splat(unsafe { *inputs[row].get_unchecked(column) });
                sums[row][panel] = simd.multiply_add(input, weights, sums[row][panel]);
            }
        }
    }
}

/// A product in the other direction, along one column of several panels: the sum, over `vectors` and their lanes, of
/// each value times its place's input.
#[inline(always)]
pub fn sum_lanes<'a, S: Simd, W: Element>(
    simd: S,
    inputs: &Panel<f32>,
    vectors: impl Iterator<Item = &'a [W; LANES]>,
) -> f32 {
    let mut sums = simd.splat(0.0);
    for (input, vector) in inputs.iter().zip(vectors) {
        sums = simd.multiply_add(simd.load_f32(input), W::load(simd, vector), sums);
    }
    let mut lanes = simd.store(sums);
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] += lanes[lane + half];
        }
    }
    lanes[0]
}
