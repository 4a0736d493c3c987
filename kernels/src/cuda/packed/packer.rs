//! Launches the kernels of `pack.cu`.

use std::cell::OnceCell;
use std::ffi::CStr;
use std::rc::Rc;

use super::format::{BLOCK_COLUMNS, Format, Layout, Weights};
use crate::cuda::catalog;
use crate::cuda::compile::{Program, source};
use crate::cuda::device::Device;
use crate::cuda::expert_products::Tiles;
use crate::cuda::kernel::{Launch, Module};
use crate::cuda::memory::{Address, DeviceBuffer};
use crate::cuda::rowwise::{Rowwise, row_launch};
use crate::cuda::tensors::Tensor;
use crate::cuda::upload::Uploader;
use crate::{Dtype, Error, PackedBlock, Quantisation, Result, WeightBlock};

const STAGING_BYTES: usize = 16 << 20;

pub fn program(dtype: Dtype) -> Program {
    catalog::program(source!("pack.cu"), dtype, &[])
}

/// Where a matrix of `rows` rows lies, padding included.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub buffer: &'a DeviceBuffer,
    pub offset: usize,
    pub rows: usize,
    pub columns: usize,
}

/// Rows of an input, as some packed weights need them.
pub struct InputRoom {
    pub values: Tensor,
    pub scales: DeviceBuffer,
}

impl InputRoom {
    /// In elements, of which each holds two columns in FP8.
    pub fn width(layout: &Layout, blocks: usize, fp8: bool) -> usize {
        blocks * if layout.reordered { BLOCK_COLUMNS } else { usize::from(fp8 && layout.takes_fp8) * BLOCK_COLUMNS / 2 }
    }

    pub fn new(device: &Rc<Device>, rows: usize, width: usize) -> Result<Self> {
        let scales = DeviceBuffer::zeroed(device, rows * size_of::<f32>())?;
        Ok(Self { values: Tensor::zeroed(device, device.dtype, rows, width)?, scales })
    }
}

/// The experts' side of a product.
#[derive(Clone, Copy)]
pub struct Routed {
    /// The weights of each slot.
    pub slots: Address,
    pub tiles: Tiles,
    pub pairs_an_input: usize,
}

#[repr(C)]
pub struct UnpackArguments {
    pub weights: Weights,
    /// The batch's tokens and each slot's last choice, or null for each row in turn.
    pub inputs: [Address; 2],
    pub out: Address,
    pub table: [u8; 32],
    pub first_token: u32,
    pub rows: u32,
    pub width: u32,
    pub stride: u32,
    pub clears: u32,
    pub scale: f32,
}

/// Nothing is compiled or reserved before the first packed weights arrive.
pub struct Packer {
    device: Rc<Device>,
    module: OnceCell<Module>,
    /// Plain rows, and records. They are kept, since experts also move while the model serves.
    staging: Option<(Tensor, DeviceBuffer)>,
}

impl Packer {
    pub fn new(device: &Rc<Device>) -> Self {
        Self { device: device.clone(), module: OnceCell::new(), staging: None }
    }

    fn module(&self) -> &Module {
        self.module.get_or_init(|| Module::new(&self.device, program(self.device.dtype)))
    }

