//! The angles by which rope turns a token's heads.

use super::elementwise::rotate;
use crate::{Error, Result, RopeShape};

pub struct Rope {
    size: usize,
    /// For each pair.
    axes: Vec<u8>,
    table: Vec<f32>,
}

impl Rope {
    pub(super) fn new(RopeShape { size, axes }: RopeShape<'_>, table: &[f32]) -> Result<Self> {
        let axes = if axes.is_empty() { vec![0; size / 2] } else { axes.to_vec() };
        let fills_rows = !table.is_empty() && table.len().is_multiple_of(size);
        if !fills_rows || 2 * axes.len() != size || axes.iter().any(|&axis| axis > 2) {
            let values = table.len();
            return Err(Error::Unsupported(format!("no rope has size {size}, axes {axes:?} and {values} values")));
        }
        Ok(Self { size, axes, table: table.to_vec() })
    }

    pub fn table(&self) -> &[f32] {
        &self.table
    }

    pub(super) fn check_size(&self, size: usize) -> Result<()> {
        if self.size != size {
            return Err(Error::Unsupported(format!("a rope of size {} cannot turn {size} elements", self.size)));
        }
        Ok(())
    }

    /// The (cos, sin) of each pair, for a token at these positions on the three axes.
    pub(super) fn turns(&self, place: [u32; 3]) -> Vec<f32> {
        let last = self.table.len() / self.size - 1;
        let turn = |(pair, &axis): (usize, &u8)| {
            let first = (place[usize::from(axis)] as usize).min(last) * self.size + 2 * pair;
            [self.table[first], self.table[first + 1]]
        };
        self.axes.iter().enumerate().flat_map(turn).collect()
    }

    /// Turns the start of each of these heads.
    pub(super) fn turn(&self, place: [u32; 3], heads: &mut [f32], head_size: usize) {
        let turns = self.turns(place);
        heads.chunks_mut(head_size).for_each(|head| rotate(&mut head[..self.size], &turns));
    }
}
