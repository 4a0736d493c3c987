use super::{super::Blame, *};

fn resume(family: u32, strikes: u32, max_tokens: u32) -> GenerateRequest {
    GenerateRequest { resumed: true, strikes, ..request(prompt(family, 40), max_tokens) }
}

#[test]
fn a_resume_takes_the_next_free_slot_before_earlier_and_shorter_new_work() {
    let mut world = World::new(Config { max_sequences: 1, ..config(1, 64, 16) });
    world.submit(request(prompt(100, 4), 4));
    world.step();
    let new = world.submit(request(prompt(200, 2), 4));
    let resumed = world.submit(resume(300, 0, 4));
    world.finish();
    assert!(world.clients[&resumed].first_token_step < world.clients[&new].first_token_step);
}

#[test]
fn a_fault_is_blamed_on_the_steps_in_flight_and_not_on_the_queue() {
    let mut world = World::new(Config { max_sequences: 1, ..config(1, 64, 64) });
    let running = world.submit(resume(100, 1, 1));
    world.submit(request(prompt(200, 4), 4));
    assert_eq!(world.scheduler.blame(), Blame::Shared(Vec::new()));
    world.send();
    assert_eq!(world.scheduler.blame(), Blame::Shared(vec![running]));
}

#[test]
fn after_two_strikes_a_sequence_shares_no_step_while_the_others_go_on() {
    for stages in [1, 3] {
        let mut world = World::new(config(stages, 64, 32));
        let bystander = world.submit(request(prompt(100, 4), 100));
        world.step();
        let suspects = [world.submit(resume(200, 2, 8)), world.submit(resume(300, 3, 8))];
        while suspects.iter().any(|id| world.clients[id].answer.finish() == Finish::Unspecified) {
            world.send();
            match world.scheduler.blame() {
                Blame::Shared(ids) => assert!(ids.iter().all(|&id| id == bystander)),
                Blame::Alone(id) => {
                    let in_flight: Vec<_> =
                        world.scheduler.groups[0].in_flight.iter().flatten().map(|run| run.id).collect();
                    assert!(suspects.contains(&id) && in_flight == [id]);
                }
            }
            assert!(world.receive());
        }
        assert!(world.clients[&bystander].answer.tokens.len() >= 16);
        world.finish();
    }
}

#[test]
fn a_suspect_that_does_no_harm_alone_rejoins_the_batch() {
    let mut world = World::new(config(1, 64, 64));
    world.submit(resume(100, 2, 40));
    world.submit(resume(200, 2, 40));
    world.finish();
    assert!(world.run_counts()[..32].iter().all(|counts| counts.len() == 1));
    assert!(world.run_counts().contains(&&[1, 1][..]));
}

#[test]
fn suspects_and_others_all_finish_when_pages_run_out() {
    for stages in [1, 2] {
        let mut world = World::new(config(stages, 8, 24));
        for index in 0..9 {
            world.submit(GenerateRequest { resumed: index % 3 > 0, ..resume(100 * index, index % 3, 60) });
            world.step();
        }
        world.finish();
        assert!(world.scheduler.stats().preemptions > 0);
    }
}
