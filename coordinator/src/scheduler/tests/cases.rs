//! The scheduler's policies, one at a time.

use flotilla_proto::internal::{GenerateRequest, StepDone};

use super::{super::results::Mismatch, Config, World, config, expected, prompt, request};

#[test]
fn one_stage_keeps_two_steps_in_flight_and_stops_at_max_tokens() {
    let mut world = World::new(config(1, 8, 64));
    world.submit(request(prompt(0, 10), 3));
    world.send();
    assert_eq!(world.run_counts(), [[10], [1]]);
    world.finish();
    assert_eq!(world.run_counts(), [[10], [1], [1]]);
    assert_eq!(world.sent.iter().map(|step| step.graph_size).collect::<Vec<_>>(), [0, 1, 1]);
}

#[test]
fn the_surplus_step_after_a_stop_token_does_not_reach_the_slots_next_owner() {
    let mut world = World::new(Config { max_sequences: 1, ..config(1, 8, 64) });
    let mut stopping = request(prompt(0, 10), 9);
    stopping.sampling.as_mut().unwrap().stop_tokens = expected(&stopping).tokens[..1].to_vec();
    world.submit(stopping);
    world.submit(request(prompt(1, 5), 1));
    world.finish();
    assert_eq!(world.run_counts(), [[10], [1], [5]]);
    let batch = &world.sent[2].batches[0];
    assert_eq!((&batch.dropped_slots[..], batch.admitted[0].slot), (&[0][..], 0));
}

#[test]
fn many_prompts_run_in_order_in_whole_chunks_that_fill_the_budget() {
    let mut world = World::new(config(1, 1000, 1000));
    for family in 0..20 {
        world.submit(request(prompt(family, 300), 4));
    }
    world.finish();
    let counts = world.run_counts();
    assert_eq!(counts[..2], [&[300, 300, 300, 100][..], &[1, 1, 1, 200, 300, 300, 197]]);
    assert!(counts[..6].iter().all(|step| step.iter().sum::<u32>() == 1000));
}

#[test]
fn a_long_prompt_yields_only_what_shorter_ones_use() {
    let mut world = World::new(config(1, 100, 100));
    for (family, length) in [(0, 400), (1, 500), (2, 30)] {
        world.submit(request(prompt(family, length), 1));
    }
    world.finish();
    assert_eq!(world.run_counts()[..5], [&[70, 30][..], &[100], &[100], &[100], &[30, 70]]);
}

#[test]
fn the_choices_of_one_request_compute_their_prompt_once() {
    for stages in [1, 3] {
        let mut world = World::new(config(stages, 64, 64));
        let choices: Vec<_> = (0..8).map(|_| world.submit(request(prompt(0, 200), 1))).collect();
        world.finish();
        assert_eq!(world.scheduler.stats().computed_tokens, 200 + 7 * 8);
        assert_eq!((world.cached_tokens(choices[0]), world.cached_tokens(choices[7])), (0, 192));
    }
}

#[test]
fn a_later_turn_reuses_generated_tokens_but_always_computes_its_last() {
    for stages in [1, 2] {
        let mut world = World::new(config(stages, 64, 64));
        let first = request(prompt(0, 20), 45);
        let history = [first.prompt.clone(), expected(&first).tokens].concat();
        world.submit(first);
        world.finish();
        for (length, cached) in [(65, 64), (64, 48), (16, 0)] {
            let turn = world.submit(request(history[..length].to_vec(), 1));
            world.finish();
            assert_eq!(world.cached_tokens(turn), cached);
        }
        let salted = world.submit(GenerateRequest { cache_salt: b"other".into(), ..request(history, 1) });
        world.finish();
        assert_eq!(world.cached_tokens(salted), 0);
    }
}

#[test]
fn the_newest_is_preempted_once_and_still_reports_its_first_admission() {
    let mut world = World::new(config(1, 8, 64));
    let ids = [0, 1].map(|family| world.submit(request(prompt(family, 20), 80)));
    world.finish();
    assert_eq!(world.scheduler.stats().preemptions, 1);
    let admissions: Vec<_> = world.sent.iter().flat_map(|step| &step.batches[0].admitted).collect();
    assert_eq!(admissions.iter().map(|admission| admission.prompt[0]).collect::<Vec<_>>(), [0, 1, 1]);
    assert!(admissions[2].cached_tokens > 0 && !admissions[2].generated.is_empty());
    assert_eq!(ids.map(|id| world.cached_tokens(id)), [0, 0]);
}

#[test]
fn a_preemption_in_mid_prompt_neither_repeats_nor_loses_its_logprobs() {
    let mut world = World::new(config(1, 12, 3));
    world.submit(request(prompt(0, 2), 100));
    let mut scored = request(prompt(1, 150), 0);
    scored.sampling.as_mut().unwrap().prompt_logprobs = Some(0);
    let scored = world.submit(scored);
    while world.scheduler.stats().preemptions == 0 {
        assert!(world.step());
    }
    assert!((1..149).contains(&world.clients[&scored].answer.prompt_logprobs.len()));
    world.finish();
    assert_eq!(world.clients[&scored].answer.prompt_logprobs.len(), 149);
}

#[test]
fn a_cancellation_frees_pages_at_once_and_its_drop_waits_for_a_step() {
    let mut world = World::new(config(1, 8, 64));
    let id = world.submit(request(prompt(0, 40), 50));
    world.step();
    world.cancel(id);
    assert_eq!(world.scheduler.stats().pages_used, 0);
    world.finish();
    assert_eq!(world.sent.len(), 2);
    world.submit(request(prompt(1, 4), 1));
    world.finish();
    assert_eq!(world.sent[2].batches[0].dropped_slots, [0]);
}

#[test]
fn a_report_that_does_not_match_its_step_is_an_error() {
    let absorb = |change: fn(&mut StepDone)| {
        let mut world = World::new(config(1, 8, 64));
        let mut request = request(prompt(0, 4), 1);
        request.sampling.as_mut().unwrap().logprobs = Some(0);
        world.submit(request);
        world.send();
        let mut done = world.in_flight.pop_front().unwrap();
        change(&mut done);
        world.scheduler.absorb(done).unwrap_err()
    };
    assert_eq!(absorb(|done| done.number = 2), Mismatch::Order(2));
    assert_eq!(absorb(|done| done.tokens.clear()), Mismatch::Token(0));
    assert_eq!(absorb(|done| done.slots[0] = 3), Mismatch::Token(0));
    assert_eq!(absorb(|done| done.logprobs.clear()), Mismatch::Logprobs(0));
}
