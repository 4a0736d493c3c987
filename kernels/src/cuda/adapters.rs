//! Sorts a batch's rows by adapter, and launches `adapters.cu` around a projection.

use std::rc::Rc;

use bytemuck::{Pod, Zeroable};

use super::device::Device;
use super::kernel::{Launch, Module};
use super::memory::{Address, DeviceBuffer};
use super::product::Product;
use super::rowwise::GateArgument;
use super::step::Staged;
use super::tensors::Tensor;
use super::tuning::MAX_STREAMED_TOKENS;
use super::{CudaBackend, catalog};
use crate::{AdapterShape, AdapterSlot, Batch, Error, Gate, Linear, LowRank, Result};

const TILE_ROWS: usize = 16;
const BLOCK_COLUMNS: usize = 1024;
const BLOCK_OUTPUTS: usize = 512;
const THREADS: usize = 256;
const HIGHEST_RANK: usize = 256;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Tile {
    slot: i32,
    rows: [u32; TILE_ROWS],
}

impl Tile {
    const EMPTY: Self = Self { slot: -1, rows: [u32::MAX; TILE_ROWS] };

    /// Each slot's last tile may be short, and so may that of the rows without an adapter.
    pub fn most(rows: usize, slots: usize) -> usize {
        rows.min(rows / TILE_ROWS + slots + 1)
    }

    /// Every one of the batch's `rows`, padding included, is in one tile.
    pub fn sort(batch: &Batch<'_>, rows: usize, slots: usize) -> Vec<Self> {
        let of_rows = batch.spans.iter().flat_map(|span| std::iter::repeat_n(span.adapter, span.tokens()));
        let mut sorted: Vec<(Option<AdapterSlot>, u32)> =
            of_rows.chain(std::iter::repeat(None)).zip(0..rows as u32).collect();
        sorted.sort_unstable();
        let runs = sorted.chunk_by(|one, other| one.0 == other.0).flat_map(|run| run.chunks(TILE_ROWS));
        let tile = |run: &[(Option<AdapterSlot>, u32)]| {
            assert!(run[0].0.is_none_or(|slot| (slot.0 as usize) < slots));
            let rows = std::array::from_fn(|index| run.get(index).map_or(u32::MAX, |&(_, row)| row));
            Self { slot: run[0].0.map_or(-1, |slot| slot.0 as i32), rows }
        };
        let mut tiles: Vec<_> = runs.map(tile).collect();
        if batch.graph_size.is_some() {
            tiles.resize(Self::most(rows, slots), Self::EMPTY);
        }
        tiles
    }
}

/// One projection's updates. Lower ranks, and parts without an update, are filled up with zeros.
pub struct Adapters {
    shape: AdapterShape,
    downs: Tensor,
    ups: Tensor,
}

impl Adapters {
    pub(super) fn load(&self, slot: AdapterSlot, updates: &[Option<LowRank<'_>>]) -> Result<()> {
        self.shape.check(slot, updates)?;
        let (rank, columns) = (self.ups.width, self.shape.columns);
        let (mut downs, mut ups) = (Vec::new(), Vec::new());
        for (update, rows) in updates.iter().zip(&self.shape.parts) {
            let (downs_end, ups_end) = (downs.len() + rank * columns, ups.len() + rows * rank);
            if let Some(update) = update {
                downs.extend_from_slice(update.down);
                for row in update.up.chunks_exact(update.rank) {
                    ups.extend_from_slice(row);
                    ups.resize(ups.len().next_multiple_of(rank), 0.0);
                }
            }
            downs.resize(downs_end, 0.0);
            ups.resize(ups_end, 0.0);
        }
        let slot = slot.0 as usize;
        self.downs.write_from(slot * downs.len() / columns, &downs)?;
        self.ups.write_from(slot * ups.len() / rank, &ups)
    }
}

#[repr(C)]
struct Arguments {
    tiles: Address,
    input: Address,
    input_squares: Address,
    downs: Address,
    ups: Address,
    narrowed: Address,
    base: Address,
    out: Address,
    columns: u32,
    input_stride: u32,
    base_stride: u32,
    out_stride: u32,
    input_parts: u32,
    square_stride: u32,
    rank: u32,
    parts: u32,
    part_ends: [u32; AdapterShape::MAX_PARTS],
    epsilon: f32,
    scale: f32,
    gate: GateArgument,
}

/// What all projections' updates share.
pub struct AdapterKernels {
    module: Module,
    narrowed: DeviceBuffer,
}

impl AdapterKernels {
    pub fn new(device: &Rc<Device>) -> Result<Self> {
        Ok(Self {
            module: Module::new(device, catalog::adapters(device.dtype)),
            narrowed: DeviceBuffer::zeroed(device, 0)?,
        })
    }

