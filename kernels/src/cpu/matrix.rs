//! Weights, kept in their stored type and laid out in panels.

use half::{bf16, f16};

use super::buffer::Buffer;
use super::packed::PackedPanels;
use super::simd::{Element, LANES};
use super::team::Team;
use crate::{Dtype, Error, Result, WeightBlock, noise};

/// Rows are padded to whole bands of two panels, which a single input row needs to keep the multipliers busy.
pub const BAND_ROWS: usize = 2 * LANES;

pub struct Matrix {
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) panels: Panels,
}

pub enum Panels {
    Bf16(Buffer<[bf16; LANES]>),
    F16(Buffer<[f16; LANES]>),
    F32(Buffer<[f32; LANES]>),
    Packed(PackedPanels),
}

impl Matrix {
    pub(super) fn new(
        team: &mut Team,
        dtype: Option<Dtype>,
        columns: usize,
        blocks: &[WeightBlock<'_>],
    ) -> Result<Self> {
        let rows = blocks.iter().map(WeightBlock::rows).sum();
        if rows == 0 || columns == 0 {
            return Err(Error::Unsupported(format!("a matrix of {rows} by {columns} is empty")));
        }
        if blocks.iter().any(WeightBlock::is_packed) {
            return Ok(Self { rows, columns, panels: Panels::Packed(PackedPanels::new(team, columns, blocks)?) });
        }
        let dtypes = blocks.iter().map(|block| match block {
            WeightBlock::Stored(stored) => stored.dtype,
            _ => Dtype::F32,
        });
        let panels = match dtype.or(dtypes.reduce(|one, other| if one == other { one } else { Dtype::F32 })) {
            Some(Dtype::Bf16) => Panels::Bf16(pack(team, Dtype::Bf16, rows, columns, blocks)?),
            Some(Dtype::F16) => Panels::F16(pack(team, Dtype::F16, rows, columns, blocks)?),
            _ => Panels::F32(pack(team, Dtype::F32, rows, columns, blocks)?),
        };
        Ok(Self { rows, columns, panels })
    }

    pub(super) fn read_row(&self, row: usize, out: &mut [f32]) {
        fn read<W: Element>(panel: &[[W; LANES]], lane: usize, out: &mut [f32]) {
            out.iter_mut().zip(panel).for_each(|(out, column)| *out = column[W::place(lane)].widen());
        }
        let panel = row / LANES * self.columns..(row / LANES + 1) * self.columns;
        match &self.panels {
            Panels::Bf16(panels) => read(&panels[panel], row % LANES, out),
            Panels::F16(panels) => read(&panels[panel], row % LANES, out),
            Panels::F32(panels) => read(&panels[panel], row % LANES, out),
            Panels::Packed(packed) => {
                let mut panel = vec![[0.0; LANES]; self.columns];
                packed.widen(row / LANES, &mut panel);
                read(&panel, row % LANES, out);
            }
        }
    }
}

/// Of a stored or random block.
pub fn plain_row(block: &WeightBlock<'_>, row: usize, columns: usize) -> Vec<f32> {
    match *block {
        WeightBlock::Stored(stored) => stored.dtype.widen(stored.row(row, columns)).collect(),
        WeightBlock::Random { seed, std, first_index, row_stride, .. } => {
            let indices = first_index + (row * row_stride) as u64..;
            indices.take(columns).map(|index| std * noise::normal(seed, index)).collect()
        }
        WeightBlock::Packed(_) | WeightBlock::Quantised { .. } => unreachable!("the block is plain"),
    }
}

/// `dtype` names `W`.
fn pack<W: Element>(
    team: &mut Team,
    dtype: Dtype,
    rows: usize,
    columns: usize,
    blocks: &[WeightBlock<'_>],
) -> Result<Buffer<[W; LANES]>> {
    let mut panels = Buffer::<[W; LANES]>::for_streaming(rows.next_multiple_of(BAND_ROWS) / LANES, columns)?;
    let sources: Vec<_> = blocks.iter().flat_map(|block| (0..block.rows()).map(move |row| (block, row))).collect();
    team.for_each(rows * columns, panels.chunks_mut(columns).zip(sources.chunks(LANES)), |(panel, sources)| {
        for (lane, &(block, row)) in sources.iter().enumerate() {
            let cells = panel.iter_mut().map(|column| &mut column[W::place(lane)]);
            match *block {
                WeightBlock::Stored(stored) if stored.dtype == dtype => {
                    let values = stored.row(row, columns).chunks_exact(size_of::<W>());
                    cells.zip(values).for_each(|(cell, bytes)| *cell = bytemuck::pod_read_unaligned(bytes));
                }
                _ => cells.zip(plain_row(block, row, columns)).for_each(|(cell, value)| *cell = W::narrow(value)),
            }
        }
    });
    Ok(panels)
}
