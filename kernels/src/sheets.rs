//! Operations on rows that are not a batch's tokens, such as a picture's patches.

use std::ops::Range;

use crate::{Backend, Dtype, Linear, Norm, PageId, Result, StoredBlock, Update};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// With the error function.
    Gelu,
    GeluTanh,
    /// `x * sigmoid(1.702 x)`.
    QuickGelu,
    Silu,
}

/// One term of a weighted sum of rows. With a weight of 0 the row is not read.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Tap {
    pub row: u32,
    pub weight: f32,
}

/// Columns `first`, `first + step` and so on, of a sheet that is `width` wide.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Columns {
    pub first: usize,
    pub step: usize,
    pub width: usize,
}

/// Attention with no cache and no causal mask, with as many key heads as query heads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SheetAttentionShape {
    pub heads: usize,
    pub head_size: usize,
    /// Multiplies the scores.
    pub scale: f32,
    pub most_rows: usize,
}

/// Each of these query rows sees all of these key rows, which are not empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

/// A sheet's values in host memory, with nothing between the rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostRows {
    pub dtype: Dtype,
    pub width: usize,
    pub bytes: Vec<u8>,
}

impl HostRows {
    pub fn rows(&self) -> usize {
        self.bytes.len() / (self.width * self.dtype.bytes())
    }

    pub fn block(&self, rows: Range<usize>) -> StoredBlock<'_> {
        let bytes = &self.bytes[rows.start * self.width * self.dtype.bytes()..];
        StoredBlock { dtype: self.dtype, bytes, rows: rows.len(), row_stride: self.width }
    }
}

/// These run between steps, after those that have been finished, and never in a graph.
///
/// A sheet is room for values. It takes its rows and its width from the operation that last wrote all of it, and a
/// result that does not fit is an error.
pub trait Sheets: Backend {
    type Sheet;
    type SheetAttention;

    /// Room for as many values as this, counting each row as a multiple of 8.
    fn sheet(&mut self, rows: usize, width: usize) -> Result<Self::Sheet>;
    fn sheet_attention(&mut self, shape: SheetAttentionShape) -> Result<Self::SheetAttention>;

    /// Fills it with zeros.
    fn clear_sheet(&mut self, rows: usize, width: usize, out: &mut Self::Sheet) -> Result<()>;
    fn load_sheet(&mut self, values: StoredBlock<'_>, width: usize, out: &mut Self::Sheet) -> Result<()>;
    /// A row of `pixels` is `width` bytes in three equal runs. Byte `b` of run `r` becomes `levels[r][b]`.
    fn load_pixels(
        &mut self,
        pixels: &[u8],
        width: usize,
        levels: &[[f32; 256]; 3],
        out: &mut Self::Sheet,
    ) -> Result<()>;
    /// Waits for all that is queued. It fails if a group has.
    fn read_sheet(&mut self, sheet: &Self::Sheet) -> Result<HostRows>;

    /// Reads the same values, in the same order, as rows of another width. Both widths are multiples of 8.
    fn reshape(&mut self, sheet: &mut Self::Sheet, width: usize) -> Result<()>;
    /// Each `taps_a_row` taps make one row: a weighted sum of rows of `from`.
    fn mix_rows(
        &mut self,
        from: &Self::Sheet,
        taps: &[Tap],
        taps_a_row: usize,
        update: Update,
        out: &mut Self::Sheet,
    ) -> Result<()>;
    /// Gives `out` the rows of `from` and the width of `columns`, and writes only those columns.
    fn place_columns(&mut self, from: &Self::Sheet, columns: Columns, out: &mut Self::Sheet) -> Result<()>;
    fn add_sheet(&mut self, from: &Self::Sheet, out: &mut Self::Sheet) -> Result<()>;
    fn normalise_sheet(&mut self, from: &Self::Sheet, norm: &Norm<Self>, out: &mut Self::Sheet) -> Result<()>;
    fn project_sheet(
        &mut self,
        from: &Self::Sheet,
        linear: &Linear<Self>,
        update: Update,
        out: &mut Self::Sheet,
    ) -> Result<()>;
    fn activate(&mut self, sheet: &mut Self::Sheet, activation: Activation) -> Result<()>;
    /// The activation of each row's first half, times its second half.
    fn gate_sheet(&mut self, from: &Self::Sheet, activation: Activation, out: &mut Self::Sheet) -> Result<()>;

    /// Holds for every later [`Self::attend_sheet`]. The segments' queries cover each row once, and `positions` has
    /// each row's place on rope's three axes, or is empty where there is no rope.
    fn arrange(
        &mut self,
        attention: &mut Self::SheetAttention,
        segments: &[Segment],
        positions: &[[u32; 3]],
    ) -> Result<()>;
    /// A row of `qkv` holds queries, keys, then values, and is clobbered. Rope turns whole heads.
    fn attend_sheet(
        &mut self,
        attention: &Self::SheetAttention,
        rope: Option<&Self::Rope>,
        qkv: &mut Self::Sheet,
        out: &mut Self::Sheet,
    ) -> Result<()>;
    /// Stores rows of keys and then values for [`Backend::attend_cross`], the keys after an RMS norm of each head.
    /// Row `r` becomes key `first_key + r` of these pages.
    fn store_cross(
        &mut self,
        attention: &Self::Attention,
        key_norm: Option<&Norm<Self>>,
        keys_and_values: &Self::Sheet,
        first_key: usize,
        pages: &[PageId],
        pool: &mut Self::KvPool,
    ) -> Result<()>;

    /// Sums it over the ranks, whose sheets have one shape.
    fn reduce_sheet(&mut self, group: &mut Self::Group, sheet: &mut Self::Sheet) -> Result<()>;
    /// From rank 0 of a group of two.
    fn send_sheet(&mut self, edge: &mut Self::Group, sheet: &Self::Sheet) -> Result<()>;
    fn receive_sheet(&mut self, edge: &mut Self::Group, rows: usize, width: usize, out: &mut Self::Sheet)
    -> Result<()>;
}
