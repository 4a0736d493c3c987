//! Pipeline stages overlap, in virtual time.

use std::collections::VecDeque;

use super::{World, config, prompt, request};

/// The time that one worker takes for any step of the whole model.
const MODEL_TIME: u64 = 1200;
/// A step's way to a worker, or its result's way back.
const HOP_TIME: u64 = 20;

fn time_to_finish(stages: usize) -> u64 {
    let mut world = World::new(config(stages, 2048, 32));
    for family in 0..1500 {
        world.submit(request(prompt(family, 4), 20 + family % 21));
    }
    let (mut now, mut stage_free_at, mut results_at) = (0, vec![0; stages], VecDeque::new());
    loop {
        world.send();
        while results_at.len() < world.in_flight.len() {
            let mut time = now + HOP_TIME;
            for free_at in &mut stage_free_at {
                time = time.max(*free_at) + MODEL_TIME / stages as u64;
                *free_at = time;
            }
            results_at.push_back(time + HOP_TIME);
        }
        let Some(time) = results_at.pop_front() else { break };
        now = time;
        world.receive();
    }
    world.finish();
    now
}

#[test]
fn four_stages_reach_3_6_times_one_worker() {
    let speed_up = time_to_finish(1) as f64 / time_to_finish(4) as f64;
    assert!(speed_up >= 3.6, "four stages are {speed_up:.2} times as fast as one");
}

#[test]
fn sequences_that_start_together_spread_evenly_over_the_batches() {
    let mut world = World::new(config(3, 256, 512));
    for family in 0..42 {
        world.submit(request(prompt(family, 4), 30));
    }
    (0..20).for_each(|_| assert!(world.step()));
    world.send();
    let mut sizes: Vec<_> = world.in_flight.iter().map(|done| done.slots.len()).collect();
    sizes.sort_unstable();
    assert_eq!(sizes, [10, 10, 11, 11]);
    world.finish();
}

#[test]
fn the_chunks_of_one_prompt_fill_the_pipeline() {
    let mut world = World::new(config(3, 16, 16));
    world.submit(request(prompt(0, 100), 1));
    world.send();
    assert_eq!(world.run_counts(), [[16]; 4]);
    world.finish();
}
