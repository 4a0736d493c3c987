//! One pool's workers and models, as the changes so far would leave them.

use std::collections::BTreeSet;

use super::{
    Change, Model, Phase, Placement, Reason, Replica,
    fleet::{self, Fleet, Seat},
    place::{Placer, Prefer, Site, Tensor},
};

#[derive(Clone)]
pub struct Pool<'a> {
    pub fleet: &'a Fleet<'a>,
    pub name: &'a str,
    pub tenants: Vec<Tenant<'a>>,
    /// Idle workers, in order.
    pub free: Vec<Seat>,
    /// Workers that are giving up a shard, and will be idle in a later plan.
    pub coming: Vec<Seat>,
    pub changes: Vec<Change>,
}

#[derive(Clone)]
pub struct Tenant<'a> {
    pub model: &'a Model,
    /// Those that this plan has not touched.
    pub replicas: Vec<Held<'a>>,
    /// Those that it has added or changed.
    pub sites: Vec<Site>,
    /// One of its replicas is draining, or this plan has changed one.
    pub is_changing: bool,
}

#[derive(Clone)]
pub struct Held<'a> {
    pub replica: &'a Replica,
    /// `None` for a rank that is lost.
    pub ranks: Vec<Option<Seat>>,
    /// As `ranks`, but also `None` for a worker that is leaving.
    pub staying: Vec<Option<Seat>>,
    /// Why it cannot stay as it is.
    pub trouble: Option<Reason>,
    pub encoders: Vec<Seat>,
}

impl<'a> Held<'a> {
    /// A worker counts as lost if it has come back unable to hold its shard, cannot reach an earlier rank, or is in
    /// another replica.
    pub fn new(fleet: &Fleet<'_>, model: &Model, replica: &'a Replica, busy: &mut BTreeSet<Seat>) -> Self {
        let (Placement { layout, workers }, demand) = (&replica.placement, &model.demand);
        let mut earlier: Vec<Seat> = Vec::new();
        let seat = |(rank, id): (usize, &String)| {
            let seat = fleet.find(id)?;
            let worker = &fleet[seat];
            let fits =
                replica.outdated || demand.kv_tokens(layout, rank / layout.width(), worker) >= demand.least_tokens;
            let suits = |&other: &Seat| {
                (fleet[other].hardware, &fleet[other].build) == (worker.hardware, &worker.build)
                    && !fleet.are_apart(seat, other)
            };
            (fits && earlier.iter().all(suits) && busy.insert(seat)).then(|| earlier.push(seat))?;
            Some(seat)
        };
        let ranks: Vec<_> = workers.iter().enumerate().map(seat).collect();
        let stays = |&seat: &Seat| !fleet[seat].leaving && fleet[seat].pool == model.pool;
        let staying: Vec<_> = ranks.iter().map(|rank| rank.filter(stays)).collect();
        let first_gap =
            |ranks: &[Option<Seat>]| ranks.iter().position(Option::is_none).map(|rank| workers[rank].clone());
        let trouble = (first_gap(&ranks).map(Reason::WorkerLost))
            .or_else(|| first_gap(&staying).map(Reason::WorkerLeaving))
            .or(replica.outdated.then_some(Reason::Outdated));
        Self { replica, ranks, staying, trouble, encoders: Vec::new() }
    }

    pub fn lacking_encoders(&self) -> usize {
        self.replica.wanted_encoders as usize - self.encoders.len()
    }

    pub fn is_whole(&self) -> bool {
        !matches!(self.trouble, Some(Reason::WorkerLost(_)))
    }

    /// It is whole, and no worker is leaving it.
    pub fn stays(&self) -> bool {
        matches!(self.trouble, None | Some(Reason::Outdated))
    }

    pub fn serves(&self) -> bool {
        self.replica.phase == Phase::Serving && self.is_whole()
    }

    /// The workers that may be used again, stage by stage.
    pub fn own(&self) -> Vec<Seat> {
        self.staying.iter().flatten().copied().collect()
    }
}

