//! Adds each span's low-rank updates to a projection's result.

use super::buffer::Rows;
use super::step::SpanRows;
use crate::{AdapterShape, AdapterSlot, LowRank, Result};

/// Both matrices are transposed, so that each product adds up whole rows.
#[derive(Clone)]
struct Update {
    rank: usize,
    down: Vec<f32>,
    up: Vec<f32>,
}

pub struct Adapters {
    shape: AdapterShape,
    /// For each slot that has been filled, each part's.
    slots: Vec<Vec<Option<Update>>>,
}

fn transposed(values: &[f32], width: usize) -> Vec<f32> {
    (0..width).flat_map(|column| values.iter().skip(column).step_by(width).copied()).collect()
}

fn add_rows(factors: &[f32], rows: &[f32], sums: &mut [f32]) {
    for (factor, row) in factors.iter().zip(rows.chunks_exact(sums.len().max(1))) {
        sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += factor * value);
    }
}

impl Adapters {
    pub(super) fn new(shape: AdapterShape) -> Self {
        Self { slots: vec![Vec::new(); shape.slots], shape }
    }

    pub(super) fn load(&mut self, slot: AdapterSlot, updates: &[Option<LowRank<'_>>]) -> Result<()> {
        self.shape.check(slot, updates)?;
        let keep = |LowRank { rank, down, up }| Update {
            rank,
            down: transposed(down, self.shape.columns),
            up: transposed(up, rank),
        };
        self.slots[slot.0 as usize] = updates.iter().map(|update| update.map(keep)).collect();
        Ok(())
    }

    pub(super) fn add(&self, spans: &[SpanRows], input: &Rows, scale: f32, out: &mut Rows) {
        for span in spans {
            let Some(updates) = span.adapter.map(|slot| &self.slots[slot.0 as usize]) else { continue };
            for row in span.rows.clone() {
                let mut rest = out.row_mut(row);
                for (update, &rows) in updates.iter().zip(&self.shape.parts) {
                    let part = rest.split_off_mut(..rows).expect("the parts make up the projection");
                    let Some(Update { rank, down, up }) = update else { continue };
                    let mut narrowed = vec![0.0; *rank];
                    add_rows(input.row(row), down, &mut narrowed);
                    narrowed.iter_mut().for_each(|value| *value *= scale);
                    add_rows(&narrowed, up, part);
                }
            }
        }
    }
}
