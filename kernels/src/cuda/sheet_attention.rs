//! Attention within a sheet. It lays the keys and values into pages of its own, and so runs on the prompts' kernels.

use std::cmp::Reverse;
use std::rc::Rc;

use super::attention::{HeadAttention, KvPool, Operands, StagedWork};
use super::attention_work::{PromptTile, tiles};
use super::device::Device;
use super::memory::DeviceBuffer;
use super::rope::{self, Rope};
use super::tensors::Tensor;
use crate::{AttentionShape, Error, PAGE_TOKENS, Reach, Result, Segment, SheetAttentionShape};

/// The most that a grid can be long in its second dimension.
const TILES_A_LAUNCH: usize = 65_535;

pub struct SheetAttention {
    kernels: HeadAttention,
    most_rows: usize,
    pool: KvPool,
    pages: DeviceBuffer,
    tiles: DeviceBuffer,
    windows: DeviceBuffer,
    places: DeviceBuffer,
    /// As last arranged.
    rows: usize,
    tile_count: usize,
}

impl SheetAttention {
    pub(super) fn new(device: &Rc<Device>, shape: SheetAttentionShape, hopper: bool) -> Result<Self> {
        let SheetAttentionShape { heads, head_size, scale, most_rows } = shape;
        let shape = AttentionShape { scale, reach: Reach::Cross, ..AttentionShape::plain(heads, heads, head_size) };
        let kernels = HeadAttention::within_sheets(device, shape, hopper)?;
        let in_order: Vec<u32> = (0..most_rows.div_ceil(PAGE_TOKENS) as u32).collect();
        let pages = DeviceBuffer::zeroed(device, size_of_val(&*in_order))?;
        pages.write(0, &in_order)?;
        let for_each_row = |bytes: usize| DeviceBuffer::zeroed(device, most_rows * bytes);
        Ok(Self {
            pool: KvPool::new(device, in_order.len() * kernels.page_bytes())?,
            kernels,
            most_rows,
            pages,
            tiles: for_each_row(size_of::<PromptTile>())?,
            windows: for_each_row(size_of::<u32>())?,
            places: for_each_row(size_of::<[u32; 4]>())?,
            rows: 0,
            tile_count: 0,
        })
    }

    pub(super) fn arrange(&mut self, segments: &[Segment], positions: &[[u32; 3]]) -> Result<()> {
        let rows: usize = segments.iter().map(|segment| segment.queries.len()).sum();
        let inside = |it: &Segment| it.queries.end <= rows && it.keys.end <= rows && !it.keys.is_empty();
        // The longest work starts first, so that the card drains evenly.
        let mut segments: Vec<_> = segments.iter().collect();
        segments.sort_by_key(|segment| Reverse(segment.keys.len()));
        let all_tiles = segments.iter().flat_map(|it| tiles(it.queries.clone(), 0, |_| it.keys.end.saturating_sub(1)));
        let all_tiles: Vec<_> = all_tiles.collect();
        if rows > self.most_rows || all_tiles.len() > TILES_A_LAUNCH || !segments.iter().copied().all(inside) {
            let (count, most) = (segments.len(), self.most_rows);
            return Err(Error::Unsupported(format!(
                "{count} segments of {rows} rows do not fit attention over {most}"
            )));
        }
        let mut windows = vec![0; rows];
        segments.iter().for_each(|segment| windows[segment.queries.clone()].fill(segment.keys.len() as u32));
        (self.rows, self.tile_count) = (rows, all_tiles.len());
        self.tiles.write(0, &all_tiles)?;
        self.windows.write(0, &windows)?;
        self.places.write(0, &positions.iter().copied().map(rope::place).collect::<Vec<_>>())
    }

    pub(super) fn width(&self) -> usize {
        self.kernels.shape.output_width()
    }

    pub(super) fn attend(&self, rope: Option<&Rope>, qkv: &Tensor, out: &Tensor) -> Result<()> {
        assert!(qkv.rows == self.rows && out.rows == self.rows);
        let work = StagedWork {
            pages: self.pages.address,
            places: self.places.address,
            windows: self.windows.address,
            tiles: self.tiles.address,
            tile_count: self.tile_count,
            ..StagedWork::default()
        };
        self.kernels.attend(&work, Operands { rope, head_norms: [None; 2], qkv, pool: &self.pool, out })
    }
}
