//! The activations of sheets.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::elementwise::{GELU_SLOPE, exp, sigmoid, silu};
use super::simd::{Kernel, Simd};
use crate::Activation;

pub struct Activate<'a> {
    pub activation: Activation,
    pub values: &'a mut [f32],
}

impl Kernel for Activate<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        match self.activation {
            Activation::Gelu => apply(self.values, gelu),
            Activation::GeluTanh => apply(self.values, gelu_tanh),
            Activation::QuickGelu => apply(self.values, quick_gelu),
            Activation::Silu => apply(self.values, silu),
        }
    }
}

#[inline(always)]
fn apply(values: &mut [f32], function: impl Fn(f32) -> f32) {
    for value in values {
        *value = function(*value);
    }
}

/// The normal distribution's tail is Abramowitz and Stegun's formula 7.1.26, which is within 1e-7 of it.
#[inline(always)]
fn gelu(x: f32) -> f32 {
    let t = (1.0 + 0.327_591_1 * FRAC_1_SQRT_2 * x.abs()).recip();
    let mut series = 0.0;
    for coefficient in [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = (series + coefficient) * t;
    }
    let tail = 0.5 * series * exp(-0.5 * x * x);
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

/// `(1 + tanh(y)) / 2` is `sigmoid(2 y)`.
#[inline(always)]
fn gelu_tanh(x: f32) -> f32 {
    x * sigmoid(2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044_715 * x * x * x))
}

#[inline(always)]
fn quick_gelu(x: f32) -> f32 {
    x * sigmoid(GELU_SLOPE * x)
}
