//! The kinds of attention that a back end runs.

use std::ops::Range;

use crate::{Backend, Norm};

/// This rank's heads. `query_heads` is a multiple of `kv_heads`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionShape {
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// Multiplies the scores.
    pub scale: f32,
    pub reach: Reach,
    pub sharpening: Option<Sharpening>,
}

/// Which of the tokens up to itself a token sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    All,
    /// At most this many, itself included.
    Window(usize),
    /// Those of its own chunk, where the sequence is cut into chunks of this length.
    Chunk(usize),
    Blocks(SparseBlocks),
}

/// A head's token in block `q` sees block `k` if `q - k < local`, or if `stride` divides `k + head * head_step + 1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SparseBlocks {
    pub tokens: usize,
    pub local: usize,
    pub stride: usize,
    pub head_step: usize,
    /// The number, among the heads of all ranks, of this rank's first query head.
    pub first_head: usize,
}

/// Multiplies a query by `1 + strength * ln(1 + floor((position + 1) / period))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sharpening {
    pub period: usize,
    pub strength: f32,
}

/// A norm over the heads of all ranks, of which this rank has some columns.
pub struct WideNorm<B: Backend> {
    /// An RMS norm, with the weights of these columns.
    pub norm: Norm<B>,
    pub columns: Range<usize>,
    /// Multiplies this rank's sum of squares, so that the sum over the ranks is the mean square. It is one over the
    /// whole width, and less where several ranks hold the same head.
    pub share: f32,
}

/// Attention whose cache holds, for each token, one latent and one rope key that all heads share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LatentShape {
    /// This rank's.
    pub heads: usize,
    pub latent_size: usize,
    pub rope_size: usize,
    /// The part of a head's key that comes from the latent.
    pub key_size: usize,
    pub value_size: usize,
    /// Multiplies the scores.
    pub scale: f32,
}

/// What turns one layer's compressed tokens into keys and values.
pub struct Expansion<B: Backend> {
    /// An RMS norm of the latent, applied before it is cached.
    pub norm: Norm<B>,
    /// `latent_size` columns; for each head, `key_size` rows and then `value_size` rows.
    pub weight: B::Matrix,
}
