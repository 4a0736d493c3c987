//! [`Sheets`] for the CPU. It checks every shape, so that a caller's mistake shows without a GPU.

use super::CpuBackend;
use super::activation::Activate;
use super::attention::{Attention, KvPool};
use super::buffer::Rows;
use super::elementwise::{ELEMENT_WORK, add, widen_rows};
use super::group::Group;
use super::norm::{normalise_heads, normalise_into};
use super::product::Product;
use super::rope::Rope;
use super::sheet_attention::SheetAttention;
use crate::{
    Activation, Columns, Dtype, Error, HostRows, Linear, Norm, PageId, Result, Segment, SheetAttentionShape, Sheets,
    StoredBlock, Tap, Update,
};

/// A row takes up a multiple of this many values of a sheet's room.
const ROW_UNIT: usize = 8;

pub struct Sheet {
    rows: usize,
    /// Its rows are dense, and may leave the end of the room unused.
    cells: Rows,
}

fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Unsupported(problem())) }
}

impl Sheet {
    fn width(&self) -> usize {
        self.cells.width
    }

    fn values(&self) -> &[f32] {
        self.cells.first(self.rows)
    }

    fn values_mut(&mut self) -> &mut [f32] {
        self.cells.first_mut(self.rows)
    }

    /// Leaves the values as they lie.
    fn shape(&mut self, rows: usize, width: usize) -> Result<&mut [f32]> {
        let room = self.cells.values.len();
        let fits = width > 0 && rows.saturating_mul(width.next_multiple_of(ROW_UNIT)) <= room;
        require(fits, || format!("{rows} rows of {width} values do not fit in a sheet with room for {room}"))?;
        (self.rows, self.cells.width) = (rows, width);
        Ok(self.values_mut())
    }

    fn expect(&self, rows: usize, width: usize) -> Result<()> {
        let shape = (self.rows, self.width());
        require(shape == (rows, width), || format!("a sheet of {shape:?} is where one of {:?} belongs", (rows, width)))
    }
}

impl Sheets for CpuBackend {
    type Sheet = Sheet;
    type SheetAttention = SheetAttention;

    fn sheet(&mut self, rows: usize, width: usize) -> Result<Sheet> {
        Ok(Sheet { rows: 0, cells: Rows::new(rows, width.next_multiple_of(ROW_UNIT))? })
    }

    fn sheet_attention(&mut self, shape: SheetAttentionShape) -> Result<SheetAttention> {
        SheetAttention::new(shape)
    }

    fn clear_sheet(&mut self, rows: usize, width: usize, out: &mut Sheet) -> Result<()> {
        out.shape(rows, width).map(|values| values.fill(0.0))
    }

    fn load_sheet(&mut self, values: StoredBlock<'_>, width: usize, out: &mut Sheet) -> Result<()> {
        widen_rows(values, width, Update::Replace, out.shape(values.rows, width)?)
    }

    fn load_pixels(&mut self, pixels: &[u8], width: usize, levels: &[[f32; 256]; 3], out: &mut Sheet) -> Result<()> {
        let is_whole = width > 0 && width.is_multiple_of(3) && pixels.len().is_multiple_of(width);
        require(is_whole, || format!("{} bytes are not rows of three runs, {width} in all", pixels.len()))?;
        let runs = out.shape(pixels.len() / width, width)?.chunks_mut(width / 3).zip(pixels.chunks(width / 3));
        for ((values, bytes), levels) in runs.zip(levels.iter().cycle()) {
            values.iter_mut().zip(bytes).for_each(|(value, &byte)| *value = levels[usize::from(byte)]);
        }
        Ok(())
    }

    fn read_sheet(&mut self, sheet: &Sheet) -> Result<HostRows> {
        let bytes = sheet.values().iter().flat_map(|value| value.to_le_bytes()).collect();
        Ok(HostRows { dtype: Dtype::F32, width: sheet.width(), bytes })
    }

    fn reshape(&mut self, sheet: &mut Sheet, width: usize) -> Result<()> {
        let (values, before) = (sheet.values().len(), sheet.width());
        let are_dense = [before, width].iter().all(|width| *width > 0 && width.is_multiple_of(ROW_UNIT));
        require(are_dense && values.is_multiple_of(width), || {
            format!("{values} values in rows of {before} cannot be read as rows of {width}")
        })?;
        sheet.shape(values / width, width).map(drop)
    }

    fn mix_rows(
        &mut self,
        from: &Sheet,
        taps: &[Tap],
        taps_a_row: usize,
        update: Update,
        out: &mut Sheet,
    ) -> Result<()> {
        let is_read = |tap: &&Tap| tap.weight != 0.0;
        let are_inside = taps.iter().filter(is_read).all(|tap| (tap.row as usize) < from.rows);
        require(are_inside && taps_a_row > 0 && taps.len().is_multiple_of(taps_a_row), || {
            format!("{} taps must come {taps_a_row} to a row, and lie within {} rows", taps.len(), from.rows)
        })?;
        match update {
            Update::Replace => self.clear_sheet(taps.len() / taps_a_row, from.width(), out)?,
            Update::Add => out.expect(taps.len() / taps_a_row, from.width())?,
        }
        for (sums, taps) in out.values_mut().chunks_mut(from.width()).zip(taps.chunks(taps_a_row)) {
            for tap in taps.iter().filter(is_read) {
                let terms = sums.iter_mut().zip(from.cells.row(tap.row as usize));
                terms.for_each(|(sum, value)| *sum += tap.weight * value);
            }
        }
        Ok(())
    }

