//! Quantised weights. Every published scheme is repacked into one form: a small code for each weight, and a scale and
//! an offset for each group of a row's columns.

use crate::{Error, Result};

/// Columns that share a scale under [`Quantisation::Int4`], counted from a block's first.
pub const INT4_GROUP: usize = 128;
/// The largest [`Codes::Fp8`] level.
const LARGEST_FP8: f32 = 448.0;

#[rustfmt::skip]
const NF4_LEVELS: [f32; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];
const FP4_MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// The level that a code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Codes {
    /// E4M3.
    Fp8,
    /// Two's complement.
    Int8,
    /// The code less 32.
    Int6,
    /// The code less 8.
    Int4,
    /// NormalFloat's sixteen levels, from -1 to 1.
    Nf4,
    /// E2M1.
    Fp4,
}

impl Codes {
    pub const ALL: [Self; 6] = [Self::Fp8, Self::Int8, Self::Int6, Self::Int4, Self::Nf4, Self::Fp4];

    pub fn bits(self) -> usize {
        match self {
            Self::Fp8 | Self::Int8 => 8,
            Self::Int6 => 6,
            Self::Int4 | Self::Nf4 | Self::Fp4 => 4,
        }
    }

    /// Bits beyond [`Self::bits`] are ignored.
    #[inline(always)]
    pub fn level(self, code: u8) -> f32 {
        let signed = |magnitude: f32, sign_bit: u8| if code & sign_bit == 0 { magnitude } else { -magnitude };
        match self {
            Self::Fp8 => match code & 0x7F {
                0x7F => f32::NAN,
                subnormal @ 0..8 => signed(f32::from(subnormal) / 512.0, 0x80),
                normal => signed(f32::from_bits((u32::from(normal) << 20) + (120 << 23)), 0x80),
            },
            Self::Int8 => f32::from(code as i8),
            Self::Int6 => f32::from(code & 63) - 32.0,
            Self::Int4 => f32::from(code & 15) - 8.0,
            Self::Nf4 => NF4_LEVELS[usize::from(code & 15)],
            Self::Fp4 => signed(FP4_MAGNITUDES[usize::from(code & 7)], 8),
        }
    }
}

/// Which of its row's groups a column is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Groups<'a> {
    /// Group 0 has every column.
    Whole,
    /// Column `c` is in group `(skipped + c) / columns`.
    Even { columns: usize, skipped: usize },
    /// A group for each column, in any order and of any sizes.
    Listed(&'a [u32]),
}

impl Groups<'_> {
    pub fn of(&self, column: usize) -> usize {
        match *self {
            Self::Whole => 0,
            Self::Even { columns, skipped } => (skipped + column) / columns,
            Self::Listed(groups) => groups[column] as usize,
        }
    }
}

/// Rows whose weights are `scale * level + offset`.
#[derive(Clone, Copy)]
pub struct PackedBlock<'a> {
    pub codes: Codes,
    /// A byte for each code, whatever its bits. Back ends pack them tightly.
    pub bytes: &'a [u8],
    pub rows: usize,
    /// Bytes from the start of one row to the next.
    pub row_stride: usize,
    pub groups: Groups<'a>,
    /// `[row, group]`, with equally many for each row.
    pub scales: &'a [f32],
    /// Shaped like the scales.
    pub offsets: Option<&'a [f32]>,
}

impl<'a> PackedBlock<'a> {
    pub fn row(&self, row: usize, columns: usize) -> &'a [u8] {
        &self.bytes[row * self.row_stride..][..columns]
    }

    pub fn groups_a_row(&self) -> usize {
        self.scales.len() / self.rows.max(1)
    }

    pub fn weight(&self, row: usize, column: usize) -> f32 {
        let group = row * self.groups_a_row() + self.groups.of(column);
        let level = self.codes.level(self.bytes[row * self.row_stride + column]);
        self.scales[group] * level + self.offsets.map_or(0.0, |offsets| offsets[group])
    }

    /// That it has a code and a scale for each of these columns.
    pub(crate) fn check(&self, columns: usize) -> Result<()> {
        let (Self { rows, scales, .. }, groups) = (*self, self.groups_a_row());
        let grouped = match self.groups {
            Groups::Whole => groups > 0,
            Groups::Even { columns: size, .. } => size > 0 && self.groups.of(columns.saturating_sub(1)) < groups,
            Groups::Listed(list) => list.len() == columns && list.iter().all(|&group| (group as usize) < groups),
        };
        let scaled = scales.len() == rows * groups && self.offsets.is_none_or(|offsets| offsets.len() == scales.len());
        if rows == 0 || (grouped && scaled && self.bytes.len() >= (rows - 1) * self.row_stride + columns) {
            return Ok(());
        }
        Err(Error::Unsupported(format!(
            "{rows} by {columns} weights in {:?} do not match their {} codes, their {} scales or their groups",
            self.codes,
            self.bytes.len(),
            scales.len()
        )))
    }
}

