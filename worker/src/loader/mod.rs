//! The one loader: a layer names a parameter and its split, and gets this rank's slice on the device.

mod cache_scales;
mod cuts;
mod draft;
mod files;
mod packed;
mod rearrange;
mod sheets;
mod store;
mod weights;

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::sync::Arc;

use flotilla_kernels::{Backend, CacheScales, Dtype, Linear, Norm, NormKind};
use flotilla_models::{self as models, Architecture, Checkpoint, ExpertParameters, Parameter, Projection, StageRank};

use crate::error::{Error, Result};
pub use cuts::MatrixCut;
use files::TensorFiles;
pub use weights::{ExpertSlice, Weights};

/// Is told the values read so far before each matrix, and may stop the load.
pub type Observer<'a> = &'a dyn Fn(u64) -> Result<()>;

pub struct Loader<'a> {
    pub weights: Arc<Weights>,
    pub rank: StageRank,
    pub observer: Observer<'a>,
    values_read: Cell<u64>,
    cuts: RefCell<Vec<MatrixCut>>,
}

impl Loader<'_> {
    pub fn new(weights: Arc<Weights>, rank: StageRank) -> Self {
        Self { weights, rank, observer: &|_| Ok(()), values_read: Cell::new(0), cuts: RefCell::default() }
    }

    /// Also has the architecture follow the way in which the checkpoint stores its experts and packs its matrices.
    pub fn open(checkpoint: &Checkpoint, architecture: &mut Architecture, rank: StageRank) -> Result<Self> {
        let files = TensorFiles::open(checkpoint, architecture)?;
        Ok(Self::new(Arc::new(Weights::new(Some(files), architecture.quantisation.as_ref())), rank))
    }

    pub fn dummy(quantisation: Option<&models::Quantisation>, rank: StageRank) -> Self {
        Self::new(Arc::new(Weights::new(None, quantisation)), rank)
    }

    /// The type that most of the files' values have.
    pub fn stored_dtype(&self) -> Option<Dtype> {
        self.weights.files.as_ref()?.main_dtype()
    }

    pub fn norm<B: Backend>(&self, backend: &mut B, norm: &models::Norm) -> Result<Norm<B>> {
        self.norm_part(backend, norm, 0..norm.size)
    }

    /// With the weights of these columns only.
    pub fn norm_part<B: Backend>(&self, backend: &mut B, norm: &models::Norm, part: Range<usize>) -> Result<Norm<B>> {
        let kind = match norm.kind {
            models::NormKind::Rms => NormKind::Rms,
            models::NormKind::Centred => NormKind::Centred,
            models::NormKind::Identity => NormKind::Identity,
        };
        let weight = match &norm.weight {
            Some(weight) => self.values(weight)?.into_iter().map(|value| value + norm.offset).collect(),
            None => vec![1.0; norm.size],
        };
        let bias = norm.bias.as_ref().map(|bias| self.values(bias)).transpose()?;
        let bias = bias.map(|bias| backend.vector(&bias[part.clone()])).transpose()?;
        Ok(Norm { kind, weight: backend.vector(&weight[part])?, bias, epsilon: norm.epsilon })
    }

    pub fn cache_scales(&self, cache: models::CacheType, key: &Projection) -> CacheScales {
        match (cache, &self.weights.files) {
            (models::CacheType::Fp8 { scale: Some(scale) }, _) => CacheScales { key: scale, value: scale },
            (models::CacheType::Fp8 { scale: None }, Some(files)) => files.cache_scales.of(key),
            _ => CacheScales::ONE,
        }
    }

    /// This rank's tokens of an embedding or a head.
    pub fn table<B: Backend>(&self, backend: &mut B, table: &Parameter) -> Result<B::Matrix> {
        self.stack(backend, &[(table, self.rank.tensor().vocabulary(table.rows()))])
    }

    /// A projection that every rank computes in full.
    pub fn whole<B: Backend>(&self, backend: &mut B, projection: &Projection) -> Result<Linear<B>> {
        self.split_outputs(backend, &[(projection, 0..projection.weight.rows())])
    }

    /// Fuses projections of one input, of which this rank computes these outputs.
    pub fn split_outputs<B: Backend>(
        &self,
        backend: &mut B,
        parts: &[(&Projection, Range<usize>)],
    ) -> Result<Linear<B>> {
        let scale = parts[0].0.scale;
        let mut biases = Vec::new();
        for (part, rows) in parts {
            if part.scale != scale {
                let name = &part.weight.tensor.name;
                return Err(Error::Weights(format!("{name:?} is computed with a projection of another multiplier")));
            }
            match self.scaled_bias(part)? {
                Some(bias) => biases.extend(&bias[rows.clone()]),
                None => biases.resize(biases.len() + rows.len(), 0.0),
            }
        }
        let bias = parts.iter().any(|(part, _)| part.bias.is_some()).then(|| backend.vector(&biases)).transpose()?;
        let weights: Vec<_> = parts.iter().map(|(part, rows)| (&part.weight, rows.clone())).collect();
        Ok(Linear { weight: self.stack(backend, &weights)?, bias, scale, adapters: None })
    }

    /// A projection of which this rank has these inputs. The ranks' results are summed, so one alone adds the bias.
    pub fn split_inputs<B: Backend>(
        &self,
        backend: &mut B,
        projection: &Projection,
        inputs: Range<usize>,
    ) -> Result<Linear<B>> {
        let bias = self.scaled_bias(projection)?.filter(|_| self.rank.tensor().rank() == 0);
        let bias = bias.map(|bias| backend.vector(&bias)).transpose()?;
        let weight = self.matrix(backend, &[(&projection.weight, 0..projection.weight.rows())], inputs)?;
        Ok(Linear { weight, bias, scale: projection.scale, adapters: None })
    }

    /// One matrix of these rows of equally wide parameters.
    pub fn stack<B: Backend>(&self, backend: &mut B, parts: &[(&Parameter, Range<usize>)]) -> Result<B::Matrix> {
        self.matrix(backend, parts, 0..parts[0].0.columns)
    }

    pub fn expert(&self, expert: &ExpertParameters) -> Result<ExpertSlice<'_>> {
        let slice = self.weights.expert(expert, self.rank.expert_slice())?;
        self.count(slice.values).map(|()| slice)
    }

    fn matrix<B: Backend>(
        &self,
        backend: &mut B,
        parts: &[(&Parameter, Range<usize>)],
        columns: Range<usize>,
    ) -> Result<B::Matrix> {
        self.count(parts.iter().map(|(_, rows)| (rows.len() * columns.len()) as u64).sum())?;
        self.note_cut(parts, &columns);
        let mut pieces = Vec::new();
        for (parameter, rows) in parts {
            let slice = self.weights.slice(parameter, rows.clone(), columns.clone())?;
            pieces.extend(slice.into_iter().map(|piece| (piece, self.weights.rounding(parameter))));
        }
        let stored: Vec<_> = pieces.iter().map(|(piece, rounding)| (piece.block(), *rounding)).collect();
        let blocks: Vec<_> = stored.iter().map(|(block, to)| to.map_or(*block, |to| block.quantised(to))).collect();
        Ok(backend.matrix(columns.len(), &blocks)?)
    }

    fn count(&self, values: u64) -> Result<()> {
        (self.observer)(self.values_read.replace(self.values_read.get() + values))
    }

    fn scaled_bias(&self, projection: &Projection) -> Result<Option<Vec<f32>>> {
        let Some(bias) = &projection.bias else { return Ok(None) };
        Ok(Some(self.values(bias)?.into_iter().map(|value| value * projection.scale).collect()))
    }

    /// Dummy vectors are ones.
    pub fn values(&self, vector: &Parameter) -> Result<Vec<f32>> {
        Ok(self.weights.vector(vector)?.unwrap_or_else(|| vec![1.0; vector.rows()]))
    }
}
