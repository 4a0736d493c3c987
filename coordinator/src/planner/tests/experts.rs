//! Models with experts. [`World`] checks every plan against the arithmetic that workers load by.

use flotilla_cluster::{ModelOptions, Split};
use flotilla_models::Architecture;

use super::{GIB, deepseek, llama, mixtral, world::World};
use crate::planner::*;

fn maverick() -> Architecture {
    Architecture::from_config_json(
        r#"{"model_type": "llama4_text", "num_hidden_layers": 48, "hidden_size": 5120, "num_attention_heads": 40,
            "num_key_value_heads": 8, "head_dim": 128, "intermediate_size": 8192, "intermediate_size_mlp": 16384,
            "num_local_experts": 128, "num_experts_per_tok": 1, "interleave_moe_layer_step": 2, "use_qk_norm": false,
            "vocab_size": 202048, "max_position_embeddings": 1048576, "attention_chunk_size": 8192}"#,
    )
    .unwrap()
}

fn asking(tp: Option<u32>, ep: Option<u32>, dp_attention: bool) -> ModelOptions {
    ModelOptions { tp, ep, dp_attention, ..ModelOptions::default() }
}

fn settled(model: Architecture, options: &ModelOptions, hosts: &[(usize, u64)]) -> World {
    let mut world = World::default();
    world.add_model("m", model, options);
    for (host, &(count, gibibytes)) in ('a'..).zip(hosts) {
        world.add_gpus(&host.to_string(), count, gibibytes);
    }
    world.settle();
    world
}

/// Of each replica: tp, ep, attention groups and stages.
fn shapes(world: &World) -> Vec<[u32; 4]> {
    let shape = |layout: &Layout| [layout.split.tp, layout.split.ep, layout.split.attention_groups, layout.pp()];
    world.of("m").map(|replica| shape(&replica.placement.layout)).collect()
}

/// Asserts that no worker is left with less KV than `tokens`, nor has a tenth more weights than another.
fn assert_roomy_and_even(world: &World, tokens: u64) {
    for Placement { layout, .. } in world.of("m").map(|replica| &replica.placement) {
        let usage = |stage| world.models[0].demand.usage(layout, stage, &world.workers[0]).unwrap();
        let usages: Vec<_> = (0..layout.stages.len()).map(usage).collect();
        let is_even = |one: &Usage| usages.iter().all(|other| one.weight_bytes < other.weight_bytes / 10 * 11);
        assert!(usages.iter().all(|usage| usage.kv_tokens >= tokens && is_even(usage)), "{usages:?} in {layout:?}");
    }
}

#[test]
fn deepseek_v3_on_four_hosts_of_eight_gpus() {
    assert_eq!(deepseek(61, 256).parameters() / 1_000_000_000, 671);
    let world = settled(deepseek(61, 256), &ModelOptions::default(), &[(8, 80); 4]);
    assert_eq!(shapes(&world), [[1, 8, 8, 3]], "a stage on each of three hosts, and no copies of the latent cache");
    assert_roomy_and_even(&world, 32_768);

    let wide = ModelOptions { redundant_experts: 32, ..asking(Some(4), Some(32), true) };
    let world = settled(deepseek(61, 256), &wide, &[(8, 80); 4]);
    assert_eq!(shapes(&world), [[4, 32, 8, 1]]);
    assert_roomy_and_even(&world, 163_840);

    let shortfall = &settled(deepseek(61, 256), &ModelOptions::default(), &[(8, 80); 2]).plan().shortfalls["m"];
    assert!((100 * GIB..200 * GIB).contains(&shortfall.missing_bytes), "{shortfall:?}");
}

#[test]
fn llama_4_maverick_on_four_hosts_of_eight_gpus() {
    assert_eq!(maverick().parameters() / 1_000_000_000, 400);
    let world = settled(maverick(), &ModelOptions::default(), &[(8, 80); 4]);
    assert_eq!(shapes(&world), [[8, 1, 1, 2]; 2]);
    assert_roomy_and_even(&world, 1_048_576);
}

