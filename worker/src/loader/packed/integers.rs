//! GPTQ, AWQ and compressed-tensors: `scale * (code - zero)`, with the codes in 32-bit words that each lays out its
//! own way.

use std::sync::OnceLock;

use flotilla_kernels::Codes;
use flotilla_models::Packing;
use safetensors::Dtype;

use super::numbers::{FLOATS, Numbers};
use super::parts::{Parts, group_size};
use super::{Cut, Grouping, PackedTensor, Unpacked};
use crate::error::Result;
use crate::loader::store::{Entry, Store};

const WORD_BITS: usize = 32;
const WIDTHS: [usize; 2] = [4, 8];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Layout {
    /// Words run along a row, and are stored `[word, row]`. Scales and zero points are `[group, row]`.
    Gptq { version: u8 },
    /// Words run down a column, even rows first, and are stored `[column, word]`. The rest is as in GPTQ.
    Awq,
    /// All is stored `[row, ...]`. Words of codes run along a row, and those of zero points down a column.
    Compressed,
}

struct Integers {
    layout: Layout,
    bits: usize,
    shape: [usize; 2],
    codes: Entry,
    scales: Entry,
    /// In a row.
    groups: usize,
    group_size: usize,
    /// None for the middle code.
    zeros: Option<Entry>,
    /// Each column's group, where act-order has shuffled them.
    order: Option<Entry>,
    is_symmetric: OnceLock<bool>,
}

fn words(values: usize, bits: usize) -> usize {
    (values * bits).div_ceil(WORD_BITS)
}

pub fn gptq(parts: &mut Parts<'_>, [rows, columns]: [usize; 2], version: u8) -> Result<Box<dyn PackedTensor>> {
    let codes = take_codes(parts, "qweight", |bits| [words(columns, bits), rows])?;
    with_transposed_scales(parts, Layout::Gptq { version }, [rows, columns], codes)
}

pub fn awq(parts: &mut Parts<'_>, [rows, columns]: [usize; 2]) -> Result<Box<dyn PackedTensor>> {
    let codes = parts.take("qweight", Dtype::I32, &[columns, words(rows, 4)])?;
    with_transposed_scales(parts, Layout::Awq, [rows, columns], (codes, 4))
}

fn with_transposed_scales(
    parts: &mut Parts<'_>,
    layout: Layout,
    shape @ [rows, columns]: [usize; 2],
    (codes, bits): (Entry, usize),
) -> Result<Box<dyn PackedTensor>> {
    let declared = parts.declared_groups();
    let (scales, (groups, group_size)) = parts.take_if("scales", FLOATS, |shape| match *shape {
        [groups, outputs] if outputs == rows => Some((groups, group_size(columns, groups, &declared)?)),
        _ => None,
    })?;
    let zeros = Some(parts.take("qzeros", Dtype::I32, &[groups, words(rows, bits)])?);
    let order = take_order(parts, "g_idx", [columns, groups, group_size])?;
    Ok(Box::new(Integers {
        layout,
        bits,
        shape,
        codes,
        scales,
        groups,
        group_size,
        zeros,
        order,
        is_symmetric: OnceLock::new(),
    }))
}

pub fn compressed(parts: &mut Parts<'_>, shape @ [rows, columns]: [usize; 2]) -> Result<Box<dyn PackedTensor>> {
    const ZEROS: &str = "weight_zero_point";
    let (codes, bits) = take_codes(parts, "weight_packed", |bits| [rows, words(columns, bits)])?;
    let declared = parts.declared_groups();
    let (scales, (groups, group_size)) = parts.take_if("weight_scale", FLOATS, |shape| match *shape {
        [outputs, groups] if outputs == rows => Some((groups, group_size(columns, groups, &declared)?)),
        _ => None,
    })?;
    let zeros = match parts.dtype(ZEROS) {
        None => None,
        // Its first versions did not pack them.
        Some(Dtype::I8) => Some(parts.take(ZEROS, Dtype::I8, &[rows, groups])?),
        Some(_) => Some(parts.take(ZEROS, Dtype::I32, &[words(rows, bits), groups])?),
    };
    let order = take_order(parts, "weight_g_idx", [columns, groups, group_size])?;
    Ok(Box::new(Integers {
        layout: Layout::Compressed,
        bits,
        shape,
        codes,
        scales,
        groups,
        group_size,
        zeros,
        order,
        is_symmetric: OnceLock::new(),
    }))
}

/// With their width, which their shape tells.
fn take_codes(parts: &mut Parts<'_>, part: &str, shape: impl Fn(usize) -> [usize; 2]) -> Result<(Entry, usize)> {
    parts.take_if(part, &[Dtype::I32], |found| WIDTHS.into_iter().find(|&bits| found == shape(bits)))
}

