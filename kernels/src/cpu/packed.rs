//! Quantised weights. They stay as codes, and a product widens one band at a time.

use std::ops::Range;
use std::sync::OnceLock;

use super::buffer::Buffer;
use super::matrix::plain_row;
use super::simd::LANES;
use super::team::Team;
use crate::{Codes, Result, WeightBlock};

type Lanes = [f32; LANES];

pub struct PackedPanels {
    columns: usize,
    parts: Vec<Part>,
    whole: OnceLock<Vec<Lanes>>,
}

/// One block's rows, at their lanes in the matrix's panels. Other lanes hold zeros, so parts that share a panel add up.
struct Part {
    panels: Range<usize>,
    values: Values,
}

enum Values {
    Plain(Buffer<Lanes>),
    Coded(Coded),
}

struct Coded {
    codes: Codes,
    levels: Box<[f32; 256]>,
    /// `[panel, column, lane]`. Four-bit codes of lanes i and i + 8 share a byte.
    bytes: Buffer<u8>,
    column_groups: Vec<u32>,
    groups: usize,
    /// `[panel, group]`: scales, then offsets.
    factors: Buffer<[Lanes; 2]>,
}

impl PackedPanels {
    pub fn new(team: &mut Team, columns: usize, blocks: &[WeightBlock<'_>]) -> Result<Self> {
        let (mut parts, mut first_row) = (Vec::new(), 0);
        for block in blocks.iter().filter(|block| block.rows() > 0) {
            parts.push(Part::new(team, columns, block, first_row)?);
            first_row += block.rows();
        }
        Ok(Self { columns, parts, whole: OnceLock::new() })
    }

    /// Fills `out` with consecutive panels.
    #[inline(always)]
    pub fn widen(&self, first_panel: usize, out: &mut [Lanes]) {
        for (panel, out) in (first_panel..).zip(out.chunks_mut(self.columns)) {
            out.fill([0.0; LANES]);
            for part in self.parts.iter().filter(|part| part.panels.contains(&panel)) {
                let panel = panel - part.panels.start;
                match &part.values {
                    Values::Plain(values) => {
                        let values = values[panel * self.columns..].as_flattened();
                        out.as_flattened_mut().iter_mut().zip(values).for_each(|(out, value)| *out += value);
                    }
                    Values::Coded(coded) => coded.add_panel(panel, out),
                }
            }
        }
    }

    /// Every panel, widened once and kept, for the small matrix that latent attention reads in both directions.
    pub fn whole(&self) -> &[Lanes] {
        self.whole.get_or_init(|| {
            let mut panels = vec![[0.0; LANES]; self.parts.last().map_or(0, |part| part.panels.end) * self.columns];
            self.widen(0, &mut panels);
            panels
        })
    }
}

impl Part {
    fn new(team: &mut Team, columns: usize, block: &WeightBlock<'_>, first_row: usize) -> Result<Self> {
        let panels = first_row / LANES..(first_row + block.rows()).div_ceil(LANES);
        // Each lane of a panel that the block has a row for, with that row.
        let rows_of = |panel: usize| {
            let row_of = move |lane: usize| Some((lane, (panel * LANES + lane).checked_sub(first_row)?));
            (0..LANES).filter_map(row_of).filter(|&(_, row)| row < block.rows())
        };
        let work = block.rows() * columns;
        let (codes, grouping, groups) = match *block {
            WeightBlock::Packed(packed) => {
                packed.check(columns).map(|()| (packed.codes, packed.groups, packed.groups_a_row()))?
            }
            WeightBlock::Quantised { to, .. } => (to.codes(), to.groups(), to.groups().of(columns - 1) + 1),
            WeightBlock::Stored(_) | WeightBlock::Random { .. } => {
                let mut values = Buffer::<Lanes>::for_streaming(panels.len(), columns)?;
                team.for_each(work, values.chunks_mut(columns).zip(panels.clone()), |(values, panel)| {
                    for (lane, row) in rows_of(panel) {
                        values.iter_mut().zip(plain_row(block, row, columns)).for_each(|(to, value)| to[lane] = value);
                    }
                });
                return Ok(Self { panels, values: Values::Plain(values) });
            }
        };
        let column_bytes = if codes.bits() == 4 { LANES / 2 } else { LANES };
        let mut bytes = Buffer::<u8>::for_streaming(panels.len(), columns * column_bytes)?;
        let mut factors = Buffer::<[Lanes; 2]>::zeroed(panels.len(), groups)?;
        let tasks = bytes.chunks_mut(columns * column_bytes).zip(factors.chunks_mut(groups)).zip(panels.clone());
        team.for_each(work, tasks, |((bytes, factors), panel)| {
            for (lane, row) in rows_of(panel) {
                let rounded;
                let (row_codes, scales, offsets) = match *block {
                    WeightBlock::Packed(packed) => {
                        let offsets = packed.offsets.map_or(&[][..], |offsets| &offsets[row * groups..]);
                        (packed.row(row, columns), &packed.scales[row * groups..], offsets)
                    }
                    WeightBlock::Quantised { source, to } => {
                        rounded = to.round(&plain_row(source, row, columns));
                        (&rounded.codes[..], &rounded.scales[..], &rounded.offsets[..])
                    }
                    _ => unreachable!("plain blocks have no codes"),
                };
                let (mask, shift) = (u8::MAX >> (8 - codes.bits()), lane / column_bytes * 4);
                for (column, code) in bytes.chunks_exact_mut(column_bytes).zip(row_codes) {
                    column[lane % column_bytes] |= (code & mask) << shift;
                }
                factors.iter_mut().zip(scales).for_each(|([to, _], scale)| to[lane] = *scale);
                factors.iter_mut().zip(offsets).for_each(|([_, to], offset)| to[lane] = *offset);
            }
        });
        let levels = Box::new(std::array::from_fn(|code| codes.level(code as u8)));
        let column_groups = (0..columns).map(|column| grouping.of(column) as u32).collect();
        Ok(Self { panels, values: Values::Coded(Coded { codes, levels, bytes, column_groups, groups, factors }) })
    }
}

impl Coded {
    #[inline(always)]
    fn add_panel(&self, panel: usize, out: &mut [Lanes]) {
        // Integers are converted in vectors, and the others looked up.
        let looked_up = |code: u8| self.levels[usize::from(code)];
        match self.codes {
            Codes::Int8 => self.add::<LANES>(panel, out, |code| Codes::Int8.level(code)),
            Codes::Int6 => self.add::<LANES>(panel, out, |code| Codes::Int6.level(code)),
            Codes::Int4 => self.add::<{ LANES / 2 }>(panel, out, |code| Codes::Int4.level(code)),
            Codes::Fp8 => self.add::<LANES>(panel, out, looked_up),
            Codes::Nf4 | Codes::Fp4 => self.add::<{ LANES / 2 }>(panel, out, looked_up),
        }
    }

