//! The gated delta net, split by heads.

use std::ops::Range;

use flotilla_kernels::{Backend, DeltaShape, DeltaWeights, Linear};
use flotilla_models::{DeltaNet, TensorRank};

use crate::error::Result;
use crate::loader::Loader;

pub struct Delta<B: Backend> {
    pub input: Linear<B>,
    weights: DeltaWeights<B>,
    pub output: Linear<B>,
}

pub struct Workspace<B: Backend> {
    shape: DeltaShape,
    pub kernel: B::Delta,
    projected: B::Activations,
    pub recalled: B::Activations,
}

fn shape(layer: &DeltaNet, rank: TensorRank) -> DeltaShape {
    let (heads, &DeltaNet { key_size, value_size, taps, .. }) = (rank.delta_heads(layer), layer);
    DeltaShape { key_heads: heads.key.len(), value_heads: heads.value.len(), key_size, value_size, taps }
}

fn elements(heads: &Range<usize>, size: usize) -> Range<usize> {
    heads.start * size..heads.end * size
}

/// This rank's channels of the convolution, tap by tap.
fn convolution(loader: &Loader, layer: &DeltaNet, keys: &Range<usize>, values: &Range<usize>) -> Result<Vec<f32>> {
    let (stored, all_keys) = (&loader.values(&layer.convolution)?, layer.key_heads * layer.key_size);
    let parts = [(0, keys), (all_keys, keys), (2 * all_keys, values)];
    let channels = || parts.into_iter().flat_map(|(first, part)| first + part.start..first + part.end);
    Ok((0..layer.taps).flat_map(|tap| channels().map(move |channel| stored[channel * layer.taps + tap])).collect())
}

impl<B: Backend> Workspace<B> {
    pub fn new(backend: &mut B, layer: &DeltaNet, rank: TensorRank) -> Result<Self> {
        let shape = shape(layer, rank);
        Ok(Self {
            shape,
            kernel: backend.delta(shape)?,
            projected: backend.activations(shape.input_width())?,
            recalled: backend.activations(shape.output_width())?,
        })
    }

    pub fn suits(&self, layer: &DeltaNet, rank: TensorRank) -> bool {
        self.shape == shape(layer, rank)
    }
}

impl<B: Backend> Delta<B> {
    pub fn load(backend: &mut B, loader: &Loader, layer: &DeltaNet) -> Result<Self> {
        let heads = loader.rank.tensor().delta_heads(layer);
        let (keys, values) = (elements(&heads.key, layer.key_size), elements(&heads.value, layer.value_size));
        let parts = [
            (&layer.query, keys.clone()),
            (&layer.key, keys.clone()),
            (&layer.value, values.clone()),
            (&layer.gate, values.clone()),
            (&layer.strength, heads.value.clone()),
            (&layer.step, heads.value.clone()),
        ];
        let (log_rates, step_biases) = (loader.values(&layer.log_rate)?, loader.values(&layer.step_bias)?);
        let mut decay: Vec<f32> = log_rates[heads.value.clone()].iter().map(|log_rate| log_rate.exp()).collect();
        decay.extend(&step_biases[heads.value]);
        Ok(Self {
            input: loader.split_outputs(backend, &parts)?,
            weights: DeltaWeights {
                convolution: backend.vector(&convolution(loader, layer, &keys, &values)?)?,
                decay: backend.exact_vector(&decay)?,
                norm: loader.norm(backend, &layer.norm)?,
            },
            output: loader.split_inputs(backend, &layer.output, values)?,
        })
    }

    pub fn compute(
        &self,
        backend: &mut B,
        Workspace { kernel, projected, recalled, .. }: &mut Workspace<B>,
        normed: &B::Normed,
        pool: &mut B::StatePool,
    ) -> flotilla_kernels::Result<()> {
        backend.project(normed, &self.input, projected)?;
        backend.recur(kernel, &self.weights, projected, pool, recalled)
    }
}
