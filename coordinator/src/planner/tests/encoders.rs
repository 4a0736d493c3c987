use flotilla_cluster::{ModelOptions, TowerPlacing};
use flotilla_models::Architecture;

use super::{GIB, illustrated, llama, world::World};
use crate::planner::*;

fn with_encoders(encoders: u32) -> ModelOptions {
    ModelOptions { encoders, ..ModelOptions::default() }
}

fn settled(encoders: u32, gpus: &[(usize, u64)]) -> World {
    let mut world = World::default();
    world.add_model("m", illustrated(28, 32), &with_encoders(encoders));
    for (host, &(count, gibibytes)) in ('a'..).zip(gpus) {
        world.add_gpus(&host.to_string(), count, gibibytes);
    }
    world.settle();
    world
}

fn crews(world: &World) -> Vec<String> {
    world.of("m").map(|it| format!("{} + {}", it.placement.workers.join(" "), it.encoders.join(" "))).collect()
}

fn scale(world: &mut World, encoders: u32) -> Vec<Change> {
    world.models[0].encoders = encoders;
    world.replicas.iter_mut().for_each(|replica| replica.wanted_encoders = encoders);
    world.settle()
}

#[test]
fn encoders_take_the_smallest_workers_that_hold_the_tower_and_an_extra_replica_needs_its_own() {
    assert_eq!(crews(&settled(1, &[(1, 80), (1, 8), (1, 2)])), ["a0 + b0"]);
    assert_eq!(crews(&settled(1, &[(3, 80)])), ["a0 + a2"]);
    assert_eq!(crews(&settled(1, &[(4, 80)])).len(), 2);
}

#[test]
fn a_replica_without_room_for_encoders_serves_and_says_what_it_lacks() {
    let world = settled(2, &[(1, 80), (1, 8)]);
    assert_eq!(crews(&world), ["a0 + b0"]);
    assert!(world.plan().shortfalls["m"].message.starts_with("1 of its encoders has no worker"));
}

#[test]
fn encoders_are_lost_replaced_and_scaled_while_their_replica_stays() {
    let mut world = settled(2, &[(1, 80), (3, 8)]);
    world.models[0].most_replicas = Some(1);
    world.kill("b2");
    let mut changes = world.settle();
    assert_eq!(crews(&world), ["a0 + b1 b0"]);
    changes.extend(scale(&mut world, 1));
    assert_eq!(crews(&world), ["a0 + b1"]);
    world.worker("b1").leaving = true;
    changes.extend(world.settle());
    assert_eq!(crews(&world), ["a0 + b0"]);
    assert!(changes.iter().all(|change| matches!(change, Change::Staff { .. })), "{changes:?}");
}

#[test]
fn replicas_that_can_be_spared_give_way_to_encoders_that_cannot() {
    let mut world = settled(1, &[(4, 80)]);
    scale(&mut world, 3);
    assert_eq!(world.of("m").map(|replica| replica.encoders.len()).collect::<Vec<_>>(), [3]);

    let mut world = World::default();
    world.add_model("text", llama(32, 32), &ModelOptions::default());
    world.add_gpus("a", 3, 80);
    world.settle();
    world.add_model("m", illustrated(28, 32), &with_encoders(1));
    world.settle();
    assert_eq!((world.of("text").count(), world.of("m").next().unwrap().encoders.len()), (1, 1));
}

#[test]
fn an_update_leaves_no_replica_without_encoders() {
    for (workers, most_replicas) in [(2, None), (3, None), (3, Some(1)), (5, None)] {
        let mut world = settled(1, &[(workers, 80)]);
        world.models[0].most_replicas = most_replicas;
        world.update("m");
        world.settle();
        assert!(world.of("m").all(|replica| !replica.outdated && replica.encoders.len() == 1), "{:?}", world.replicas);
        assert_eq!(world.of("m").count(), workers / 2);
    }
}

