//! Operations on one row, written so that the compiler vectorises them.

use super::simd::{Kernel, LANES, Simd};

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
    reduce(scores, 0.0, |weight| weight, |sum, weight| sum + weight)
}

pub fn rms_normalise(values: &mut [f32], weight: &[f32], epsilon: f32) {
    let squares = reduce(values, 0.0, |value| value * value, |sum, square| sum + square);
    let scale = (squares / values.len() as f32 + epsilon).sqrt().recip();
    values.iter_mut().zip(weight).for_each(|(value, weight)| *value = *value * scale * weight);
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

/// `silu(gate) * up`.
pub struct Gate<'a> {
    pub gate_and_up: &'a [f32],
    pub out: &'a mut [f32],
}

impl Kernel for Gate<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let (gate, up) = self.gate_and_up.split_at(self.out.len());
        for ((out, gate), up) in self.out.iter_mut().zip(gate).zip(up) {
            *out = gate / (1.0 + exp(-gate)) * up;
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
