//! Adds a block's result to the hidden state, with as much as possible inside the kernel that computes it.

use super::CudaBackend;
use super::product::{NextNorm, Products};
use super::tensors::Tensor;
use crate::{NormKind, Residual, Result, Update};

/// Where a block's last kernel writes.
pub struct Target<'a> {
    pub out: &'a Tensor,
    pub update: Update,
    /// A plain RMS norm of the new hidden state. It comes only with `Update::Add`.
    pub next: Option<NextNorm<'a>>,
}

pub fn add(
    products: &mut Products,
    tokens: usize,
    Residual { hidden, group, post_norm, mut next }: Residual<'_, CudaBackend>,
    compute: impl FnOnce(&mut Products, Target<'_>) -> Result<()>,
) -> Result<()> {
    let target = match (&post_norm, &group) {
        (Some((_, room)), _) => Target { out: room, update: Update::Replace, next: None },
        // The old hidden state enters the sum once.
        (None, Some(group)) if group.rank > 0 => Target { out: hidden, update: Update::Replace, next: None },
        (None, _) => {
            let next = next.take_if(|(norm, _)| group.is_none() && norm.kind == NormKind::Rms && norm.bias.is_none());
            Target { out: hidden, update: Update::Add, next }
        }
    };
    let out = target.out;
    compute(products, target)?;
    group.iter().try_for_each(|group| group.all_reduce(out, tokens))?;
    post_norm.iter().try_for_each(|(norm, room)| products.norms.add_normalised(room, tokens, norm, hidden))?;
    products.normalise(hidden, tokens, next)
}
