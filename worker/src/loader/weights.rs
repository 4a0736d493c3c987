//! The values behind parameters: a checkpoint's, or dummy ones.

use std::borrow::Cow;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use flotilla_kernels::{Dtype, ExpertWeights, StoredBlock, WeightBlock};
use flotilla_models::{ExpertParameters, Parameter, RowRun, TensorRank};

use super::files::TensorFiles;
use crate::error::Result;

const DUMMY_STD: f32 = 0.02;
/// The side of a square that stays in the cache while it is transposed.
const TILE: usize = 32;

pub enum Weights {
    Files(TensorFiles),
    /// Random matrices that are the same under every layout.
    Dummy,
}

/// Rows of a matrix, with their bytes if those had to be read or rearranged.
pub enum Piece<'a> {
    Stored { dtype: Dtype, bytes: Cow<'a, [u8]>, rows: usize, row_stride: usize },
    Random(WeightBlock<'static>),
}

/// A rank's slice of one expert: gate, up and down.
pub struct ExpertSlice<'a> {
    pieces: [Piece<'a>; 3],
    pub values: u64,
}

impl Weights {
    /// The same weights without their mapping, for reading a few of them later.
    pub fn unmapped(&self) -> Self {
        match self {
            Self::Files(files) => Self::Files(files.unmapped()),
            Self::Dummy => Self::Dummy,
        }
    }

    /// None for dummy weights.
    pub fn vector(&self, parameter: &Parameter) -> Result<Option<Vec<f32>>> {
        let Self::Files(files) = self else { return Ok(None) };
        let (dtype, bytes) = files.read(&parameter.tensor.name, 0..parameter.tensor.elements() as usize)?;
        let stored: Vec<f32> = dtype.widen(&bytes).collect();
        Ok(Some(parameter.row_starts().map(|element| stored[element]).collect()))
    }

    /// A rectangle of a parameter, top to bottom.
    pub fn slice(&self, parameter: &Parameter, rows: Range<usize>, columns: Range<usize>) -> Result<Vec<Piece<'_>>> {
        let Parameter { tensor, column_stride, .. } = parameter;
        match self {
            Self::Files(files) => {
                let piece = |run| stored(files, &tensor.name, run, &columns, *column_stride);
                parameter.runs(rows).into_iter().map(piece).collect()
            }
            Self::Dummy => Ok(vec![random(parameter, &rows, &columns)]),
        }
    }

    pub fn expert(&self, expert: &ExpertParameters, slice: TensorRank) -> Result<ExpertSlice<'_>> {
        let (hidden, inner) = (0..expert.gate.columns, slice.intermediate(expert.down.columns));
        let piece = |parameter, rows: &Range<usize>, columns: &Range<usize>| -> Result<_> {
            Ok(self.slice(parameter, rows.clone(), columns.clone())?.pop().expect("an expert's part is one run"))
        };
        let (gate, up) = (piece(&expert.gate, &inner, &hidden)?, piece(&expert.up, &inner, &hidden)?);
        let pieces = [gate, up, piece(&expert.down, &hidden, &inner)?];
        Ok(ExpertSlice { pieces, values: 3 * (hidden.len() * inner.len()) as u64 })
    }
}

fn random(parameter: &Parameter, rows: &Range<usize>, columns: &Range<usize>) -> Piece<'static> {
    // Where it starts tells a parameter from the others that view its tensor.
    let mut seed = DefaultHasher::new();
    (&parameter.tensor.name, parameter.row_starts().next()).hash(&mut seed);
    Piece::Random(WeightBlock::Random {
        rows: rows.len(),
        seed: seed.finish(),
        std: DUMMY_STD,
        first_index: (rows.start * parameter.columns + columns.start) as u64,
        row_stride: parameter.columns,
    })
}

fn stored<'a>(
    files: &'a TensorFiles,
    name: &str,
    run: RowRun,
    columns: &Range<usize>,
    column_stride: usize,
) -> Result<Piece<'a>> {
    let RowRun { first, rows, row_stride } = run;
    let last = first + (rows - 1) * row_stride + (columns.end - 1) * column_stride;
    let (dtype, bytes) = files.read(name, first + columns.start * column_stride..last + 1)?;
    if column_stride == 1 {
        return Ok(Piece::Stored { dtype, bytes, rows, row_stride });
    }
    let (sizes, strides) = ([rows, columns.len()], [row_stride, column_stride]);
    let bytes = match dtype {
        Dtype::Bf16 | Dtype::F16 => row_major::<2>(&bytes, sizes, strides),
        Dtype::F32 => row_major::<4>(&bytes, sizes, strides),
    };
    Ok(Piece::Stored { dtype, bytes: bytes.into(), rows, row_stride: columns.len() })
}

fn row_major<const BYTES: usize>(stored: &[u8], [rows, columns]: [usize; 2], strides: [usize; 2]) -> Vec<u8> {
    let (stored, mut dense) = (stored.as_chunks::<BYTES>().0, vec![[0; BYTES]; rows * columns]);
    for top in (0..rows).step_by(TILE) {
        for left in (0..columns).step_by(TILE) {
            for row in top..rows.min(top + TILE) {
                for column in left..columns.min(left + TILE) {
                    dense[row * columns + column] = stored[row * strides[0] + column * strides[1]];
                }
            }
        }
    }
    dense.into_flattened()
}

impl Piece<'_> {
    pub fn block(&self) -> WeightBlock<'_> {
        match *self {
            Self::Stored { dtype, ref bytes, rows, row_stride } => {
                WeightBlock::Stored(StoredBlock { dtype, bytes, rows, row_stride })
            }
            Self::Random(block) => block,
        }
    }

    fn into_owned(self) -> Piece<'static> {
        match self {
            Self::Stored { dtype, bytes, rows, row_stride } => {
                Piece::Stored { dtype, bytes: bytes.into_owned().into(), rows, row_stride }
            }
            Self::Random(block) => Piece::Random(block),
        }
    }
}

impl ExpertSlice<'_> {
    pub fn weights(&self) -> ExpertWeights<'_> {
        let [gate, up, down] = self.pieces.each_ref().map(Piece::block);
        ExpertWeights { gate, up, down }
    }

    pub fn into_owned(self) -> ExpertSlice<'static> {
        ExpertSlice { pieces: self.pieces.map(Piece::into_owned), values: self.values }
    }
}