    /// Each block is of this format, and comes with its first row.
    pub fn pack(
        &mut self,
        (uploader, rowwise): (&mut Uploader, &Rowwise),
        format: &Format,
        blocks: &[(usize, WeightBlock<'_>)],
        Place { buffer, offset, rows, columns }: Place<'_>,
    ) -> Result<Weights> {
        #[repr(C)]
        struct Arguments(Weights, [Address; 2], [u32; 4]);
        let (weights, [_, order_start, bytes]) =
            (format.layout.weights(buffer.address + offset as u64, rows), format.layout.ends(rows));
        buffer.clear(offset, bytes)?;
        if format.layout.reordered {
            buffer.write(offset + order_start, &format.order)?;
        }
        let (leading, code_bytes) = (format.leading_columns(columns), format.layout.blocks * BLOCK_COLUMNS);
        let (record_bytes, stride) = (code_bytes + leading.len() * size_of::<[f32; 2]>(), columns.next_multiple_of(8));
        let rows_at_once = STAGING_BYTES / record_bytes.max(stride);
        if rows_at_once == 0 {
            return Err(Error::Unsupported(format!("a matrix of {columns} columns is too wide for CUDA")));
        }
        let (room, records) = match self.staging.take() {
            Some(staging) => staging,
            None => (
                Tensor::zeroed(&self.device, self.device.dtype, 1, STAGING_BYTES)?,
                DeviceBuffer::zeroed(&self.device, STAGING_BYTES)?,
            ),
        };
        let plain = Tensor { rows: rows_at_once, width: columns, stride, ..room };
        for (first_row, block) in blocks {
            assert!(first_row + block.rows() <= rows);
            for start in (0..block.rows()).step_by(rows_at_once) {
                let count = rows_at_once.min(block.rows() - start);
                let sizes = [first_row + start, record_bytes, columns, stride].map(|size| size as u32);
                let arguments = Arguments(weights, [records.address, plain.address()], sizes);
                // SAFETY: the layout is `PackArguments`, and the staging buffers hold `rows_at_once` rows.
                let launch = |name| unsafe { self.module().launch(name, Launch::new([count, 1, 1], 256), &arguments) };
                match *block {
                    WeightBlock::Packed(packed) => {
                        let groups: Vec<_> =
                            leading.iter().map(|column| column.map(|it| packed.groups.of(it))).collect();
                        uploader.write_rows(&records, 0, count, record_bytes, |row, record| {
                            let (codes, factors) = record.split_at_mut(code_bytes);
                            write_codes(packed.row(start + row, columns), &format.order, codes);
                            write_factors(&packed, start + row, &groups, factors);
                        })?;
                    }
                    WeightBlock::Quantised { source, to } => {
                        uploader.fill(rowwise, &plain_rows(source, start, count), &plain, 0)?;
                        launch(if to == Quantisation::Fp8 { c"round_to_fp8" } else { c"round_to_int4" })?;
                    }
                    _ => uploader.fill(rowwise, &plain_rows(block, start, count), &plain, 0)?,
                }
                launch(c"pack_rows")?;
            }
        }
        self.staging = Some((plain, records));
        // A product reads its weights before it waits for earlier kernels.
        self.device.may_overlap.set(false);
        Ok(weights)
    }

    /// # Safety
    /// `arguments.out` holds `rows` rows of the weights' columns.
    pub unsafe fn unpack(&self, arguments: &UnpackArguments, rows: usize) -> Result<()> {
        let threads = (arguments.width as usize).div_ceil(16).next_multiple_of(32).min(256);
        // SAFETY: the layout is the kernel's, and the caller vouches for the sizes.
        unsafe { self.module().launch(c"unpack_rows", Launch::new([rows, 1, 1], threads), arguments) }
    }

    /// Rounds `rows` rows to FP8.
    pub fn round_input(&self, weights: Weights, input: (&Tensor, usize), rows: usize, room: &InputRoom) -> Result<()> {
        assert!(rows <= room.values.rows && input.1 + rows <= input.0.rows);
        self.prepare(c"round_input", row_launch(rows, input.0.stride), weights, None, input, room)
    }

    /// Of `rows` rows, or of the tiles with up to that many each.
    pub fn order_input(
        &self,
        weights: Weights,
        routed: Option<Routed>,
        input: (&Tensor, usize),
        rows: usize,
        room: &InputRoom,
    ) -> Result<()> {
        assert!(routed.is_some() || (rows <= room.values.rows && input.1 + rows <= input.0.rows));
        let grid = routed.map_or([rows, 1, 1], |routed| [routed.tiles.most, rows, 1]);
        self.prepare(c"order_columns", Launch::new(grid, 512), weights, routed, input, room)
    }

    fn prepare(
        &self,
        name: &'static CStr,
        launch: Launch,
        weights: Weights,
        routed: Option<Routed>,
        (input, first_row): (&Tensor, usize),
        room: &InputRoom,
    ) -> Result<()> {
        #[repr(C)]
        struct Arguments(Weights, [Address; 5], [u32; 4]);
        let (slots, tiles, pairs_an_input) =
            routed.map_or((0, 0, 1), |it| (it.slots, it.tiles.address, it.pairs_an_input));
        let arguments = Arguments(
            weights,
            [slots, tiles, input.row_address(first_row), room.values.address(), room.scales.address],
            [input.width, input.stride, room.values.stride, pairs_an_input].map(|size| size as u32),
        );
        // SAFETY: the layout is `InputArguments`, and the room was made for these weights.
        unsafe { self.module().launch(name, launch, &arguments) }
    }
}

fn plain_rows<'a>(block: &WeightBlock<'a>, first: usize, count: usize) -> WeightBlock<'a> {
    let mut part = *block;
    match &mut part {
        WeightBlock::Stored(stored) => {
            (stored.bytes, stored.rows) = (&stored.bytes[first * stored.row_stride * stored.dtype.bytes()..], count);
        }
        WeightBlock::Random { rows, first_index, row_stride, .. } => {
            (*rows, *first_index) = (count, *first_index + (first * *row_stride) as u64);
        }
        WeightBlock::Packed(_) | WeightBlock::Quantised { .. } => unreachable!("the block is plain"),
    }
    part
}

fn write_codes(row: &[u8], order: &[u32], codes: &mut [u8]) {
    if order.is_empty() {
        codes[..row.len()].copy_from_slice(row);
        codes[row.len()..].fill(0);
    } else {
        codes.iter_mut().zip(order).for_each(|(code, &column)| *code = row.get(column as usize).copied().unwrap_or(0));
    }
}

fn write_factors(block: &PackedBlock<'_>, row: usize, groups: &[Option<usize>], factors: &mut [u8]) {
    let first = row * block.groups_a_row();
    for (to, group) in factors.as_chunks_mut::<8>().0.iter_mut().zip(groups) {
        let pair = |group| [block.scales[first + group], block.offsets.map_or(0.0, |offsets| offsets[first + group])];
        *to = bytemuck::cast(group.map_or([0.0f32; 2], pair));
    }
}
