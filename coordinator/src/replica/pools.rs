//! Divides the ranks' memory among KV pages, recurrent states and cross-attention pages.

use flotilla_cluster::ModelOptions;
use flotilla_proto::internal::Room;

/// The most of a rank's room, less any `--kv-pages`, that each may take, in hundredths. KV pages get the rest.
const RUNNING_STATES_SHARE: u64 = 50;
const SAVED_STATES_SHARE: u64 = 15;
const ALL_STATES_SHARE: u64 = 90;
const CROSS_PAGES_SHARE: u64 = 50;
/// Without `--state-cache-memory`.
const SAVED_STATES_A_SLOT: u64 = 4;
const FEWEST_DEFAULT_SAVED_STATES: u64 = 64;
const MOST_SAVED_STATES: u64 = 16_384;
const MOST_CROSS_PAGES: u64 = 1 << 20;
/// These pools are touched whole in the end, so a host's stay modest.
const HOST_SAVED_STATES_BYTES: u64 = 1 << 30;
const HOST_CROSS_POOL_BYTES: u64 = 2 << 30;

/// What each attention group has beside its KV pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pools {
    /// How many sequences can run at once. In a recurrent model each has a state.
    pub slots: u32,
    /// `None` for a model without recurrent layers.
    pub saved_states: Option<u32>,
    pub cross_pages: u32,
}

impl Pools {
    pub fn new(rooms: &[Room], options: &ModelOptions, on_cpu: bool) -> Self {
        let within = |entry: fn(&Room) -> u64, bytes: &dyn Fn(&Room) -> u64| {
            rooms.iter().filter_map(|room| bytes(room).checked_div(entry(room))).min()
        };
        let pinned_pages = u64::from(options.kv_pages.unwrap_or(0));
        let share =
            |room: &Room, hundredths: u64| room.bytes.saturating_sub(pinned_pages * room.page_bytes) / 100 * hundredths;
        let modest = |bytes: u64, on_host: u64| if on_cpu { bytes.min(on_host) } else { bytes };
        let states = |bytes: &dyn Fn(&Room) -> u64| within(|room| room.state_bytes, bytes);

        let most_slots = u64::from(options.max_num_seqs);
        let slots =
            states(&|room| share(room, RUNNING_STATES_SHARE)).map_or(most_slots, |fit| fit.max(1).min(most_slots));
        let wanted = match options.state_cache_bytes {
            _ if !options.prefix_caching => states(&|_| 0),
            Some(budget) => states(&|_| budget),
            None => states(&|room| modest(share(room, SAVED_STATES_SHARE), HOST_SAVED_STATES_BYTES))
                .map(|fit| fit.min((SAVED_STATES_A_SLOT * slots).max(FEWEST_DEFAULT_SAVED_STATES))),
        };
        let left = states(&|room| share(room, ALL_STATES_SHARE)).unwrap_or(0).saturating_sub(slots);
        let cross_bytes = |room: &Room| modest(share(room, CROSS_PAGES_SHARE), HOST_CROSS_POOL_BYTES);
        let most_cross_pages = if options.language_only { 1 } else { MOST_CROSS_PAGES };
        Self {
            slots: slots as u32,
            saved_states: wanted.map(|wanted| wanted.min(left).min(MOST_SAVED_STATES) as u32),
            cross_pages: within(|room| room.cross_page_bytes, &cross_bytes)
                .map_or(0, |fit| fit.clamp(1, most_cross_pages) as u32),
        }
    }

    pub fn states(&self) -> u32 {
        self.saved_states.map_or(0, |saved| self.slots + saved)
    }

    /// The KV pages that fit a rank beside these. `None` if they do not concern it.
    pub fn pages_left(&self, room: &Room) -> Option<u64> {
        let taken = u64::from(self.states()) * room.state_bytes + u64::from(self.cross_pages) * room.cross_page_bytes;
        match room.bytes.checked_sub(taken) {
            _ if taken == 0 => None,
            None => Some(0),
            Some(left) => left.checked_div(room.page_bytes),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GB: u64 = 1_000_000_000;

    /// Of Qwen3.5-9B.
    fn hybrid(bytes: u64) -> Room {
        Room { bytes, page_bytes: 512 << 10, state_bytes: 51_500_000, ..Room::default() }
    }

    #[test]
    fn an_80_gb_card_runs_every_sequence_and_a_small_one_fewer() {
        let pools = |bytes| Pools::new(&[hybrid(bytes)], &ModelOptions::default(), false);
        assert_eq!(pools(50 * GB), Pools { slots: 256, saved_states: Some(145), cross_pages: 0 });
        assert!(pools(50 * GB).pages_left(&hybrid(50 * GB)).unwrap() * 16 > 256 * 3000);
        assert_eq!(pools(2 * GB), Pools { slots: 19, saved_states: Some(5), cross_pages: 0 });
        assert_eq!(pools(GB / 100).pages_left(&hybrid(GB / 100)), Some(0));
    }

    #[test]
    fn the_budget_for_saved_states_is_kept_to_and_leaves_room_for_pages() {
        let saved = |state_cache_bytes, prefix_caching| {
            let options = ModelOptions { state_cache_bytes, prefix_caching, ..ModelOptions::default() };
            Pools::new(&[hybrid(50 * GB)], &options, false).saved_states.unwrap()
        };
        assert_eq!([Some(0), Some(GB), Some(900 * GB)].map(|budget| saved(budget, true)), [0, 19, 617]);
        assert_eq!(saved(Some(GB), false), 0);
    }

    #[test]
    fn the_other_pools_leave_room_for_the_pages_that_were_asked_for() {
        let crossing = Room { state_bytes: 0, cross_page_bytes: 512 << 10, ..hybrid(10 * GB) };
        for room in [hybrid(10 * GB), crossing] {
            let options = ModelOptions { kv_pages: Some(15_000), ..ModelOptions::default() };
            let pools = Pools::new(&[room], &options, false);
            assert!(pools.pages_left(&room).unwrap() >= 15_000, "{pools:?}");
        }
    }

    #[test]
    fn a_stage_may_lack_any_kind_of_layer() {
        let (no_kv, no_state) = (Room { page_bytes: 0, ..hybrid(GB) }, Room { state_bytes: 0, ..hybrid(GB / 1000) });
        let pools = Pools::new(&[no_kv, no_state], &ModelOptions::default(), false);
        assert_eq!((pools.slots, pools.pages_left(&no_kv), pools.pages_left(&no_state)), (9, None, None));
        let plain = Pools::new(&[no_state], &ModelOptions::default(), false);
        assert_eq!(plain, Pools { slots: 256, saved_states: None, cross_pages: 0 });
    }
}
