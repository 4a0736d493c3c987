//! bitsandbytes' NF4. It packs a flattened matrix, two codes to a byte with the upper half first, in blocks that take
//! no notice of where rows end.

use flotilla_kernels::Codes;
use flotilla_models::Packing;
use safetensors::Dtype;
use serde_json::Value;

use super::numbers::Numbers;
use super::parts::Parts;
use super::{Cut, PackedTensor, Unpacked};
use crate::error::Result;
use crate::loader::store::{Entry, Store};

/// JSON, as a tensor of bytes.
pub const STATE: &str = "weight.quant_state.bitsandbytes__nf4";

struct Nf4 {
    codes: Entry,
    scales: Entry,
    nested: Option<Nested>,
    columns: usize,
    block: usize,
}

/// Double quantisation: a scale is itself a byte, which picks a level.
struct Nested {
    levels: Entry,
    scales: Entry,
    block: usize,
    offset: f32,
}

pub fn nf4(parts: &mut Parts<'_>, [rows, columns]: [usize; 2]) -> Result<Box<dyn PackedTensor>> {
    let state = parts.take_if(STATE, &[Dtype::U8], |_| Some(()))?.0;
    let state: Value = serde_json::from_slice(&parts.store.all(&state)?).unwrap_or_default();
    let size = |key: &str| state[key].as_u64().filter(|&size| size > 0).map(|size| size as usize);
    let Some(block) = size("blocksize").filter(|_| state["shape"] == serde_json::json!([rows, columns])) else {
        return Err(parts.refuse(STATE, format!("is {state}, but config.json implies the shape [{rows}, {columns}]")));
    };
    let blocks = (rows * columns).div_ceil(block);
    let (scales, nested) = match size("nested_blocksize") {
        None => (parts.take_floats("weight.absmax", blocks)?, None),
        Some(block) => {
            let levels = parts.take_floats("weight.nested_quant_map", 256)?;
            let scales = parts.take_floats("weight.nested_absmax", blocks.div_ceil(block))?;
            let Some(offset) = state["nested_offset"].as_f64().map(|offset| offset as f32) else {
                return Err(parts.refuse(STATE, "has no `nested_offset`; download the checkpoint again"));
            };
            (parts.take("weight.absmax", Dtype::U8, &[blocks])?, Some(Nested { levels, scales, block, offset }))
        }
    };
    parts.take_floats("weight.quant_map", 16)?;
    // For training tools, the bytes may pass as any type.
    let dtype = parts.dtype("weight").unwrap_or(Dtype::U8);
    let is_whole =
        |shape: &[usize]| shape.iter().product::<usize>() * dtype.bitsize() / 8 == (rows * columns).div_ceil(2);
    let codes = parts.take_if("weight", &[dtype], |shape| is_whole(shape).then_some(()))?.0;
    Ok(Box::new(Nf4 { codes, scales, nested, columns, block }))
}

impl Nf4 {
    /// The most columns that no block's edge falls inside, in any row.
    fn group(&self) -> usize {
        let (mut group, mut rest) = (self.block, self.columns);
        while rest > 0 {
            (group, rest) = (rest, group % rest);
        }
        group
    }
}

impl PackedTensor for Nf4 {
    fn packing(&self) -> Packing {
        Packing { bits: 4, group: Some(self.group()) }
    }

    fn unpack<'a>(&self, store: &'a Store, cut: &Cut) -> Result<Unpacked<'a>> {
        let (codes, stored, size) = (store.all(&self.codes)?, Numbers::read(store, &self.scales)?, self.group());
        let (grouping, groups) = cut.groups(Some(size));
        let block_of = |row: usize, group: usize| (row * self.columns + group * size) / self.block;
        let scales = match &self.nested {
            None => cut.each(&groups, |row, group| stored.float(block_of(row, group))),
            Some(nested) => {
                let (levels, outer) = (Numbers::read(store, &nested.levels)?, Numbers::read(store, &nested.scales)?);
                cut.each(&groups, |row, group| {
                    let block = block_of(row, group);
                    levels.float(stored.bytes[block].into()) * outer.float(block / nested.block) + nested.offset
                })
            }
        };
        let bytes = cut.each(&cut.columns, |row, column| {
            let index = row * self.columns + column;
            codes[index / 2] >> (4 - index % 2 * 4) & 15
        });
        Ok(cut.unpacked(Codes::Nf4, bytes, grouping, scales))
    }
}
