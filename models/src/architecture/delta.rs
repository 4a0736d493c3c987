//! The gated delta net, which keeps a state of fixed size where attention keeps keys and values.

use super::{Norm, Parameter, Projection};

/// Queries, keys and values pass through a short causal convolution. For each token, a value head's state then decays,
/// moves towards giving the value for the key, and is read with the query.
#[derive(Clone, Debug, PartialEq)]
pub struct DeltaNet {
    /// There are as many query heads.
    pub key_heads: usize,
    /// A multiple of `key_heads`. Consecutive ones share a key head.
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// The tokens that the convolution sees, the current one included.
    pub taps: usize,
    pub query: Projection,
    pub key: Projection,
    pub value: Projection,
    /// Its SiLU multiplies what `norm` gives.
    pub gate: Projection,
    /// For each value head, the logit of how far the state moves.
    pub strength: Projection,
    /// A value head's state decays by `exp(-exp(log_rate) * softplus(step + step_bias))`.
    pub step: Projection,
    pub step_bias: Parameter,
    pub log_rate: Parameter,
    /// A vector of `taps` values, the oldest token's first, for each output of `query`, `key` and then `value`.
    pub convolution: Parameter,
    /// Of each head's result.
    pub norm: Norm,
    pub output: Projection,
}

impl DeltaNet {
    pub(crate) fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        let projections = [&self.query, &self.key, &self.value, &self.gate, &self.strength, &self.step, &self.output];
        let vectors = [&self.step_bias, &self.log_rate, &self.convolution];
        projections.into_iter().flat_map(Projection::parameters).chain(vectors).chain(self.norm.parameters())
    }
}