    #[inline(always)]
    fn add<const BYTES: usize>(&self, panel: usize, out: &mut [Lanes], level: impl Fn(u8) -> f32) {
        let columns = &self.bytes.as_chunks::<BYTES>().0[panel * out.len()..];
        let factors = &self.factors[panel * self.groups..];
        for ((out, &bytes), &group) in out.iter_mut().zip(columns).zip(&self.column_groups) {
            let ([scales, offsets], mut sums) = (factors[group as usize], *out);
            for lane in 0..LANES {
                sums[lane] += scales[lane] * level(bytes[lane % BYTES] >> (lane / BYTES * 4)) + offsets[lane];
            }
            *out = sums;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::buffer::Rows;
    use crate::cpu::matrix::Matrix;
    use crate::cpu::product::Product;
    use crate::cpu::simd::InstructionSet;
    use crate::cpu::tests::{assert_close, random};
    use crate::{Groups, PackedBlock, Quantisation};

    const ROWS: usize = 21;
    const COLUMNS: usize = 150;
    const GROUPS: usize = 6;

    #[test]
    fn a_stack_of_every_format_equals_the_definition() {
        let bytes: Vec<u8> = (0..ROWS * (COLUMNS + 5)).map(|index| (index * 37 % 251) as u8 & 0xBF).collect();
        let (scales, offsets) = (random(1, ROWS * GROUPS), random(2, ROWS * GROUPS));
        let listed: Vec<u32> = (0..COLUMNS as u32).map(|column| column * column % 6).collect();
        let groupings = [Groups::Even { columns: 32, skipped: 20 }, Groups::Listed(&listed), Groups::Whole];
        let plain = WeightBlock::Random { rows: 3, seed: 1, std: 1.0, first_index: 0, row_stride: COLUMNS };
        let mut blocks = vec![plain, plain.quantised(Quantisation::Fp8), plain.quantised(Quantisation::Int4)];
        let mut weights: Vec<Vec<f32>> = (0..3).map(|row| plain_row(&plain, row, COLUMNS)).collect();
        for to in [Quantisation::Fp8, Quantisation::Int4] {
            for row in (0..3).map(|row| to.round(&plain_row(&plain, row, COLUMNS))) {
                let (codes, groups, scales, offsets) = (to.codes(), to.groups(), &row.scales, Some(&row.offsets[..]));
                let block = PackedBlock { codes, bytes: &row.codes, rows: 1, row_stride: 0, groups, scales, offsets };
                weights.push((0..COLUMNS).map(|column| block.weight(0, column)).collect());
            }
        }
        for (index, codes) in Codes::ALL.into_iter().enumerate() {
            let (groups, offsets, row_stride) =
                (groupings[index % 3], (index % 2 == 1).then_some(&offsets[..]), COLUMNS + 5);
            let block = PackedBlock { codes, bytes: &bytes, rows: ROWS, row_stride, groups, scales: &scales, offsets };
            blocks.push(WeightBlock::Packed(block));
            weights.extend((0..ROWS).map(|row| (0..COLUMNS).map(|column| block.weight(row, column)).collect()));
        }

        let mut team = Team::new(2).unwrap();
        let matrix = Matrix::new(&mut team, None, COLUMNS, &blocks).unwrap();
        for (row, expected) in weights.iter().enumerate() {
            let mut actual = [0.0; COLUMNS];
            matrix.read_row(row, &mut actual);
            assert_eq!(&actual[..], expected, "row {row}");
        }
        let input: Vec<f32> = random(3, 7 * COLUMNS).into_iter().map(|value| value / 64.0).collect();
        for instructions in [InstructionSet::Portable, InstructionSet::detect()] {
            let mut out = Rows::new(7, weights.len()).unwrap();
            Product::plain(&input, &matrix).write(&mut team, instructions, &mut out);
            for (row, input) in input.chunks(COLUMNS).enumerate() {
                let dot = |weights: &Vec<f32>| weights.iter().zip(input).map(|(w, x)| w * x).sum::<f32>();
                assert_close(out.row(row), &weights.iter().map(dot).collect::<Vec<_>>(), 1e-4);
            }
        }
    }

    #[test]
    fn a_block_without_a_code_or_a_scale_for_each_weight_is_refused() {
        let (codes, bytes, groups) = (Codes::Int4, &[0; 8][..], Groups::Even { columns: 2, skipped: 0 });
        let sound = PackedBlock { codes, bytes, rows: 2, row_stride: 4, groups, scales: &[1.0; 4], offsets: None };
        let loads = |block| Matrix::new(&mut Team::new(1).unwrap(), None, 4, &[WeightBlock::Packed(block)]).is_ok();
        assert!(loads(sound));
        for flawed in [
            PackedBlock { bytes: &bytes[1..], ..sound },
            PackedBlock { scales: &[1.0; 2], ..sound },
            PackedBlock { offsets: Some(&[1.0; 2]), ..sound },
            PackedBlock { groups: Groups::Even { columns: 0, skipped: 0 }, ..sound },
            PackedBlock { groups: Groups::Listed(&[0, 1, 2, 0]), ..sound },
        ] {
            assert!(!loads(flawed));
        }
    }
}
