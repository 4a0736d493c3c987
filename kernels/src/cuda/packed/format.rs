//! How a block's codes and groups map onto the device's units.

use crate::cuda::memory::Address;
use crate::cuda::tensors::narrow_into;
use crate::{Codes, Dtype, Groups, Result, WeightBlock};

pub const BAND_ROWS: usize = 64;
pub const TILE_ROWS: usize = 2 * BAND_ROWS;
pub const BLOCK_COLUMNS: usize = 128;
const STRIP_ROWS: usize = 16;
const FACTOR_BYTES: usize = 64;
/// Uneven groups are padded to multiples of this, which wastes the least together with its factors.
const PADDED_GROUP: usize = 32;
pub const NO_COLUMN: u32 = u32::MAX;

/// None stands for plain weights among packed ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kind(pub Option<Codes>);

impl Kind {
    /// The kernels' `Coding`.
    pub fn coding(self) -> usize {
        match self.0 {
            Some(Codes::Fp8) => 0,
            Some(Codes::Int8) => 1,
            Some(Codes::Int6) => 2,
            Some(Codes::Int4) => 3,
            Some(Codes::Nf4 | Codes::Fp4) => 4,
            None => 5,
        }
    }

    /// The kernels' `Levels`.
    pub fn table(self, dtype: Dtype) -> [u8; 32] {
        let mut elements = [0; 32];
        narrow_into(dtype, self.0.iter().flat_map(|codes| (0..16).map(|code| codes.level(code))), &mut elements);
        std::array::from_fn(|index| elements[index % 16 * 2 + index / 16])
    }
}

/// What a launch must know of its weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub kind: Kind,
    /// In a unit; 0 if a row has one scale and no offset.
    pub groups: usize,
    pub blocks: usize,
    /// The input's columns must be put in the weights' order first.
    pub reordered: bool,
    /// The codes can be multiplied as they are by an input in FP8.
    pub takes_fp8: bool,
}

/// The kernels' `Weights`.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Weights {
    units: Address,
    row_scales: Address,
    order: Address,
    blocks: u32,
    groups: u32,
    coding: u32,
    kind: u32,
}

impl Layout {
    /// Of one block of a tile's rows.
    pub fn tile_bytes(&self) -> usize {
        let code_bytes = STRIP_ROWS * BLOCK_COLUMNS * self.kind.0.map_or(16, Codes::bits) / 8;
        TILE_ROWS / STRIP_ROWS * (code_bytes + self.groups * FACTOR_BYTES)
    }

    /// A matrix holds its units, its rows' scales and its order, which end at these offsets.
    pub fn ends(&self, rows: usize) -> [usize; 3] {
        let tiles = rows.div_ceil(TILE_ROWS);
        let units = tiles * self.blocks * self.tile_bytes();
        let scales = units + tiles * TILE_ROWS * size_of::<f32>();
        [units, scales, scales + usize::from(self.reordered) * self.blocks * BLOCK_COLUMNS * size_of::<u32>()]
    }

    pub fn weights(&self, start: Address, rows: usize) -> Weights {
        let [row_scales, order, _] = self.ends(rows).map(|offset| start + offset as u64);
        Weights {
            units: start,
            row_scales,
            order: if self.reordered { order } else { 0 },
            blocks: self.blocks as u32,
            groups: self.groups as u32,
            coding: self.kind.coding() as u32,
            kind: self.kind.0.map_or(0, |codes| codes as u32 + 1),
        }
    }
}

/// Blocks of equal formats can lie in one matrix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Format {
    pub layout: Layout,
    /// The source's column, or [`NO_COLUMN`], for each of the device's. Empty unless they are reordered.
    pub order: Vec<u32>,
    /// The most blocks that any slice of this size, with as many groups, could be padded to.
    pub most_blocks: usize,
}

impl Format {
    pub fn plain(columns: usize) -> Self {
        Self::in_order(Kind(None), 0, columns, false)
    }

    fn in_order(kind: Kind, groups: usize, columns: usize, offsets: bool) -> Self {
        let (blocks, takes_fp8) =
            (columns.div_ceil(BLOCK_COLUMNS), kind.0 == Some(Codes::Fp8) && groups <= 1 && !offsets);
        let layout = Layout { kind, groups, blocks, reordered: false, takes_fp8 };
        Self { layout, order: Vec::new(), most_blocks: blocks }
    }

