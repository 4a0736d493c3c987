//! Decides which worker holds which shard. It is synchronous, keeps no state and does no I/O.

mod costs;
mod demand;
mod encoders;
mod fleet;
mod machine;
mod place;
mod pool;
mod shapes;
mod sharing;
mod shortfall;
mod splits;
mod stages;
mod substitute;
#[cfg(test)]
pub(crate) mod tests;
mod types;
mod upkeep;
mod width;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

pub use demand::{Demand, Usage};
use fleet::Fleet;
pub use machine::{Devices, MachineLayout, for_machine};
use pool::{Held, Pool, Tenant};
pub use shortfall::size;
pub use types::{
    Change, Hardware, Layout, LayoutError, Model, Phase, Placement, Plan, Reason, Replica, Shortfall, Worker,
};

/// The next safe steps from `replicas` towards what `models` ask for. The order of the inputs does not matter.
pub fn plan(models: &[Model], workers: &[Worker], replicas: &[Replica]) -> Plan {
    let mut fleet = Fleet::new(workers);
    let mut plan = Plan::default();
    for mut pool in pools(&mut fleet, models, replicas, &mut plan.changes) {
        pool.repair();
        pool.provide();
        let mut tenants: Vec<_> = (0..pool.tenants.len()).collect();
        for &tenant in &tenants {
            if let Some(shortfall) = pool.staff(tenant) {
                plan.shortfalls.insert(pool.tenants[tenant].model.name.clone(), shortfall);
            }
        }
        tenants.sort_by_key(|&tenant| pool.tenants[tenant].whole());
        // A model that is short of replicas has the first call on idle workers.
        let (short, others): (Vec<_>, Vec<_>) =
            tenants.into_iter().partition(|&tenant| pool.tenants[tenant].whole() < pool.tenants[tenant].least());
        for tenant in short.into_iter().chain(others) {
            pool.tend(tenant);
            if let Some(shortfall) = pool.secure(tenant) {
                plan.shortfalls.insert(pool.tenants[tenant].model.name.clone(), shortfall);
            }
        }
        pool.share_out();
        plan.changes.append(&mut pool.changes);
    }
    plan
}

/// Sorts the cluster into its pools, and removes the replicas of models that are gone.
fn pools<'a>(
    fleet: &'a mut Fleet<'_>,
    models: &'a [Model],
    replicas: &'a [Replica],
    changes: &mut Vec<Change>,
) -> Vec<Pool<'a>> {
    let tenant = |model| Tenant { model, replicas: Vec::new(), sites: Vec::new(), is_changing: false };
    let mut tenants: BTreeMap<_, _> = models.iter().map(|model| (&model.name, tenant(model))).collect();
    let mut replicas: Vec<_> = replicas.iter().collect();
    replicas.sort_by_key(|replica| (replica.id.len(), &replica.id));

    let (mut busy, mut coming) = (BTreeSet::new(), BTreeSet::new());
    for replica in replicas {
        let Placement { layout, workers } = &replica.placement;
        let is_well_formed = !workers.is_empty() && workers.len() == layout.width() * layout.stages.len();
        match (tenants.get_mut(&replica.model), replica.phase) {
            (Some(tenant), Phase::Draining) => tenant.is_changing = true,
            (None, Phase::Draining) => {}
            (Some(tenant), _) if is_well_formed => {
                tenant.replicas.push(Held::new(fleet, tenant.model, replica, &mut busy));
                continue;
            }
            (tenant, _) => {
                let reason = if tenant.is_some() { Reason::Outdated } else { Reason::ModelRemoved };
                changes.push(Change::Remove { replica: replica.id.clone(), reason });
            }
        }
        coming.extend(workers.iter().chain(&replica.encoders).filter_map(|id| fleet.find(id)));
    }
    let named = tenants.values().flat_map(|tenant| &tenant.replicas).flat_map(|held| &held.replica.placement.workers);
    for id in named {
        if let Some(seat) = fleet.find(id).filter(|seat| !busy.contains(seat)) {
            fleet.strand(seat);
        }
    }
    let fleet = &*fleet;
    for Tenant { model, replicas, .. } in tenants.values_mut() {
        for held in replicas.iter_mut().filter(|held| !held.replica.encoders.is_empty()) {
            held.encoders = encoders::staying(fleet, model, held, &mut busy);
            coming.extend(held.replica.encoders.iter().filter_map(|id| fleet.find(id)));
        }
    }

    let mut tenants: Vec<_> = tenants.into_values().collect();
    tenants.sort_by_key(|tenant| (&tenant.model.pool, Reverse(tenant.model.demand.values())));
    let mut pools: Vec<Pool<'a>> = Vec::new();
    for tenant in tenants {
        let name = tenant.model.pool.as_str();
        match pools.last_mut().filter(|pool| pool.name == name) {
            Some(pool) => pool.tenants.push(tenant),
            None => {
                let is_open = |seat: &_| !busy.contains(seat) && !fleet[*seat].leaving && fleet[*seat].pool == name;
                let (coming, free) = fleet.seats().filter(is_open).partition(|seat| coming.contains(seat));
                pools.push(Pool { fleet, name, tenants: vec![tenant], free, coming, changes: Vec::new() });
            }
        }
    }
    pools
}
