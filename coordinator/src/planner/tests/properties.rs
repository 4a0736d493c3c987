//! Random clusters under random events. [`World`] checks layers, memory and disruption at every step.

use std::{collections::BTreeMap, sync::Mutex};

use flotilla_cluster::ModelOptions;
use flotilla_models::Architecture;
use proptest::{collection::vec, option, prelude::*, sample::select};

use super::{
    GIB,
    cases::pinning,
    deepseek, illustrated, llama, mixtral,
    world::{Prepared, World},
};
use crate::planner::*;

#[derive(Clone, Debug)]
enum Event {
    AddWorkers { host: u8, count: usize, gibibytes: u64, cap: Option<u64>, speed: f32, kind: u8 },
    AddModel { layers: usize, heads: usize, options: ModelOptions, least: u32, more: Option<u32> },
    AddExperts { layers: usize, is_latent: bool, options: ModelOptions, least: u32 },
    AddIllustrated { layers: usize, encoders: u32, least: u32 },
    Kill(usize),
    Cordon(usize),
    Cut(usize, usize),
    Update(usize),
    RemoveModel(usize),
    Plan,
    PassTime,
}

fn event() -> impl Strategy<Value = Event> {
    let memory = (select(vec![8, 16, 24, 48, 80]), option::weighted(0.2, 2..40_u64));
    let workers = (0..5_u8, 1..6_usize, memory, select(vec![1.0, 2.5]), 0..10_u8);
    let pins = (option::weighted(0.2, 1..5_u32), option::weighted(0.2, 1..4_u32));
    let model = (3..24_usize, select(vec![8, 24, 64]), pins, 0..3_u32, option::of(0..3_u32));
    let splits = [(None, None, false), (None, None, true), (None, Some(3), false), (Some(2), Some(4), true)];
    let experts = (4..12_usize, any::<bool>(), prop_oneof![Just(splits[0]), select(splits.to_vec())], 0..3_u32);
    prop_oneof![
        2 => experts.prop_map(|(layers, is_latent, (tp, ep, dp_attention), least)| {
            let options = ModelOptions { tp, ep, dp_attention, ..ModelOptions::default() };
            Event::AddExperts { layers, is_latent, options, least }
        }),
        1 => (3..30_usize, 0..3_u32, 0..3_u32)
            .prop_map(|(layers, encoders, least)| Event::AddIllustrated { layers, encoders, least }),
        5 => workers.prop_map(|(host, count, (gibibytes, cap), speed, kind)| {
            Event::AddWorkers { host, count, gibibytes, cap, speed, kind }
        }),
        3 => model.prop_map(|(layers, heads, (tp, pp), least, more)| {
            Event::AddModel { layers, heads, options: pinning(tp, pp, None), least, more }
        }),
        4 => any::<usize>().prop_map(Event::Kill),
        2 => any::<usize>().prop_map(Event::Cordon),
        1 => any::<(usize, usize)>().prop_map(|(one, other)| Event::Cut(one, other)),
        1 => any::<usize>().prop_map(Event::Update),
        1 => any::<usize>().prop_map(Event::RemoveModel),
        6 => Just(Event::Plan),
        4 => Just(Event::PassTime),
    ]
}

/// `shape` must tell apart all that `build` may make.
fn prepared(shape: (&str, usize, usize), options: &ModelOptions, build: impl FnOnce() -> Architecture) -> Prepared {
    static KNOWN: Mutex<BTreeMap<String, Prepared>> = Mutex::new(BTreeMap::new());
    let mut known = KNOWN.lock().unwrap();
    known.entry(format!("{shape:?} {options:?}")).or_insert_with(|| Prepared::new(build(), options)).clone()
}

