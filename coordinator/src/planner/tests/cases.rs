use flotilla_cluster::{Dtype, ModelOptions};

use super::{GIB, llama, world::World};
use crate::planner::*;

pub fn pinning(tp: Option<u32>, pp: Option<u32>, dp: Option<u32>) -> ModelOptions {
    ModelOptions { tp, pp, dp, ..ModelOptions::default() }
}

/// Model `m` settled on hosts `a`, `b` and so on, each of so many GPUs of so many GiB. Llama 8B has 32 layers and
/// takes 15 GiB, and 70B has 80 and takes 131.
fn world(layers: usize, options: ModelOptions, hosts: &[(usize, u64)]) -> World {
    let mut world = World::default();
    world.add_model("m", llama(layers, if layers == 80 { 64 } else { 32 }), &options);
    for (host, &(count, gibibytes)) in ('a'..).zip(hosts) {
        world.add_gpus(&host.to_string(), count, gibibytes);
    }
    world.settle();
    world
}

fn unpinned(layers: usize, hosts: &[(usize, u64)]) -> World {
    world(layers, ModelOptions::default(), hosts)
}

pub fn layer_counts(world: &World) -> Vec<usize> {
    world.replicas[0].placement.layout.stages.iter().map(|layers| layers.len()).collect()
}

#[test]
fn tensor_groups_stay_inside_a_host_and_stages_cross() {
    assert_eq!(unpinned(32, &[(2, 80)]).drawing("m"), ["a0", "a1"]);
    assert_eq!(unpinned(80, &[(4, 48), (4, 48)]).drawing("m"), ["a0 a1 a2 a3", "b0 b1 b2 b3"]);
    assert_eq!(unpinned(80, &[(2, 48), (2, 48)]).drawing("m"), ["a0 a1 | b0 b1"]);
    assert_eq!(unpinned(80, &[(1, 48); 4]).drawing("m"), ["a0 | b0 | c0 | d0"]);
}

#[test]
fn a_pinned_tensor_group_crosses_hosts_only_if_it_must() {
    let tp2 = || pinning(Some(2), None, None);
    assert_eq!(world(32, tp2(), &[(1, 80); 4]).drawing("m"), ["a0 b0", "c0 d0"]);
    assert_eq!(world(32, tp2(), &[(3, 80); 2]).drawing("m"), ["a0 a1", "b0 b1"]);
}

#[test]
fn layers_follow_memory_and_speed() {
    let two_stages = || pinning(None, Some(2), None);
    assert_eq!(layer_counts(&world(32, two_stages(), &[(1, 80), (1, 80)])), [17, 15]);
    assert_eq!(layer_counts(&world(32, pinning(None, Some(4), None), &[(1, 80); 4])), [8, 9, 9, 6]);

    let unequal = unpinned(80, &[(1, 141), (1, 48)]);
    assert_eq!(unequal.drawing("m"), ["b0 | a0"]);
    assert!((18..=22).contains(&layer_counts(&unequal)[0]), "{:?}", layer_counts(&unequal));

    let mut mixed = world(32, ModelOptions { max_num_seqs: 4, ..two_stages() }, &[]);
    mixed.add_gpus("a", 1, 80)[0].speed = 3.0;
    mixed.add_gpus("b", 1, 80);
    mixed.settle();
    assert_eq!((mixed.drawing("m"), layer_counts(&mixed)), (vec!["a0 | b0".into()], vec![26, 6]));
}

#[test]
fn a_lone_model_takes_the_fastest_workers_and_one_that_shares_the_smallest() {
    let mut world = world(32, pinning(None, None, Some(1)), &[]);
    world.add_gpus("a", 2, 80).iter_mut().for_each(|gpu| gpu.speed = 3.0);
    world.add_gpus("b", 1, 24);
    let mut shared = world.clone();
    world.settle();
    assert_eq!(world.drawing("m"), ["a0"]);
    shared.add_model("large", llama(80, 64), &ModelOptions::default());
    shared.settle();
    assert_eq!([shared.drawing("m"), shared.drawing("large")], [["b0"], ["a0 a1"]]);
}

