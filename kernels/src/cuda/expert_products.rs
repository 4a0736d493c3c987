//! The experts' weights, and the launches of `expert_product.cu` and `expert_product_hopper.cu`.

use std::ffi::CStr;
use std::rc::Rc;

use cudarc::driver::sys::CUtensorMap;

use super::catalog::{self, Blocked, EXPERT_TILE_ROWS, ExpertTiling};
use super::device::Device;
use super::kernel::{Launch, Module};
use super::memory::Address;
use super::tensor_map::tensor_map;
use super::tensors::Tensor;
use crate::{ExpertShape, ExpertWeights, Result, WeightBlock};

/// Gate and up rows alternate in runs of this many.
const RUN_ROWS: usize = 8;
/// Rows past the last pair, so that no fetch of a whole box of tokens leaves its buffer.
pub const SPARE_ROWS: usize = 32;

/// The list of tiles that routing left on the device.
#[derive(Clone, Copy)]
pub struct Tiles {
    pub address: Address,
    pub most: usize,
    /// Otherwise each pair is its own tile, and reads its token where it lies.
    pub sorted: bool,
    /// Which of the kernels they were made for.
    pub kernel: usize,
}

#[repr(C)]
struct Product {
    tiles: Address,
    out: Address,
    most_tiles: u32,
    sorted: u32,
    pairs_an_input: u32,
    slot_rows: u32,
    columns: u32,
    outputs: u32,
    out_stride: u32,
}

#[repr(C)]
struct Arguments<Operand>([Operand; 2], Product);

struct Kernel {
    tiling: ExpertTiling,
    module: Module,
    threads: usize,
    shared_bytes: usize,
}

pub struct ExpertProducts {
    kernels: Vec<Kernel>,
    hopper: bool,
    multiprocessors: usize,
    slots: usize,
    chosen: usize,
    gate_and_up: Tensor,
    down: Tensor,
    /// One gate or up matrix on its way into a slot.
    arriving: Tensor,
    /// For each pair.
    gated: Tensor,
}

impl ExpertProducts {
    pub fn new(device: &Rc<Device>, shape: &ExpertShape, pairs: usize, hopper: bool) -> Result<Self> {
        let kernel = |tiling| {
            let Blocked { program, threads, shared_bytes } = catalog::expert_product(device.dtype, tiling, hopper);
            Kernel { tiling, module: Module::new(device, program), threads, shared_bytes }
        };
        let tensor = |rows, width| Tensor::zeroed(device, device.dtype, rows, width);
        let (hidden, inner, slots) = (shape.hidden_size, shape.intermediate_size, shape.slots.max(1));
        Ok(Self {
            kernels: catalog::expert_tilings(hopper).into_iter().map(kernel).collect(),
            hopper,
            multiprocessors: device.multiprocessors,
            slots,
            chosen: shape.routing.chosen,
            gate_and_up: tensor(slots * 2 * inner.next_multiple_of(RUN_ROWS), hidden)?,
            down: tensor(slots * hidden.next_multiple_of(RUN_ROWS), inner)?,
            arriving: tensor(inner.next_multiple_of(RUN_ROWS), hidden)?,
            gated: tensor(pairs + SPARE_ROWS, inner)?,
        })
    }

    /// `fill` writes a block to a matrix, from a row on.
    pub fn load(
        &self,
        slot: usize,
        ExpertWeights { gate, up, down }: ExpertWeights<'_>,
        mut fill: impl FnMut(&WeightBlock<'_>, &Tensor, usize) -> Result<()>,
    ) -> Result<()> {
        let (hidden, inner) = (self.gate_and_up.width, self.down.width);
        assert!(slot < self.slots && [gate.rows(), up.rows(), down.rows()] == [inner, inner, hidden]);
        let (runs, run_bytes) = (self.arriving.rows / RUN_ROWS, RUN_ROWS * self.arriving.row_bytes());
        for (half, block) in [gate, up].iter().enumerate() {
            fill(block, &self.arriving, 0)?;
            let offset = (2 * slot * runs + half) * run_bytes;
            self.gate_and_up.buffer.interleave(offset, &self.arriving.buffer, runs, run_bytes)?;
        }
        fill(&down, &self.down, slot * self.down.rows / self.slots)
    }

    /// The kernel with the narrowest tiles that hold this many tokens, or the widest.
    pub fn kernel_for(&self, tokens: f32) -> (usize, ExpertTiling) {
        let fits = self.kernels.iter().position(|kernel| kernel.tiling.tokens as f32 >= tokens);
        let index = fits.unwrap_or(self.kernels.len() - 1);
        (index, self.kernels[index].tiling)
    }

    /// `results` may be `input`. Both have a row for each pair, except for an unsorted `input`.
    pub fn run(&self, tiles: Tiles, input: &Tensor, results: &Tensor) -> Result<()> {
        let pairs_an_input = if tiles.sorted { 1 } else { self.chosen };
        self.launch(c"experts_gated", tiles, pairs_an_input, [&self.gate_and_up, input], &self.gated)?;
        self.launch(c"experts_down", tiles, 1, [&self.down, &self.gated], results)
    }

    fn launch(
        &self,
        name: &'static CStr,
        tiles: Tiles,
        pairs_an_input: usize,
        [weights, input]: [&Tensor; 2],
        out: &Tensor,
    ) -> Result<()> {
        assert!(weights.width == input.width && out.rows == self.gated.rows);
        let Kernel { tiling, module, threads, shared_bytes } = &self.kernels[tiles.kernel];
        let slot_rows = weights.rows / self.slots;
        let product = Product {
            tiles: tiles.address,
            out: out.address(),
            most_tiles: tiles.most as u32,
            sorted: u32::from(tiles.sorted),
            pairs_an_input: pairs_an_input as u32,
            slot_rows: slot_rows as u32,
            columns: weights.width as u32,
            outputs: out.stride as u32,
            out_stride: out.stride as u32,
        };
        let tasks = tiles.most * slot_rows.div_ceil(tiling.cluster * EXPERT_TILE_ROWS);
        let blocks = tasks.min(self.multiprocessors / tiling.cluster) * tiling.cluster;
        let launch = Launch::new([blocks, 1, 1], *threads).shared(*shared_bytes).cluster(tiling.cluster);
        if self.hopper {
            let maps: [CUtensorMap; 2] =
                [tensor_map(weights, EXPERT_TILE_ROWS)?, tensor_map(input, tiling.box_tokens)?];
            // SAFETY: the layout is the kernel's `Arguments`, and routing lists only pairs that the buffers hold.
            unsafe { module.launch(name, launch, &Arguments(maps, product)) }
        } else {
            // SAFETY: as above.
            unsafe { module.launch(name, launch, &Arguments([weights.address(), input.address()], product)) }
        }
    }

    /// Leaves nothing to compile or load in a later step.
    pub fn load_kernels(&self) -> Result<()> {
        self.kernels.iter().try_for_each(|kernel| kernel.module.load().map(drop))
    }
}
