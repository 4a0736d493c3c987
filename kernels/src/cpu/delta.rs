//! The gated delta net, one token after another, so that a result does not depend on how a prompt is cut.
//!
//! A state holds each value head's `[key, value]` matrix, and then the channels of the tokens that the convolution
//! still sees, the oldest first. The multipliers bound it while a head's matrix stays in the cache.

use super::CpuBackend;
use super::buffer::{Rows, SharedRows};
use super::elementwise::{exp, sigmoid, silu, sum_of_squares};
use super::norm::normalise;
use super::simd::{InstructionSet, Kernel, Simd};
use super::step::SpanRows;
use super::team::Team;
use crate::{DeltaShape, DeltaWeights, Error, Result, StateId};

/// Keeps a query or a key of zeros from being divided by zero.
const LENGTH_EPSILON: f32 = 1e-6;

pub struct StatePool {
    states: Rows,
}

pub fn check(shape: &DeltaShape) -> Result<()> {
    let DeltaShape { key_heads, value_heads, key_size, value_size, taps } = *shape;
    if [value_heads, key_size, value_size, taps].contains(&0) || !value_heads.is_multiple_of(key_heads) {
        return Err(Error::Unsupported(format!("cannot recur with {shape:?}")));
    }
    Ok(())
}

pub fn state_values(shape: &DeltaShape) -> usize {
    shape.key_size * shape.output_width() + (shape.taps - 1) * shape.channels()
}

impl StatePool {
    pub(super) fn new(shape: &DeltaShape, states: usize) -> Result<Self> {
        Ok(Self { states: Rows::new(states, state_values(shape))? })
    }

    pub(super) fn copy(&mut self, from: StateId, to: StateId) -> Result<()> {
        let (from, to, width) = (self.row(from)?, self.row(to)?, self.states.width);
        self.states.values.copy_within(from * width..(from + 1) * width, to * width);
        Ok(())
    }

    fn row(&self, StateId(state): StateId) -> Result<usize> {
        match self.states.rows() {
            states if (state as usize) < states => Ok(state as usize),
            states => Err(Error::Unsupported(format!("state {state} is outside a pool of {states}"))),
        }
    }
}

pub struct Recurrence<'a> {
    pub shape: &'a DeltaShape,
    pub weights: &'a DeltaWeights<CpuBackend>,
    pub projected: &'a mut Rows,
    pub pool: &'a mut StatePool,
    pub out: &'a mut Rows,
}

impl Recurrence<'_> {
    pub fn run(&mut self, team: &mut Team, instructions: InstructionSet, span: &SpanRows) -> Result<()> {
        let (shape, weights, row) = (self.shape, self.weights, self.pool.row(span.state)?);
        let state = self.pool.states.row_mut(row);
        if span.position == 0 {
            state.fill(0.0);
        }
        let (matrices, earlier) = state.split_at_mut(shape.key_size * shape.output_width());
        for row in span.rows.clone() {
            let channels = &mut self.projected.row_mut(row)[..shape.channels()];
            instructions.run(Convolution { shape, weights: &weights.convolution, earlier, channels });
        }
        let (projected, out) = (&*self.projected, &SharedRows::new(self.out));
        let work = 3 * span.rows.len() * matrices.len();
        team.for_each(work, matrices.chunks_mut(shape.key_size * shape.value_size).enumerate(), |(head, matrix)| {
            instructions.run(Head { shape, weights, span, head, matrix, projected, out });
        });
        Ok(())
    }
}

/// Replaces one token's channels by its queries, keys and values.
struct Convolution<'a> {
    shape: &'a DeltaShape,
    weights: &'a [f32],
    earlier: &'a mut [f32],
    channels: &'a mut [f32],
}

impl Kernel for Convolution<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let Self { shape, weights, earlier, channels } = self;
        let (width, mut sums) = (channels.len(), vec![0.0; channels.len()]);
        for (token, weights) in earlier.chunks(width).chain([&*channels]).zip(weights.chunks(width)) {
            for ((sum, value), weight) in sums.iter_mut().zip(token).zip(weights) {
                *sum += value * weight;
            }
        }
        if let Some(newest) = earlier.len().checked_sub(width) {
            earlier.copy_within(width.., 0);
            earlier[newest..].copy_from_slice(channels);
        }
        for (channel, sum) in channels.iter_mut().zip(sums) {
            *channel = silu(sum);
        }
        for (index, head) in channels.chunks_mut(shape.key_size).take(2 * shape.key_heads).enumerate() {
            let query_factor = if index < shape.key_heads { shape.key_size as f32 } else { 1.0 };
            let scale = ((sum_of_squares(head) + LENGTH_EPSILON) * query_factor).sqrt().recip();
            head.iter_mut().for_each(|element| *element *= scale);
        }
    }
}

/// One value head, over one span.
struct Head<'a> {
    shape: &'a DeltaShape,
    weights: &'a DeltaWeights<CpuBackend>,
    span: &'a SpanRows,
    head: usize,
    matrix: &'a mut [f32],
    projected: &'a Rows,
    out: &'a SharedRows<'a>,
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

impl Kernel for Head<'_> {
    #[allow(unsafe_code)]
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let Self { shape, weights, span, head, matrix, projected, out } = self;
        let DeltaShape { key_heads, value_heads, key_size, value_size, .. } = *shape;
        let (keys, columns) = (key_heads * key_size, head * value_size..(head + 1) * value_size);
        let first_key = head / (value_heads / key_heads) * key_size;
        let (rate, step_bias) = (weights.decay[head], weights.decay[value_heads + head]);
        let mut change = vec![0.0; value_size];
        for row in span.rows.clone() {
            let (channels, rest) = projected.row(row).split_at(shape.channels());
            let (gates, scalars) = rest.split_at(shape.output_width());
            let (query, key) = (&channels[first_key..][..key_size], &channels[keys + first_key..][..key_size]);
            let strength = sigmoid(scalars[head]);
            let decay = exp(-rate * softplus(scalars[value_heads + head] + step_bias));

            change.fill(0.0);
            for (stored, key) in matrix.chunks_exact(value_size).zip(key) {
                for (recalled, stored) in change.iter_mut().zip(stored) {
                    *recalled += key * stored;
                }
            }
            for (change, value) in change.iter_mut().zip(&channels[2 * keys..][columns.clone()]) {
                *change = strength * (value - decay * *change);
            }

            // SAFETY: each head's columns belong to one task.
            let result = unsafe { out.cells(row, columns.clone()) };
            result.fill(0.0);
            for ((stored, key), query) in matrix.chunks_exact_mut(value_size).zip(key).zip(query) {
                for ((stored, change), result) in stored.iter_mut().zip(&change).zip(&mut *result) {
                    *stored = decay * *stored + key * change;
                    *result += query * *stored;
                }
            }
            normalise(result, &weights.norm);
            for (result, &gate) in result.iter_mut().zip(&gates[columns.clone()]) {
                *result *= silu(gate);
            }
        }
    }
}
