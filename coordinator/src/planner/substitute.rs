//! Fills the gaps in a replica and leaves its layout alone.

use std::collections::BTreeMap;

use super::{
    Layout,
    fleet::{self, Seat},
    place::Placer,
};

impl Placer<'_> {
    /// Every one of `ranks` keeps its shard, unless its tensor group has to move to another host.
    pub fn substitute(&self, layout: &Layout, ranks: &[Option<Seat>], spares: &[Seat]) -> Option<Vec<Seat>> {
        let family = |seat: Seat| self.fleet[seat].family;
        let own = ranks.iter().flatten().next().map(|&seat| family(seat));
        let mut families = self.fleet.families(spares).filter(|spares| {
            own.is_none_or(|own| own == family(spares[0])) && self.demand.runs_on(self.fleet[spares[0]].hardware)
        });
        families.find_map(|spares| {
            let mut spares = spares.to_vec();
            loop {
                let seats = self.fill_all(layout, ranks, spares.clone())?;
                let Some(pair) = self.fleet.apart_pair(&seats) else { return Some(seats) };
                let newcomer = pair.iter().rev().find_map(|seat| spares.binary_search(seat).ok())?;
                spares.remove(newcomer);
            }
        })
    }

    fn fill_all(&self, layout: &Layout, ranks: &[Option<Seat>], mut spares: Vec<Seat>) -> Option<Vec<Seat>> {
        let mut seats = Vec::new();
        for (stage, ranks) in ranks.chunks(layout.width()).enumerate() {
            let neighbours: Vec<_> = ranks.iter().flatten().map(|&seat| self.fleet[seat].host_number).collect();
            for ranks in ranks.chunks(layout.split.tp as usize) {
                let filled = self.fill(layout, stage, ranks, &spares, &neighbours)?;
                fleet::remove(&mut spares, &filled);
                seats.extend(filled);
            }
        }
        Some(seats)
    }

    /// One attention group. `neighbours` are the hosts of what is left of its stage, which it prefers.
    fn fill(
        &self,
        layout: &Layout,
        stage: usize,
        ranks: &[Option<Seat>],
        spares: &[Seat],
        neighbours: &[usize],
    ) -> Option<Vec<Seat>> {
        let kept: Vec<_> = ranks.iter().flatten().copied().collect();
        if kept.len() == ranks.len() {
            return Some(kept);
        }
        let room = |seat: Seat| self.demand.kv_tokens(layout, stage, &self.fleet[seat]).min(self.demand.roomy_tokens);
        let mut able: Vec<_> = spares.iter().map(|&seat| (room(seat), &self.fleet[seat], seat)).collect();
        able.retain(|&(room, ..)| room >= self.demand.least_tokens);
        able.sort_by(|(room, worker, _), (other_room, other, _)| {
            other_room.cmp(room).then(other.speed.total_cmp(&worker.speed)).then(worker.memory.cmp(&other.memory))
        });
        able.sort_by_key(|(_, worker, _)| !neighbours.contains(&worker.host_number));
        let able = || able.iter().map(|&(.., seat)| seat);

        let host = |seat: Seat| self.fleet[seat].host_number;
        let fill_from = |spares: &mut dyn Iterator<Item = Seat>| -> Option<Vec<Seat>> {
            ranks.iter().map(|rank| rank.or_else(|| spares.next())).collect()
        };
        let beside_the_rest = || {
            let is_beside = |&seat: &Seat| kept.iter().any(|&kept| host(kept) == host(seat));
            fill_from(&mut able().filter(is_beside))
        };
        let on_another_host = || {
            let mut hosts = BTreeMap::<_, Vec<_>>::new();
            able().find_map(|seat| {
                let group = hosts.entry(host(seat)).or_default();
                group.push(seat);
                (group.len() == ranks.len()).then(|| group.clone())
            })
        };
        let anywhere = || self.demand.split.and_then(|_| fill_from(&mut able()));
        beside_the_rest().or_else(on_another_host).or_else(anywhere)
    }
}