#[test]
fn the_split_suits_the_model_when_no_flag_names_one() {
    let on = |model, hosts: &[_]| shapes(&settled(model, &ModelOptions::default(), hosts));
    assert_eq!(on(mixtral(32, 8, 14_336), &[(2, 80)]), [[2, 1, 1, 1]], "large experts are sliced");
    assert_eq!(on(mixtral(32, 256, 384), &[(2, 80)]), [[2, 2, 1, 1]], "small ones stay whole");
    assert_eq!(on(deepseek(12, 128), &[(2, 80)]), [[1, 2, 2, 1]], "tensor ranks would each cache every latent");
    assert_eq!(on(mixtral(32, 8, 14_336), &[(1, 80); 2]), [[1, 1, 1, 2]], "stages cross hosts most cheaply");
    let spread = on(mixtral(4, 256, 14_336), &[(1, 80); 8]);
    assert_eq!(spread, [[1, 8, 8, 1]], "a layer that no host can hold is spread over several");
}

#[test]
fn flags_pin_the_split() {
    let on_cpu = |options: ModelOptions| {
        let layout = for_machine(&Demand::new(&mixtral(4, 8, 512), &options).unwrap(), None, &Devices::Cpu).unwrap();
        let pinned = Demand::new(&mixtral(4, 8, 512), &layout.pin(options)).unwrap();
        assert_eq!(pinned.split, Some(layout.split), "as `serve` pins it");
        let Split { tp, ep, attention_groups } = layout.split;
        [tp, ep, attention_groups]
    };
    assert_eq!(on_cpu(asking(None, None, false)), [1, 1, 1]);
    assert_eq!(on_cpu(asking(Some(2), None, false)), [2, 1, 1]);
    assert_eq!(on_cpu(asking(None, Some(3), false)), [3, 3, 1]);
    assert_eq!(on_cpu(asking(Some(4), Some(2), false)), [4, 2, 1]);
    assert_eq!(on_cpu(asking(None, None, true)), [1, 2, 2]);
    assert_eq!(on_cpu(asking(Some(4), None, true)), [1, 4, 4]);
    assert_eq!(on_cpu(asking(Some(2), Some(4), true)), [2, 4, 2]);
    assert_eq!(on_cpu(ModelOptions { redundant_experts: 2, ..ModelOptions::default() }), [2, 2, 1]);
}

#[test]
fn an_impossible_split_is_refused_with_what_to_do() {
    let redundant = |redundant_experts, options| ModelOptions { redundant_experts, ..options };
    let (dense, sparse) = (llama(4, 8), mixtral(4, 8, 512));
    for (model, options, words) in [
        (&dense, asking(None, Some(2), false), "need a model with experts"),
        (&dense, asking(None, None, true), "need a model with experts"),
        (&dense, redundant(1, ModelOptions::default()), "need a model with experts"),
        (&sparse, asking(None, Some(9), false), "1 to 8 work"),
        (&sparse, asking(Some(2), Some(3), false), "one must divide the other"),
        (&sparse, asking(Some(4), Some(2), true), "give --ep 4"),
        (&sparse, asking(None, Some(1), true), "give --ep 2"),
        (&sparse, redundant(1, asking(Some(2), None, false)), "a larger --ep"),
        (&sparse, redundant(9, asking(None, Some(2), false)), "has room for 8"),
        (&sparse, redundant(57, ModelOptions::default()), "lower --redundant-experts"),
    ] {
        let error = Demand::new(model, &options).unwrap_err().to_string();
        assert!(error.contains(words), "{options:?}: {error}");
    }
}

#[test]
fn an_expert_group_spans_hosts_and_its_attention_groups_do_not() {
    let options = ModelOptions { dp: Some(1), ..asking(Some(2), Some(4), true) };
    let mut world = settled(mixtral(4, 8, 512), &options, &[(3, 80), (3, 80)]);
    assert_eq!(world.drawing("m"), ["a0 a1 b0 b1"]);
    world.add_gpus("c", 2, 80);
    world.kill("b0");
    world.settle();
    assert_eq!(world.drawing("m"), ["a0 a1 b2 b1"]);
    world.kill("b1");
    world.settle();
    assert_eq!(world.drawing("m"), ["a0 a1 c0 c1"], "only the one attention group moves");

    assert_eq!(settled(mixtral(4, 8, 512), &options, &[(2, 80), (4, 80)]).drawing("m"), ["b0 b1 b2 b3"]);
    let single_gpus = settled(mixtral(4, 8, 512), &asking(None, Some(2), false), &[(1, 80); 4]);
    assert_eq!(single_gpus.drawing("m"), ["a0 b0", "c0 d0"]);
}
