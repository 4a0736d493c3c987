//! Operations on one row, written so that the compiler vectorises them.

use super::buffer::Rows;
use super::simd::{InstructionSet, Kernel, LANES, Simd};
use super::team::Team;
use crate::{Error, Gate, Result, StoredBlock, Update};

/// What one element of an activation or a sample costs, in multiply-adds of a product.
pub const ELEMENT_WORK: usize = 16;
/// With this slope a sigmoid is close to the normal distribution.
pub const GELU_SLOPE: f32 = 1.702;

/// `e^x` within two units in the last place; 0 below -87, where it stops being a normal float.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer in a float's lowest bits.
    const ROUNDER: f32 = 12_582_912.0;
    // ln 2 in two parts, the first short enough that its multiples are exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;

    let bounded = x.clamp(-87.0, 88.0);
    let rounded = bounded * std::f32::consts::LOG2_E + ROUNDER;
    let power = rounded - ROUNDER;
    let rest = bounded - power * LN_2_HIGH - power * LN_2_LOW;
    let mut series = 1.0 / 5040.0;
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series * rest + coefficient;
    }
    let value = series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { value }
}

/// Folds `map` of every value with `combine`, in independent lanes.
#[inline(always)]
fn reduce(values: &[f32], identity: f32, map: impl Fn(f32) -> f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (vectors, rest) = values.as_chunks::<LANES>();
    let mut lanes = [identity; LANES];
    for vector in vectors {
        for (lane, &value) in lanes.iter_mut().zip(vector) {
            *lane = combine(*lane, map(value));
        }
    }
    lanes.into_iter().chain(rest.iter().map(|&value| map(value))).fold(identity, combine)
}

/// Passes over NaNs.
#[inline(always)]
pub fn maximum(values: &[f32]) -> f32 {
    reduce(values, f32::NEG_INFINITY, |value| value, |best, value| if value > best { value } else { best })
}

/// Replaces scores by weights relative to the best, and returns their sum.
#[inline(always)]
pub fn exponentiate(scores: &mut [f32], scale: f32) -> f32 {
    let best = maximum(scores);
    for score in scores.iter_mut() {
        *score = exp((*score - best) * scale);
    }
    sum(scores)
}

#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    reduce(values, 0.0, |value| value, |sum, value| sum + value)
}

pub fn sum_of_squares(values: &[f32]) -> f32 {
    reduce(values, 0.0, |value| value * value, |sum, square| sum + square)
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    (1.0 + exp(-x)).recip()
}

#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x / (1.0 + exp(-x))
}

/// `turns` holds a (cos, sin) pair for each element of the head's first half.
pub fn rotate(head: &mut [f32], turns: &[f32]) {
    let (first, second) = head.split_at_mut(head.len() / 2);
    for ((x, y), [cos, sin]) in first.iter_mut().zip(second).zip(turns.as_chunks().0) {
        (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
    }
}

pub fn add(sums: &mut [f32], values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
}

/// Lays a block's rows of `width` values over the first rows of `out`.
pub fn widen_rows(block: StoredBlock<'_>, width: usize, update: Update, out: &mut [f32]) -> Result<()> {
    let StoredBlock { dtype, bytes, rows, row_stride } = block;
    let needed = rows.checked_sub(1).map_or(0, |last| (last * row_stride + width) * dtype.bytes());
    if bytes.len() < needed || out.len() < rows * width {
        let (bytes, room) = (bytes.len(), out.len() / width);
        return Err(Error::Unsupported(format!(
            "cannot lay {rows} rows of {width} from {bytes} bytes over {room} rows"
        )));
    }
    for (row, cells) in out.chunks_mut(width).take(rows).enumerate() {
        for (cell, value) in cells.iter_mut().zip(dtype.widen(block.row(row, width))) {
            *cell = if update == Update::Add { *cell + value } else { value };
        }
    }
    Ok(())
}

/// A NaN stays one.
#[inline(always)]
pub fn clamp(value: f32, least: f32, most: f32) -> f32 {
    let raised = if value < least { least } else { value };
    if raised > most { most } else { raised }
}

/// A row of `gate_and_up` is twice as wide as one of `out`.
pub fn gate_rows(
    team: &mut Team,
    instructions: InstructionSet,
    gate: Gate,
    rows: usize,
    gate_and_up: &Rows,
    out: &mut Rows,
) {
    let width = out.width;
    let tasks = gate_and_up.first(rows).chunks(gate_and_up.width).zip(out.first_mut(rows).chunks_mut(width));
    team.for_each(rows * width * ELEMENT_WORK, tasks, |(gate_and_up, out)| {
        instructions.run(GateRow { gate, gate_and_up, out });
    });
}

struct GateRow<'a> {
    gate: Gate,
    gate_and_up: &'a [f32],
    out: &'a mut [f32],
}

impl Kernel for GateRow<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let (gates, ups) = self.gate_and_up.split_at(self.out.len());
        let cells = self.out.iter_mut().zip(gates).zip(ups);
        match self.gate {
            Gate::Silu => {
                for ((out, &gate), up) in cells {
                    *out = silu(gate) * up;
                }
            }
            Gate::ClampedGelu { limit } => {
                for ((out, &gate), &up) in cells {
                    let gate = clamp(gate, f32::NEG_INFINITY, limit);
                    *out = gate * sigmoid(GELU_SLOPE * gate) * (clamp(up, -limit, limit) + 1.0);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_over_its_range() {
        for step in -87_000..88_000 {
            let x = step as f32 / 1000.0;
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 2.0 * f64::from(f32::EPSILON), "{x}");
        }
        assert_eq!([exp(0.0), exp(-200.0), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
        assert!(exp(f32::NAN).is_nan());
    }
}
