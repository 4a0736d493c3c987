//! The leader's care of the stored placements: it makes them, undoes invalid ones, and rebalances.

use std::{collections::BTreeMap, future, time::Duration};

use flotilla_cluster::{
    Assignment, Batch, ExpertLayout, ExpertPlacement, Leadership, Link, ProvenPlacement, View, ViewReceiver,
};
use tokio::{task::spawn_blocking, time::sleep};

use super::{Counts, Eagerness, check, initial, rebalance};
use crate::ticks::TICK;

/// Runs for as long as this coordinator leads.
pub async fn run(leadership: &Leadership, views: ViewReceiver, rebalance_interval: Option<Duration>) {
    let balancing = async {
        let Some(interval) = rebalance_interval else { return future::pending().await };
        loop {
            sleep(interval).await;
            let view = views.borrow().clone();
            balance(leadership, &view).await;
        }
    };
    tokio::select! {
        () = keep(leadership, views.clone()) => {}
        () = balancing => {}
    }
}

async fn keep(leadership: &Leadership, mut views: ViewReceiver) {
    let mut written = leadership.revision();
    loop {
        let fresh = views.wait_for(|view| view.link == Link::Live && view.revision >= written).await;
        let Ok(writes) = fresh.map(|view| corrections(&view).into_iter().map(|it| it.batch(&view)).collect::<Vec<_>>())
        else {
            return;
        };
        if writes.is_empty() && views.changed().await.is_err() {
            return;
        }
        // A placement may be 60 kB, so each has a transaction of its own.
        for batch in writes {
            match leadership.commit(batch).await {
                Ok(revision) => written = revision,
                Err(error) => {
                    tracing::debug!("cannot write a placement of experts: {error}");
                    sleep(TICK).await;
                }
            }
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Correction {
    Replace(ExpertPlacement),
    Prove(ExpertPlacement),
    Remove(String),
}

impl Correction {
    /// It yields to an operator who has written since `view`.
    fn batch(self, view: &View) -> Batch {
        let mut batch = Batch::default();
        let (Self::Replace(ExpertPlacement { id, .. }) | Self::Prove(ExpertPlacement { id, .. }) | Self::Remove(id)) =
            &self;
        batch.require::<ExpertPlacement>(id, view.revision_of::<ExpertPlacement>(id));
        match self {
            Self::Replace(placement) => {
                match &placement.refused {
                    Some(cause) => tracing::warn!(placement = placement.id, "refusing a placement of experts: {cause}"),
                    None => tracing::info!(placement = placement.id, "placing experts: {}", placement.reason),
                }
                batch.put(&placement);
                batch.put(&ProvenPlacement(placement));
            }
            Self::Prove(placement) => batch.put(&ProvenPlacement(placement)),
            Self::Remove(id) => {
                batch.delete::<ExpertPlacement>(&id);
                batch.delete::<ProvenPlacement>(&id);
            }
        }
        batch
    }
}

/// The replicas that follow each placement, the latest assigned first. They differ in layout only during a rollout.
fn followers(view: &View) -> BTreeMap<String, Vec<(&Assignment, &ExpertLayout)>> {
    let mut followers = BTreeMap::<_, Vec<_>>::new();
    for assignment in view.assignments.values().filter(|it| crate::reconciler::is_well_formed(it)) {
        if let Some((id, layout)) = assignment.placement_id().zip(assignment.experts.as_ref()) {
            followers.entry(id).or_default().push((assignment, layout));
        }
    }
    followers.values_mut().for_each(|replicas| replicas.sort_by_key(|(it, _)| std::cmp::Reverse(it.revision)));
    followers
}

pub(super) fn corrections(view: &View) -> Vec<Correction> {
    let followers = followers(view);
    let mut stored: Vec<_> = view.expert_placements.values().collect();
    stored.extend(
        view.proven_placements.values().map(|it| &it.0).filter(|it| !view.expert_placements.contains_key(&it.id)),
    );
    let is_orphan = |it: &&ExpertPlacement| !view.models.contains_key(it.model()) && !followers.contains_key(&it.id);
    let mut corrections: Vec<_> =
        stored.into_iter().filter(is_orphan).map(|it| Correction::Remove(it.id.clone())).collect();

    for (id, replicas) in &followers {
        let mut layouts: Vec<_> = replicas.iter().map(|&(_, layout)| layout).collect();
        layouts.dedup();
        let fault = |placement: &ExpertPlacement| {
            let faults: Option<Vec<_>> = layouts.iter().map(|layout| check(layout, &placement.layers).err()).collect();
            faults.map(|faults| faults[0].to_string())
        };
        let (stored, proven) = (view.expert_placements.get(id), view.proven_placements.get(id).map(|it| &it.0));
        let afresh = |reason: &str, refused| {
            let (id, reason, layers) = (id.clone(), reason.to_owned(), initial(layouts[0]));
            Correction::Replace(ExpertPlacement { id, pinned: false, reason, refused, layers })
        };
        let refused = view.fault_in::<ExpertPlacement>(id).map(str::to_owned).or_else(|| fault(stored?));
        corrections.extend(match (refused, proven) {
            (None, _) if stored.is_none() => Some(afresh("it is new", None)),
            (None, _) => stored.filter(|_| stored != proven).cloned().map(Correction::Prove),
            (refused, Some(proven)) if fault(proven).is_none() => {
                Some(Correction::Replace(ExpertPlacement { refused, ..proven.clone() }))
            }
            (_, Some(_)) => Some(afresh("the model has other layers or experts than it had", None)),
            (refused, None) => Some(afresh("it is new", refused)),
        });
    }
    corrections
}

async fn balance(leadership: &Leadership, view: &View) {
    for (id, followers) in followers(view) {
        let Some(old) = view.expert_placements.get(&id).filter(|it| !it.pinned).cloned() else { continue };
        let suited = followers.into_iter().filter(|(_, layout)| check(layout, &old.layers).is_ok());
        let (replicas, layouts): (Vec<_>, Vec<_>) = suited.unzip();
        let Some(layout) = layouts.first().map(|&layout| layout.clone()) else { continue };
        let counts = Counts::recent(&layout, &replicas, &Counts::pulses(&replicas).await);
        let outcome = spawn_blocking(move || rebalance(&layout, &old.layers, &counts, Eagerness::AUTOMATIC)).await;
        if let Ok(Some(outcome)) = outcome {
            let reason = format!("it was rebalanced: {}", outcome.summary());
            let new = ExpertPlacement { id, pinned: false, reason, refused: None, layers: outcome.layers };
            if let Err(error) = leadership.commit(Correction::Replace(new).batch(view)).await {
                tracing::warn!("cannot write the new placement of experts: {error}");
            }
        }
    }
}
