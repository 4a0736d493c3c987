//! A cluster that does as the planner says, and checks every step.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use flotilla_cluster::ModelOptions;
use flotilla_models::{Architecture, Dtype, Shard};

use super::GIB;
use crate::planner::*;

/// Making one takes far longer than planning with it, so tests share them.
#[derive(Clone)]
pub struct Prepared(Arc<Architecture>, Arc<Demand>);

impl Prepared {
    pub fn new(architecture: Architecture, options: &ModelOptions) -> Self {
        let demand = Arc::new(Demand::new(&architecture, options).unwrap());
        Self(Arc::new(architecture), demand)
    }
}

#[derive(Clone, Default)]
pub struct World {
    pub models: Vec<Model>,
    pub workers: Vec<Worker>,
    pub replicas: Vec<Replica>,
    architectures: BTreeMap<String, Arc<Architecture>>,
    names: usize,
}

impl World {
    pub fn add_model(&mut self, name: &str, architecture: Architecture, options: &ModelOptions) -> &mut Model {
        self.add_prepared(name, Prepared::new(architecture, options))
    }

    pub fn add_prepared(&mut self, name: &str, Prepared(architecture, demand): Prepared) -> &mut Model {
        self.architectures.insert(name.into(), architecture);
        let (least_replicas, most_replicas) = (demand.options.dp.unwrap_or(1), demand.options.dp);
        self.models.push(Model { least_replicas, most_replicas, ..Model::new(name.into(), demand) });
        self.models.last_mut().unwrap()
    }

    /// Named `a0`, `a1` and so on for host `a`.
    pub fn add_gpus(&mut self, host: &str, count: usize, gibibytes: u64) -> &mut [Worker] {
        let first = self.workers.len();
        let ids = (0..).map(|index| format!("{host}{index}"));
        let ids: Vec<_> = ids.filter(|id| self.workers.iter().all(|worker| worker.id != *id)).take(count).collect();
        let gpu = |id| Worker { host: host.into(), ..Worker::new(id, Hardware::Cuda, gibibytes * GIB) };
        self.workers.extend(ids.into_iter().map(gpu));
        &mut self.workers[first..]
    }

    pub fn worker(&mut self, id: &str) -> &mut Worker {
        self.workers.iter_mut().find(|worker| worker.id == id).unwrap()
    }

    pub fn kill(&mut self, id: &str) {
        self.workers.retain(|worker| worker.id != id);
    }

    pub fn update(&mut self, model: &str) {
        self.replicas.iter_mut().filter(|replica| replica.model == model).for_each(|replica| replica.outdated = true);
    }

    pub fn plan(&self) -> Plan {
        plan(&self.models, &self.workers, &self.replicas)
    }

    /// Such as `["a0 a1 | b0 b1"]` for one replica of two stages.
    pub fn drawing(&self, model: &str) -> Vec<String> {
        let draw = |Placement { layout, workers }: &Placement| {
            workers.chunks(layout.width()).map(|stage| stage.join(" ")).collect::<Vec<_>>().join(" | ")
        };
        let mut drawings: Vec<_> = self.of(model).map(|replica| draw(&replica.placement)).collect();
        drawings.sort();
        drawings
    }

    pub fn of(&self, model: &str) -> impl Iterator<Item = &Replica> {
        self.replicas.iter().filter(move |replica| replica.model == model && replica.phase != Phase::Draining)
    }

    fn serving(&self, model: &str, alive: &BTreeSet<String>) -> usize {
        let is_whole = |replica: &Replica| replica.placement.workers.iter().all(|id| alive.contains(id));
        self.of(model).filter(|replica| replica.phase == Phase::Serving && is_whole(replica)).count()
    }

