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
    /// Rope turns this many elements at the start of each head.
    pub rope_size: usize,
    /// The values are followed by one gate for each output, whose sigmoid multiplies it.
    pub gated: bool,
    pub cache: CacheFormat,
}

/// How keys and values are kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CacheFormat {
    /// In the type of the activations.
    #[default]
    Wide,
    /// Divided by their pool's [`CacheScales`], and rounded to E4M3.
    Fp8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheScales {
    pub key: f32,
    pub value: f32,
}

impl CacheScales {
    pub const ONE: Self = Self { key: 1.0, value: 1.0 };
}

impl AttentionShape {
    /// Causal, with rope over whole heads and the usual scale.
    pub fn plain(query_heads: usize, kv_heads: usize, head_size: usize) -> Self {
        let scale = (head_size as f32).sqrt().recip();
        let (reach, rope_size, cache) = (Reach::All, head_size, CacheFormat::Wide);
        Self { query_heads, kv_heads, head_size, scale, reach, sharpening: None, rope_size, gated: false, cache }
    }

    pub fn input_width(&self) -> usize {
        match self.reach {
            Reach::Cross => self.output_width(),
            _ => self.output_width() * (1 + usize::from(self.gated)) + 2 * self.kv_heads * self.head_size,
        }
    }

    pub fn output_width(&self) -> usize {
        self.query_heads * self.head_size
    }
}

/// Pair i turns elements i and i + size / 2, by the angle that its table has at the token's position on axis `axes[i]`.
/// A position beyond the table counts as its last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RopeShape<'a> {
    pub size: usize,
    /// 0, 1 or 2 for each pair; empty if all take axis 0.
    pub axes: &'a [u8],
}

impl RopeShape<'_> {
    pub fn single_axis(size: usize) -> Self {
        Self { size, axes: &[] }
    }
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
    /// None of them, but the keys of its span's [`crate::Cross`].
    Cross,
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
    /// In FP8, the keys' scale serves both the latent and the rope key.
    pub cache: CacheFormat,
}

/// What turns one layer's compressed tokens into keys and values.
pub struct Expansion<B: Backend> {
    /// An RMS norm of the latent, applied before it is cached.
    pub norm: Norm<B>,
    /// `latent_size` columns; for each head, `key_size` rows and then `value_size` rows.
    pub weight: B::Matrix,
}
