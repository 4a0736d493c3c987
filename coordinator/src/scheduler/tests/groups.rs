//! Several attention groups. The properties cover them too.

use super::{
    super::{Blame, results::Mismatch},
    *,
};

fn sequences_in(step: &Step) -> Vec<usize> {
    step.batches.iter().map(|batch| batch.run_slots.len()).collect()
}

#[test]
fn sequences_spread_evenly_and_all_groups_replay_one_graph() {
    let mut world = World::with_groups(config(1, 64, 64), 3);
    (0..7).for_each(|family| _ = world.submit(request(prompt(100 * family, 4), 8)));
    (0..3).for_each(|_| assert!(world.step()));
    assert_eq!((sequences_in(&world.sent[2]), world.sent[2].graph_size), (vec![3, 2, 2], 4));

    let next = world.sent.len();
    world.submit(request(prompt(900, 4), 8));
    world.finish();
    assert_eq!((sequences_in(&world.sent[next]), world.sent[next].graph_size), (vec![3, 3, 2], 0));
}

#[test]
fn a_group_with_no_sequence_takes_part_in_every_step() {
    let mut world = World::with_groups(config(2, 64, 64), 2);
    world.submit(request(prompt(0, 4), 3));
    world.finish();
    assert_eq!(world.sent.iter().map(sequences_in).collect::<Vec<_>>(), [[1, 0]; 3]);
    assert_eq!(world.sent[2].graph_size, 1);
}

#[test]
fn a_prompt_goes_where_its_prefix_is_until_that_group_is_too_busy() {
    let mut world = World::with_groups(config(1, 512, 4096), 4);
    let with_tail = |tail| request([prompt(0, 1024), vec![tail; 8]].concat(), 4);
    world.submit(with_tail(1));
    world.finish();
    let again = world.submit(with_tail(2));
    world.finish();
    assert_eq!(world.cached_tokens(again), 1024);

    let next = world.sent.len();
    (10..50).for_each(|tail| _ = world.submit(with_tail(tail)));
    world.finish();
    let shares = sequences_in(&world.sent[next + 2]);
    assert!(shares.iter().all(|share| (8..=13).contains(share)), "{shares:?}");
}

#[test]
fn a_sequence_that_waits_for_room_moves_to_a_group_that_has_it() {
    let mut world = World::with_groups(Config { max_sequences: 1, ..config(1, 64, 64) }, 2);
    world.submit(request(prompt(100, 4), 200));
    world.submit(request(prompt(200, 4), 2));
    let behind_the_long_one = world.submit(request(prompt(300, 4), 2));
    world.finish();
    assert!(world.clients[&behind_the_long_one].first_token_step < Some(10));
}

#[test]
fn a_suspect_runs_alone_in_the_whole_replica() {
    let mut world = World::with_groups(config(1, 64, 64), 3);
    let bystanders: Vec<_> = (1..4).map(|family| world.submit(request(prompt(100 * family, 4), 40))).collect();
    world.send();
    assert!(matches!(world.scheduler.blame(), Blame::Shared(ids) if bystanders.iter().all(|id| ids.contains(id))));
    let suspect = world.submit(GenerateRequest { resumed: true, strikes: 2, ..request(prompt(900, 4), 5) });
    let mut alone = 0;
    while world.step() {
        world.send();
        if world.scheduler.blame() == Blame::Alone(suspect) {
            assert_eq!(sequences_in(world.sent.last().unwrap()), [1, 0, 0]);
            alone += 1;
        }
    }
    assert_eq!(alone, 5);
    world.finish();
}

#[test]
fn one_group_may_report_ahead_of_another_but_not_twice() {
    let mut world = World::with_groups(config(1, 64, 64), 2);
    (1..3).for_each(|family| _ = world.submit(request(prompt(100 * family, 4), 9)));
    world.send();
    let reports: Vec<_> = world.in_flight.drain(..).collect();
    let mut absorb = |index: usize| world.scheduler.absorb(reports[index].clone()).map(|outputs| outputs.len());
    assert_eq!(
        [0, 2, 2, 3, 1, 3].map(&mut absorb),
        [Ok(0), Ok(0), Err(Mismatch::Order(2)), Err(Mismatch::Order(2)), Ok(2), Ok(2)]
    );
    let stranger = StepDone { attention_group: 2, ..reports[0].clone() };
    assert_eq!(world.scheduler.absorb(stranger).unwrap_err(), Mismatch::Order(1));
}