impl Tenant<'_> {
    /// Replicas that have all their workers.
    pub fn whole(&self) -> usize {
        self.sites.len() + self.replicas.iter().filter(|held| held.is_whole()).count()
    }

    pub fn serving(&self) -> usize {
        self.replicas.iter().filter(|held| held.serves()).count()
    }

    /// The workers of its whole replicas.
    pub fn share(&self) -> usize {
        let held = self.replicas.iter().filter(|held| held.is_whole()).map(|held| held.ranks.len());
        held.chain(self.sites.iter().map(|site| site.seats.len())).sum()
    }

    pub fn least(&self) -> usize {
        (self.model.least_replicas as usize).min(self.most())
    }

    pub fn most(&self) -> usize {
        self.model.most_replicas.map_or(usize::MAX, |most| most as usize)
    }

    /// Nothing is under way, so one serving replica may be disturbed.
    pub fn is_steady(&self) -> bool {
        !self.is_changing && self.serving() == self.whole()
    }

    /// A new revision is tried on one replica at a time.
    pub fn may_add(&self) -> bool {
        let is_on_trial = |held: &Held<'_>| held.is_whole() && !held.serves() && !held.replica.outdated;
        let is_rolling_out = self.replicas.iter().any(|held| held.replica.outdated && held.is_whole());
        let must_wait = is_rolling_out && (!self.sites.is_empty() || self.replicas.iter().any(is_on_trial));
        !self.model.halted && !must_wait
    }
}

impl<'a> Pool<'a> {
    pub fn placer(&self, tenant: usize) -> Placer<'a> {
        Placer {
            fleet: self.fleet,
            demand: &self.tenants[tenant].model.demand,
            prefer: if self.tenants.len() == 1 { Prefer::Fastest } else { Prefer::Smallest },
            tensor: Tensor::MayCrossHosts,
        }
    }

    pub fn add(&mut self, tenant: usize, site: Site) {
        let model = self.tenants[tenant].model.name.clone();
        self.occupy(tenant, Change::Add { model, placement: self.placement(&site) }, site);
    }

    pub fn substitute(&mut self, tenant: usize, held: usize, seats: Vec<Seat>, reason: Reason) {
        let replica = self.vacate(tenant, held);
        let change = Change::Substitute { replica: replica.id.clone(), workers: self.fleet.ids(&seats), reason };
        self.occupy(tenant, change, Site { layout: replica.placement.layout.clone(), seats });
    }

    pub fn reshape(&mut self, tenant: usize, held: usize, site: Site, reason: Reason) {
        let replica = self.vacate(tenant, held).id.clone();
        self.occupy(tenant, Change::Reshape { replica, placement: self.placement(&site), reason }, site);
    }

    pub fn remove(&mut self, tenant: usize, held: usize, reason: Reason) {
        let replica = self.vacate(tenant, held).id.clone();
        self.changes.push(Change::Remove { replica, reason });
    }

    /// Takes a replica out of this plan's reckoning.
    pub fn withdraw(&mut self, tenant: usize, held: usize) -> &'a Replica {
        let held = self.tenants[tenant].replicas.remove(held);
        self.coming = fleet::union(&[&self.coming, &held.own(), &held.encoders]);
        held.replica
    }

    /// Keeps these workers from any other use in this plan.
    pub fn reserve(&mut self, seats: &[Seat]) {
        fleet::remove(&mut self.free, seats);
        fleet::remove(&mut self.coming, seats);
    }

    fn vacate(&mut self, tenant: usize, held: usize) -> &'a Replica {
        self.tenants[tenant].is_changing = true;
        self.withdraw(tenant, held)
    }

    /// Any replica in trouble that names one of the site's workers is removed first.
    fn occupy(&mut self, tenant: usize, change: Change, site: Site) {
        let ids = self.fleet.ids(&site.seats);
        let is_in_the_way = |held: &Held<'_>| {
            held.trouble.is_some() && held.replica.placement.workers.iter().any(|id| ids.contains(id))
        };
        for other in 0..self.tenants.len() {
            while let Some(index) = self.tenants[other].replicas.iter().position(is_in_the_way) {
                let trouble = self.tenants[other].replicas[index].trouble.clone();
                self.remove(other, index, trouble.unwrap_or(Reason::Surplus));
            }
        }
        self.changes.push(change);
        self.reserve(&site.seats);
        self.tenants[tenant].is_changing = true;
        self.tenants[tenant].sites.push(site);
    }

    fn placement(&self, site: &Site) -> Placement {
        Placement { layout: site.layout.clone(), workers: self.fleet.ids(&site.seats) }
    }
}
