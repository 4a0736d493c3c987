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
