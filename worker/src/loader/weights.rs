//! The values behind parameters: a checkpoint's, or dummy ones.

use std::borrow::Cow;
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use flotilla_kernels::{Dtype, ExpertWeights, Quantisation, StoredBlock, WeightBlock};
use flotilla_models::{self as models, ExpertParameters, Parameter, Rounding, RowRun, Scheme, TensorRank};

use super::files::{Stored, TensorFiles};
use super::packed::{Cut, Unpacked, stays_packed};
use super::rearrange::tabulate;
use crate::error::{Error, Result};

const DUMMY_STD: f32 = 0.02;

pub struct Weights {
    /// None for random matrices, which are the same under every layout.
    pub(super) files: Option<TensorFiles>,
    /// The tensors that are rounded as they load.
    rounded: Arc<HashMap<String, Quantisation>>,
}

/// Rows of a matrix, with their bytes if those had to be read or rearranged.
pub enum Piece<'a> {
    Stored { dtype: Dtype, bytes: Cow<'a, [u8]>, rows: usize, row_stride: usize },
    Random(WeightBlock<'static>),
    Packed(Unpacked<'a>),
}

/// A rank's slice of one expert: gate, up and down.
pub struct ExpertSlice<'a> {
    pieces: [Piece<'a>; 3],
    rounding: Option<Quantisation>,
    pub values: u64,
}

impl Weights {
    /// Dummy weights for a quantised checkpoint's config are rounded to about its size.
    pub fn new(files: Option<TensorFiles>, quantisation: Option<&models::Quantisation>) -> Self {
        let quantisation = quantisation.into_iter().filter(|it| it.scheme == Scheme::AtLoad || files.is_none());
        let rounded = quantisation.flat_map(|it| &it.packings).map(|(name, packing)| match packing.rounding() {
            Rounding::Fp8 => (name.clone(), Quantisation::Fp8),
            Rounding::Int4 => (name.clone(), Quantisation::Int4),
        });
        Self { rounded: Arc::new(rounded.collect()), files }
    }

    /// The same weights without their mapping, for reading a few of them later.
    pub fn unmapped(&self) -> Self {
        Self { files: self.files.as_ref().map(TensorFiles::unmapped), rounded: Arc::clone(&self.rounded) }
    }

    pub fn rounding(&self, parameter: &Parameter) -> Option<Quantisation> {
        self.rounded.get(&parameter.tensor.name).copied()
    }

    /// None for dummy weights.
    pub fn vector(&self, parameter: &Parameter) -> Result<Option<Vec<f32>>> {
        let Some(files) = &self.files else { return Ok(None) };
        let Stored::Plain(dtype, entry) = files.stored(&parameter.tensor) else { return Err(must_be_plain(parameter)) };
        let stored: Vec<f32> = dtype.widen(&files.store.all(entry)?).collect();
        Ok(Some(parameter.row_starts().map(|element| stored[element]).collect()))
    }

    /// A rectangle of a parameter, top to bottom.
    pub fn slice(&self, parameter: &Parameter, rows: Range<usize>, columns: Range<usize>) -> Result<Vec<Piece<'_>>> {
        match &self.files {
            Some(files) => {
                parameter.runs(rows).into_iter().map(|run| stored(files, parameter, run, &columns)).collect()
            }
            None => Ok(vec![random(parameter, &rows, &columns)]),
        }
    }

    pub fn expert(&self, expert: &ExpertParameters, slice: TensorRank) -> Result<ExpertSlice<'_>> {
        let (hidden, inner) = (0..expert.gate.columns, slice.intermediate(expert.down.columns));
        let piece = |parameter, rows: &Range<usize>, columns: &Range<usize>| -> Result<_> {
            Ok(self.slice(parameter, rows.clone(), columns.clone())?.pop().expect("an expert's part is one run"))
        };
        let (gate, up) = (piece(&expert.gate, &inner, &hidden)?, piece(&expert.up, &inner, &hidden)?);
        let pieces = [gate, up, piece(&expert.down, &hidden, &inner)?];
        let values = 3 * (hidden.len() * inner.len()) as u64;
        Ok(ExpertSlice { pieces, rounding: self.rounding(&expert.gate), values })
    }
}