    /// No graph may have been recorded.
    pub fn make_room(&mut self, device: &Rc<Device>, shape: AdapterShape, tokens: usize) -> Result<Adapters> {
        let (rank, parts) = (shape.rank.next_multiple_of(16), shape.parts.len());
        if !(1..=HIGHEST_RANK).contains(&rank) || !(1..=AdapterShape::MAX_PARTS).contains(&parts) {
            return Err(Error::Unsupported(format!(
                "adapters of rank {} on {parts} matrices cannot run on CUDA, which takes ranks up to {HIGHEST_RANK}",
                shape.rank
            )));
        }
        let values = Tile::most(tokens, shape.slots) * shape.columns.div_ceil(BLOCK_COLUMNS) * TILE_ROWS * parts * rank;
        if values * size_of::<f32>() > self.narrowed.bytes {
            self.narrowed = DeviceBuffer::zeroed(device, values * size_of::<f32>())?;
        }
        Ok(Adapters {
            downs: Tensor::zeroed(device, device.dtype, shape.slots * parts * rank, shape.columns)?,
            ups: Tensor::zeroed(device, device.dtype, shape.slots * shape.parts.iter().sum::<usize>(), rank)?,
            shape,
        })
    }

    /// Starts on the updates of `product`, which may run before they are finished.
    fn start<'a>(
        &'a self,
        (tiles, count): (Address, usize),
        adapters: &Adapters,
        product: Product<'_>,
    ) -> Result<Started<'a>> {
        let (AdapterShape { columns, parts, .. }, rank) = (&adapters.shape, adapters.ups.width);
        assert!(*columns == product.input.width && parts.iter().sum::<usize>() == product.weight.rows);
        let pending = product.normed.and_then(|normed| Some((normed.squares.address, normed.pending?)));
        let arguments = Arguments {
            tiles,
            input: product.input.address(),
            input_squares: pending.map_or(0, |(squares, _)| squares),
            downs: adapters.downs.address(),
            ups: adapters.ups.address(),
            narrowed: self.narrowed.address,
            base: 0,
            out: 0,
            columns: *columns as u32,
            input_stride: product.input.stride as u32,
            base_stride: 0,
            out_stride: 0,
            input_parts: pending.map_or(0, |(_, scale)| scale.parts as u32),
            square_stride: MAX_STREAMED_TOKENS as u32,
            rank: rank as u32,
            parts: parts.len() as u32,
            part_ends: std::array::from_fn(|part| parts.iter().take(part + 1).sum::<usize>() as u32),
            epsilon: pending.map_or(0.0, |(_, scale)| scale.epsilon),
            scale: product.scale,
            gate: Gate::Silu.into(),
        };
        let launch = Launch::new([count, parts.len() * rank / 16, columns.div_ceil(BLOCK_COLUMNS)], THREADS);
        // SAFETY: the layout is `Arguments`; the sizes were checked above, and `make_room` left room for the result.
        unsafe { self.module.launch(c"narrow_input", launch, &arguments) }?;
        Ok(Started { module: &self.module, tiles: count, arguments })
    }
}

/// None where the step or the projection has no adapters.
pub fn start_updates<'a>(
    kernels: &'a Option<AdapterKernels>,
    staged: &Staged,
    linear: &Linear<CudaBackend>,
    product: Product<'_>,
) -> Result<Option<Started<'a>>> {
    let needed = kernels.as_ref().zip(staged.adapter_tiles).zip(linear.adapters.as_ref());
    needed.map(|((kernels, tiles), adapters)| kernels.start(tiles, adapters, product)).transpose()
}

pub struct Started<'a> {
    module: &'a Module,
    tiles: usize,
    arguments: Arguments,
}

impl Started<'_> {
    pub fn add_to(self, out: &Tensor) -> Result<()> {
        self.finish(c"add_updates", Gate::Silu, out, out)
    }

    /// `both` holds the projection's own result.
    pub fn gate(self, gate: Gate, both: &Tensor, out: &Tensor) -> Result<()> {
        assert!(both.width == 2 * out.width);
        self.finish(c"gate_updated", gate, both, out)
    }

    fn finish(self, name: &'static std::ffi::CStr, gate: Gate, base: &Tensor, out: &Tensor) -> Result<()> {
        let Arguments { parts, rank, part_ends, .. } = self.arguments;
        assert!(base.width == part_ends[AdapterShape::MAX_PARTS - 1] as usize);
        let arguments = Arguments {
            base: base.address(),
            out: out.address(),
            base_stride: base.stride as u32,
            out_stride: out.stride as u32,
            gate: gate.into(),
            ..self.arguments
        };
        let launch = Launch::new([self.tiles, out.width.div_ceil(BLOCK_OUTPUTS), 1], THREADS)
            .shared(TILE_ROWS * (parts * rank) as usize * out.dtype.bytes());
        // SAFETY: the layout is `Arguments`, and the widths were checked above.
        unsafe { self.module.launch(name, launch, &arguments) }
    }
}
