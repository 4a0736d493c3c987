//! Weights on their way from a checkpoint to a device.

use half::{bf16, f16};

use crate::{PackedBlock, Quantisation};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dtype {
    Bf16,
    F16,
    F32,
}

impl Dtype {
    pub fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    /// Widens little-endian values, which need not be aligned.
    pub fn widen(self, bytes: &[u8]) -> impl Iterator<Item = f32> {
        bytes.chunks_exact(self.bytes()).map(move |value| match self {
            Self::Bf16 => bf16::from_le_bytes([value[0], value[1]]).to_f32(),
            Self::F16 => f16::from_le_bytes([value[0], value[1]]).to_f32(),
            Self::F32 => f32::from_le_bytes([value[0], value[1], value[2], value[3]]),
        })
    }
}

/// A rectangle of a row-major tensor in host memory.
#[derive(Clone, Copy)]
pub struct StoredBlock<'a> {
    pub dtype: Dtype,
    /// Starts at the rectangle's first element, at any alignment.
    pub bytes: &'a [u8],
    pub rows: usize,
    /// Elements from the start of one row to the next.
    pub row_stride: usize,
}

impl<'a> StoredBlock<'a> {
    pub fn row(&self, row: usize, columns: usize) -> &'a [u8] {
        &self.bytes[row * self.row_stride * self.dtype.bytes()..][..columns * self.dtype.bytes()]
    }
}

/// Consecutive rows of a matrix.
#[derive(Clone, Copy)]
pub enum WeightBlock<'a> {
    Stored(StoredBlock<'a>),
    /// Element (r, c) is `std * noise::normal(seed, first_index + r * row_stride + c)`, so a slice of a random
    /// tensor holds the same values under every layout.
    Random {
        rows: usize,
        seed: u64,
        std: f32,
        first_index: u64,
        row_stride: usize,
    },
    Packed(PackedBlock<'a>),
    /// A stored or random block, to be rounded as it loads. [`WeightBlock::quantised`] makes one.
    #[non_exhaustive]
    Quantised {
        source: &'a WeightBlock<'a>,
        to: Quantisation,
    },
}

impl WeightBlock<'_> {
    pub fn rows(&self) -> usize {
        match self {
            Self::Stored(block) => block.rows,
            Self::Random { rows, .. } => *rows,
            Self::Packed(block) => block.rows,
            Self::Quantised { source, .. } => source.rows(),
        }
    }

    pub fn is_packed(&self) -> bool {
        matches!(self, Self::Packed(_) | Self::Quantised { .. })
    }

    /// A block that is packed already stays as it is.
    pub fn quantised(&self, to: Quantisation) -> WeightBlock<'_> {
        if self.is_packed() { *self } else { WeightBlock::Quantised { source: self, to } }
    }
}