pub(super) fn must_be_plain(parameter: &Parameter) -> Error {
    let name = &parameter.tensor.name;
    Error::Weights(format!(
        "tensor {name:?} is quantised, which is not supported for it; use a checkpoint that keeps it"
    ))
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

fn stored<'a>(files: &'a TensorFiles, parameter: &Parameter, run: RowRun, columns: &Range<usize>) -> Result<Piece<'a>> {
    let (dtype, entry) = match files.stored(&parameter.tensor) {
        Stored::Plain(dtype, entry) => (*dtype, entry),
        Stored::Packed(packed) => {
            let cut = cut(parameter, run, columns).ok_or_else(|| must_be_plain(parameter))?;
            let (unpacked, width) = (packed.unpack(&files.store, &cut)?, columns.len());
            if !unpacked.is_finite() {
                return Err(Error::Weights(format!(
                    "tensor {:?} has a scale that is infinite or not a number; download or quantise the model again",
                    parameter.tensor.name
                )));
            }
            if stays_packed(packed.packing()) {
                return Ok(Piece::Packed(unpacked));
            }
            let bytes = unpacked.widened(width).into();
            return Ok(Piece::Stored { dtype: Dtype::F32, bytes, rows: run.rows, row_stride: width });
        }
    };
    let (RowRun { first, rows, row_stride }, column_stride) = (run, parameter.column_stride);
    let last = first + (rows - 1) * row_stride + (columns.end - 1) * column_stride;
    let elements = first + columns.start * column_stride..last + 1;
    let bytes = files.store.read(entry, elements.start * dtype.bytes()..elements.end * dtype.bytes())?;
    if column_stride == 1 {
        return Ok(Piece::Stored { dtype, bytes, rows, row_stride });
    }
    let (sizes, at) = ([rows, columns.len()], |row: usize, column: usize| row * row_stride + column * column_stride);
    let bytes = match dtype {
        Dtype::Bf16 | Dtype::F16 => {
            tabulate(sizes, |row, column| bytes.as_chunks::<2>().0[at(row, column)]).into_flattened()
        }
        Dtype::F32 => tabulate(sizes, |row, column| bytes.as_chunks::<4>().0[at(row, column)]).into_flattened(),
    };
    Ok(Piece::Stored { dtype, bytes: bytes.into(), rows, row_stride: columns.len() })
}

/// None unless the run is made of whole rows of one stored matrix, or of whole columns of one in a stack.
fn cut(parameter: &Parameter, run: RowRun, columns: &Range<usize>) -> Option<Cut> {
    let (stack, &[height, width]) = parameter.tensor.shape.split_last_chunk()?;
    let (matrix, first, rows) = (run.first / (height * width), run.first % (height * width), run.rows);
    let is_transposed = parameter.column_stride != 1;
    let (first_row, step) = match is_transposed {
        true => (!stack.is_empty() && [parameter.columns, parameter.column_stride] == [height, width])
            .then_some((first, run.row_stride))?,
        false => (parameter.columns == width && first.is_multiple_of(width) && run.row_stride.is_multiple_of(width))
            .then_some((first / width, run.row_stride / width))?,
    };
    Some(Cut { matrix, is_transposed, first_row, step, rows, columns: columns.clone() })
}

impl Piece<'_> {
    pub fn block(&self) -> WeightBlock<'_> {
        match *self {
            Self::Stored { dtype, ref bytes, rows, row_stride } => {
                WeightBlock::Stored(StoredBlock { dtype, bytes, rows, row_stride })
            }
            Self::Random(block) => block,
            Self::Packed(ref unpacked) => WeightBlock::Packed(unpacked.block()),
        }
    }

    fn into_owned(self) -> Piece<'static> {
        match self {
            Self::Stored { dtype, bytes, rows, row_stride } => {
                Piece::Stored { dtype, bytes: bytes.into_owned().into(), rows, row_stride }
            }
            Self::Random(block) => Piece::Random(block),
            Self::Packed(unpacked) => Piece::Packed(unpacked.into_owned()),
        }
    }
}

impl ExpertSlice<'_> {
    pub fn lend<T>(&self, to: impl FnOnce(ExpertWeights<'_>) -> T) -> T {
        let [gate, up, down] = self.pieces.each_ref().map(Piece::block);
        let weights = ExpertWeights { gate, up, down };
        to(self.rounding.map_or(weights, |rounding| weights.quantised(rounding)))
    }

    pub fn into_owned(self) -> ExpertSlice<'static> {
        ExpertSlice { pieces: self.pieces.map(Piece::into_owned), rounding: self.rounding, values: self.values }
    }
}
