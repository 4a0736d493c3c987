//! Packed experts. Each slot has a format and a place of its own, which a table on the device gives to the kernel.
//! A product is one launch for each format among them, which leaves out the others' tiles.

use std::rc::Rc;

use super::format::{BAND_ROWS, Format, Layout, TILE_ROWS, Weights};
use super::matrix::Widened;
use super::packer::{InputRoom, Place, Routed};
use super::plan::PackedTuning;
use super::product::{Ending, PackedProducts, Work};
use crate::cuda::catalog::ExpertTiling;
use crate::cuda::device::Device;
use crate::cuda::expert_products::{SPARE_ROWS, Tiles};
use crate::cuda::memory::DeviceBuffer;
use crate::cuda::rowwise::Rowwise;
use crate::cuda::tensors::Tensor;
use crate::cuda::upload::Uploader;
use crate::{Error, ExpertShape, ExpertWeights, Result, WeightBlock};

/// Slots share allocations of about this size, since the driver rounds each up to 2 MiB.
const CHUNK_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, Default)]
struct Region {
    chunk: usize,
    offset: usize,
    bytes: usize,
}

/// One of the two matrices, of every slot.
struct Shelf {
    /// With padding, which puts the up rows on a band of their own.
    rows: usize,
    columns: usize,
    ending: Ending,
    table: DeviceBuffer,
    regions: Vec<Region>,
    chunks: Vec<DeviceBuffer>,
    /// What is left of the last chunk.
    free: Region,
    /// For each kind and number of groups, one that covers all its slots.
    layouts: Vec<Layout>,
    room: Option<InputRoom>,
}

pub struct PackedExperts {
    shape: ExpertShape,
    shelves: [Shelf; 2],
    /// For each pair.
    gated: Tensor,
    /// A graph may hold the launches from then on, so they must not change.
    is_settled: bool,
}

impl Shelf {
    /// A slot keeps its region while that is large enough.
    fn region(&mut self, device: &Rc<Device>, slot: usize, bytes: usize) -> Result<Region> {
        if self.regions[slot].bytes < bytes {
            if self.free.bytes < bytes {
                let empty = self.regions.iter().filter(|region| region.bytes == 0).count();
                let room = bytes * empty.min(CHUNK_BYTES / bytes).max(1);
                self.chunks.push(DeviceBuffer::zeroed(device, room)?);
                self.free = Region { chunk: self.chunks.len() - 1, offset: 0, bytes: room };
            }
            self.regions[slot] = Region { bytes, ..self.free };
            self.free = Region { offset: self.free.offset + bytes, bytes: self.free.bytes - bytes, ..self.free };
        }
        Ok(self.regions[slot])
    }

    /// The layouts that would also cover this format.
    fn covering(&self, format: &Format) -> Vec<Layout> {
        let (new, mut layouts) = (Layout { blocks: format.most_blocks, ..format.layout }, self.layouts.clone());
        match layouts.iter_mut().find(|known| (known.kind, known.groups) == (new.kind, new.groups)) {
            Some(known) => {
                known.takes_fp8 &= new.takes_fp8;
                known.reordered |= new.reordered;
                known.blocks = known.blocks.max(new.blocks);
            }
            None => layouts.push(new),
        }
        layouts
    }

    fn reordered(&self) -> bool {
        self.layouts.iter().any(|layout| layout.reordered)
    }

    fn rounds_input(&self, products: &PackedProducts, tuning: &PackedTuning, tokens: usize) -> bool {
        matches!(&self.layouts[..], [only] if tuning.rounds_input(products.card, only, self.rows * self.columns, tokens))
    }
}

impl PackedExperts {
    pub(in crate::cuda) fn new(device: &Rc<Device>, shape: ExpertShape, pairs: usize) -> Result<Self> {
        let ExpertShape { hidden_size, intermediate_size: inner, slots, .. } = shape;
        let shelf = |rows, columns, ending| {
            let (table, regions) =
                (DeviceBuffer::zeroed(device, slots * size_of::<Weights>())?, vec![Region::default(); slots]);
            let (chunks, free, layouts) = Default::default();
            Ok(Shelf { rows, columns, ending, table, regions, chunks, free, layouts, room: None })
        };
        Ok(Self {
            shape,
            shelves: [
                shelf(2 * inner.next_multiple_of(BAND_ROWS), hidden_size, Ending::Gated)?,
                shelf(hidden_size, inner, Ending::Plain)?,
            ],
            gated: Tensor::zeroed(device, device.dtype, pairs + SPARE_ROWS, inner)?,
            is_settled: false,
        })
    }

