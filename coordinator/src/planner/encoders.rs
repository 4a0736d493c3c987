//! Gives replicas their encoders. A new replica only reserves workers for them, and gets them in the next plan.

use std::collections::BTreeSet;

use super::{
    Change, Model, Reason, Shortfall,
    fleet::{self, Fleet, Seat},
    place::Site,
    pool::{Held, Pool},
};

/// Those of a replica's encoders that can stay.
pub fn staying(fleet: &Fleet<'_>, model: &Model, held: &Held<'_>, busy: &mut BTreeSet<Seat>) -> Vec<Seat> {
    let (replica, family) = (held.replica, held.own().first().map(|&rank| fleet[rank].family));
    let stays = |&seat: &Seat| {
        let worker = &fleet[seat];
        let fits = replica.outdated || model.demand.can_encode(worker);
        let suits = family.is_none_or(|family| family == worker.family);
        fits && suits && !worker.leaving && worker.pool == model.pool && busy.insert(seat)
    };
    let present = replica.encoders.iter().filter_map(|id| fleet.find(id));
    present.filter(stays).take(replica.wanted_encoders as usize).collect()
}

/// A replica among `seats` and the workers for its encoders, if they have room for both.
pub fn place_staffed(
    fleet: &Fleet<'_>,
    model: &Model,
    seats: &[Seat],
    place: &dyn Fn(&[Seat]) -> Option<Site>,
) -> Option<(Site, Vec<Seat>)> {
    let (site, count) = (place(seats)?, model.encoders as usize);
    if count == 0 {
        return Some((site, Vec::new()));
    }
    let without = |taken: &[Seat]| {
        let mut left = seats.to_vec();
        fleet::remove(&mut left, taken);
        left
    };
    let hire = |seats: &[Seat], beside: &Site| {
        Some(candidates(fleet, model, seats, beside.seats[0]).take(count).collect::<Vec<_>>())
            .filter(|hired| hired.len() == count)
    };
    let site = match hire(&without(&site.seats), &site) {
        Some(hired) => return Some((site, hired)),
        // A tighter replica may leave enough.
        None => place(&without(&hire(seats, &site)?))?,
    };
    hire(&without(&site.seats), &site).map(|hired| (site, hired))
}

/// Those that could encode for the replica that `rank` is in, the smallest first.
fn candidates<'s>(
    fleet: &'s Fleet<'_>,
    model: &'s Model,
    seats: &'s [Seat],
    rank: Seat,
) -> impl Iterator<Item = Seat> + 's {
    let suits = move |&seat: &Seat| fleet[seat].family == fleet[rank].family && model.demand.can_encode(&fleet[seat]);
    seats.iter().rev().copied().filter(suits).filter(|&seat| !fleet[seat].is_stranded)
}

impl Pool<'_> {
    /// Every replica gets a first encoder before any gets a second.
    pub fn staff(&mut self, tenant: usize) -> Option<Shortfall> {
        let (fleet, own) = (self.fleet, &mut self.tenants[tenant]);
        let mut open: Vec<_> = own.replicas.iter_mut().filter(|held| held.lacking_encoders() > 0).collect();
        while let Some(place) = (0..open.len()).min_by_key(|&place| open[place].encoders.len()) {
            let held = &mut open[place];
            let rank = held.own().first().copied().filter(|_| held.lacking_encoders() > 0);
            match rank.and_then(|rank| candidates(fleet, own.model, &self.free, rank).next()) {
                Some(seat) => {
                    held.encoders.push(seat);
                    fleet::remove(&mut self.free, &[seat]);
                }
                None => drop(open.remove(place)),
            }
        }
        for held in own.replicas.iter().filter(|held| held.replica.wanted_encoders > 0) {
            let encoders = fleet.ids(&held.encoders);
            if encoders != held.replica.encoders {
                self.changes.push(Change::Staff { replica: held.replica.id.clone(), encoders });
            }
        }
        let lacking: usize = own.replicas.iter().filter(|held| held.is_whole()).map(|it| it.lacking_encoders()).sum();
        (lacking > 0 && !self.make_room_for_encoder(tenant)).then(|| Shortfall {
            missing_bytes: 0,
            message: format!(
                "{lacking} of its encoders {} no worker: pool {:?} has none idle that is like the replica's and can \
                 hold the vision tower; add workers, or lower --encoders",
                if lacking == 1 { "has" } else { "have" },
                self.name
            ),
        })
    }

    /// Replicas that can be spared give way, but only to the encoders of the model's least replicas.
    fn make_room_for_encoder(&mut self, tenant: usize) -> bool {
        let (fleet, own) = (self.fleet, &self.tenants[tenant]);
        let (model, least) = (own.model, own.least().max(1));
        let staffed: usize = own.replicas.iter().map(|held| held.encoders.len()).sum();
        let needy = own.replicas.iter().find(|held| held.lacking_encoders() > 0 && held.stays());
        let Some(needy) = needy.filter(|_| staffed < least * model.encoders as usize) else { return false };
        let (layout, Some(&rank)) = (needy.replica.placement.layout.clone(), needy.own().first()) else { return false };
        let place = |seats: &[Seat]| {
            candidates(fleet, model, seats, rank).next().map(|seat| Site { layout: layout.clone(), seats: vec![seat] })
        };
        if self.claim(tenant, None, &place) {
            return true;
        }
        let own = &self.tenants[tenant];
        // One that was added to take over from another would only be added again.
        let is_leaving = |held: &Held<'_>| !held.stays() || held.replica.outdated;
        let is_handing_over = own.replicas.iter().any(is_leaving);
        let may_go = |held: &Held<'_>| held.stays() && is_leaving(held) == is_handing_over;
        let spare = own.replicas.iter().enumerate().filter(|(_, held)| may_go(held) && place(&held.own()).is_some());
        let spare = spare.min_by_key(|(_, held)| held.encoders.len());
        let spare = spare.map(|(index, _)| index).filter(|_| own.is_steady() && own.serving() > least);
        spare.map(|held| self.remove(tenant, held, Reason::Yielded(model.name.clone()))).is_some()
    }
}
