//! Random arrivals, cancellations and page pressure, from a fixed seed.

use std::cell::Cell;

use flotilla_proto::internal::{GenerateRequest, PAGE_TOKENS};
use proptest::{
    collection::vec,
    prelude::*,
    sample::select,
    test_runner::{Config as RunnerConfig, RngSeed, TestRunner},
};

use super::{Config, World, config, expected, picture, prompt, request};
use crate::media::LibraryConfig;

#[derive(Clone, Debug)]
enum Event {
    Arrive(Box<GenerateRequest>),
    /// A second turn: an earlier request's prompt and answer, and a little more.
    FollowUp(prop::sample::Index),
    Cancel(prop::sample::Index),
    Send,
    Receive,
    Carry,
    Steps(usize),
}

/// By default it has only KV pages, and takes no pictures.
#[derive(Clone, Debug, Default)]
struct Model {
    saved_states: Option<u32>,
    cross_pages: u32,
    library: LibraryConfig,
}

fn runner(cases: u32) -> TestRunner {
    let rng_seed = RngSeed::Fixed(0x00F1_0711);
    TestRunner::new(RunnerConfig { cases, rng_seed, failure_persistence: None, ..RunnerConfig::default() })
}

prop_compose! {
    fn any_request()(
        (family, shared, tail) in (0..3_u32, 0..70_usize, vec(0..2_u32, 1..30)),
        (max_tokens, min_tokens, stop_tokens) in (prop_oneof![0..3_u32, 0..60_u32, 60..150_u32], 0..4_u32, vec(0..100_u32, 0..3)),
        (logprobs, prompt_logprobs) in (prop::option::of(0..1_u32), prop::option::weighted(0.3, 0..1_u32)),
        (salt, resumed) in (prop::bool::weighted(0.2), prop::option::weighted(0.1, vec(0..50_u32, 1..20))),
        (generation_prompt, choices) in (prop::option::weighted(0.4, 0..8_usize), 1..3_u32),
        pictures in prop_oneof![Just(Vec::new()), vec((0..3_u8, select(vec![0, 7, 16]), select(vec![1, 12, 25])), 1..3)],
    ) -> GenerateRequest {
        let mut request = request([prompt(family, shared), tail].concat(), max_tokens);
        request.generated = resumed.unwrap_or_default();
        request.conversation_tokens = generation_prompt.map_or(0, |tail| request.prompt.len().saturating_sub(tail) as u32);
        request.choices = choices;
        let mut end = 0;
        for (content, gap, tokens) in pictures {
            request.media.push(picture(content, end + gap..end + gap + tokens));
            end += gap + tokens;
        }
        request.cache_salt = vec![1; usize::from(salt)];
        let sampling = request.sampling.as_mut().unwrap();
        (sampling.seed, sampling.min_tokens, sampling.stop_tokens) = (u64::from(salt) << 40, min_tokens, stop_tokens);
        (sampling.logprobs, sampling.prompt_logprobs) = (logprobs, prompt_logprobs);
        request
    }
}

fn any_event() -> impl Strategy<Value = Event> {
    prop_oneof![
        6 => any_request().prop_map(|request| Event::Arrive(request.into())),
        1 => (any_request(), 0..4_u32)
            .prop_map(|(request, strikes)| Event::Arrive(GenerateRequest { resumed: true, strikes, ..request }.into())),
        1 => any::<prop::sample::Index>().prop_map(Event::FollowUp),
        2 => any::<prop::sample::Index>().prop_map(Event::Cancel),
        3 => Just(Event::Send),
        3 => Just(Event::Receive),
        2 => Just(Event::Carry),
        3 => (1..25_usize).prop_map(Event::Steps),
    ]
}

/// Cuts a request down to the pool, so that many fill it exactly.
fn fitted(mut request: GenerateRequest, config: &Config) -> GenerateRequest {
    let context = config.pages as usize * PAGE_TOKENS;
    request.prompt.truncate(context);
    request
        .media
        .retain(|media| config.library.feature_row_bytes > 0 && media.ranges[0].end as usize <= request.prompt.len());
    if config.cross_pages > 0 {
        request.media.iter_mut().for_each(|media| media.rows = 8 * config.cross_pages);
    }
    request.max_tokens = request.max_tokens.min((context - request.prompt.len()) as u32);
    request.generated.truncate(request.max_tokens as usize);
    request
}

fn play(world: &mut World, event: Event) {
    let config = &world.scheduler.groups[0].config.clone();
    let pick = |index: prop::sample::Index| *world.clients.keys().nth(index.index(world.clients.len())).unwrap();
    match event {
        Event::Arrive(request) => drop(world.submit(fitted(*request, config))),
        Event::FollowUp(_) | Event::Cancel(_) if world.clients.is_empty() => {}
        Event::FollowUp(index) => {
            let earlier = world.clients[&pick(index)].request.clone();
            let prompt = [&earlier.prompt[..], &earlier.generated, &expected(&earlier).tokens, &[1, 2]].concat();
            world.submit(fitted(GenerateRequest { prompt, generated: Vec::new(), ..earlier }, config));
        }
        Event::Cancel(index) => world.cancel(pick(index)),
        Event::Send => world.send(),
        Event::Receive => drop(world.receive()),
        Event::Carry => drop(world.carry()),
        Event::Steps(count) => (0..count).for_each(|_| {
            world.step();
            world.assert_consistent();
        }),
    }
    world.assert_consistent();
}

