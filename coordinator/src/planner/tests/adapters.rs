//! Slots for adapters count as weights.

use flotilla_cluster::ModelOptions;
use flotilla_models::{Dtype, Shard, StageRank};

use super::{GIB, llama};
use crate::planner::*;

#[test]
fn a_slot_holds_the_parameters_that_peft_counts() {
    let (model, all) = (llama(32, 32), Shard { layers: 0..32, rank: StageRank::ALONE });
    let added = |rank| model.on_gpu().with_adapters(1, rank, Dtype::Bf16).shard(&all) - model.on_gpu().shard(&all);
    assert_eq!([added(8), added(16), added(32)], [1, 1, 2].map(|times| times * 2 * 41_943_040));
}

#[test]
fn many_slots_take_another_worker() {
    let workers = |max_loras| {
        let demand = Demand::new(&llama(32, 32), &ModelOptions { max_loras, ..ModelOptions::default() }).unwrap();
        let layout = for_machine(&demand, None, &Devices::AnyOf(vec![24 * GIB; 2])).unwrap();
        layout.split.width() as u32 * layout.pp
    };
    assert_eq!([workers(1), workers(100)], [1, 2]);
}
