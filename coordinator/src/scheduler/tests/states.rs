//! Where a hybrid model saves its state, and what that costs.

use flotilla_proto::internal::GenerateRequest;

use super::{Config, World, config, prompt, request};

fn hybrid(saved_states: u32, max_step_tokens: usize) -> World {
    World::new(Config { saved_states: Some(saved_states), ..config(1, 4096, max_step_tokens) })
}

fn after_shared(family: u32) -> GenerateRequest {
    request([prompt(0, 70), prompt(family, 40)].concat(), 2)
}

/// Its last five tokens are the generation prompt.
fn turn(history: &[u32]) -> GenerateRequest {
    GenerateRequest { conversation_tokens: history.len() as u32, ..request([history, &[900; 5]].concat(), 2) }
}

#[test]
fn unrelated_prompts_take_the_steps_that_they_take_in_a_plain_model() {
    for (count, length) in [(256, 30), (1, 8192), (32, 1024)] {
        let mut worlds = [hybrid(64, 8192), World::new(config(1, 4096, 8192))];
        for world in &mut worlds {
            (0..count).for_each(|family| _ = world.submit(request(prompt(7 * family, length), 4)));
            world.finish();
        }
        assert_eq!(worlds[0].sent.len(), worlds[1].sent.len(), "{count} prompts of {length}");
        let copies: usize = worlds[0].sent.iter().map(|step| step.batches[0].state_copies.len()).sum();
        assert!(copies <= count as usize * length / 8192, "{copies} copies for {count} prompts of {length}");
    }
}

#[test]
fn the_second_prompt_saves_the_state_where_it_parts_from_the_first() {
    let mut world = hybrid(4, 512);
    assert_eq!([100, 200, 300].map(|family| world.answer(after_shared(family))), [0, 0, 64]);
    assert_eq!(world.run_counts(), [&[110][..], &[1], &[64], &[46], &[1], &[46], &[1]]);
}

#[test]
fn prompts_that_come_together_compute_what_they_share_twice() {
    let mut world = hybrid(4, 512);
    (1..=20).for_each(|family| _ = world.submit(after_shared(100 + 7 * family)));
    world.finish();
    assert_eq!(world.scheduler.stats().cached_tokens, 18 * 64);
}

#[test]
fn the_choices_of_a_request_compute_their_prompt_once() {
    let mut world = hybrid(4, 512);
    (0..8).for_each(|choice| _ = world.submit(GenerateRequest { choice, choices: 8, ..after_shared(100) }));
    world.finish();
    assert_eq!(world.scheduler.stats().cached_tokens, 7 * 96);
}

#[test]
fn conversations_go_on_from_their_last_turn_with_hardly_more_than_a_state_each() {
    let (mut world, mut histories) = (hybrid(4, 512), [100, 200, 300].map(|family| prompt(family, 60)));
    for number in 0..10 {
        for history in &mut histories {
            let (steps, before) = (world.sent.len(), history.len() as u32);
            history.extend(prompt(number, 37));
            assert_eq!(world.answer(turn(history)), if number == 0 { 0 } else { before / 16 * 16 });
            assert_eq!(world.sent.len() - steps, 3);
        }
    }
}

#[test]
fn a_long_prompt_leaves_states_where_its_chunks_end_and_they_displace_no_others() {
    let mut world = hybrid(2, 200);
    world.answer(turn(&prompt(500, 40)));
    world.answer(request(prompt(0, 1000), 1));
    assert_eq!(world.answer(turn(&prompt(500, 46))), 32);
    assert_eq!(world.answer(request([prompt(0, 990), vec![77; 30]].concat(), 1)), 960);
}

#[test]
fn with_no_memory_for_states_nothing_is_reused_and_no_chunk_ends_early() {
    let mut world = hybrid(0, 512);
    assert_eq!([(); 3].map(|()| world.answer(turn(&prompt(0, 70)))), [0; 3]);
    assert_eq!(world.sent.len(), 6);
}