/// How plain weights are rounded as they load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Quantisation {
    /// A row's scale is a power of two, so a weight rounds alike in every slice of its row.
    Fp8,
    /// Sixteen even levels from the least of a group to the greatest.
    Int4,
}

/// One row, rounded. `cuda/kernels/pack.cu` computes the same on the device.
#[derive(Default)]
pub(crate) struct QuantisedRow {
    pub codes: Vec<u8>,
    pub scales: Vec<f32>,
    pub offsets: Vec<f32>,
}

impl Quantisation {
    pub fn codes(self) -> Codes {
        match self {
            Self::Fp8 => Codes::Fp8,
            Self::Int4 => Codes::Int4,
        }
    }

    pub fn groups(self) -> Groups<'static> {
        match self {
            Self::Fp8 => Groups::Whole,
            Self::Int4 => Groups::Even { columns: INT4_GROUP, skipped: 0 },
        }
    }

    pub(crate) fn round(self, values: &[f32]) -> QuantisedRow {
        let mut row = QuantisedRow::default();
        for group in values.chunks(if self == Self::Fp8 { values.len() } else { INT4_GROUP }) {
            let least = group.iter().copied().fold(f32::INFINITY, f32::min);
            let greatest = group.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let (scale, offset) = if self == Self::Fp8 {
                let needed = (greatest.max(-least) / LARGEST_FP8).max(f32::MIN_POSITIVE);
                let scale = f32::from_bits((needed.to_bits() + 0x7F_FFFF) & 0x7F80_0000);
                row.codes.extend(group.iter().map(|value| nearest_fp8(value / scale)));
                (scale, 0.0)
            } else {
                let scale = ((greatest - least) / 15.0).max(f32::MIN_POSITIVE);
                row.codes.extend(group.iter().map(|value| ((value - least) / scale).round_ties_even() as u8));
                (scale, least + 8.0 * scale)
            };
            row.scales.push(scale);
            row.offsets.push(offset);
        }
        row
    }
}

/// Ties go to the even code.
pub(crate) fn nearest_fp8(value: f32) -> u8 {
    let (sign, magnitude) = ((value.to_bits() >> 24) as u8 & 0x80, value.abs().min(LARGEST_FP8));
    if magnitude < 1.0 / 64.0 {
        return sign | (magnitude * 512.0).round_ties_even() as u8;
    }
    let bits = magnitude.to_bits() - (120 << 23);
    sign | ((bits + 0x7_FFFF + (bits >> 20 & 1)) >> 20) as u8
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::noise;

    #[test]
    fn fp8_rounds_to_the_nearest_level_and_ties_to_the_even_code() {
        let level = |code| Codes::Fp8.level(code);
        assert_eq!([0x01, 0x08, 0x38, 0x7E, 0xBC].map(level), [1.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, -1.5]);
        for code in (0..0x7E).chain(0x80..0xFE) {
            let between = |share: f32| nearest_fp8(level(code) + share * (level(code + 1) - level(code)));
            assert_eq!([0.01, 0.49, 0.5, 0.51].map(between), [code, code, code + code % 2, code + 1]);
        }
    }

    #[test]
    fn a_rounded_weight_is_within_half_a_step() {
        let mut values: Vec<f32> = (0..300).map(|index| 0.02 * noise::normal(1, index)).collect();
        values[INT4_GROUP..2 * INT4_GROUP].fill(0.0);
        for to in [Quantisation::Fp8, Quantisation::Int4] {
            let row = to.round(&values);
            for (column, value) in values.iter().enumerate() {
                let group = to.groups().of(column);
                let (scale, offset) = (row.scales[group], row.offsets[group]);
                let step = if to == Quantisation::Fp8 { (value.abs() / 8.0).max(scale / 512.0) } else { scale };
                assert!((scale * to.codes().level(row.codes[column]) + offset - value).abs() <= 0.501 * step);
            }
        }
    }
}
