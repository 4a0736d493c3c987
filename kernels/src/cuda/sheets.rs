//! `Sheets` for one CUDA device. A sheet is a tensor whose rows and width change.

use super::CudaBackend;
use super::attention::KvPool;
use super::backend::Attention;
use super::nccl::Group;
use super::product::Product;
use super::rope::Rope;
use super::sheet_attention::SheetAttention;
use super::tensors::Tensor;
use crate::{
    Activation, Columns, Error, HostRows, Linear, Norm, PAGE_TOKENS, PageId, Result, Segment, SheetAttentionShape,
    Sheets, StoredBlock, Tap, Update,
};

fn ready_for(update: Update, rows: usize, width: usize, out: &mut Tensor) -> Result<()> {
    match update {
        Update::Replace => out.resize(rows, width),
        Update::Add if (out.rows, out.width) == (rows, width) => Ok(()),
        Update::Add => {
            Err(Error::Unsupported(format!("{rows} by {width} cannot be added to {} by {}", out.rows, out.width)))
        }
    }
}

impl Sheets for CudaBackend {
    type Sheet = Tensor;
    type SheetAttention = SheetAttention;

    fn sheet(&mut self, rows: usize, width: usize) -> Result<Tensor> {
        self.tensor(rows, width)
    }

    fn sheet_attention(&mut self, shape: SheetAttentionShape) -> Result<SheetAttention> {
        SheetAttention::new(&self.device, shape, self.hopper)
    }

    fn clear_sheet(&mut self, rows: usize, width: usize, out: &mut Tensor) -> Result<()> {
        out.resize(rows, width)?;
        out.clear(rows)
    }

    fn load_sheet(&mut self, values: StoredBlock<'_>, width: usize, out: &mut Tensor) -> Result<()> {
        out.resize(values.rows, width)?;
        self.uploader.copy(&values, out, 0)
    }

    fn load_pixels(&mut self, pixels: &[u8], width: usize, levels: &[[f32; 256]; 3], out: &mut Tensor) -> Result<()> {
        out.resize(pixels.len() / width, width)?;
        self.rearranger.look_up_pixels(pixels, levels, out)
    }

    fn read_sheet(&mut self, sheet: &Tensor) -> Result<HostRows> {
        // Not zeros, so that the pages are touched while the device is still busy.
        let mut bytes = vec![u8::MAX; sheet.rows * sheet.row_bytes()];
        self.await_device()?;
        sheet.buffer.peek_into(&mut bytes)?;
        if sheet.width < sheet.stride {
            let rows = bytes.chunks_exact(sheet.row_bytes()).map(|row| &row[..sheet.width * sheet.dtype.bytes()]);
            bytes = rows.collect::<Vec<_>>().concat();
        }
        Ok(HostRows { dtype: sheet.dtype, width: sheet.width, bytes })
    }

    fn reshape(&mut self, sheet: &mut Tensor, width: usize) -> Result<()> {
        let values = sheet.rows * sheet.width;
        if !(sheet.width.is_multiple_of(8) && width.is_multiple_of(8) && values.is_multiple_of(width)) {
            return Err(Error::Unsupported(format!("{} by {} cannot become rows of {width}", sheet.rows, sheet.width)));
        }
        sheet.resize(values / width, width)
    }

    fn mix_rows(
        &mut self,
        from: &Tensor,
        taps: &[Tap],
        taps_a_row: usize,
        update: Update,
        out: &mut Tensor,
    ) -> Result<()> {
        ready_for(update, taps.len() / taps_a_row, from.width, out)?;
        self.rearranger.mix_rows(from, taps, taps_a_row, update, out)
    }

    fn place_columns(&mut self, from: &Tensor, columns: Columns, out: &mut Tensor) -> Result<()> {
        out.resize(from.rows, columns.width)?;
        self.rearranger.place_columns(from, columns, out)
    }

    fn add_sheet(&mut self, from: &Tensor, out: &mut Tensor) -> Result<()> {
        ready_for(Update::Add, from.rows, from.width, out)?;
        self.rearranger.add_rows(from, out, 0)
    }

    fn normalise_sheet(&mut self, from: &Tensor, norm: &Norm<Self>, out: &mut Tensor) -> Result<()> {
        out.resize(from.rows, from.width)?;
        self.products.norms.normalise_all(from, norm, out)
    }

    fn project_sheet(&mut self, from: &Tensor, linear: &Linear<Self>, update: Update, out: &mut Tensor) -> Result<()> {
        ready_for(update, from.rows, linear.weight.rows, out)?;
        self.products.shapes_recur = false;
        let product = Product::new(from.rows, from, linear);
        match update {
            Update::Replace => self.products.plain(product, out),
            Update::Add => self.products.residual(product, out, None),
        }
    }

    fn activate(&mut self, sheet: &mut Tensor, activation: Activation) -> Result<()> {
        self.rearranger.activate(sheet, activation, sheet)
    }

    fn gate_sheet(&mut self, from: &Tensor, activation: Activation, out: &mut Tensor) -> Result<()> {
        out.resize(from.rows, from.width / 2)?;
        self.rearranger.activate(from, activation, out)
    }

    fn arrange(&mut self, attention: &mut SheetAttention, segments: &[Segment], positions: &[[u32; 3]]) -> Result<()> {
        attention.arrange(segments, positions)
    }

    fn attend_sheet(
        &mut self,
        attention: &SheetAttention,
        rope: Option<&Rope>,
        qkv: &mut Tensor,
        out: &mut Tensor,
    ) -> Result<()> {
        out.resize(qkv.rows, attention.width())?;
        attention.attend(rope, qkv, out)
    }

    fn store_cross(
        &mut self,
        attention: &Attention,
        key_norm: Option<&Norm<Self>>,
        keys_and_values: &Tensor,
        first_key: usize,
        pages: &[PageId],
        pool: &mut KvPool,
    ) -> Result<()> {
        let parcel = &self.rearranger.parcel;
        parcel.buffer.write(0, &pages[..(first_key + keys_and_values.rows).div_ceil(PAGE_TOKENS)])?;
        attention.heads().store_cross(key_norm, keys_and_values, first_key, parcel.address(), pool)
    }

    fn reduce_sheet(&mut self, group: &mut Group, sheet: &mut Tensor) -> Result<()> {
        group.all_reduce(sheet, sheet.rows)
    }

    fn send_sheet(&mut self, edge: &mut Group, sheet: &Tensor) -> Result<()> {
        edge.send(sheet, sheet.rows)
    }

    fn receive_sheet(&mut self, edge: &mut Group, rows: usize, width: usize, out: &mut Tensor) -> Result<()> {
        out.resize(rows, width)?;
        edge.receive(out, rows)
    }
}
