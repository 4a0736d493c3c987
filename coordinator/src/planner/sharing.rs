//! New replicas, and which model gets the workers for them.

use std::{cmp::Reverse, ops::RangeInclusive};

use super::{
    Reason,
    encoders::place_staffed,
    fleet::{self, Seat, union},
    place::{Placer, Site, Tensor},
    pool::{Held, Pool},
    stages::highest,
};

/// A replica that its model can spare.
struct Offer<'a> {
    tenant: usize,
    id: &'a str,
    seats: Vec<Seat>,
}

impl<'a> Pool<'a> {
    /// Brings models up to their least replicas with idle workers. Replicas are roomy unless tight ones go further.
    pub fn provide(&mut self) {
        if self.lacking() == 0 {
            return;
        }
        let mut tight = self.clone();
        self.provide_with(|placer, seats| placer.place_any(seats));
        if self.lacking() > 0 {
            tight.provide_with(|placer, seats| {
                let least = placer.demand.least_tokens;
                placer.place(seats, least..=least)
            });
            if tight.lacking() < self.lacking() {
                *self = tight;
            }
        }
    }

    fn lacking(&self) -> usize {
        self.tenants.iter().map(|tenant| tenant.least().saturating_sub(tenant.whole())).sum()
    }

    /// Every model gets a replica before any gets a second, and the largest model chooses first.
    fn provide_with(&mut self, place: impl Fn(Placer<'_>, &[Seat]) -> Option<Site>) {
        let mut open: Vec<_> = (0..self.tenants.len()).collect();
        while let Some(position) = (0..open.len()).min_by_key(|&position| self.tenants[open[position]].whole()) {
            let (tenant, own) = (open[position], &self.tenants[open[position]]);
            // A replica that is down has been offered these workers already.
            let is_short = own.sites.len() + own.replicas.len() < own.least() && own.may_add();
            let place = |seats: &[Seat]| place(self.placer(tenant), seats);
            // Without its encoders a replica still serves text.
            let unstaffed = || Some((place(&self.free)?, Vec::new()));
            let staffed = || place_staffed(self.fleet, own.model, &self.free, &place);
            match is_short.then(|| staffed().or_else(|| (own.model.encoders > 0).then(unstaffed)?)).flatten() {
                Some((site, encoders)) => {
                    self.reserve(&encoders);
                    self.add(tenant, site);
                }
                None => drop(open.remove(position)),
            }
        }
    }

    /// Gives the idle workers that remain to whichever model has the fewest, and moves workers to it from models
    /// that would still have as many.
    pub fn share_out(&mut self) {
        let mut open: Vec<_> = (0..self.tenants.len()).map(|tenant| self.appetite(tenant)).collect();
        while let Some(position) = (0..open.len()).min_by_key(|&position| open[position].share) {
            let Appetite { tenant, share, wanted, placer, ref tokens } = open[position];
            if wanted > 0 && self.tenants[tenant].may_add() {
                let (fleet, model, tokens) = (self.fleet, self.tenants[tenant].model, tokens.clone());
                let place = |seats: &[Seat]| place_staffed(fleet, model, seats, &|it| placer.place(it, tokens.clone()));
                if let Some((site, encoders)) = place(&self.free) {
                    self.reserve(&encoders);
                    open[position].share += site.seats.len();
                    open[position].wanted -= 1;
                    self.add(tenant, site);
                    continue;
                }
                let with_encoders =
                    |(site, encoders): (Site, _)| Site { seats: [site.seats, encoders].concat(), ..site };
                self.claim(tenant, Some(share), &|seats| place(seats).map(with_encoders));
            }
            open.remove(position);
        }
    }

    /// Whether a model with fewer workers needs some of `seats` for its next replica. They may have been freed for it,
    /// and it would only claim them again.
    pub fn would_deprive(&self, tenant: usize, seats: &[Seat]) -> bool {
        let idle = union(&[&self.free, &self.coming]);
        let mut left = idle.clone();
        fleet::remove(&mut left, seats);
        let share = self.tenants[tenant].share();
        let mut poorer = self.tenants.iter().enumerate().filter(|(_, other)| other.share() < share && other.may_add());
        poorer.any(|(index, other)| {
            let Appetite { wanted, placer, tokens, .. } = self.appetite(index);
            let place = |seats: &[Seat]| placer.place(seats, tokens.clone());
            let fits = |seats: &[Seat]| place_staffed(self.fleet, other.model, seats, &place).is_some();
            wanted > 0 && fits(&idle) && !fits(&left)
        })
    }

    fn appetite(&self, tenant: usize) -> Appetite<'a> {
        let (own, mut placer) = (&self.tenants[tenant], self.placer(tenant));
        // Where some host is wide enough, tensor groups cross hosts only for a replica that is needed.
        let mut widths = vec![0; self.fleet.hosts];
        let members = self.fleet.seats().map(|seat| &self.fleet[seat]).filter(|worker| worker.pool == self.name);
        if let Some(tp) = placer.demand.split.map(|split| split.tp) {
            members.for_each(|worker| widths[worker.host_number] += 1);
            if widths.iter().any(|&width| width >= tp) {
                placer.tensor = Tensor::WithinHost;
            }
        }
        let wanted = own.most().saturating_sub(own.sites.len() + own.replicas.len());
        Appetite { tenant, share: own.share(), wanted, placer, tokens: self.tokens_for_another(tenant) }
    }

