//! The room that a rank offers for its pools, and their allocation.

use flotilla_kernels::{PAGE_TOKENS, Sheets};
use flotilla_proto::internal::{Allocate, Joined, Room};

use super::{Assignment, Rank, memory};
use crate::error::{Result, require};
use crate::layers::PoolSizes;
use crate::resources::host_memory;
use crate::{Device, Options};

impl<B: Sheets> Rank<B> {
    pub fn offer(&self, utilization: f32, options: &Options) -> Result<Joined> {
        let (entries, sharers) = (self.entries(), options.device_sharers);
        memory::check_cap(options.memory, self.weight_bytes, entries.page_bytes + entries.state_bytes)?;
        // A stage without KV counts its room in bytes.
        let unit = entries.page_bytes.max(1) as usize;
        let units_within = |bytes: u64| bytes.saturating_sub(self.weight_bytes) as usize / unit;
        let (units, most_pages) = match self.backend.memory()? {
            Some(memory) => (memory::device_pages(unit, memory, utilization, sharers)?, usize::MAX),
            None => {
                let share = (host_memory() as f64 * f64::from(utilization)) as u64 / sharers as u64;
                (units_within(share).max(1), memory::host_pages(unit, self.assignment.capacity.context))
            }
        };
        let units = options.memory.map_or(units, |cap| units.min(units_within(cap)));
        let pages = if entries.page_bytes == 0 { usize::MAX } else { units.min(most_pages) };
        let ropes = self.drafter.iter().map(|drafter| &drafter.model.rope).chain([&self.decoder.rope]);
        let for_rope = ropes.map(|rope| rope.bytes_to_cover(pages.saturating_mul(PAGE_TOKENS))).sum::<usize>() / unit;

        let Assignment { architecture, shard, .. } = &self.assignment;
        let vision = architecture.vision.as_ref().filter(|_| architecture.reads_features(shard.layers.clone()));
        let value_bytes = if options.device == Device::Cpu { 4 } else { 2 };
        let room = Room {
            bytes: (units.saturating_sub(for_rope) * unit) as u64,
            feature_row_bytes: vision.map_or(0, |vision| (vision.feature_width() * value_bytes) as u64),
            ..entries
        };
        let page_capacity = pages.saturating_sub(for_rope).max(1).try_into().unwrap_or(u32::MAX);
        Ok(Joined { page_capacity, room: Some(room) })
    }

    pub(super) fn make_pools(&mut self, order: &Allocate, cap: Option<u64>) -> Result<PoolSizes> {
        let Room { page_bytes, state_bytes, cross_page_bytes, .. } = self.entries();
        require!(order.pages > 0, "a pool needs at least one page");
        require!(order.states > 0 || state_bytes == 0, "recurrent layers need at least one state");
        let pools = [(order.pages, page_bytes), (order.states, state_bytes), (order.cross_pages, cross_page_bytes)];
        memory::check_cap(cap, self.weight_bytes, pools.iter().map(|&(count, bytes)| u64::from(count) * bytes).sum())?;
        let sizes = PoolSizes {
            pages: order.pages as usize,
            states: order.states as usize,
            cross_pages: order.cross_pages as usize,
        };
        self.decoder.rope.cover(&mut self.backend, sizes.pages * PAGE_TOKENS)?;
        self.pools = self.decoder.pools(&mut self.backend, sizes)?;
        self.drafter.iter_mut().try_for_each(|drafter| drafter.make_pools(&mut self.backend, sizes))?;
        Ok(sizes)
    }

    /// What one entry of each pool takes.
    fn entries(&self) -> Room {
        let of_draft = self.drafter.as_ref().map_or(0, |drafter| drafter.model.page_bytes(&self.backend));
        Room {
            page_bytes: (self.decoder.page_bytes(&self.backend) + of_draft) as u64,
            state_bytes: self.decoder.state_bytes(&self.backend) as u64,
            cross_page_bytes: self.decoder.cross_page_bytes(&self.backend) as u64,
            ..Room::default()
        }
    }
}
