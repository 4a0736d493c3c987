//! The gated delta net: a recurrence whose state has the same size however long the sequence.

use crate::{Backend, Norm};

/// This rank's heads. `value_heads` is a multiple of `key_heads`, and consecutive value heads share a key head.
///
/// A token's queries, keys and values pass through a causal convolution of each channel and then SiLU. A query `q` and
/// a key `k` are divided by `sqrt(sum(x²) + 1e-6)`, and `q` also by `sqrt(key_size)`. With `v`, the gates `z`, the
/// strength `b` and the step `a` of one value head, and its `key_size` by `value_size` state `S` in float32:
///
/// ```text
/// S   = S * exp(-rate * softplus(a + step_bias))
/// S   = S + k (sigmoid(b) * (v - Sᵀk))ᵀ
/// out = norm(Sᵀq) * silu(z)
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaShape {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// The tokens that the convolution sees, the current one included.
    pub taps: usize,
}

impl DeltaShape {
    /// Queries, keys and values.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_size + self.output_width()
    }

    /// A projected row holds the channels, the gates, the strengths and then the steps.
    pub fn input_width(&self) -> usize {
        self.channels() + self.output_width() + 2 * self.value_heads
    }

    pub fn output_width(&self) -> usize {
        self.value_heads * self.value_size
    }
}

/// One layer's parameters, for this rank's heads.
pub struct DeltaWeights<B: Backend> {
    /// `[tap, channel]`, the oldest token's first.
    pub convolution: B::Vector,
    /// Made by [`Backend::exact_vector`]: each value head's rate, and then each one's step bias.
    pub decay: B::Vector,
    /// An RMS norm of `value_size` values, which all heads share.
    pub norm: Norm<B>,
}