    pub(in crate::cuda) fn load(
        &mut self,
        products: &mut PackedProducts,
        (uploader, rowwise): (&mut Uploader, &Rowwise),
        slot: usize,
        ExpertWeights { gate, up, down }: ExpertWeights<'_>,
    ) -> Result<()> {
        let ExpertShape { hidden_size: hidden, intermediate_size: inner, slots, .. } = self.shape;
        assert!(slot < slots && [gate.rows(), up.rows(), down.rows()] == [inner, inner, hidden]);
        let differ = Format::of(&gate, hidden)? != Format::of(&up, hidden)?;
        let widened = differ.then(|| [gate, up].map(|block| Widened::new(block, hidden)));
        let [gate, up] = widened.as_ref().map_or([gate, up], |both| both.each_ref().map(Widened::block));
        let matrices: [&[(usize, WeightBlock<'_>)]; 2] = [&[(0, gate), (self.shelves[0].rows / 2, up)], &[(0, down)]];
        for (shelf, blocks) in self.shelves.iter_mut().zip(matrices) {
            let (rows, columns) = (shelf.rows, shelf.columns);
            let format = Format::of(&blocks[0].1, columns)?;
            let layouts = shelf.covering(&format);
            if layouts != shelf.layouts {
                if self.is_settled {
                    return Err(Error::Unsupported(format!(
                        "an expert in {:?} cannot move to a GPU that started with none like it; do not rebalance the \
                         experts of this checkpoint",
                        format.layout
                    )));
                }
                layouts.iter().try_for_each(|layout| products.expect(layout))?;
                shelf.layouts = layouts;
                let width = |layout: &Layout| {
                    InputRoom::width(
                        &Layout { reordered: shelf.reordered(), ..*layout },
                        layout.blocks,
                        products.card.hopper,
                    )
                };
                let width = shelf.layouts.iter().map(width).max().filter(|&width| width > 0);
                shelf.room = width.map(|width| InputRoom::new(&products.device, self.gated.rows, width)).transpose()?;
            }
            let Region { chunk, offset, .. } = shelf.region(&products.device, slot, format.layout.ends(rows)[2])?;
            let place = Place { buffer: &shelf.chunks[chunk], offset, rows, columns };
            let weights = products.packer.pack((uploader, rowwise), &format, blocks, place)?;
            shelf.table.write(slot * size_of::<Weights>(), &[weights])?;
        }
        Ok(())
    }

    /// Fixes the formats, and gives each spare slot its memory before the KV cache takes what is left.
    pub(in crate::cuda) fn settle(&mut self, products: &PackedProducts) -> Result<()> {
        self.is_settled = true;
        for shelf in &mut self.shelves {
            let largest = shelf.regions.iter().map(|region| region.bytes).max().unwrap_or(0);
            for slot in 0..shelf.regions.len() {
                if shelf.regions[slot].bytes == 0 {
                    shelf.region(&products.device, slot, largest)?;
                }
            }
        }
        Ok(())
    }

    /// The narrowest tiles that hold this many tokens, or the widest. Their width also names their kernel.
    pub(in crate::cuda) fn kernel_for(
        &self,
        products: &PackedProducts,
        tuning: &PackedTuning,
        tokens: f32,
    ) -> (usize, ExpertTiling) {
        let tokens = tokens.ceil() as usize;
        let fp8_input = self.shelves.iter().all(|shelf| shelf.rounds_input(products, tuning, tokens));
        let tile_tokens = products.card.tile_tokens(tokens, fp8_input);
        (tile_tokens, ExpertTiling::of_tokens(tile_tokens))
    }

    /// As for plain experts. `pairs` counts those of other ranks too.
    pub(in crate::cuda) fn run(
        &self,
        products: &PackedProducts,
        tuning: &PackedTuning,
        (tiles, pairs): (Tiles, usize),
        input: &Tensor,
        results: &Tensor,
    ) -> Result<()> {
        let first_pairs_an_input = if tiles.sorted { 1 } else { self.shape.routing.chosen };
        let operands = [(input, &self.gated, first_pairs_an_input), (&self.gated, results, 1)];
        for (shelf, (input, out, pairs_an_input)) in self.shelves.iter().zip(operands) {
            assert!(input.width == shelf.columns && out.rows == self.gated.rows && pairs <= out.rows);
            let (slots, tile_tokens, row_tiles) = (shelf.table.address, tiles.kernel, shelf.rows.div_ceil(TILE_ROWS));
            let fp8_input = shelf.rounds_input(products, tuning, tile_tokens);
            let room = shelf.room.as_ref().filter(|_| fp8_input || shelf.reordered());
            match room {
                Some(room) if fp8_input => {
                    products.packer.round_input(shelf.layouts[0].weights(0, 0), (input, 0), pairs, room)?
                }
                Some(room) => {
                    let (routed, rows) =
                        (Routed { slots, tiles, pairs_an_input }, if tiles.sorted { tile_tokens } else { 1 });
                    products.packer.order_input(Weights::default(), Some(routed), (input, 0), rows, room)?;
                }
                None => {}
            }
            for layout in &shelf.layouts {
                let work = Work {
                    weights: layout.weights(0, 0),
                    slots,
                    tiles: tiles.address,
                    input_scales: room.filter(|_| fp8_input).map_or(0, |room| room.scales.address),
                    out: out.address(),
                    token_tiles: tiles.most as u32,
                    row_tiles: row_tiles as u32,
                    // With the padding, which the sum reads.
                    outputs: out.stride as u32,
                    out_stride: out.stride as u32,
                    pairs_an_input: if room.is_some() { 1 } else { pairs_an_input as u32 },
                    // The gated product lets the next kernel start only after its own wait.
                    tiles_ready: u32::from(shelf.ending != Ending::Gated),
                    ending: shelf.ending,
                    scale: 1.0,
                    ..Work::default()
                };
                let plan = products.card.divide(tile_tokens, tiles.most * row_tiles, layout, fp8_input);
                // SAFETY: routing lists only pairs that the buffers hold, and the layout covers its kind's slots.
                unsafe { products.launch(layout, plan, room.map_or(input, |room| &room.values), work) }?;
            }
        }
        Ok(())
    }
}