#[test]
fn a_replacement_takes_exactly_the_lost_shard() {
    let mut world = world(80, pinning(None, None, Some(1)), &[(2, 48), (2, 48)]);
    let layout = world.replicas[0].placement.layout.clone();
    world.add_gpus("c", 2, 80);
    world.add_gpus("b", 1, 48);
    assert_eq!(world.settle(), []);
    world.kill("b0");
    assert!(matches!(&world.settle()[..], [Change::Substitute { reason: Reason::WorkerLost(id), .. }] if id == "b0"));
    assert_eq!(world.drawing("m"), ["a0 a1 | b2 b1"]);
    world.kill("a1");
    world.settle();
    assert_eq!(world.drawing("m"), ["c0 c1 | b2 b1"], "with no spare on its host, the stage moves");
    assert_eq!(world.replicas[0].placement.layout, layout);
}

#[test]
fn capped_workers_are_partitioned_again_as_they_go_and_come() {
    let mut world = unpinned(32, &[]);
    let add = |world: &mut World, host| {
        let worker = &mut world.add_gpus(host, 1, 256)[0];
        (worker.hardware, worker.memory_cap) = (Hardware::Cpu, Some(15 * GIB + GIB / 4));
    };
    ["a", "b", "c"].into_iter().for_each(|host| add(&mut world, host));
    world.settle();
    assert_eq!(world.drawing("m"), ["a0 | b0 | c0"]);
    world.kill("b0");
    world.settle();
    assert_eq!(world.drawing("m"), ["a0 | c0"]);
    add(&mut world, "d");
    assert!(matches!(world.settle()[..], [Change::Reshape { reason: Reason::MoreRoom, .. }]));

    world.kill("a0");
    world.kill("c0");
    assert_eq!(world.settle(), [], "the last replica waits for workers");
    let shortfall = &world.plan().shortfalls["m"];
    assert_eq!(shortfall.missing_bytes, 4 * llama(32, 32).parameters() + 16 * 32 * 8192 - 15 * GIB - GIB / 4);
    assert!(shortfall.message.starts_with("14.7 GiB is missing"), "{shortfall:?}");
}

#[test]
fn two_broken_replicas_make_one() {
    let mut world = world(32, pinning(Some(1), Some(2), None), &[(4, 80)]);
    world.kill("a0");
    world.kill("a2");
    world.settle();
    assert_eq!(world.drawing("m"), ["a1 | a3"]);
}

#[test]
fn workers_that_cannot_reach_each_other_are_parted() {
    let mut world = world(32, pinning(Some(2), None, Some(1)), &[(4, 80)]);
    world.worker("a0").apart_from = vec!["a1".into(), "a2".into()];
    world.settle();
    assert_eq!(world.drawing("m"), ["a0 a3"]);
    world.worker("a0").apart_from.push("a3".into());
    world.settle();
    assert!(!world.drawing("m")[0].contains("a0"), "{:?}", world.drawing("m"));
}

#[test]
fn a_cordoned_worker_is_left_unless_it_has_the_last_replica() {
    let mut world = unpinned(32, &[(2, 80)]);
    world.workers.iter_mut().for_each(|worker| worker.leaving = true);
    world.settle();
    assert_eq!(world.drawing("m").len(), 1);
    assert!(world.plan().shortfalls.contains_key("m"));

    world.add_gpus("b", 1, 80);
    let plan = world.plan();
    world.apply(&plan);
    assert!(matches!(plan.changes[..], [Change::Add { .. }]));
    assert_eq!(world.plan(), Plan::default(), "the old replica serves until the new one does");
    world.settle();
    assert_eq!(world.drawing("m"), ["b0"]);
}

