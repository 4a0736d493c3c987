//! The gated delta net, one token after another, so that a result does not depend on how a prompt is cut.
//!
//! A state holds each value head's `[key, value]` matrix, and then the channels of the tokens that the convolution
//! still sees, the oldest first. Draft tokens are kept beside it, and run again once the next span shows how many were
//! accepted. The multipliers bound it while a head's matrix stays in the cache.

use std::ops::Range;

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

fn settled_values(shape: &DeltaShape) -> usize {
    shape.key_size * shape.output_width() + (shape.taps - 1) * shape.channels()
}

/// The settled state, the position of the first draft and how many there are, and their projected rows.
pub fn state_values(shape: &DeltaShape, drafts: usize) -> usize {
    settled_values(shape) + 2 + drafts * shape.input_width()
}

impl StatePool {
    pub(super) fn new(shape: &DeltaShape, states: usize, drafts: usize) -> Result<Self> {
        Ok(Self { states: Rows::new(states, state_values(shape, drafts))? })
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
    pub team: &'a mut Team,
    pub instructions: InstructionSet,
    /// A span of up to one token more than this holds drafts.
    pub drafts: usize,
}

impl Recurrence<'_> {
    pub fn run(&mut self, span: &SpanRows, projected: &mut Rows, pool: &mut StatePool, out: &mut Rows) -> Result<()> {
        let (row, width) = (pool.row(span.state)?, self.shape.input_width());
        let (state, rest) = pool.states.row_mut(row).split_at_mut(settled_values(self.shape));
        let (header, drafted) = rest.split_at_mut(2);
        let header: &mut [u32] = bytemuck::cast_slice_mut(header);
        let accepted = span.position.saturating_sub(header[0] as usize).min(header[1] as usize);
        if span.position == 0 {
            state.fill(0.0);
        } else if accepted > 0 {
            let mut rows = Rows::new(accepted, width)?;
            rows.first_mut(accepted).copy_from_slice(&drafted[..accepted * width]);
            self.advance(state, 0..accepted, &mut rows, &mut Rows::new(accepted, out.width)?);
        }

        let Range { start, end } = span.rows;
        let certain = if end - start <= 1 + self.drafts { start + 1 } else { end };
        header.copy_from_slice(&[span.position as u32 + 1, (end - certain) as u32]);
        drafted[..(end - certain) * width].copy_from_slice(projected.range(&(certain..end)));
        self.advance(state, start..certain, projected, out);
        if certain < end {
            self.advance(&mut state.to_vec(), certain..end, projected, out);
        }
        Ok(())
    }

    fn advance(&mut self, state: &mut [f32], rows: Range<usize>, projected: &mut Rows, out: &mut Rows) {
        let Self { shape, weights, instructions, .. } = *self;
        let (matrices, earlier) = state.split_at_mut(shape.key_size * shape.output_width());
        for row in rows.clone() {
            let channels = &mut projected.row_mut(row)[..shape.channels()];
            instructions.run(Convolution { shape, weights: &weights.convolution, earlier, channels });
        }
        let (projected, out) = (&*projected, &SharedRows::new(out));
        let work = 3 * rows.len() * matrices.len();
        self.team.for_each(
            work,
            matrices.chunks_mut(shape.key_size * shape.value_size).enumerate(),
            |(head, matrix)| {
                instructions.run(Head { shape, weights, rows: rows.clone(), head, matrix, projected, out });
            },
        );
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
    rows: Range<usize>,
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
        let Self { shape, weights, rows, head, matrix, projected, out } = self;
        let DeltaShape { key_heads, value_heads, key_size, value_size, .. } = *shape;
        let (keys, columns) = (key_heads * key_size, head * value_size..(head + 1) * value_size);
        let first_key = head / (value_heads / key_heads) * key_size;
        let (rate, step_bias) = (weights.decay[head], weights.decay[value_heads + head]);
        let mut change = vec![0.0; value_size];
        for row in rows {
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