fn assert_every_request_ends_right(
    stages: impl Strategy<Value = usize>,
    groups: impl Strategy<Value = usize>,
    model: impl Strategy<Value = Model>,
) {
    let budget = prop_oneof![1..4_usize, Just(16), 4..200_usize];
    let worlds =
        ((stages, groups, model), 1..20_u32, 1..10_u32, budget, prop::bool::weighted(0.85), vec(any_event(), 1..60));
    let (preemptions, cached_tokens, restores) = (Cell::new(0), Cell::new(0), Cell::new(0));
    let outcome =
        runner(400).run(&worlds, |((stages, groups, model), pages, max_sequences, budget, prefix_caching, events)| {
            let Model { saved_states, cross_pages, library } = model;
            let config = Config { max_sequences, saved_states, cross_pages, library, ..config(stages, pages, budget) };
            let mut world = World { prefix_caching, ..World::with_groups(config, groups) };
            events.into_iter().for_each(|event| play(&mut world, event));
            world.finish();
            let stats = world.scheduler.stats();
            assert!(prefix_caching || stats.cached_tokens == 0);
            preemptions.set(preemptions.get() + stats.preemptions);
            cached_tokens.set(cached_tokens.get() + stats.cached_tokens);
            let copies = world.sent.iter().flat_map(|step| &step.batches).flat_map(|batch| &batch.state_copies);
            restores.set(restores.get() + copies.filter(|copy| copy.to < max_sequences).count());
            Ok(())
        });
    outcome.unwrap();
    let reuses = cached_tokens.get() > 10_000 || restores.get() > 150;
    assert!(preemptions.get() > 100 && reuses, "too tame: {preemptions:?}, {cached_tokens:?}, {restores:?}");
}

#[test]
fn with_one_stage_every_request_ends_right_and_no_page_is_lost_or_shared_wrongly() {
    assert_every_request_ends_right(Just(1), Just(1), Just(Model::default()));
}

#[test]
fn in_a_pipeline_every_request_ends_right_and_no_page_is_lost_or_shared_wrongly() {
    assert_every_request_ends_right(2..5_usize, Just(1), Just(Model::default()));
}

#[test]
fn in_attention_groups_every_request_ends_right_and_no_page_is_lost_or_shared_wrongly() {
    assert_every_request_ends_right(1..4_usize, 2..5_usize, Just(Model::default()));
}

#[test]
fn in_a_hybrid_model_every_request_ends_right_and_no_state_is_restored_wrongly() {
    let model =
        select(vec![0, 1, 3, 8, 8, 30]).prop_map(|saved| Model { saved_states: Some(saved), ..Model::default() });
    assert_every_request_ends_right(1..4_usize, select(vec![1, 1, 1, 1, 2]), model);
}

#[test]
fn with_pictures_every_request_ends_right_and_finds_its_features_under_any_budget() {
    let pools = select(vec![(None, 0), (None, 0), (Some(4), 0), (None, 4)]);
    let model = (pools, select(vec![0, 5000, 1 << 20]), any::<bool>());
    let model = model.prop_map(|((saved_states, cross_pages), budget, has_encoders)| {
        let library = LibraryConfig { budget, feature_row_bytes: 100, has_encoders, first_id: 0 };
        Model { saved_states, cross_pages, library }
    });
    assert_every_request_ends_right(1..4_usize, 1..3_usize, model);
}

#[test]
fn long_prompts_do_not_starve_a_short_one() {
    let worlds = (1..5_usize, 16..64_usize, vec(1500..2000_usize, 1..4), 0..10_usize, 1..=16_usize);
    let outcome = runner(40).run(&worlds, |(stages, budget, long_lengths, head_start, short_length)| {
        let mut world = World::new(config(stages, 512, budget));
        for (family, &length) in long_lengths.iter().enumerate() {
            world.submit(request(prompt(family as u32, length), 2));
        }
        (0..head_start).for_each(|_| assert!(world.step()));
        let arrival = world.sent.len() as u64;
        let short = world.submit(request(prompt(100, short_length), 2));
        world.finish();
        prop_assert!(world.clients[&short].first_token_step.unwrap() <= arrival + 2);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn short_prompts_that_keep_coming_do_not_starve_a_long_one() {
    let outcome = runner(20).run(&(1..4_usize, 1..40_usize), |(stages, budget)| {
        let mut world = World::new(config(stages, 512, budget));
        let long = world.submit(request(prompt(0, 20 * budget), 1));
        while world.clients[&long].first_token_step.is_none() {
            world.submit(request(prompt(100 + world.sent.len() as u32, budget), 1));
            world.step();
            prop_assert!(world.sent.len() < 50);
        }
        world.finish();
        Ok(())
    });
    outcome.unwrap();
}