    pub fn of(block: &WeightBlock<'_>, columns: usize) -> Result<Self> {
        let packed = match block {
            WeightBlock::Stored(_) | WeightBlock::Random { .. } => return Ok(Self::plain(columns)),
            WeightBlock::Quantised { to, .. } => {
                let groups = usize::from(to.groups() != Groups::Whole);
                return Ok(Self::in_order(Kind(Some(to.codes())), groups, columns, false));
            }
            WeightBlock::Packed(packed) => packed.check(columns).map(|()| packed)?,
        };
        let (kind, offsets) = (Kind(Some(packed.codes)), packed.offsets.is_some());
        if packed.groups == Groups::Whole {
            return Ok(Self::in_order(kind, usize::from(offsets), columns, offsets));
        }
        let runs_of =
            |size: usize| (0..columns).all(|column| packed.groups.of(column) == packed.groups.of(column / size * size));
        if let Some(size) = [128, 64, 32, 16].into_iter().find(|&size| runs_of(size)) {
            return Ok(Self::in_order(kind, BLOCK_COLUMNS / size, columns, offsets));
        }

        let mut members = vec![Vec::new(); packed.groups_a_row()];
        (0..columns).for_each(|column| members[packed.groups.of(column)].push(column as u32));
        let whole = |size: &usize| members.iter().all(|group| group.len().is_multiple_of(*size));
        let (size, mut order) = ([128, 64].into_iter().find(whole).unwrap_or(PADDED_GROUP), Vec::new());
        for group in &members {
            order.extend(group);
            order.resize(order.len().next_multiple_of(size), NO_COLUMN);
        }
        order.resize(order.len().next_multiple_of(BLOCK_COLUMNS), NO_COLUMN);
        let (groups, blocks) = (BLOCK_COLUMNS / size, order.len() / BLOCK_COLUMNS);
        let most_blocks = (columns + members.len() * (PADDED_GROUP - 1)).div_ceil(BLOCK_COLUMNS);
        Ok(Self { layout: Layout { kind, groups, blocks, reordered: true, takes_fp8: false }, order, most_blocks })
    }

    /// For each of a row's groups on the device, a column of the source that is in it, unless it is all padding.
    pub fn leading_columns(&self, columns: usize) -> Vec<Option<usize>> {
        let Layout { groups, blocks, .. } = self.layout;
        let source = |column: usize| self.order.get(column).map_or(column, |&column| column as usize);
        let firsts = (0..(groups * blocks).max(1)).map(|group| source(group * BLOCK_COLUMNS / groups.max(1)));
        firsts.map(|column| (column < columns).then_some(column)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::PackedBlock;

    #[test]
    fn every_column_lands_once_among_those_of_its_own_group() {
        const COLUMNS: usize = 384;
        let shuffled: Vec<u32> = (0..COLUMNS as u32).map(|column| column * 77 % 384 / 128).collect();
        let uneven: Vec<u32> = (0..COLUMNS as u32).map(|column| column * column % 11).collect();
        let even = |columns, skipped| Groups::Even { columns, skipped };
        for (groups, in_a_unit, reordered) in [
            (even(256, 0), 1, false),
            (even(128, 96), 4, false),
            (even(16, 0), 8, false),
            (even(128, 40), 4, true),
            (Groups::Listed(&shuffled), 1, true),
            (Groups::Listed(&uneven), 4, true),
        ] {
            let (bytes, scales) = (&[0; COLUMNS], &[1.0; 24]);
            let block =
                PackedBlock { codes: Codes::Int4, bytes, rows: 1, row_stride: 0, groups, scales, offsets: None };
            let format = Format::of(&WeightBlock::Packed(block), COLUMNS).unwrap();
            assert_eq!((format.layout.groups, format.layout.reordered), (in_a_unit, reordered), "{groups:?}");
            assert!(format.layout.blocks <= format.most_blocks);

            let order = if reordered { format.order.clone() } else { (0..COLUMNS as u32).collect() };
            let mut seen = Vec::new();
            for (run, leading) in order.chunks(BLOCK_COLUMNS / in_a_unit).zip(format.leading_columns(COLUMNS)) {
                for column in run.iter().filter(|&&column| column != NO_COLUMN).map(|&column| column as usize) {
                    assert_eq!(Some(groups.of(column)), leading.map(|leading| groups.of(leading)));
                    seen.push(column);
                }
            }
            seen.sort_unstable();
            assert!(seen.into_iter().eq(0..COLUMNS));
        }
    }
}
