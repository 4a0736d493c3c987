//! Launches `tiled_gate.cu`.

use std::rc::Rc;

use cudarc::driver::sys;

use super::catalog::{self, ALIGNMENT_SLACK};
use super::device::Device;
use super::kernel::{Launch, Module};
use super::memory::Address;
use super::product::Product;
use super::tensor_map::{BOX_COLUMNS, tensor_map};
use super::tensors::Tensor;
use crate::Result;

const TILE: usize = 128;
const THREADS: usize = 384;
const SHARED_BYTES: usize = 4 * 3 * TILE * BOX_COLUMNS * 2 + ALIGNMENT_SLACK;

#[repr(C)]
struct Arguments {
    weights: sys::CUtensorMap,
    input: sys::CUtensorMap,
    out: Address,
    tokens: u32,
    outputs: u32,
    columns: u32,
    out_stride: u32,
}

pub struct TiledGate {
    multiprocessors: usize,
    alone: Module,
    paired: Module,
}

impl TiledGate {
    pub fn new(device: &Rc<Device>) -> Self {
        let [alone, paired] =
            [false, true].map(|paired| Module::new(device, catalog::tiled_gate(device.dtype, paired)));
        Self { multiprocessors: device.multiprocessors, alone, paired }
    }

    pub fn load(&self) -> Result<()> {
        self.alone.load().and(self.paired.load()).map(drop)
    }

    /// Its tiles for each multiprocessor.
    pub fn share(&self, product: Product<'_>) -> f32 {
        (product.tokens.div_ceil(TILE) * (product.weight.rows / 2).div_ceil(TILE)) as f32 / self.multiprocessors as f32
    }

    /// The product has no bias or scale, and its input is fully normalised.
    pub fn run(&self, product: Product<'_>, out: &Tensor) -> Result<()> {
        let (Product { tokens, input, weight, .. }, outputs) = (product, product.weight.rows / 2);
        product.assert_fits(outputs, out);
        let (module, blocks) = if tokens > TILE { (&self.paired, 2) } else { (&self.alone, 1) };
        let tiles = tokens.div_ceil(blocks * TILE) * outputs.div_ceil(TILE);
        // Equal rounds, since a full one waits for memory and a sparse one for the tensor cores.
        let clusters = tiles.div_ceil(tiles.div_ceil(self.multiprocessors / blocks));
        let arguments = Arguments {
            weights: tensor_map(weight.dense(), TILE)?,
            input: tensor_map(input, TILE)?,
            out: out.address(),
            tokens: tokens as u32,
            outputs: outputs as u32,
            columns: weight.width as u32,
            out_stride: out.stride as u32,
        };
        let launch = Launch::new([clusters * blocks, 1, 1], THREADS).shared(SHARED_BYTES).cluster(blocks);
        // SAFETY: the layout is the kernel's `Arguments`, and the sizes were checked above.
        unsafe { module.launch(c"tiled_gate", launch, &arguments) }
    }
}
