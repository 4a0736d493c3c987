//! A placement with the replicas that follow it, and what their coordinators say of them.

use anyhow::{Context, ensure};
use flotilla_cluster::{Assignment, ExpertLayout, ExpertPlacement, View};
use flotilla_coordinator::experts::{self, Counts};
use flotilla_proto::internal::{Accepts, Pulse};
use serde::Serialize;

use crate::{catalog, operate::known};

pub struct Subject {
    pub model: String,
    pub layout: ExpertLayout,
    /// The one in force.
    pub placement: ExpertPlacement,
    pub counts: Counts,
    pub followers: Vec<Follower>,
}

#[derive(Clone, Serialize)]
pub struct Follower {
    pub id: String,
    /// `current`, `moving`, `forming`, or `unknown` if its coordinator does not answer.
    pub state: &'static str,
    pub moving_layers: Option<u32>,
    /// Of each stage, the workers of each expert rank.
    pub workers: Vec<Vec<Vec<String>>>,
}

impl Subject {
    /// A replica that forms loads straight into the placement.
    pub fn has_settled(&self) -> bool {
        self.followers.iter().all(|follower| follower.state != "moving")
    }
}

/// Those of the named model, or of all. There is at least one.
pub async fn find(view: &View, name: Option<&str>) -> anyhow::Result<Vec<Subject>> {
    let resolve = |name: &str| {
        let found = view.models.values().find(|spec| catalog::names(spec).any(|known| known == name));
        found.with_context(|| format!("there is no model {name:?}: {}", known("models", view.models.keys())))
    };
    let model = name.map(resolve).transpose()?.map(|spec| &spec.name);
    let own: Vec<_> = view.assignments.values().filter(|it| model.is_none_or(|name| *name == it.model.name)).collect();
    let mut alike: Vec<(&ExpertLayout, Vec<&Assignment>)> = Vec::new();
    for &replica in &own {
        let Some(layout) = replica.experts.as_ref().filter(|it| it.suits(replica.split().width())) else { continue };
        let shares = |(other, replicas): &&mut (&ExpertLayout, Vec<&Assignment>)| {
            replicas[0].model.name == replica.model.name
                && ExpertLayout { attention_groups: layout.attention_groups, ..(*other).clone() } == *layout
        };
        match alike.iter_mut().find(shares) {
            Some((_, replicas)) => replicas.push(replica),
            None => alike.push((layout, vec![replica])),
        }
    }
    if let Some(model) = model {
        ensure!(!own.is_empty(), "model {model:?} has no replica yet; `flotilla status` says why");
        ensure!(!alike.is_empty(), "model {model:?} is dense, and has no experts");
    }
    ensure!(!alike.is_empty(), "no replica runs a model with experts: {}", known("models", view.models.keys()));
    let pulses = Counts::pulses(&alike.iter().flat_map(|(_, replicas)| replicas).copied().collect::<Vec<_>>()).await;
    Ok(alike.into_iter().map(|(layout, replicas)| subject(view, layout, &replicas, &pulses)).collect())
}

fn subject(view: &View, layout: &ExpertLayout, replicas: &[&Assignment], pulses: &[Pulse]) -> Subject {
    let model = replicas[0].model.name.clone();
    let id = replicas[0].placement_id().unwrap_or_else(|| model.clone());
    let mut placement = experts::in_force(view, &id, layout).cloned().unwrap_or_else(|| ExpertPlacement {
        id: id.clone(),
        reason: "it is new".into(),
        layers: experts::initial(layout),
        ..Default::default()
    });
    // Until the leader has undone it, an invalid record is still there.
    let invalid = view.expert_placements.get(&id).and_then(|stored| experts::check(layout, &stored.layers).err());
    let fault = view.fault_in::<ExpertPlacement>(&id).map(str::to_owned).or(invalid.map(|it| it.to_string()));
    placement.refused = fault.or(placement.refused);

    let written = view.revision_of::<ExpertPlacement>(&id).map_or(0, |revision| revision.0);
    let follower = |replica: &&Assignment| {
        let own_pulses = pulses.iter().filter(|pulse| pulse.instance == replica.coordinator.instance);
        let pulse = own_pulses.flat_map(|pulse| &pulse.replicas).find(|pulse| pulse.id == replica.id);
        let experts = pulse.and_then(|pulse| pulse.experts.as_ref());
        let state = match pulse.zip(experts) {
            None => "unknown",
            Some((pulse, _)) if pulse.accepts() == Accepts::Nothing => "forming",
            Some((_, experts)) if experts.moving_layers > 0 || experts.placement_revision < written => "moving",
            Some(_) => "current",
        };
        let (ids, split): (Vec<_>, _) = (replica.workers.iter().map(|it| it.id.clone()).collect(), replica.split());
        let stage = |ids: &[String]| ids.chunks(split.slices()).map(<[_]>::to_vec).collect();
        let workers = ids.chunks(split.width().max(1)).map(stage).collect();
        Follower { id: replica.id.clone(), state, moving_layers: experts.map(|it| it.moving_layers), workers }
    };
    let (counts, followers) = (Counts::recent(layout, replicas, pulses), replicas.iter().map(follower).collect());
    Subject { model, layout: layout.clone(), placement, counts, followers }
}