/// None where there is none, or it shuffles nothing.
fn take_order(parts: &mut Parts<'_>, part: &str, [columns, groups, size]: [usize; 3]) -> Result<Option<Entry>> {
    if parts.peek(part).is_none() {
        return Ok(None);
    }
    let entry = parts.take(part, Dtype::I32, &[columns])?;
    let order = Numbers::read(parts.store, &entry)?;
    let is_all = |test: &dyn Fn(usize, u32) -> bool| (0..columns).all(|column| test(column, order.word(column)));
    if is_all(&|column, group| group as usize == column / size) || is_all(&|_, group| group == u32::MAX) {
        return Ok(None);
    }
    if !is_all(&|_, group| (group as usize) < groups) {
        return Err(parts.refuse(part, format!("names groups beyond the {groups} that have scales; download it again")));
    }
    Ok(Some(entry))
}

impl Integers {
    /// Which of its word's fields an output has.
    fn place(&self, row: usize) -> usize {
        if self.layout == Layout::Awq { row % 2 * 4 + row % 8 / 2 } else { row % (WORD_BITS / self.bits) }
    }

    /// Back ends take 4-bit codes as they are, and 8-bit ones signed.
    fn codes<const BITS: usize>(&self, stored: &Numbers<'_>, cut: &Cut) -> Vec<u8> {
        let ([rows, columns], fields) = (self.shape, WORD_BITS / BITS);
        let code = |word: usize, place: usize| match (stored.word(word) >> (place * BITS)) as u8 {
            code if BITS == 4 => code & 15,
            code => code ^ 0x80,
        };
        let (row_words, column_words) = (words(columns, BITS), words(rows, BITS));
        match self.layout {
            Layout::Gptq { .. } => {
                cut.each(&cut.columns, |row, column| code(column / fields * rows + row, column % fields))
            }
            Layout::Awq => cut.each(&cut.columns, |row, column| code(column * column_words + row / 8, self.place(row))),
            Layout::Compressed => {
                cut.each(&cut.columns, |row, column| code(row * row_words + column / fields, column % fields))
            }
        }
    }

    /// Whether every zero point is the middle code, as either version of GPTQ writes it. The config is no guide, since
    /// some checkpoints, Qwen3.5's among them, have those of version 2 and say 1.
    fn is_symmetric(&self, zeros: &Numbers<'_>) -> bool {
        let ones = u32::MAX / ((1 << self.bits) - 1);
        let middles = ones << (self.bits - 1);
        let are_all = |word: u32| zeros.bytes.as_chunks().0.iter().all(|&bytes| u32::from_le_bytes(bytes) == word);
        matches!(self.layout, Layout::Gptq { .. })
            && *self.is_symmetric.get_or_init(|| are_all(middles) || are_all(middles - ones))
    }

    /// How far a group's zero point is from the middle code.
    fn zero(&self, zeros: &Numbers<'_>, row: usize, group: usize) -> f32 {
        let (word, mask) = (row * self.bits / WORD_BITS, (1 << self.bits) - 1);
        let word = match self.layout {
            Layout::Compressed if zeros.dtype == Dtype::I8 => {
                return f32::from(zeros.bytes[row * self.groups + group] as i8);
            }
            Layout::Compressed => zeros.word(word * self.groups + group),
            _ => zeros.word(group * words(self.shape[0], self.bits) + word),
        };
        // The one was taken from whole words, so a zero point of 0 borrowed from its neighbour.
        let word = if self.layout == (Layout::Gptq { version: 1 }) { word.wrapping_add(u32::MAX / mask) } else { word };
        (word >> (self.place(row) * self.bits) & mask) as f32 - mask.div_ceil(2) as f32
    }
}

impl PackedTensor for Integers {
    fn packing(&self) -> Packing {
        Packing { bits: self.bits, group: (self.groups > 1).then_some(self.group_size) }
    }

    fn unpack<'a>(&self, store: &'a Store, cut: &Cut) -> Result<Unpacked<'a>> {
        let read = |entry| Numbers::read(store, entry);
        let (stored, scales) = (read(&self.codes)?, read(&self.scales)?);
        let (grouping, groups) = match self.order.as_ref().map(read).transpose()? {
            Some(order) => {
                (Grouping::Listed(cut.columns.clone().map(|column| order.word(column)).collect()), 0..self.groups)
            }
            None => cut.groups(self.packing().group),
        };
        let scale = |row: usize, group: usize| match self.layout {
            Layout::Compressed => scales.float(row * self.groups + group),
            _ => scales.float(group * self.shape[0] + row),
        };
        let (codes, bytes) = match self.bits {
            4 => (Codes::Int4, self.codes::<4>(&stored, cut)),
            _ => (Codes::Int8, self.codes::<8>(&stored, cut)),
        };
        let unpacked = cut.unpacked(codes, bytes, grouping, cut.each(&groups, scale));
        let zeros = self.zeros.as_ref().map(read).transpose()?;
        let Some(zeros) = zeros.filter(|zeros| !self.is_symmetric(zeros)) else { return Ok(unpacked) };
        Ok(unpacked.with_offsets(cut.each(&groups, |row, group| -scale(row, group) * self.zero(&zeros, row, group))))
    }
}
