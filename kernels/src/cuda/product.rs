//! Projections with what follows them. A few tokens on Hopper take one streamed kernel; anything else takes
//! cuBLASLt and then a row-wise kernel, except that Hopper fuses the gate at any size.

use std::rc::Rc;

use super::CudaBackend;
use super::blas::{Blas, Search};
use super::device::Device;
use super::norm::{Norm, Norms};
use super::rowwise::Rowwise;
use super::streamed::{Ending, Streamed};
use super::tensors::{Normed, Tensor};
use super::tiled_gate::TiledGate;
use super::tuning::{MAX_STREAMED_TOKENS, Tuning};
use crate::{Dtype, Gate, Linear, Result, Update};

/// `scale * input[tokens] weightᵀ + bias`.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub tokens: usize,
    pub input: &'a Tensor,
    /// The same input, where it comes from a norm.
    pub normed: Option<&'a Normed>,
    pub weight: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub scale: f32,
}

impl<'a> Product<'a> {
    pub fn new(tokens: usize, input: &'a Tensor, linear: &'a Linear<CudaBackend>) -> Self {
        Self { tokens, input, normed: None, weight: &linear.weight, bias: linear.bias.as_ref(), scale: linear.scale }
    }

    pub fn of_normed(tokens: usize, normed: &'a Normed, linear: &'a Linear<CudaBackend>) -> Self {
        Self { normed: Some(normed), ..Self::new(tokens, &normed.values, linear) }
    }

    /// Kernels rely on this for every address that they form.
    pub fn assert_fits(&self, outputs: usize, out: &Tensor) {
        assert!(self.input.width == self.weight.width && self.bias.is_none_or(|bias| bias.width == self.weight.rows));
        assert!(outputs <= out.width && self.tokens <= self.input.rows.min(out.rows));
    }
}

/// A norm, and where its result goes.
pub type NextNorm<'a> = (&'a Norm, &'a mut Normed);

pub struct Products {
    pub tuning: Tuning,
    pub rowwise: Rowwise,
    pub norms: Norms,
    /// Whether this step has a graph's size, so that timing cuBLASLt's algorithms for it will pay.
    pub shapes_recur: bool,
    streamed: Option<Streamed>,
    tiled_gate: Option<TiledGate>,
    pub blas: Blas,
}

impl Products {
    pub fn new(device: &Rc<Device>, tuning: Tuning, hopper: bool, tokens: usize) -> Result<Self> {
        let (rowwise, streamed) = (Rowwise::new(device), hopper.then(|| Streamed::new(device)));
        let tiled_gate = hopper.then(|| TiledGate::new(device));
        let (norms, blas) = (Norms::new(device, tokens)?, Blas::new(device)?);
        Ok(Self { tuning, rowwise, norms, shapes_recur: false, streamed, tiled_gate, blas })
    }

    /// It depends on the tokens alone, so a norm that one product leaves pending reaches one that can finish it.
    fn streamed(&self, tokens: usize) -> Option<&Streamed> {
        self.streamed.as_ref().filter(|_| tokens <= self.tuning.streamed_tokens.min(MAX_STREAMED_TOKENS))
    }

    /// Leaves nothing to compile or load in a later step.
    pub fn load_kernels(&self) -> Result<()> {
        self.streamed.iter().try_for_each(Streamed::load)?;
        self.tiled_gate.iter().try_for_each(TiledGate::load)
    }

    fn blas(&mut self, product: Product<'_>, update: Update, out: &Tensor) -> Result<()> {
        let search = if self.shapes_recur && self.tuning.timed_algorithms { Search::Timed } else { Search::First };
        self.blas.run(product, update, search, out)
    }

    pub fn plain(&mut self, product: Product<'_>, out: &Tensor) -> Result<()> {
        match self.streamed(product.tokens) {
            Some(streamed) => streamed.run(&self.tuning, product, Ending::Plain, out),
            None => self.blas(product, Update::Replace, out),
        }
    }

    /// Never by an algorithm that was timed, which could differ between ranks, and with it the last bits.
    pub fn reproducible(&mut self, product: Product<'_>, out: &Tensor) -> Result<()> {
        match self.streamed(product.tokens) {
            Some(streamed) => streamed.run(&self.tuning, product, Ending::Plain, out),
            None => self.blas.run(product, Update::Replace, Search::First, out),
        }
    }

    pub fn gated(&mut self, product: Product<'_>, gate: Gate, scratch: &Tensor, out: &Tensor) -> Result<()> {
        let unadorned = product.bias.is_none() && product.scale == 1.0;
        match (gate, self.streamed(product.tokens), &self.tiled_gate) {
            (Gate::Silu, Some(streamed), _) => streamed.run(&self.tuning, product, Ending::Gated, out),
            (Gate::Silu, None, Some(tiled)) if self.tuning.tiled_gate && unadorned => tiled.run(product, out),
            _ => {
                self.plain(product, scratch)?;
                self.rowwise.gate(scratch, gate, product.tokens, out)
            }
        }
    }

    /// `next` is a plain RMS norm.
    pub fn residual(&mut self, product: Product<'_>, hidden: &Tensor, next: Option<NextNorm<'_>>) -> Result<()> {
        match self.streamed(product.tokens) {
            // Only bfloat16 has the range to hold a hidden state that is weighted but not yet scaled.
            Some(streamed) if hidden.dtype == Dtype::Bf16 => {
                return streamed.run(&self.tuning, product, Ending::Residual(next), hidden);
            }
            Some(streamed) => streamed.run(&self.tuning, product, Ending::Residual(None), hidden)?,
            None => self.blas(product, Update::Add, hidden)?,
        }
        self.normalise(hidden, product.tokens, next)
    }

    pub fn normalise(&self, hidden: &Tensor, tokens: usize, next: Option<NextNorm<'_>>) -> Result<()> {
        next.map_or(Ok(()), |(norm, out)| self.norms.normalise(hidden, 0, tokens, norm, out))
    }
}
