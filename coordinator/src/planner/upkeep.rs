//! Changes to replicas that exist: repairs, moves, updates and removals.

use super::{
    Reason,
    encoders::place_staffed,
    fleet::{Seat, union},
    pool::{Held, Pool},
};

impl Pool<'_> {
    /// Mends every replica that is in trouble and not serving. They have no streams to disturb, so all go at once.
    pub fn repair(&mut self) {
        // Spares go first to where they move one shard, and first to models that have nothing left.
        let mut tenants: Vec<_> = (0..self.tenants.len()).collect();
        tenants.sort_by_key(|&tenant| self.tenants[tenant].whole());
        for step in [Self::try_substitute, Self::try_reshape, Self::try_merge, Self::try_discard] {
            for &tenant in &tenants {
                let is_down = |held: &&Held<'_>| !held.serves() && held.trouble.is_some();
                let down = self.tenants[tenant].replicas.iter().filter(is_down);
                for replica in down.map(|held| held.replica).collect::<Vec<_>>() {
                    let own = &self.tenants[tenant];
                    let Some(held) = own.replicas.iter().position(|held| held.replica.id == replica.id) else {
                        continue;
                    };
                    if own.whole() - usize::from(own.replicas[held].is_whole()) >= own.most() {
                        self.remove(tenant, held, Reason::Surplus);
                    } else {
                        step(self, tenant, held);
                    }
                }
            }
        }
    }

    /// Disturbs at most one serving replica.
    pub fn tend(&mut self, tenant: usize) {
        let own = &self.tenants[tenant];
        let whole = || own.replicas.iter().enumerate().filter(|(_, held)| held.is_whole());
        if own.whole() > own.most() {
            // One that has not begun to serve costs nothing to drop, unless it is there to relieve another.
            let is_relieving = whole().any(|(_, held)| held.trouble.is_some());
            let worst = whole().max_by_key(|(_, held)| (!held.stays(), held.replica.outdated, !held.serves()));
            if let Some((index, held)) = worst
                && (own.is_steady() || !is_relieving && !own.is_changing)
            {
                self.remove(tenant, index, held.trouble.clone().unwrap_or(Reason::Surplus));
            }
            return;
        }
        if !own.is_steady() {
            return;
        }
        let leaving = whole().filter(|(_, held)| !held.stays());
        let outdated = whole().filter(|(_, held)| held.stays() && held.replica.outdated && !own.model.halted);
        let troubled: Vec<_> = leaving.chain(outdated).map(|(index, _)| index).collect();
        if !troubled.into_iter().any(|held| self.try_replace(tenant, held)) {
            self.widen(tenant);
        }
    }

    fn try_replace(&mut self, tenant: usize, held: usize) -> bool {
        let own = &self.tenants[tenant];
        let (replica, is_last) = (&own.replicas[held], own.serving() == 1);
        // A whole new replica comes first where it loads no more shards, or where the model would fall silent.
        let reloads_all = replica.replica.outdated || replica.own().is_empty();
        let place = |seats: &[Seat]| self.placer(tenant).place(seats, self.tokens_for_another(tenant));
        // Where the old one is sure to go, the new one can have its encoders.
        let successor = || match own.whole() < own.most() && replica.stays() {
            true => place_staffed(self.fleet, own.model, &self.free, &place),
            false => Some((place(&self.free)?, Vec::new())),
        };
        if (reloads_all || is_last)
            && !own.model.halted
            && let Some((site, encoders)) = successor()
        {
            self.reserve(&encoders);
            self.add(tenant, site);
            return true;
        }
        [Self::try_substitute, Self::try_reshape, Self::try_merge, Self::try_discard]
            .into_iter()
            .any(|step| step(self, tenant, held))
    }

    fn try_substitute(&mut self, tenant: usize, index: usize) -> bool {
        let held = &self.tenants[tenant].replicas[index];
        let Some(reason) = held.trouble.clone().filter(|_| !held.stays()) else { return false };
        let seats = self.placer(tenant).substitute(&held.replica.placement.layout, &held.staying, &self.free);
        seats.map(|seats| self.substitute(tenant, index, seats, reason)).is_some()
    }

    fn try_reshape(&mut self, tenant: usize, held: usize) -> bool {
        self.try_reshape_with(tenant, held, &[])
    }

    /// Takes the workers of other replicas that are down. An update that needs larger replicas also takes those of
    /// outdated ones.
    fn try_merge(&mut self, tenant: usize, index: usize) -> bool {
        let held = &self.tenants[tenant].replicas[index];
        let (id, is_update) = (held.replica.id.as_str(), held.stays());
        let mut others: Vec<Vec<Seat>> = Vec::new();
        for owner in [tenant].into_iter().chain((0..self.tenants.len()).filter(|&owner| owner != tenant)) {
            let is_taken = |other: &&Held<'_>| match owner == tenant {
                true => other.replica.id != id && (!other.is_whole() || is_update && other.replica.outdated),
                false => !other.is_whole() && self.tenants[tenant].whole() == 0,
            };
            others.extend(self.tenants[owner].replicas.iter().filter(is_taken).map(Held::own));
        }
        others.retain(|seats| !seats.is_empty());
        let all = union(&[&held.own(), &self.free, &others.concat()]);
        !others.is_empty()
            && self.placer(tenant).place_any(&all).is_some()
            && (1..=others.len()).any(|count| self.try_reshape_with(tenant, index, &others[..count].concat()))
    }

    fn try_reshape_with(&mut self, tenant: usize, index: usize, more: &[Seat]) -> bool {
        let own = &self.tenants[tenant];
        let (held, placer) = (&own.replicas[index], self.placer(tenant));
        // Reshaping brings a replica up to date, which must not spread a revision that is failing or on trial.
        let is_held_back = held.replica.outdated && !own.may_add();
        let Some(reason) = held.trouble.clone().filter(|_| !is_held_back) else { return false };
        let roomy = placer.demand.roomy_tokens;
        let site = (placer.place(&union(&[&held.own()]), roomy..=roomy))
            .or_else(|| placer.place_any(&union(&[&held.own(), &self.free, more])));
        site.map(|site| self.reshape(tenant, index, site, reason)).is_some()
    }

    /// A replica that the model cannot do without waits for workers instead.
    fn try_discard(&mut self, tenant: usize, index: usize) -> bool {
        let own = &self.tenants[tenant];
        let held = &own.replicas[index];
        let can_go = match held.is_whole() {
            true if held.stays() => {
                let current = own.replicas.iter().filter(|other| other.serves() && other.trouble.is_none());
                own.may_add() && current.count() >= own.least().max(1)
            }
            true => !held.serves() || own.serving() > 1,
            false => own.sites.len() + own.replicas.len() > own.least(),
        };
        let reason = held.trouble.clone().filter(|_| can_go);
        reason.map(|reason| self.remove(tenant, index, reason)).is_some()
    }

    /// Spreads the tightest replica over more workers, if that makes it roomy or gives it half as much KV again.
    fn widen(&mut self, tenant: usize) {
        let (own, placer) = (&self.tenants[tenant], self.placer(tenant));
        let roomy = placer.demand.roomy_tokens;
        let sound = own.replicas.iter().enumerate().filter(|(_, held)| held.trouble.is_none());
        let rooms = sound.map(|(index, held)| (placer.room(&held.replica.placement.layout, &held.own()), index));
        let Some((room, index)) = rooms.min().filter(|&(room, _)| room < roomy && !own.model.halted) else { return };
        let (seats, is_needed) = (own.replicas[index].own(), own.whole() <= own.least().max(1));
        let tokens = (room + room / 2).min(roomy)..=roomy;
        if is_needed && placer.place(&union(&[&seats, &self.free]), roomy..=roomy).is_none() {
            // Waiting for workers that make it roomy spares it a second pause.
            if self.claim_needed(tenant, &seats, roomy..=roomy) {
                return;
            }
        }
        if let Some(site) = placer.place(&union(&[&seats, &self.free]), tokens)
            && (is_needed || !self.would_deprive(tenant, &site.seats))
        {
            self.reshape(tenant, index, site, Reason::MoreRoom);
        }
    }
}