    fn place_columns(&mut self, from: &Sheet, columns: Columns, out: &mut Sheet) -> Result<()> {
        let Columns { first, step, width } = columns;
        let fits = step > 0 && first + (from.width() - 1) * step < width;
        require(fits, || format!("{} values do not fit in {columns:?}", from.width()))?;
        for (row, values) in out.shape(from.rows, width)?.chunks_mut(width).zip(from.values().chunks(from.width())) {
            row[first..].iter_mut().step_by(step).zip(values).for_each(|(cell, &value)| *cell = value);
        }
        Ok(())
    }

    fn add_sheet(&mut self, from: &Sheet, out: &mut Sheet) -> Result<()> {
        out.expect(from.rows, from.width()).map(|()| add(out.values_mut(), from.values()))
    }

    fn normalise_sheet(&mut self, from: &Sheet, norm: &Norm<Self>, out: &mut Sheet) -> Result<()> {
        let width = norm.weight.len();
        from.expect(from.rows, width)?;
        let rows = from.values().chunks(width).zip(out.shape(from.rows, width)?.chunks_mut(width));
        self.team.for_each(from.values().len(), rows, |(row, out)| normalise_into(row, norm, out));
        Ok(())
    }

    fn project_sheet(&mut self, from: &Sheet, linear: &Linear<Self>, update: Update, out: &mut Sheet) -> Result<()> {
        from.expect(from.rows, linear.weight.columns)?;
        self.check_interrupt()?;
        if update == Update::Add {
            let mut product = self.sheet(from.rows, linear.weight.rows)?;
            self.project_sheet(from, linear, Update::Replace, &mut product)?;
            return self.add_sheet(&product, out);
        }
        out.shape(from.rows, linear.weight.rows)?;
        Product::linear(&from.cells, from.rows, linear).write(&mut self.team, self.instructions, &mut out.cells);
        Ok(())
    }

    fn activate(&mut self, sheet: &mut Sheet, activation: Activation) -> Result<()> {
        let (width, work, instructions) = (sheet.width(), sheet.values().len() * ELEMENT_WORK, self.instructions);
        let rows = sheet.values_mut().chunks_mut(width);
        self.team.for_each(work, rows, |values| instructions.run(Activate { activation, values }));
        Ok(())
    }

    fn gate_sheet(&mut self, from: &Sheet, activation: Activation, out: &mut Sheet) -> Result<()> {
        let (width, instructions) = (from.width() / 2, self.instructions);
        from.expect(from.rows, 2 * width)?;
        let rows = from.values().chunks(2 * width).zip(out.shape(from.rows, width)?.chunks_mut(width));
        self.team.for_each(from.rows * width * ELEMENT_WORK, rows, |(row, values)| {
            values.copy_from_slice(&row[..width]);
            instructions.run(Activate { activation, values });
            values.iter_mut().zip(&row[width..]).for_each(|(value, up)| *value *= up);
        });
        Ok(())
    }

    fn arrange(&mut self, attention: &mut SheetAttention, segments: &[Segment], positions: &[[u32; 3]]) -> Result<()> {
        attention.arrange(segments, positions)
    }

    fn attend_sheet(
        &mut self,
        attention: &SheetAttention,
        rope: Option<&Rope>,
        qkv: &mut Sheet,
        out: &mut Sheet,
    ) -> Result<()> {
        qkv.expect(attention.rows(), attention.shape.input_width())?;
        out.shape(attention.rows(), attention.shape.output_width())?;
        attention.attend(&mut self.team, self.instructions, rope, &mut qkv.cells, &mut out.cells)
    }

    fn store_cross(
        &mut self,
        attention: &Attention,
        key_norm: Option<&Norm<Self>>,
        keys_and_values: &Sheet,
        first_key: usize,
        pages: &[PageId],
        pool: &mut KvPool,
    ) -> Result<()> {
        let shape = attention.cross()?;
        let keys = shape.kv_heads * shape.head_size;
        keys_and_values.expect(keys_and_values.rows, 2 * keys)?;
        pool.check(pages, first_key + keys_and_values.rows)?;
        for (key, row) in (first_key..).zip(keys_and_values.values().chunks(2 * keys)) {
            let mut row = row.to_vec();
            normalise_heads(&mut row[..keys], shape.head_size, key_norm);
            pool.store(shape, pages, key, &row);
        }
        Ok(())
    }

    fn reduce_sheet(&mut self, group: &mut Group, sheet: &mut Sheet) -> Result<()> {
        group.all_reduce(sheet.values_mut())
    }

    fn send_sheet(&mut self, edge: &mut Group, sheet: &Sheet) -> Result<()> {
        edge.send(1, sheet.values())
    }

    fn receive_sheet(&mut self, edge: &mut Group, rows: usize, width: usize, out: &mut Sheet) -> Result<()> {
        edge.receive(0, out.shape(rows, width)?)
    }
}
