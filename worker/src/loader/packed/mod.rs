//! Turns a rectangle of a quantised tensor, whatever its format, into the one form that back ends take.

mod floats;
mod gguf;
mod integers;
mod normal_floats;
mod numbers;
mod parts;

use std::borrow::Cow;
use std::ops::Range;

use flotilla_kernels::{Codes, Groups, PackedBlock};
use flotilla_models::Packing;

use super::rearrange::tabulate;
use super::store::Store;
use crate::error::Result;
pub use gguf::gguf;
pub use parts::{Parts, is_idle, is_packed, missing_part};

/// Under narrower groups, scales and their padding would take more room than plain weights.
const NARROWEST_GROUP: usize = 16;

pub fn stays_packed(packing: Packing) -> bool {
    packing.group.is_none_or(|group| group >= NARROWEST_GROUP)
}

pub trait PackedTensor: Send + Sync {
    fn packing(&self) -> Packing;
    fn unpack<'a>(&self, store: &'a Store, cut: &Cut) -> Result<Unpacked<'a>>;
}

/// Evenly spaced rows of one of a tensor's matrices. Only FP8, signed bytes and NVFP4 have several, or may be transposed.
pub struct Cut {
    pub matrix: usize,
    /// Whether the rows are the stored matrix's columns.
    pub is_transposed: bool,
    pub first_row: usize,
    pub step: usize,
    pub rows: usize,
    pub columns: Range<usize>,
}

pub struct Unpacked<'a> {
    codes: Codes,
    bytes: Cow<'a, [u8]>,
    rows: usize,
    row_stride: usize,
    grouping: Grouping,
    scales: Vec<f32>,
    offsets: Option<Vec<f32>>,
}

/// Which columns share a scale.
#[derive(Clone)]
enum Grouping {
    Whole,
    Even { columns: usize, skipped: usize },
    Listed(Vec<u32>),
}

impl Cut {
    fn row(&self, index: usize) -> usize {
        self.first_row + index * self.step
    }

    /// The groups of a row that these columns touch, where each has `size` columns.
    fn groups(&self, size: Option<usize>) -> (Grouping, Range<usize>) {
        let Some(size) = size else { return (Grouping::Whole, 0..1) };
        let Range { start, end } = self.columns;
        (Grouping::Even { columns: size, skipped: start % size }, start / size..end.div_ceil(size))
    }

    /// A value for each of the rows and each of these columns or groups, by their numbers in the whole matrix.
    fn each<T: Copy + Default + Send>(
        &self,
        across: &Range<usize>,
        value: impl Fn(usize, usize) -> T + Sync,
    ) -> Vec<T> {
        tabulate([self.rows, across.len()], |row, column| value(self.row(row), across.start + column))
    }

    fn unpacked(&self, codes: Codes, bytes: Vec<u8>, grouping: Grouping, scales: Vec<f32>) -> Unpacked<'static> {
        let (bytes, rows, row_stride) = (bytes.into(), self.rows, self.columns.len());
        Unpacked { codes, bytes, rows, row_stride, grouping, scales, offsets: None }
    }
}

impl Unpacked<'_> {
    /// A back end does less work without offsets, so those that are all zero are dropped.
    fn with_offsets(self, offsets: Vec<f32>) -> Self {
        Self { offsets: Some(offsets).filter(|offsets| offsets.iter().any(|&offset| offset != 0.0)), ..self }
    }

    pub fn is_finite(&self) -> bool {
        self.scales.iter().chain(self.offsets.iter().flatten()).all(|factor| factor.is_finite())
    }

    pub fn block(&self) -> PackedBlock<'_> {
        let Self { codes, rows, row_stride, .. } = *self;
        let groups = match self.grouping {
            Grouping::Whole => Groups::Whole,
            Grouping::Even { columns, skipped } => Groups::Even { columns, skipped },
            Grouping::Listed(ref groups) => Groups::Listed(groups),
        };
        let (bytes, scales, offsets) = (&*self.bytes, &*self.scales, self.offsets.as_deref());
        PackedBlock { codes, bytes, rows, row_stride, groups, scales, offsets }
    }

    /// The weights of so many columns, row by row in float32.
    pub fn widened(&self, columns: usize) -> Vec<u8> {
        let block = self.block();
        tabulate([self.rows, columns], |row, column| block.weight(row, column).to_le_bytes()).into_flattened()
    }

    pub fn into_owned(self) -> Unpacked<'static> {
        let Self { codes, bytes, rows, row_stride, grouping, scales, offsets } = self;
        Unpacked { codes, bytes: bytes.into_owned().into(), rows, row_stride, grouping, scales, offsets }
    }
}
