//! A packed matrix: loading it, its products, and reading its rows.

use std::rc::Rc;

use super::format::{BAND_ROWS, Format, Layout, TILE_ROWS, Weights};
use super::packer::{InputRoom, Place, UnpackArguments};
use super::plan::{PackedPlan, PackedTuning};
use super::product::{Ending, PackedProducts, Work};
use crate::cuda::memory::{Address, DeviceBuffer};
use crate::cuda::product::Product;
use crate::cuda::rowwise::Rowwise;
use crate::cuda::streamed;
use crate::cuda::tensors::{PendingScale, Tensor};
use crate::cuda::upload::Uploader;
use crate::{Dtype, Result, StoredBlock, WeightBlock};

/// A thread writes this many outputs at once, so a part starts on a multiple of it.
const OUTPUTS_AT_ONCE: usize = 4;

/// Consecutive rows of one format. Each is a launch of its own.
pub struct Part {
    first_row: usize,
    rows: usize,
    layout: Layout,
    weights: Weights,
    room: Option<Rc<InputRoom>>,
    _buffer: DeviceBuffer,
}

/// For the rare blocks that cannot stay packed beside their neighbours.
pub struct Widened<'a> {
    block: WeightBlock<'a>,
    values: Vec<f32>,
    columns: usize,
}

impl<'a> Widened<'a> {
    pub fn new(block: WeightBlock<'a>, columns: usize) -> Self {
        let values = match block {
            WeightBlock::Packed(it) => (0..it.rows * columns).map(|i| it.weight(i / columns, i % columns)).collect(),
            _ => Vec::new(),
        };
        Self { block, values, columns }
    }

    pub fn block(&self) -> WeightBlock<'_> {
        match self.block {
            WeightBlock::Packed(packed) => {
                let bytes = bytemuck::cast_slice(&self.values);
                WeightBlock::Stored(StoredBlock {
                    dtype: Dtype::F32,
                    bytes,
                    rows: packed.rows,
                    row_stride: self.columns,
                })
            }
            WeightBlock::Quantised { source, .. } => *source,
            plain => plain,
        }
    }
}

/// Blocks of one format, each with its first row among them.
struct Run<'a> {
    format: Format,
    rows: usize,
    blocks: Vec<(usize, WeightBlock<'a>)>,
}

impl Part {
    /// Whether the gate's rows and the up rows meet in one kernel.
    pub fn can_gate(parts: &[Self]) -> bool {
        matches!(parts, [part] if part.rows.is_multiple_of(2 * BAND_ROWS))
    }
}

