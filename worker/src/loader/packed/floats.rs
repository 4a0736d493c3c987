//! FP8 or signed bytes, with a scale for a tensor, a row or a block; and NVFP4.

use flotilla_kernels::Codes;
use flotilla_models::Packing;
use safetensors::Dtype;

use super::numbers::{FLOATS, Numbers};
use super::parts::{Parts, group_size};
use super::{Cut, PackedTensor, Unpacked};
use crate::error::Result;
use crate::loader::store::{Entry, Store, problem};

/// Despite DeepSeek's name for it, each multiplies the codes.
const SCALE_NAMES: [&str; 4] = ["weight_scale", "weight_scale_inv", "scale_inv", "scale"];
const NVFP4_GROUP: usize = 16;

struct Bytes {
    kind: Codes,
    codes: Entry,
    scales: Entry,
    /// Of one stored matrix.
    shape: [usize; 2],
    /// The stored rows and columns that share a scale.
    block: [usize; 2],
}

pub fn bytes(parts: &mut Parts<'_>, dtype: Dtype) -> Result<Box<dyn PackedTensor>> {
    let (whole, declared) = (parts.wanted.shape.clone(), parts.declared_groups());
    let (outer, &[rows, columns]) = whole.split_last_chunk().expect("a packed tensor has two axes or more");
    let name = SCALE_NAMES.into_iter().find(|name| parts.peek(name).is_some()).unwrap_or(SCALE_NAMES[0]);
    let (scales, block) = parts.take_if(name, FLOATS, |shape| {
        if shape.iter().all(|&size| size == 1) {
            return Some([rows, columns]);
        }
        match *shape.strip_prefix(outer)? {
            [] | [1] => Some([rows, columns]),
            [down] => (down == rows).then_some([1, columns]),
            // ModelOpt keeps the axes that it reduced.
            [down, across] | [down, 1, across, 1] => {
                Some([group_size(rows, down, &declared)?, group_size(columns, across, &declared)?])
            }
            _ => None,
        }
    })?;
    let kind = if dtype == Dtype::I8 { Codes::Int8 } else { Codes::Fp8 };
    Ok(Box::new(Bytes { kind, codes: parts.take("weight", dtype, &whole)?, scales, shape: [rows, columns], block }))
}

impl Bytes {
    /// Along the stored rows (0) or columns (1).
    fn group(&self, axis: usize) -> Option<usize> {
        Some(self.block[axis]).filter(|&size| size < self.shape[axis])
    }
}

impl PackedTensor for Bytes {
    fn packing(&self) -> Packing {
        Packing { bits: 8, group: self.group(1) }
    }

    fn unpack<'a>(&self, store: &'a Store, cut: &Cut) -> Result<Unpacked<'a>> {
        let ([height, width], stored) = (self.shape, Numbers::read(store, &self.scales)?);
        let [down, across] = [0, 1].map(|axis| self.shape[axis].div_ceil(self.block[axis]));
        let (first_code, first_scale) =
            (cut.matrix * height * width, cut.matrix * down * across % self.scales.elements());
        let scale =
            |block_row: usize, block_column: usize| stored.float(first_scale + block_row * across + block_column);
        if cut.is_transposed {
            let (codes, (grouping, groups)) =
                (store.read(&self.codes, first_code..first_code + height * width)?, cut.groups(self.group(0)));
            let scales = cut.each(&groups, |row, group| scale(group, row / self.block[1]));
            let bytes = cut.each(&cut.columns, |row, column| codes[column * width + row]);
            return Ok(cut.unpacked(self.kind, bytes, grouping, scales));
        }
        let (grouping, groups) = cut.groups(self.group(1));
        let scales = cut.each(&groups, |row, group| scale(row / self.block[0], group));
        let at = |row: usize, column: usize| first_code + cut.row(row) * width + column;
        let bytes = store.read(&self.codes, at(0, cut.columns.start)..at(cut.rows - 1, cut.columns.end))?;
        let (rows, row_stride) = (cut.rows, cut.step * width);
        Ok(Unpacked { codes: self.kind, bytes, rows, row_stride, grouping, scales, offsets: None })
    }
}

/// Two codes to a byte, the lower half first. A group's scale is itself FP8, under one for the tensor.
struct Nvfp4 {
    codes: Entry,
    scales: Entry,
    outer_scale: f32,
    shape: [usize; 2],
    /// ModelOpt keeps Llama 4's experts in one tensor, `[expert, column, row]`, and their scales likewise.
    is_stacked: bool,
}

/// ModelOpt stores the outer scale, and compressed-tensors its inverse.
pub fn nvfp4(
    parts: &mut Parts<'_>,
    [codes, outer]: [&str; 2],
    to_scale: fn(f32) -> f32,
) -> Result<Box<dyn PackedTensor>> {
    let whole = parts.wanted.shape.clone();
    let is_stacked = whole.len() > 2;
    let shape = if is_stacked { [whole[2], whole[1]] } else { [whole[0], whole[1]] };
    let [of_codes, of_scales] =
        [2, NVFP4_GROUP].map(|size| [&[whole[0], shape[1].div_ceil(size)], &whole[2..]].concat());
    Ok(Box::new(Nvfp4 {
        codes: parts.take(codes, Dtype::U8, &of_codes)?,
        scales: parts.take_if("weight_scale", FLOATS, |shape| (shape == of_scales).then_some(()))?.0,
        outer_scale: to_scale(parts.take_float(outer)?),
        shape,
        is_stacked,
    }))
}

impl PackedTensor for Nvfp4 {
    fn packing(&self) -> Packing {
        Packing { bits: 4, group: Some(NVFP4_GROUP) }
    }

    fn unpack<'a>(&self, store: &'a Store, cut: &Cut) -> Result<Unpacked<'a>> {
        if cut.is_transposed != self.is_stacked {
            let cure = "experts in one NVFP4 tensor must be laid out as Llama 4's are; save them one by one";
            return Err(problem(store.path(&self.codes), cure));
        }
        let [rows, columns] = self.shape;
        let [row_bytes, row_groups] = [2, NVFP4_GROUP].map(|size| columns.div_ceil(size));
        let codes = store.read(&self.codes, cut.matrix * rows * row_bytes..(cut.matrix + 1) * rows * row_bytes)?;
        let (scales, first_scale) = (Numbers::read(store, &self.scales)?, cut.matrix * rows * row_groups);
        let at = |row: usize, place: usize, places: usize| match self.is_stacked {
            true => place * rows + row,
            false => row * places + place,
        };
        let (grouping, groups) = cut.groups(Some(NVFP4_GROUP));
        let bytes =
            cut.each(&cut.columns, |row, column| codes[at(row, column / 2, row_bytes)] >> (column % 2 * 4) & 15);
        let scales =
            cut.each(&groups, |row, group| scales.float(first_scale + at(row, group, row_groups)) * self.outer_scale);
        Ok(cut.unpacked(Codes::Fp4, bytes, grouping, scales))
    }
}
