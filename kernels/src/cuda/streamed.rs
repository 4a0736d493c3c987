//! Launches `streamed_product.cu`.

use std::rc::Rc;

use cudarc::driver::sys;

use super::catalog::{self, ALIGNMENT_SLACK, STREAM_TILES};
use super::device::Device;
use super::kernel::{Launch, Module};
use super::memory::{Address, DeviceBuffer};
use super::product::{NextNorm, Product};
use super::tensor_map::{BOX_COLUMNS, tensor_map};
use super::tensors::{PendingScale, Tensor, address_or_null};
use super::tuning::{Handover, MAX_STREAMED_TOKENS, StreamPlan, Tuning};
use crate::{Dtype, Result};

const BOX_ROWS: usize = 32;
const LEAST_TILE_ROWS: usize = 64;
const MAX_STAGES: usize = 24;

pub enum Ending<'a> {
    Plain,
    Gated,
    Residual(Option<NextNorm<'a>>),
}

#[repr(C)]
struct Arguments {
    weights: sys::CUtensorMap,
    input: sys::CUtensorMap,
    out: Address,
    bias: Address,
    input_squares: Address,
    next_weight: Address,
    next_normed: Address,
    next_squares: Address,
    tokens: u32,
    outputs: u32,
    columns: u32,
    out_stride: u32,
    stages: u32,
    window: u32,
    input_parts: u32,
    square_stride: u32,
    handover: Handover,
    epsilon: f32,
    scale: f32,
}

pub struct Streamed {
    multiprocessors: usize,
    modules: [Module; STREAM_TILES.len()],
}

/// Room for the sums of squares of a hidden state this wide.
pub fn squares_buffer(device: &Rc<Device>, width: usize) -> Result<DeviceBuffer> {
    DeviceBuffer::zeroed(device, width.div_ceil(LEAST_TILE_ROWS) * MAX_STREAMED_TOKENS * size_of::<f32>())
}

impl Streamed {
    pub fn new(device: &Rc<Device>) -> Self {
        let modules = STREAM_TILES.map(|tile| Module::new(device, catalog::streamed_product(device.dtype, tile)));
        Self { multiprocessors: device.multiprocessors, modules }
    }

    pub fn load(&self) -> Result<()> {
        self.modules.iter().try_for_each(|module| module.load().map(drop))
    }

    pub fn run(&self, tuning: &Tuning, product: Product<'_>, ending: Ending<'_>, out: &Tensor) -> Result<()> {
        let Product { tokens, input, normed, weight, bias, scale } = product;
        let weight = weight.dense();
        let StreamPlan { tile_tokens, tile_rows, split, ring_kib, window_kib, handover } =
            tuning.plan(self.multiprocessors, tokens, weight.rows, weight.width);
        let tile =
            STREAM_TILES.iter().position(|&tile| tile == (tile_tokens, tile_rows)).expect("plans use known tiles");
        let (name, rows_an_output) = match ending {
            Ending::Plain if out.dtype == Dtype::F32 => (c"product_wide", 1),
            Ending::Plain => (c"product_plain", 1),
            Ending::Gated => (c"product_gated", 2),
            Ending::Residual(_) => (c"product_residual", 1),
        };
        let (outputs, tiles) = (weight.rows / rows_an_output, weight.rows.div_ceil(tile_rows));
        product.assert_fits(outputs, out);

        let stage_bytes = (tile_rows + tile_tokens) * BOX_COLUMNS * 2;
        let blocks = weight.width.div_ceil(BOX_COLUMNS).div_ceil(split);
        let stages = (ring_kib * 1024 / stage_bytes).clamp(2, MAX_STAGES).min(blocks);
        let sum_bytes = tile_tokens * (tile_rows + 4) * size_of::<f32>();
        let pending = normed.and_then(|normed| Some((normed.squares.address, normed.pending?)));
        let mut arguments = Arguments {
            weights: tensor_map(weight, BOX_ROWS)?,
            input: tensor_map(input, tile_tokens)?,
            out: out.address(),
            bias: address_or_null(bias),
            input_squares: pending.map_or(0, |(squares, _)| squares),
            next_weight: 0,
            next_normed: 0,
            next_squares: 0,
            tokens: tokens as u32,
            outputs: outputs as u32,
            columns: weight.width as u32,
            out_stride: out.stride as u32,
            stages: stages as u32,
            window: (window_kib * 1024 / (tile_rows * BOX_COLUMNS * 2)).clamp(1, stages) as u32,
            handover,
            input_parts: pending.map_or(0, |(_, scale)| scale.parts as u32),
            square_stride: MAX_STREAMED_TOKENS as u32,
            epsilon: pending.map_or(0.0, |(_, scale)| scale.epsilon),
            scale,
        };
        if let Ending::Residual(Some((norm, next))) = ending {
            assert!(norm.weight.width == outputs && next.values.stride == out.stride && tokens <= next.values.rows);
            arguments.next_weight = norm.weight.address();
            arguments.next_normed = next.values.address();
            arguments.next_squares = next.squares.address;
            next.pending = Some(PendingScale { parts: tiles, epsilon: norm.epsilon });
        }
        let launch = Launch::new([split, tiles, tokens.div_ceil(tile_tokens)], 2 * tile_rows + 96)
            .shared((stages * stage_bytes).max(sum_bytes) + ALIGNMENT_SLACK)
            .cluster(split);
        // SAFETY: the layout is the kernel's `Arguments`, and the sizes were checked above.
        unsafe { self.modules[tile].launch(name, launch, &arguments) }
    }
}
