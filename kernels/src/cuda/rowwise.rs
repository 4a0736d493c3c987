//! Launches the kernels of `rowwise.cu`.

use std::rc::Rc;

use super::catalog;
use super::device::Device;
use super::kernel::{Launch, Module};
use super::memory::Address;
use super::tensors::Tensor;
use crate::{Gate, Result};

pub struct Rowwise(Module);

/// The part of a random tensor that some rows of a matrix hold.
pub struct RandomRows {
    pub first_row: usize,
    pub rows: usize,
    pub seed: u64,
    pub deviation: f32,
    pub first_index: u64,
    pub index_stride: usize,
}

/// `Gate` in `gate.cuh`.
#[repr(C)]
pub struct GateArgument(u32, f32);

impl From<Gate> for GateArgument {
    fn from(gate: Gate) -> Self {
        match gate {
            Gate::Silu => Self(0, 0.0),
            Gate::ClampedGelu { limit } => Self(1, limit),
        }
    }
}

/// One block a row. A few rows get a thread for each vector, to finish soon; many get fewer, to fill the card.
pub fn row_launch(rows: usize, stride: usize) -> Launch {
    let vectors_a_thread = if rows > 512 { 4 } else { 1 };
    Launch::new([rows, 1, 1], stride.div_ceil(8 * vectors_a_thread).next_multiple_of(32).min(512))
}

impl Rowwise {
    pub fn new(device: &Rc<Device>) -> Self {
        Self(Module::new(device, catalog::rowwise(device.dtype)))
    }

    pub fn embed(
        &self,
        table: &Tensor,
        first_token: usize,
        scale: f32,
        inputs: [Address; 2],
        rows: usize,
        out: &Tensor,
    ) -> Result<()> {
        #[repr(C)]
        struct Arguments([Address; 4], [u32; 3], f32);
        assert!(table.width == out.width && rows <= out.rows);
        let [tokens, last_chosen] = inputs;
        let arguments = Arguments(
            [table.address(), tokens, last_chosen, out.address()],
            [first_token, table.rows, out.stride].map(|size| size as u32),
            scale,
        );
        // SAFETY: the layout is `EmbedArguments`, and the sizes were checked above.
        unsafe { self.0.launch(c"embed", row_launch(rows, out.stride), &arguments) }
    }

    pub fn gate(&self, gate_and_up: &Tensor, gate: Gate, rows: usize, out: &Tensor) -> Result<()> {
        #[repr(C)]
        struct Arguments([Address; 2], [u32; 3], GateArgument);
        assert!(gate_and_up.width == 2 * out.width && rows <= out.rows.min(gate_and_up.rows));
        let arguments = Arguments(
            [gate_and_up.address(), out.address()],
            [out.width, gate_and_up.stride, out.stride].map(|size| size as u32),
            gate.into(),
        );
        // SAFETY: the layout is `GateArguments`, and the sizes were checked above.
        unsafe { self.0.launch(c"gate", Launch::new([rows, out.width.div_ceil(8 * 256), 1], 256), &arguments) }
    }

    pub fn clamp(&self, values: &Tensor, rows: usize, limit: f32) -> Result<()> {
        #[repr(C)]
        struct Arguments(Address, u32, f32);
        assert!(rows <= values.rows);
        let arguments = Arguments(values.address(), values.stride as u32, limit);
        // SAFETY: the layout is `ClampArguments`, and the size was checked above.
        unsafe { self.0.launch(c"clamp", row_launch(rows, values.stride), &arguments) }
    }

    pub fn bias_logits(&self, logits: &Tensor, rows: usize, bias: &Tensor) -> Result<()> {
        #[repr(C)]
        struct Arguments([Address; 2], [u32; 2]);
        assert!(rows <= logits.rows && bias.width <= logits.width);
        let arguments = Arguments([logits.address(), bias.address()], [bias.width as u32, logits.stride as u32]);
        // SAFETY: the layout is `BiasArguments`, and the sizes were checked above.
        unsafe { self.0.launch(c"bias_logits", Launch::new([rows, bias.width.div_ceil(512), 1], 512), &arguments) }
    }

    /// `gathered` holds `rows` rows shaped like `part`'s from each rank in turn.
    pub fn join_columns(&self, gathered: &Tensor, part: &Tensor, rows: usize, whole: &Tensor) -> Result<()> {
        #[repr(C)]
        struct Arguments([Address; 2], [u32; 4]);
        assert!(rows <= whole.rows && whole.width.div_ceil(part.width) * part.stride <= gathered.stride);
        let arguments = Arguments(
            [gathered.address(), whole.address()],
            [part.width, part.stride, whole.width, whole.stride].map(|size| size as u32),
        );
        // SAFETY: the layout is `JoinArguments`, and the sizes were checked above.
        unsafe { self.0.launch(c"join_columns", Launch::new([rows, whole.width.div_ceil(512), 1], 512), &arguments) }
    }

    pub fn fill_random(&self, matrix: &Tensor, part: RandomRows) -> Result<()> {
        #[repr(C)]
        struct Arguments([u64; 4], [u32; 2], f32);
        assert!(part.first_row + part.rows <= matrix.rows);
        let start = matrix.row_address(part.first_row);
        let arguments = Arguments(
            [start, part.seed, part.first_index, part.index_stride as u64],
            [matrix.width as u32, matrix.stride as u32],
            part.deviation,
        );
        // SAFETY: the layout is `RandomArguments`, and the sizes were checked above.
        unsafe { self.0.launch(c"fill_random", Launch::new([part.rows, 1, 1], 256), &arguments) }
    }
}