    pub fn apply(&mut self, plan: &Plan) {
        let alive: BTreeSet<_> = self.workers.iter().map(|worker| worker.id.clone()).collect();
        let before: Vec<_> = self.models.iter().map(|model| self.serving(&model.name, &alive)).collect();
        let mut yielded = BTreeSet::new();
        for change in plan.changes.iter().cloned() {
            let find = |id: &str| self.replicas.iter().position(|replica| replica.id == id).unwrap();
            let index = match change {
                Change::Add { model, placement } => {
                    self.names += 1;
                    let id = format!("replica-{}", self.names);
                    let wanted_encoders = self.models.iter().find(|it| it.name == model).unwrap().encoders;
                    let (phase, encoders) = (Phase::Forming, Vec::new());
                    self.replicas.push(Replica {
                        id,
                        model,
                        placement,
                        phase,
                        outdated: false,
                        encoders,
                        wanted_encoders,
                    });
                    self.replicas.len() - 1
                }
                Change::Substitute { replica, workers, .. } => {
                    let index = find(&replica);
                    self.replicas[index].placement.workers = workers;
                    index
                }
                Change::Reshape { replica, placement, .. } => {
                    let index = find(&replica);
                    (self.replicas[index].placement, self.replicas[index].outdated) = (placement, false);
                    index
                }
                Change::Staff { replica, encoders } => {
                    let index = find(&replica);
                    self.replicas[index].encoders = encoders;
                    continue;
                }
                Change::Remove { replica, reason } => {
                    let index = find(&replica);
                    self.replicas[index].phase = Phase::Draining;
                    yielded.extend(matches!(reason, Reason::Yielded(_)).then(|| self.replicas[index].model.clone()));
                    continue;
                }
            };
            self.replicas[index].phase = Phase::Forming;
            self.check(&self.replicas[index]);
        }

        let mut used = BTreeSet::new();
        let present = self.replicas.iter().filter(|replica| replica.phase != Phase::Draining);
        for id in
            present.flat_map(|it| it.placement.workers.iter().chain(&it.encoders)).filter(|&id| alive.contains(id))
        {
            assert!(used.insert(id), "{id} is in two replicas after {plan:?}");
        }
        for (model, before) in self.models.iter().zip(before) {
            let after = self.serving(&model.name, &alive);
            let is_updating = self.of(&model.name).any(|replica| replica.phase == Phase::Forming);
            let may_lose_several = is_updating || yielded.contains(&model.name);
            assert!(before <= after + 1 || may_lose_several, "{} lost several replicas at once: {plan:?}", model.name);
            if yielded.contains(&model.name) {
                assert!(self.of(&model.name).count() >= model.least_replicas.max(1) as usize, "{plan:?}");
                assert!(after > 0 || before == 0, "{} gave up its last replica: {plan:?}", model.name);
            }
        }
    }

    /// Against the arithmetic that workers load by, not the planner's own.
    fn check(&self, replica: &Replica) {
        let (Placement { layout, workers }, architecture) = (&replica.placement, &self.architectures[&replica.model]);
        let model = self.models.iter().find(|model| model.name == replica.model).unwrap();
        assert!(layout.stages.iter().all(|layers| !layers.is_empty()), "{replica:?}");
        assert!(layout.stages.iter().cloned().flatten().eq(0..architecture.layers.len()), "{replica:?}");
        assert_eq!(workers.len(), layout.width() * layout.stages.len());
        assert!(
            model.demand.split.is_none_or(|split| split == layout.split)
                && model.demand.pp.is_none_or(|pp| pp == layout.pp())
        );

        let find = |id: &String| self.workers.iter().find(|worker| worker.id == *id).unwrap();
        let (members, tp) = (workers.iter().map(find).collect::<Vec<_>>(), layout.split.tp as usize);
        let stage = splits::stage_layout(layout.split, model.demand.options.redundant_experts).unwrap();
        architecture.check_layout(stage).unwrap();
        for (rank, worker) in members.iter().enumerate() {
            assert!(!worker.leaving && worker.pool == model.pool, "{worker:?} in {replica:?}");
            assert_eq!((worker.hardware, &worker.build), (members[0].hardware, &members[0].build));
            assert!(worker.host == members[rank - rank % tp].host || model.demand.split.is_some(), "{replica:?}");
            assert!(worker.apart_from.iter().all(|id| *id == worker.id || !workers.contains(id)), "{replica:?}");

            let layers = layout.stages[rank / stage.width()].clone();
            let shard = Shard { layers, rank: stage.rank(rank % stage.width()).unwrap() };
            let dtype = if worker.hardware == Hardware::Cpu { Dtype::F32 } else { Dtype::Bf16 };
            let bytes = architecture.weight_bytes(&shard, dtype) + 16 * architecture.kv_bytes_per_token(&shard, dtype);
            let limit = worker.memory_cap.unwrap_or(u64::MAX).min(worker.memory / 10 * 9 + 9);
            assert!(bytes <= limit, "{worker:?} is over its memory in {replica:?}");
        }
    }

    /// Replicas finish forming and draining.
    pub fn pass_time(&mut self) {
        self.replicas.retain(|replica| replica.phase != Phase::Draining);
        self.replicas.iter_mut().for_each(|replica| replica.phase = Phase::Serving);
    }

    /// Plans until nothing changes, and returns every change.
    pub fn settle(&mut self) -> Vec<Change> {
        let mut changes = Vec::new();
        for _ in 0..500 {
            self.pass_time();
            let plan = self.plan();
            if plan.changes.is_empty() {
                return changes;
            }
            self.apply(&plan);
            changes.extend(plan.changes);
        }
        panic!("the planner does not come to rest: {:?}, in {:?}", &changes[changes.len() - 6..], self.replicas);
    }
}
