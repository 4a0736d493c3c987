//! Where the layers are cut into stages.

use flotilla_cluster::ModelOptions;
use flotilla_models::Architecture;

use super::{
    cases::{layer_counts, pinning},
    illustrated, llama, mixtral,
    world::World,
};
use crate::planner::*;

/// A Llama with tied tables, and nine heads of 64. With 30 layers and 49,152 tokens it is SmolLM2-135M, whose head
/// weighs as much as eight layers.
fn small(layers: usize, vocabulary: usize) -> Architecture {
    Architecture::from_config_json(&format!(
        r#"{{"model_type": "llama", "num_hidden_layers": {layers}, "num_attention_heads": 9, "num_key_value_heads": 3,
            "hidden_size": 576, "intermediate_size": 1536, "vocab_size": {vocabulary}, "tie_word_embeddings": true,
            "max_position_embeddings": 8192, "torch_dtype": "bfloat16"}}"#
    ))
    .unwrap()
}

/// One replica with a stage on each of these workers, which have so many GiB.
fn staged(model: Architecture, hardware: Hardware, gibibytes: &[u64], max_num_seqs: u32) -> World {
    let mut world = World::default();
    world.add_model("m", model, &ModelOptions { max_num_seqs, ..pinning(Some(1), Some(gibibytes.len() as u32), None) });
    gibibytes.iter().for_each(|&size| world.add_gpus("a", 1, size)[0].hardware = hardware);
    world.settle();
    world
}

fn cut(model: Architecture, hardware: Hardware, gibibytes: &[u64], max_num_seqs: u32) -> Vec<usize> {
    layer_counts(&staged(model, hardware, gibibytes, max_num_seqs))
}

#[test]
fn the_head_is_work_and_the_embedding_and_the_tower_are_not() {
    assert_eq!(cut(small(30, 49_152), Hardware::Cpu, &[4; 2], 256), [19, 11]);
    assert_eq!(cut(small(30, 49_152), Hardware::Cpu, &[4; 3], 256), [12, 13, 5]);
    assert_eq!(cut(small(30, 512), Hardware::Cpu, &[4; 2], 256), [15, 15]);
    assert_eq!(cut(small(4, 49_152), Hardware::Cpu, &[4; 2], 1), [3, 1], "every stage has a layer");
    // Its head weighs 2.3 layers, and its tower 2.9.
    assert_eq!(cut(illustrated(28, 32), Hardware::Cuda, &[80; 2], 1), [15, 13]);
}

#[test]
fn experts_count_as_far_as_a_step_reads_them() {
    // The head has 131 million values, attention 42 and each expert 3. A token chooses 2 of the 64, and 16 tokens 25.
    assert_eq!(cut(mixtral(12, 64, 256), Hardware::Cpu, &[80; 2], 1), [7, 5]);
    assert_eq!(cut(mixtral(13, 64, 256), Hardware::Cpu, &[80; 2], 1), [8, 5]);
    assert_eq!(cut(mixtral(13, 64, 256), Hardware::Cuda, &[80; 2], 1), [7, 6]);
}

#[test]
fn speed_costs_at_most_a_quarter_of_the_kv() {
    // This head weighs 16 layers. KV for one sequence is there under any cut; 256 can use all that there is.
    assert_eq!(cut(small(30, 98_304), Hardware::Cpu, &[16; 2], 1), [23, 7]);
    assert_eq!(cut(small(30, 98_304), Hardware::Cpu, &[16; 2], 256), [19, 11]);
}

#[test]
fn no_kv_is_given_up_for_a_negligible_gain() {
    // The head of Llama 70B weighs 1.2 layers, so 41 and 39 would be faster by 0.6%, with 5% less KV.
    assert_eq!(cut(llama(80, 64), Hardware::Cuda, &[141; 2], 256), [40, 40]);
}

#[test]
fn a_replica_that_is_cut_another_way_is_left_alone() {
    let mut world = staged(small(30, 49_152), Hardware::Cpu, &[4; 2], 256);
    world.replicas[0].placement.layout.stages = vec![0..15, 15..30];
    world.add_gpus("a", 1, 4)[0].hardware = Hardware::Cpu;
    assert_eq!(world.settle(), []);
    world.kill("a0");
    assert!(matches!(world.settle()[..], [Change::Substitute { .. }]));
    assert_eq!(layer_counts(&world), [15, 15]);
}
