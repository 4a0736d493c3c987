//! GGUF's blocks, each of which holds the codes and the scales of 32 or 256 neighbours in a row.

use flotilla_kernels::Codes;
use flotilla_models::GgufBlock::{self, Q4_0, Q4_1, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0};
use flotilla_models::Packing;
use half::f16;

use super::{Cut, PackedTensor, Unpacked};
use crate::error::Result;
use crate::loader::store::{Entry, Store};

struct Blocks {
    kind: GgufBlock,
    entry: Entry,
}

pub fn gguf(kind: GgufBlock, entry: Entry) -> Box<dyn PackedTensor> {
    Box::new(Blocks { kind, entry })
}

/// Five-bit codes are lifted by 16, to lie in the middle of the six-bit ones.
fn code(kind: GgufBlock, block: &[u8], index: usize) -> u8 {
    // Sixteen bytes hold 32 codes, or in a K-quant 32 bytes hold 64: first in their lower halves, then in their upper.
    let nibble =
        |start: usize, run: usize| block[start + index / (2 * run) * run + index % run] >> (index / run % 2 * 4) & 15;
    let fifth_bit = |start: usize| (block[start + index / 8] >> (index % 8) & 1) << 4;
    match kind {
        Q8_0 => block[2 + index],
        Q4_0 => nibble(2, 16),
        Q4_1 => nibble(4, 16),
        Q5_0 => (nibble(6, 16) | fifth_bit(2)) + 16,
        Q5_1 => (nibble(8, 16) | fifth_bit(4)) + 16,
        Q4_K => nibble(16, 32),
        Q5_K => (nibble(48, 32) | (block[16 + index % 32] >> (index / 32) & 1) << 4) + 16,
        Q6_K => nibble(0, 64) | (block[128 + index / 128 * 32 + index % 32] >> (index / 32 % 4 * 2) & 3) << 4,
    }
}

/// The scale and the offset of one of a block's groups, for levels that are centred.
fn factors(kind: GgufBlock, block: &[u8], group: usize) -> (f32, f32) {
    let half = |start: usize| f16::from_le_bytes([block[start], block[start + 1]]).to_f32();
    let middle = if matches!(kind, Q4_1 | Q4_K) { 8.0 } else { 16.0 };
    match kind {
        Q8_0 | Q4_0 | Q5_0 => (half(0), 0.0),
        Q4_1 | Q5_1 => (half(0), middle * half(0) + half(2)),
        Q4_K | Q5_K => {
            // Twelve bytes hold eight scales and eight minima of six bits. The last four of each lie in two pieces.
            let six_bits = |start: usize, shift: usize| match group {
                0..4 => block[start + group] & 63,
                _ => block[8 + group] >> shift & 15 | block[start + group - 4] >> 6 << 4,
            };
            let scale = half(0) * f32::from(six_bits(4, 0));
            (scale, middle * scale - half(2) * f32::from(six_bits(8, 4)))
        }
        Q6_K => (half(208) * f32::from(block[192 + group] as i8), 0.0),
    }
}

impl PackedTensor for Blocks {
    fn packing(&self) -> Packing {
        self.kind.packing()
    }

    fn unpack<'a>(&self, store: &'a Store, cut: &Cut) -> Result<Unpacked<'a>> {
        let (kind, stored) = (self.kind, store.all(&self.entry)?);
        // Blocks have a power of two of values, and a shift is much faster than a division.
        let (size, shift, mask) = (kind.bytes(), kind.values().ilog2(), kind.values() - 1);
        let row_blocks = self.entry.shape.last().map_or(0, |columns| columns >> shift);
        let block = |row: usize, column: usize| &stored[(row * row_blocks + (column >> shift)) * size..][..size];
        let (grouping, groups) = cut.groups(Some(kind.group()));
        let pairs = cut.each(&groups, |row, group| {
            let column = group * kind.group();
            factors(kind, block(row, column), (column & mask) / kind.group())
        });
        let (scales, offsets) = pairs.into_iter().unzip();
        let bytes = cut.each(&cut.columns, |row, column| code(kind, block(row, column), column & mask));
        let codes = match self.packing().bits {
            4 => Codes::Int4,
            6 => Codes::Int6,
            _ => Codes::Int8,
        };
        Ok(cut.unpacked(codes, bytes, grouping, scales).with_offsets(offsets))
    }
}