fn happen(world: &mut World, number: usize, event: Event) {
    let (workers, models) = (world.workers.len(), world.models.len());
    match event {
        Event::AddWorkers { host, count, gibibytes, cap, speed, kind } => {
            for (index, worker) in world.add_gpus(&format!("h{host}-"), count, gibibytes).iter_mut().enumerate() {
                worker.id = format!("w{number}-{index}");
                (worker.memory_cap, worker.speed) = (cap.map(|cap| cap * GIB), speed);
                match kind {
                    0 => worker.hardware = Hardware::Cpu,
                    1 => worker.build = "next".into(),
                    2 => worker.pool = "other".into(),
                    _ => {}
                }
            }
        }
        Event::AddModel { layers, heads, options, least, more } => {
            let model = prepared(("llama", layers, heads), &options, || llama(layers, heads));
            let model = world.add_prepared(&format!("m{number}"), model);
            (model.least_replicas, model.most_replicas) = (least, more.map(|more| least + more));
        }
        Event::AddExperts { layers, is_latent, options, least } => {
            let model = match is_latent {
                true => prepared(("deepseek", layers, 64), &options, || deepseek(layers, 64)),
                false => prepared(("mixtral", layers, 8), &options, || mixtral(2 * layers, 8, 14_336)),
            };
            world.add_prepared(&format!("m{number}"), model).least_replicas = least;
        }
        Event::AddIllustrated { layers, encoders, least } => {
            let options = ModelOptions { encoders, ..ModelOptions::default() };
            let model = prepared(("illustrated", layers, 1), &options, || illustrated(layers, 1));
            world.add_prepared(&format!("m{number}"), model).least_replicas = least;
        }
        Event::Kill(index) if workers > 0 => drop(world.workers.remove(index % workers)),
        Event::Cordon(index) if workers > 0 => world.workers[index % workers].leaving ^= true,
        Event::Cut(one, other) if workers > 0 => {
            let other = world.workers[other % workers].id.clone();
            world.workers[one % workers].apart_from.push(other);
        }
        Event::Update(index) if models > 0 => world.update(&world.models[index % models].name.clone()),
        Event::RemoveModel(index) if models > 0 => drop(world.models.remove(index % models)),
        Event::Plan => world.apply(&world.plan()),
        Event::PassTime => world.pass_time(),
        _ => {}
    }
}

fn after(events: Vec<Event>) -> World {
    let mut world = World::default();
    events.into_iter().enumerate().for_each(|(number, event)| happen(&mut world, number, event));
    world
}

proptest! {
    #[test]
    fn the_plan_comes_to_rest_and_stays_there(events in vec(event(), 1..50)) {
        let mut world = after(events);
        world.settle();
        let plan = world.plan();
        prop_assert_eq!(&plan.changes, &[]);
        let is_present = |id: &String| world.workers.iter().any(|worker| worker.id == *id && !worker.leaving);
        for model in &world.models {
            let sound = world.of(&model.name).filter(|replica| replica.placement.workers.iter().all(is_present));
            prop_assert!(sound.count() >= model.least_replicas as usize || plan.shortfalls.contains_key(&model.name));
            let is_staffed = |replica: &Replica| replica.encoders.len() == model.encoders as usize;
            let lacks_encoders = world.of(&model.name).any(|it| it.placement.workers.iter().all(is_present) && !is_staffed(it));
            prop_assert!(!lacks_encoders || plan.shortfalls.contains_key(&model.name));
            prop_assert!(world.of(&model.name).count() <= model.most_replicas.unwrap_or(u32::MAX) as usize);
        }
    }

    #[test]
    fn the_order_of_the_inputs_does_not_matter(events in vec(event(), 1..50)) {
        let mut world = after(events);
        let plan = world.plan();
        world.models.reverse();
        world.workers.reverse();
        world.replicas.reverse();
        prop_assert_eq!(world.plan(), plan);
    }

    #[test]
    fn a_twin_of_a_lost_worker_takes_its_place(events in vec(event(), 1..40), lost in any::<usize>()) {
        let mut world = after(events);
        world.workers.iter_mut().for_each(|worker| (worker.leaving, worker.apart_from) = (false, Vec::new()));
        world.settle();
        let used: Vec<_> = world.replicas.iter().flat_map(|replica| replica.placement.workers.clone()).collect();
        if used.is_empty() || !world.plan().shortfalls.is_empty() {
            return Ok(());
        }
        let before = world.clone();
        world.worker(&used[lost % used.len()]).id = "twin".into();
        let plan = world.plan();
        let Some(Change::Substitute { replica, workers, .. }) = plan.changes.first() else { panic!("{plan:?}") };
        let old = &before.replicas.iter().find(|old| old.id == *replica).unwrap().placement;
        // A pinned tensor group that had to span hosts may take the chance to gather on one.
        let host = |id: &String| &before.workers.iter().find(|worker| worker.id == *id).unwrap().host;
        if old.workers.chunks(old.layout.split.tp as usize).all(|group| group.iter().all(|id| host(id) == host(&group[0]))) {
            prop_assert_eq!(old.workers.iter().zip(workers).filter(|(old, new)| old != new).count(), 1);
        }
    }
}