#[test]
fn the_first_stage_is_charged_for_its_part_of_the_tower() {
    let (model, worker) = (illustrated(28, 32), Worker::new(String::new(), Hardware::Cuda, 80 * GIB));
    let weights = |options: ModelOptions| {
        let demand = Demand::new(&model, &ModelOptions { tp: Some(2), ..options }).unwrap();
        let layout = Layout { split: demand.split.unwrap(), stages: vec![0..14, 14..28] };
        [0, 1].map(|stage| demand.usage(&layout, stage, &worker).unwrap().weight_bytes)
    };
    let [none, last] = weights(ModelOptions { language_only: true, ..ModelOptions::default() });
    let tower = Demand::new(&model, &with_encoders(1)).unwrap().tower_bytes(Hardware::Cuda);
    assert_eq!(weights(with_encoders(1)), [none, last]);
    assert_eq!(weights(ModelOptions { tower: TowerPlacing::Whole, ..ModelOptions::default() }), [none + tower, last]);
    assert!((tower / 2..tower * 2 / 3).contains(&(weights(ModelOptions::default())[0] - none)));
}

#[test]
fn a_card_that_lacks_only_the_room_for_the_largest_picture_is_told_what_shrinks_it() {
    let demand = |max_model_len| {
        Demand::new(&illustrated(28, 32), &ModelOptions { max_model_len, ..ModelOptions::default() }).unwrap()
    };
    let on = |gibibytes, length| for_machine(&demand(length), None, &Devices::AnyOf(vec![gibibytes * GIB]));
    let advice = "for the largest picture; a low --max-pixels shrinks that";
    assert!(on(22, None).unwrap_err().to_string().ends_with(advice));
    assert!(settled(0, &[(1, 22)]).plan().shortfalls["m"].message.ends_with(advice));
    assert!(on(22, Some(4096)).is_ok());
    let small = ModelOptions { max_pixels: Some(1_000_000), ..ModelOptions::default() };
    let small = Demand::new(&illustrated(28, 32), &small).unwrap();
    assert!(for_machine(&small, None, &Devices::AnyOf(vec![22 * GIB])).is_ok());
    assert!(!on(16, None).unwrap_err().to_string().contains("picture"));
}

#[test]
fn a_hybrid_model_is_charged_for_states_and_for_kv_only_where_it_has_any() {
    let model = Architecture::from_config_json(
        r#"{"model_type": "qwen3_5_text", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 12288,
            "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "linear_num_key_heads": 16,
            "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
            "vocab_size": 248320, "max_position_embeddings": 262144}"#,
    );
    let demand = Demand::new(&model.unwrap(), &ModelOptions::default()).unwrap();
    let tokens = |gibibytes| {
        let layout = Layout { split: flotilla_cluster::Split::tensor(1), stages: std::iter::once(0..32).collect() };
        demand.usage(&layout, 0, &Worker::new(String::new(), Hardware::Cuda, gibibytes * GIB)).unwrap().kv_tokens
    };
    // Nine tenths of 10 GiB more, at 32 KiB a token, with a state of 55.6 MiB for each 1,024 until there are enough.
    assert!((tokens(40) - tokens(30)).abs_diff(9 * 1024 * 1024 * 10 / (320 + 556)) < 1024);
    assert!((tokens(90) - tokens(80)).abs_diff(9 * GIB / (32 << 10)) <= 1);
}

#[test]
fn encoders_are_refused_where_there_is_no_tower_or_no_device_for_them() {
    let refusal = |model, options| Demand::new(&model, &options).unwrap_err().to_string();
    assert!(refusal(llama(32, 32), with_encoders(1)).contains("no vision tower"));
    assert!(
        refusal(illustrated(28, 32), ModelOptions { language_only: true, ..with_encoders(1) }).contains("only one")
    );
    let demand = Demand::new(&illustrated(28, 32), &with_encoders(1)).unwrap();
    let layout = |gpus| for_machine(&demand, None, &Devices::AnyOf(vec![80 * GIB; gpus]));
    assert!(layout(1).unwrap_err().to_string().contains("cuda:0,0"));
    assert_eq!([2, 3, 4].map(|gpus| layout(gpus).unwrap().workers()), [2, 2, 4]);
}
