//! Low-rank updates of a projection, which differ from span to span.

use crate::{Error, Result};

/// Where a back end keeps one adapter's updates, in every projection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AdapterSlot(pub u32);

/// Room for the updates of one projection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AdapterShape {
    pub slots: usize,
    /// The highest.
    pub rank: usize,
    pub columns: usize,
    /// The rows of each of the matrices that the projection stacks, at most [`Self::MAX_PARTS`] of them.
    pub parts: Vec<usize>,
}

/// Adds `x downᵀ upᵀ` to one part's result, before the projection's scale.
#[derive(Clone, Copy)]
pub struct LowRank<'a> {
    pub rank: usize,
    /// `[rank, columns]`.
    pub down: &'a [f32],
    /// `[rows, rank]`.
    pub up: &'a [f32],
}

impl AdapterShape {
    pub const MAX_PARTS: usize = 8;

    pub(crate) fn check(&self, slot: AdapterSlot, updates: &[Option<LowRank<'_>>]) -> Result<()> {
        let fits = |(update, rows): (&Option<LowRank<'_>>, &usize)| {
            update.is_none_or(|LowRank { rank, down, up }| {
                (1..=self.rank).contains(&rank) && down.len() == rank * self.columns && up.len() == rows * rank
            })
        };
        if (slot.0 as usize) < self.slots
            && updates.len() == self.parts.len()
            && updates.iter().zip(&self.parts).all(fits)
        {
            return Ok(());
        }
        Err(Error::Unsupported(format!("the adapter for slot {} does not fit {self:?}", slot.0)))
    }
}
