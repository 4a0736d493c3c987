//! Which expert lies in which slot of a rank's pool.

use std::collections::BTreeMap;

use flotilla_kernels::HeldExpert;

use super::Holding;
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ExpertId {
    pub layer: usize,
    pub expert: usize,
}

pub struct Slots {
    /// The next to be used is last.
    free: Vec<usize>,
    /// Those that have been loaded, whether or not they serve yet.
    resident: BTreeMap<ExpertId, usize>,
}

impl Slots {
    pub fn new(slots: usize) -> Self {
        Self { free: (0..slots).rev().collect(), resident: BTreeMap::new() }
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    pub fn lacking(&self, holdings: &[Holding]) -> Vec<ExpertId> {
        let wanted = holdings.iter().flat_map(|Holding { layer, copies }| {
            (0..copies.len())
                .filter(|&expert| copies[expert].is_some())
                .map(|expert| ExpertId { layer: *layer, expert })
        });
        wanted.filter(|id| !self.resident.contains_key(id)).collect()
    }

    /// Has `load` put the expert into a free slot, which stays free if that fails.
    pub fn fill(&mut self, id: ExpertId, load: impl FnOnce(usize) -> Result<()>) -> Result<()> {
        let slot = *self.free.last().ok_or_else(|| Error::Command(format!("no slot is free for {id:?}")))?;
        load(slot)?;
        self.free.pop();
        self.resident.insert(id, slot);
        Ok(())
    }

    /// Frees the slots of the layer's experts that the holding leaves out.
    pub fn keep_only(&mut self, Holding { layer, copies }: &Holding) {
        let leaving = (0..copies.len()).filter(|&expert| copies[expert].is_none());
        self.free.extend(leaving.filter_map(|expert| self.resident.remove(&ExpertId { layer: *layer, expert })));
    }

    /// None of the holding's experts may be lacking.
    pub fn held(&self, Holding { layer, copies }: &Holding) -> Vec<Option<HeldExpert>> {
        let held = |(expert, copy): (usize, &Option<_>)| {
            let (copy, copies) = (*copy)?;
            Some(HeldExpert { slot: self.resident[&ExpertId { layer: *layer, expert }], copy, copies })
        };
        copies.iter().enumerate().map(held).collect()
    }
}
