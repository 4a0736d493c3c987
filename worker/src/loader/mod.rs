//! The one loader: a layer names a parameter and its split, and gets this rank's slice on the device.

mod files;

use std::cell::Cell;
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use flotilla_kernels::{Backend, Dtype, Linear, Norm, StoredBlock, WeightBlock};
use flotilla_models::{Architecture, Checkpoint, Projection, TensorRank};

use crate::error::Result;
use files::TensorFiles;

const DUMMY_STD: f32 = 0.02;

/// The part of an `[out, in]` matrix that a rank holds.
#[derive(Clone)]
enum Split {
    Rows(Range<usize>),
    Columns(Range<usize>),
}

/// Is told the values read so far before each matrix, and may stop the load.
pub type Observer<'a> = &'a dyn Fn(u64) -> Result<()>;

pub struct Loader<'a> {
    /// None for dummy weights.
    files: Option<TensorFiles>,
    shapes: HashMap<String, Vec<usize>>,
    pub rank: TensorRank,
    pub observer: Observer<'a>,
    values_read: Cell<u64>,
}

impl Loader<'_> {
    pub fn open(checkpoint: &Checkpoint, architecture: &Architecture, rank: TensorRank) -> Result<Self> {
        Ok(Self { files: Some(TensorFiles::open(checkpoint, architecture)?), ..Self::dummy(architecture, rank) })
    }

    /// Random matrices that are the same under every layout, and vectors of ones.
    pub fn dummy(architecture: &Architecture, rank: TensorRank) -> Self {
        let shapes = architecture.tensors().into_iter().map(|tensor| (tensor.name, tensor.shape)).collect();
        Self { files: None, shapes, rank, observer: &|_| Ok(()), values_read: Cell::new(0) }
    }

    /// The type of the largest tensor in the files.
    pub fn stored_dtype(&self) -> Option<Dtype> {
        let (name, _) = self.shapes.iter().max_by_key(|&(name, shape)| (shape.iter().product::<usize>(), name))?;
        self.files.as_ref().map(|files| files.tensor(name).0)
    }

    pub fn norm<B: Backend>(&self, backend: &mut B, norm: &flotilla_models::Norm) -> Result<Norm<B>> {
        Ok(Norm { weight: backend.vector(&self.values(&norm.weight))?, epsilon: norm.epsilon })
    }

    /// This rank's tokens of an embedding or a head.
    pub fn table<B: Backend>(&self, backend: &mut B, name: &str) -> Result<B::Matrix> {
        self.matrix(backend, &[(name, Split::Rows(self.rank.vocabulary(self.shapes[name][0])))])
    }

    /// Fuses projections of one input, of which this rank computes these outputs.
    pub fn split_outputs<B: Backend>(
        &self,
        backend: &mut B,
        parts: &[(&Projection, Range<usize>)],
    ) -> Result<Linear<B>> {
        let weights: Vec<_> = parts.iter().map(|(part, rows)| (&*part.weight, Split::Rows(rows.clone()))).collect();
        let biases = parts.iter().flat_map(|(part, rows)| match &part.bias {
            Some(name) => self.values(name)[rows.clone()].to_vec(),
            None => vec![0.0; rows.len()],
        });
        let has_bias = parts.iter().any(|(part, _)| part.bias.is_some());
        let bias = has_bias.then(|| backend.vector(&biases.collect::<Vec<_>>())).transpose()?;
        Ok(Linear { weight: self.matrix(backend, &weights)?, bias })
    }

    /// A projection of which this rank has these inputs. The ranks' results are summed, so one alone adds the bias.
    pub fn split_inputs<B: Backend>(
        &self,
        backend: &mut B,
        projection: &Projection,
        inputs: Range<usize>,
    ) -> Result<Linear<B>> {
        let bias = projection.bias.as_ref().filter(|_| self.rank.rank() == 0);
        let bias = bias.map(|name| backend.vector(&self.values(name))).transpose()?;
        Ok(Linear { weight: self.matrix(backend, &[(&projection.weight, Split::Columns(inputs))])?, bias })
    }

    /// Stacks slices that are equally wide.
    fn matrix<B: Backend>(&self, backend: &mut B, parts: &[(&str, Split)]) -> Result<B::Matrix> {
        let (widths, blocks): (Vec<_>, Vec<_>) =
            parts.iter().map(|(name, split)| self.slice(name, split.clone())).unzip();
        (self.observer)(self.values_read.get())?;
        let rows: usize = blocks.iter().map(WeightBlock::rows).sum();
        self.values_read.update(|values| values + (rows * widths[0]) as u64);
        Ok(backend.matrix(widths[0], &blocks)?)
    }

    /// The slice's width and its contents.
    fn slice(&self, name: &str, split: Split) -> (usize, WeightBlock<'_>) {
        let (height, row_stride) = (self.shapes[name][0], self.shapes[name][1]);
        let (rows, columns) = match split {
            Split::Rows(rows) => (rows, 0..row_stride),
            Split::Columns(columns) => (0..height, columns),
        };
        let (first, rows) = (rows.start * row_stride + columns.start, rows.len());
        let block = match &self.files {
            Some(files) => {
                let (dtype, bytes) = files.tensor(name);
                WeightBlock::Stored(StoredBlock { dtype, bytes: &bytes[first * dtype.bytes()..], rows, row_stride })
            }
            None => {
                let mut seed = DefaultHasher::new();
                name.hash(&mut seed);
                WeightBlock::Random { rows, seed: seed.finish(), std: DUMMY_STD, first_index: first as u64, row_stride }
            }
        };
        (columns.len(), block)
    }

    fn values(&self, name: &str) -> Vec<f32> {
        match self.files.as_ref().map(|files| files.tensor(name)) {
            Some((dtype, bytes)) => dtype.widen(bytes).collect(),
            None => vec![1.0; self.shapes[name][0]],
        }
    }
}
