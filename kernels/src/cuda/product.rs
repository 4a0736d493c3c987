//! Projections with what follows them. A few tokens on Hopper take one streamed kernel; anything else takes
//! cuBLASLt and then a row-wise kernel, except that Hopper fuses the gate at any size. Packed weights have one kernel
//! for all sizes.

use std::rc::Rc;

use super::CudaBackend;
use super::blas::{Blas, Search};
use super::device::Device;
use super::matrix::Matrix;
use super::memory::Address;
use super::norm::{Norm, Norms};
use super::packed::{PackedProducts, Part};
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
    pub weight: &'a Matrix,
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
    pub packed: PackedProducts,
}

impl Products {
    pub fn new(device: &Rc<Device>, tuning: Tuning, hopper: bool, tokens: usize) -> Result<Self> {
        let (rowwise, streamed) = (Rowwise::new(device), hopper.then(|| Streamed::new(device)));
        let tiled_gate = hopper.then(|| TiledGate::new(device));
        let (norms, blas) = (Norms::new(device, tokens)?, Blas::new(device)?);
        let packed = PackedProducts::new(device, hopper, tokens);
        Ok(Self { tuning, rowwise, norms, shapes_recur: false, streamed, tiled_gate, blas, packed })
    }

    /// It depends on the tokens alone, so a norm that one product leaves pending reaches one that can finish it.
    fn streamed(&self, tokens: usize) -> Option<&Streamed> {
        self.streamed.as_ref().filter(|_| tokens <= self.tuning.streamed_tokens.min(MAX_STREAMED_TOKENS))
    }

    /// Leaves nothing to compile or load in a later step.
    pub fn load_kernels(&self) -> Result<()> {
        self.streamed.iter().try_for_each(Streamed::load)?;
        self.tiled_gate.iter().try_for_each(TiledGate::load)?;
        self.packed.load_kernels()
    }

    fn search(&self) -> Search {
        if self.shapes_recur && self.tuning.timed_algorithms { Search::Timed } else { Search::First }
    }

    /// Only a plain or a residual ending can go to cuBLASLt, and no norm.
    fn run(&mut self, product: Product<'_>, ending: Ending<'_>, search: Search, out: &Tensor) -> Result<()> {
        match (product.weight.parts(), self.streamed(product.tokens), ending) {
            (Some(parts), _, ending) => self.packed.run(&self.tuning.packed, parts, product, ending, out),
            (None, Some(streamed), ending) => streamed.run(&self.tuning, product, ending, out),
            (None, None, Ending::Plain) => self.blas.run(product, Update::Replace, search, out),
            (None, None, Ending::Residual(None)) => self.blas.run(product, Update::Add, search, out),
            (None, None, _) => unreachable!("cuBLASLt has no such ending"),
        }
    }

    pub fn plain(&mut self, product: Product<'_>, out: &Tensor) -> Result<()> {
        self.run(product, Ending::Plain, self.search(), out)
    }

    /// Never by an algorithm that was timed, which could differ between ranks, and with it the last bits.
    pub fn reproducible(&mut self, product: Product<'_>, out: &Tensor) -> Result<()> {
        self.run(product, Ending::Plain, Search::First, out)
    }

    pub fn gated(&mut self, product: Product<'_>, gate: Gate, scratch: &Tensor, out: &Tensor) -> Result<()> {
        let parts = product.weight.parts();
        let fused = parts.map_or(self.streamed(product.tokens).is_some(), Part::can_gate);
        let unadorned = parts.is_none() && product.bias.is_none() && product.scale == 1.0;
        match (gate, &self.tiled_gate) {
            (Gate::Silu, _) if fused => self.run(product, Ending::Gated, self.search(), out),
            (Gate::Silu, Some(tiled)) if unadorned && tiled.share(product) >= self.tuning.least_gate_share => {
                tiled.run(product, out)
            }
            _ => {
                self.plain(product, scratch)?;
                self.rowwise.gate(scratch, gate, product.tokens, out)
            }
        }
    }

    /// `next` is a plain RMS norm.
    pub fn residual(&mut self, product: Product<'_>, hidden: &Tensor, mut next: Option<NextNorm<'_>>) -> Result<()> {
        let one_launch = product.weight.parts().is_none_or(|parts| parts.len() == 1);
        // Only bfloat16 has the range to hold a hidden state that is weighted but not yet scaled.
        let fused =
            next.take_if(|_| one_launch && self.streamed(product.tokens).is_some() && hidden.dtype == Dtype::Bf16);
        self.run(product, Ending::Residual(fused), self.search(), hidden)?;
        self.normalise(hidden, product.tokens, next)
    }

    /// As [`Rowwise::embed`].
    pub fn embed(
        &self,
        table: &Matrix,
        (first_token, scale): (usize, f32),
        inputs: [Address; 2],
        rows: usize,
        out: &Tensor,
    ) -> Result<()> {
        assert!(table.width == out.width);
        match table.parts() {
            Some(parts) => self.packed.unpack(parts, (first_token, scale), inputs, rows, out),
            None => self.rowwise.embed(table.dense(), first_token, scale, inputs, rows, out),
        }
    }

    pub fn normalise(&self, hidden: &Tensor, tokens: usize, next: Option<NextNorm<'_>>) -> Result<()> {
        next.map_or(Ok(()), |(norm, out)| self.norms.normalise(hidden, 0, tokens, norm, out))
    }
}
