//! How each rank of a replica spends its time. Workers report it, so `serve`'s and a pod's many need no port scraped.

use std::{fmt, sync::Arc};

use flotilla_cluster::{
    Assignment,
    monitoring::{Histogram, Rows, STEP_TIMES, Scrape},
};
use flotilla_proto::internal::Effort;

#[derive(Clone, Default)]
pub struct Stages {
    width: usize,
    /// Stage by stage.
    ranks: Vec<Rank>,
    /// Of its ranks and its encoders. None until one of them has encoded something.
    tower: Option<Arc<Histogram>>,
}

#[derive(Clone)]
struct Rank {
    steps: Arc<Histogram>,
    idle_micros: u64,
    collective_micros: Option<u64>,
}

impl Stages {
    /// The counts go on from epoch to epoch while the layout stays.
    pub fn lay_out(&mut self, replica: &Assignment) {
        if (self.width, self.ranks.len()) != (replica.split().width(), replica.workers.len()) {
            let rank = |_| Rank { steps: Histogram::new(STEP_TIMES).into(), idle_micros: 0, collective_micros: None };
            (self.width, self.ranks) = (replica.split().width(), replica.workers.iter().map(rank).collect());
        }
    }

    /// An encoder's number is beyond those of the ranks.
    pub fn add(&mut self, worker: usize, effort: &Effort) {
        if effort.tower_counts.iter().any(|&count| count > 0) {
            let tower = self.tower.get_or_insert_with(|| Histogram::new(STEP_TIMES).into());
            tower.merge(&effort.tower_counts, effort.tower_micros);
        }
        let Some(rank) = self.ranks.get_mut(worker) else { return };
        rank.steps.merge(&effort.step_counts, effort.step_micros);
        rank.idle_micros += effort.idle_micros;
        if let Some(micros) = effort.collective_micros {
            *rank.collective_micros.get_or_insert(0) += micros;
        }
    }

    /// Each replica comes with its model and its id.
    pub fn scrape(scrape: &mut Scrape, replicas: &[(&str, &str, Self)]) -> fmt::Result {
        let ranks = replicas.iter().flat_map(|&(model, id, Self { width, ref ranks, .. })| {
            ranks.iter().enumerate().map(move |(index, rank)| {
                let (stage, place) = ((index / width).to_string(), (index % width).to_string());
                ([("model", model.to_owned()), ("replica", id.to_owned()), ("stage", stage), ("rank", place)], rank)
            })
        });
        let towers = replicas
            .iter()
            .filter_map(|(model, id, stages)| Some(([("model", *model), ("replica", *id)], stages.tower.as_ref()?)));
        let help = "Time from the pixels of a picture or a video to its features on the host";
        scrape.histogram(&towers.collect(), "flotilla_tower_seconds", help, |it| it)?;
        let seconds = |micros: u64| micros as f64 / 1e6;
        let all: Rows<_> = ranks.clone().collect();
        scrape.histogram(&all, "flotilla_stage_step_seconds", "Time that a rank takes over a step", |it| &it.steps)?;
        let help = "Time that a rank had no step, or waited for a neighbouring stage";
        scrape.counter(&all, "flotilla_stage_idle_seconds", help, |it| seconds(it.idle_micros))?;
        let measured = ranks.filter_map(|(labels, rank)| Some((labels, rank.collective_micros?))).collect();
        let help = "Step time spent exchanging data within the tensor group";
        scrape.counter(&measured, "flotilla_stage_collective_seconds", help, |&micros| seconds(micros))
    }
}