    /// A replica that the model could do without is no tighter than those that it has.
    pub fn tokens_for_another(&self, tenant: usize) -> RangeInclusive<u64> {
        let (own, placer) = (&self.tenants[tenant], self.placer(tenant));
        let room = |held: &Held<'_>| {
            let seats: Vec<_> = held.ranks.iter().flatten().copied().collect();
            placer.room(&held.replica.placement.layout, &seats)
        };
        let held = own.replicas.iter().filter(|held| held.is_whole()).map(room);
        let tightest = held.chain(own.sites.iter().map(|site| placer.room(&site.layout, &site.seats))).min();
        tightest.unwrap_or(0).max(placer.demand.least_tokens)..=placer.demand.roomy_tokens
    }

    /// Makes room for a replica that a model needs, counting `own` workers towards it. False if there is no way.
    pub fn claim_needed(&mut self, tenant: usize, own: &[Seat], tokens: RangeInclusive<u64>) -> bool {
        let placer = self.placer(tenant);
        self.claim(tenant, None, &|seats| placer.place(&union(&[seats, own]), tokens.clone()))
    }

    /// Reserves workers for a later plan, and removes the replicas that hold them. A model that has `share`
    /// workers already takes only from those that keep as many as it will have.
    pub fn claim(&mut self, tenant: usize, share: Option<usize>, place: &dyn Fn(&[Seat]) -> Option<Site>) -> bool {
        let idle = union(&[&self.free, &self.coming]);
        let place_with = |offers: &[Offer<'_>]| {
            let offered: Vec<_> = offers.iter().flat_map(|offer| &offer.seats).copied().collect();
            place(&union(&[&idle, &offered]))
        };
        let mut size = 1;
        let (mut offers, mut site) = loop {
            let offers = self.offers(tenant, share.map_or(0, |share| share + size), &idle);
            match place_with(&offers) {
                None => return false,
                Some(site) if share.is_some() && site.seats.len() > size => size = site.seats.len(),
                Some(site) => break (offers, site),
            }
        };
        highest(0, offers.len() as u64, |spared| {
            let fewer = place_with(&offers[..offers.len() - spared as usize]);
            let fewer = fewer.filter(|fewer| share.is_none() || fewer.seats.len() <= size);
            fewer.map(|fewer| site = fewer).is_some()
        });
        offers.retain(|offer| offer.seats.iter().any(|seat| site.seats.contains(seat)));
        if place_with(&offers).is_none() {
            return false;
        }
        // They go together. Taken singly, a later plan might choose others and hand these workers back.
        let must_wait = offers.iter().any(|offer| self.tenants[offer.tenant].is_changing);
        for offer in offers {
            let held = self.tenants[offer.tenant].replicas.iter().position(|held| held.replica.id == offer.id);
            let Some(held) = held else { continue };
            if must_wait {
                self.withdraw(offer.tenant, held);
            } else {
                self.remove(offer.tenant, held, Reason::Yielded(self.tenants[tenant].model.name.clone()));
            }
        }
        self.reserve(&site.seats);
        true
    }

    /// Replicas that can all go, and leave each model its least replicas (at least one) and `kept_share` workers.
    fn offers(&self, claimant: usize, kept_share: usize, idle: &[Seat]) -> Vec<Offer<'a>> {
        let mut idle_on_host = vec![0_usize; self.fleet.hosts];
        idle.iter().for_each(|&seat| idle_on_host[self.fleet[seat].host_number] += 1);
        let mut offers = Vec::new();
        for (tenant, donor) in self.tenants.iter().enumerate().filter(|&(tenant, _)| tenant != claimant) {
            let (mut share, least) = (donor.share(), donor.least().max(1));
            if share <= kept_share {
                continue;
            }
            // A host that is already partly idle comes first, since it takes the fewest replicas to clear.
            let sound = donor.replicas.iter().filter(|held| held.stays());
            let place = |seat: Seat| (Reverse(idle_on_host[self.fleet[seat].host_number]), seat);
            let mut sound: Vec<_> = sound
                .map(|held| (held.serves(), held.staying.iter().flatten().copied().map(place).min(), held))
                .collect();
            sound.sort_by_key(|&(serves, place, _)| (serves, place));
            // Its least replicas, if tight, come before fair shares, and would take the workers back.
            let placer = self.placer(tenant);
            let is_tight =
                |held: &Held<'_>| placer.room(&held.replica.placement.layout, &held.own()) < placer.demand.roomy_tokens;
            let would_widen = |leaving: &Held<'_>| {
                let mut others = donor.replicas.iter().filter(|held| held.replica.id != leaving.replica.id);
                kept_share > 0 && others.any(|held| held.stays() && is_tight(held))
            };
            let mut left = sound.len();
            let mut serving = sound.iter().filter(|(serves, ..)| *serves).count();
            // During a rollout only the old version gives way, since a new replica would only be added again.
            let is_rolling = !donor.model.halted && sound.iter().any(|(.., held)| held.replica.outdated);
            for (serves, place, held) in sound.into_iter().filter(|(.., held)| held.replica.outdated || !is_rolling) {
                if left <= least || serves && serving <= least || share - held.ranks.len() < kept_share {
                    continue;
                }
                if left == least + 1 && would_widen(held) {
                    continue;
                }
                let key = (place.map(|(idle, _)| idle), Reverse(share), serves, place);
                offers.push((key, Offer { tenant, id: &held.replica.id, seats: held.own() }));
                (left, serving, share) = (left - 1, serving - usize::from(serves), share - held.ranks.len());
            }
        }
        offers.sort_by_key(|&(key, _)| key);
        offers.into_iter().map(|(_, offer)| offer).collect()
    }
}

struct Appetite<'a> {
    tenant: usize,
    share: usize,
    /// More replicas.
    wanted: usize,
    placer: Placer<'a>,
    tokens: RangeInclusive<u64>,
}