#[test]
fn an_update_goes_one_replica_at_a_time_and_halts() {
    for spares in [0, 2] {
        let mut world = world(32, pinning(None, None, Some(3)), &[(3 + spares, 80)]);
        world.update("m");
        let mut halted = world.clone();
        halted.models[0].halted = true;
        assert_eq!(halted.settle(), []);
        while world.of("m").any(|replica| replica.outdated) {
            let plan = world.plan();
            assert_eq!(plan.changes.len(), 1, "{plan:?}");
            world.apply(&plan);
            assert_eq!(world.plan().changes, [], "the next waits for this one");
            let serving = world.of("m").filter(|replica| replica.phase == Phase::Serving).count();
            assert_eq!(serving, if spares > 0 { 3 } else { 2 });
            world.pass_time();
        }
        assert_eq!((world.settle(), world.drawing("m").len()), (vec![], 3));
    }
}

#[test]
fn an_update_may_need_the_workers_of_several_replicas() {
    let mut world = unpinned(32, &[(4, 80)]);
    world.models.clear();
    world.add_model("m", llama(32, 32), &pinning(Some(2), None, None));
    world.update("m");
    world.settle();
    assert_eq!(world.drawing("m"), ["a0 a1", "a2 a3"]);

    let update_to = |world: &mut World, tp| {
        world.models.clear();
        world.add_model("m", llama(32, 32), &pinning(Some(tp), None, None));
        world.update("m");
        world.settle()
    };
    assert_eq!(update_to(&mut world, 8), [], "the old version goes on serving");
    assert!(world.plan().shortfalls["m"].message.starts_with("8 workers are needed"));
    let mut uneven = unpinned(32, &[(3, 80)]);
    update_to(&mut uneven, 2);
    assert_eq!(uneven.drawing("m"), ["a0 a1"], "no old replica is left behind");
}

#[test]
fn models_share_a_pool_evenly_within_their_bounds() {
    let mut world = unpinned(32, &[(8, 80)]);
    let counts = |world: &mut World| {
        world.settle();
        world.models.iter().map(|model| world.drawing(&model.name).len()).collect::<Vec<_>>()
    };
    world.add_model("large", llama(80, 64), &ModelOptions::default());
    assert_eq!(counts(&mut world), [4, 2]);
    world.models[1].most_replicas = Some(1);
    assert_eq!(counts(&mut world), [6, 1]);
    (world.models[1].least_replicas, world.models[1].most_replicas) = (3, None);
    assert_eq!(counts(&mut world), [2, 3]);
    world.models[1].least_replicas = 4;
    assert_eq!(counts(&mut world), [2, 3], "a model keeps its last replica");
    assert!(world.plan().shortfalls["large"].missing_bytes > 0);
    world.models.pop();
    assert_eq!(counts(&mut world), [8]);
    world.add_model("elsewhere", llama(32, 32), &ModelOptions::default()).pool = "other".into();
    assert_eq!(counts(&mut world), [8, 0]);
    assert!(world.plan().shortfalls["elsewhere"].message.contains("pool \"other\" has no workers"));
}

#[test]
fn replicas_are_tight_if_that_gives_every_model_one() {
    let mut world = unpinned(32, &[]);
    world.add_gpus("a", 2, 20);
    let mut shared = world.clone();
    world.settle();
    assert_eq!(world.drawing("m"), ["a0 a1"]);
    shared.add_model("n", llama(32, 32), &ModelOptions::default());
    shared.settle();
    assert_eq!([shared.drawing("m"), shared.drawing("n")], [["a0"], ["a1"]]);
}

#[test]
fn a_shortfall_names_what_is_in_the_way() {
    let message = |options, hosts| world(32, options, hosts).plan().shortfalls["m"].message.clone();
    assert!(message(pinning(Some(2), Some(2), None), &[(3, 80)]).starts_with("4 workers are needed"));
    let float32 = ModelOptions { dtype: Dtype::Float32, ..ModelOptions::default() };
    assert!(message(float32, &[(1, 80)]).contains("cannot run --dtype float32"));
    assert!(message(pinning(Some(1), Some(1), None), &[(4, 16)]).contains("GiB is missing"));
}