impl PackedProducts {
    pub(in crate::cuda) fn load(
        &mut self,
        (uploader, rowwise): (&mut Uploader, &Rowwise),
        columns: usize,
        blocks: &[WeightBlock<'_>],
    ) -> Result<Vec<Part>> {
        let mut runs: Vec<Run<'_>> = Vec::new();
        for block in blocks.iter().filter(|block| block.rows() > 0) {
            let format = Format::of(block, columns)?;
            match runs.last_mut().filter(|run| run.format == format) {
                Some(run) => {
                    run.blocks.push((run.rows, *block));
                    run.rows += block.rows();
                }
                None => runs.push(Run { format, rows: block.rows(), blocks: vec![(0, *block)] }),
            }
        }
        if runs.iter().rev().skip(1).any(|run| !run.rows.is_multiple_of(OUTPUTS_AT_ONCE)) {
            let widened: Vec<_> = blocks.iter().map(|&block| Widened::new(block, columns)).collect();
            return self.load((uploader, rowwise), columns, &widened.iter().map(Widened::block).collect::<Vec<_>>());
        }
        let (mut parts, mut first_row) = (Vec::new(), 0);
        for Run { format, rows, blocks } in runs {
            let layout = format.layout;
            self.expect(&layout)?;
            let width = InputRoom::width(&layout, format.most_blocks, self.card.hopper);
            if width > self.room.as_ref().map_or(0, |room| room.values.width) {
                self.room = Some(Rc::new(InputRoom::new(&self.device, self.room_rows, width)?));
            }
            let buffer = DeviceBuffer::zeroed(&self.device, layout.ends(rows)[2])?;
            let place = Place { buffer: &buffer, offset: 0, rows, columns };
            let weights = self.packer.pack((uploader, rowwise), &format, &blocks, place)?;
            parts.push(Part {
                first_row,
                rows,
                layout,
                weights,
                room: self.room.clone().filter(|_| width > 0),
                _buffer: buffer,
            });
            first_row += rows;
        }
        Ok(parts)
    }

    /// Of the first part.
    pub(in crate::cuda) fn plan(
        &self,
        tuning: &PackedTuning,
        parts: &[Part],
        tokens: usize,
        columns: usize,
    ) -> Option<PackedPlan> {
        parts.first().map(|part| tuning.plan(self.card, &part.layout, tokens, (part.rows, columns)))
    }

    /// A gate or a next norm needs a single part.
    pub(in crate::cuda) fn run(
        &self,
        tuning: &PackedTuning,
        parts: &[Part],
        product: Product<'_>,
        ending: streamed::Ending<'_>,
        out: &Tensor,
    ) -> Result<()> {
        let Product { tokens, input, normed, weight, bias, scale } = product;
        let pending = normed.and_then(|normed| Some((normed.squares.address, normed.pending?)));
        let mut work = Work {
            input_squares: pending.map_or(0, |(squares, _)| squares),
            input_parts: pending.map_or(0, |(_, scale)| scale.parts as u32),
            epsilon: pending.map_or(0.0, |(_, scale)| scale.epsilon),
            columns: weight.width as u32,
            out_stride: out.stride as u32,
            pairs_an_input: 1,
            ending: match ending {
                streamed::Ending::Plain if out.dtype == Dtype::F32 => Ending::Float32,
                streamed::Ending::Plain => Ending::Plain,
                streamed::Ending::Gated => Ending::Gated,
                streamed::Ending::Residual(_) => Ending::Residual,
            },
            scale,
            ..Work::default()
        };
        let rows_an_output = if work.ending == Ending::Gated { 2 } else { 1 };
        assert!(rows_an_output == 1 || Part::can_gate(parts));
        product.assert_fits(weight.rows / rows_an_output, out);
        if let streamed::Ending::Residual(Some((norm, next))) = ending {
            assert!(parts.len() == 1 && norm.weight.width == weight.rows);
            assert!(next.values.stride == out.stride && tokens <= next.values.rows);
            (work.next_weight, work.next_normed) = (norm.weight.address(), next.values.address());
            work.next_squares = next.squares.address;
            next.pending = Some(PendingScale { parts: weight.rows.div_ceil(TILE_ROWS), epsilon: norm.epsilon });
        }
        for part @ Part { first_row, rows, layout, weights, .. } in parts {
            let plan = tuning.plan(self.card, layout, tokens.max(1), (*rows, weight.width));
            let room = part.room.as_deref().filter(|_| plan.fp8_input || layout.reordered);
            // A tower's rows may be more than the room holds.
            let at_once = room.map_or(usize::MAX, |room| room.values.rows);
            for first in (0..tokens).step_by(at_once) {
                let count = at_once.min(tokens - first);
                let work = Work {
                    weights: *weights,
                    input_scales: room.filter(|_| plan.fp8_input).map_or(0, |room| room.scales.address),
                    out: out.row_address(first) + (first_row * out.dtype.bytes()) as u64,
                    bias: bias.map_or(0, |bias| bias.address() + (first_row * bias.dtype.bytes()) as u64),
                    tokens: count as u32,
                    token_tiles: count.div_ceil(plan.tile_tokens) as u32,
                    row_tiles: rows.div_ceil(TILE_ROWS) as u32,
                    outputs: (rows / rows_an_output) as u32,
                    ..work
                };
                match room {
                    Some(room) if plan.fp8_input => self.packer.round_input(*weights, (input, first), count, room)?,
                    Some(room) => self.packer.order_input(*weights, None, (input, first), count, room)?,
                    None => {}
                }
                // SAFETY: the sizes were checked above.
                unsafe { self.launch(layout, plan, room.map_or(input, |room| &room.values), work) }?;
            }
        }
        Ok(())
    }

    /// As [`Rowwise::embed`]. With null `inputs`, the tokens are the rows' numbers.
    pub(in crate::cuda) fn unpack(
        &self,
        parts: &[Part],
        (first_token, scale): (usize, f32),
        inputs: [Address; 2],
        rows: usize,
        out: &Tensor,
    ) -> Result<()> {
        assert!(rows <= out.rows);
        parts.iter().try_for_each(|part| {
            let arguments = UnpackArguments {
                weights: part.weights,
                inputs,
                out: out.address(),
                table: part.layout.kind.table(out.dtype),
                first_token: (first_token + part.first_row) as u32,
                rows: part.rows as u32,
                width: out.width as u32,
                stride: out.stride as u32,
                clears: u32::from(part.first_row == 0),
                scale,
            };
            // SAFETY: the rows were checked above, and the kernel keeps within the width.
            unsafe { self.packer.unpack(&arguments, rows) }
        })
    }
}
