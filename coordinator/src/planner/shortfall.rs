//! Says why a model is short of replicas.

use super::{
    Hardware, Shortfall,
    fleet::Seat,
    pool::{Held, Pool},
};

impl Pool<'_> {
    /// Makes room for one more of the replicas that a model must have, or says what is missing.
    pub fn secure(&mut self, tenant: usize) -> Option<Shortfall> {
        let own = &self.tenants[tenant];
        let (sound, troubled): (Vec<_>, Vec<_>) = own.replicas.iter().partition(|held| held.trouble.is_none());
        let lacking = own.least().saturating_sub(own.sites.len() + sound.len());
        // While a replica forms or drains, those that are outdated or on leaving workers wait their turn.
        let is_waiting = own.whole() >= own.least() && !own.is_steady();
        if lacking == 0 || is_waiting || own.model.halted {
            return None;
        }
        let partial: Vec<_> = troubled.into_iter().map(Held::own).collect();
        let largest = partial.iter().max_by_key(|seats| seats.len()).cloned().unwrap_or_default();
        let least = own.model.demand.least_tokens;
        if self.claim_needed(tenant, &largest, least..=least) {
            return None;
        }
        Some(self.shortfall(tenant, lacking, &[&self.free[..], &self.coming, &partial.concat()].concat()))
    }

    fn shortfall(&self, tenant: usize, lacking: usize, idle: &[Seat]) -> Shortfall {
        let (demand, pool) = (&self.tenants[tenant].model.demand, self.name);
        let members = self.fleet.seats().filter(|&seat| self.fleet[seat].pool == pool);
        let kinds: Vec<_> = idle.iter().copied().chain(members).map(|seat| self.fleet[seat].hardware).collect();
        let hardware = kinds.iter().copied().find(|&hardware| demand.runs_on(hardware));
        let idle: Vec<_> = idle.iter().map(|&seat| &self.fleet[seat]).collect();
        let idle: Vec<_> = idle.into_iter().filter(|worker| Some(worker.hardware) == hardware).collect();

        let width = demand.allowed_widths().next().unwrap_or(&demand.widths[0]);
        let costs = demand.costs(width, hardware.unwrap_or(Hardware::Cpu));
        let rank = costs.layers_with(0..demand.layers, demand.least_tokens).saturating_add(costs.tables(true, true));
        let needed = rank.saturating_mul((width.split.width() * lacking) as u64);
        // A pinned layout can use only so many workers.
        let pinned = demand.split.zip(demand.pp).map(|(split, pp)| split.width() * pp as usize * lacking);
        let mut budgets: Vec<_> = idle.iter().map(|worker| costs.budget(worker)).collect();
        budgets.sort_unstable();
        let offered =
            budgets.iter().rev().take(pinned.unwrap_or(usize::MAX)).fold(0, |sum: u64, &more| sum.saturating_add(more));
        let missing_bytes = needed.saturating_sub(offered);

        let needs = match lacking {
            1 => format!("a replica needs {} for weights and the least KV", size(needed)),
            _ => format!("{lacking} replicas need {} for weights and the least KV", size(needed)),
        };
        let fewest = width.split.width() * demand.pp.unwrap_or(1) as usize * lacking;
        let available = format!("{} available worker{}", idle.len(), if idle.len() == 1 { "" } else { "s" });
        let message = if kinds.is_empty() {
            format!("pool {pool:?} has no workers, and {needs}; start workers in it")
        } else if hardware.is_none() {
            format!("pool {pool:?} has only GPUs, which cannot run --dtype float32; use bfloat16 or float16")
        } else if missing_bytes > 0 {
            let (missing, offered) = (size(missing_bytes), size(offered));
            let advice = demand.picture_advice(width, hardware.unwrap_or(Hardware::Cpu), missing_bytes);
            format!(
                "{missing} is missing: {needs}, and pool {pool:?} can give {offered} from {available}; add \
                 workers{advice}"
            )
        } else if idle.len() < fewest {
            format!("{fewest} workers are needed, and pool {pool:?} has {available}; add workers, or ask for fewer")
        } else {
            format!(
                "{needs}, and pool {pool:?} has {} on {available}, but no layout fits: layers are whole, and a \
                 replica's workers have one kind of device and one build; add workers, or leave out the flags \
                 that pin a layout",
                size(offered)
            )
        };
        Shortfall { missing_bytes, message }
    }
}

/// Such as `1.5 GiB`.
pub fn size(bytes: u64) -> String {
    let units = ["KiB", "MiB", "GiB", "TiB"];
    match (bytes.max(1).ilog2() as usize / 10).min(units.len()) {
        0 => format!("{bytes} B"),
        power => format!("{:.1} {}", bytes as f64 / (1_u64 << (10 * power)) as f64, units[power - 1]),
    }
}
