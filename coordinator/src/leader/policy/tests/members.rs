use flotilla_cluster::{Cordon, Restart};

use super::*;

#[test]
fn workers_that_arrive_together_are_planned_together() {
    let mut world = World::serving(&["a"], 1, None);
    world.add_worker("b", 1);
    world.decide();
    world.now += ARRIVAL_WAIT / 2;
    world.add_worker("c", 1);
    world.decide();
    assert_eq!((world.placements().len(), world.wake_at), (1, Some(world.now + ARRIVAL_WAIT)));
    world.pass(1);
    assert_eq!(world.placements().len(), 3);
}

#[test]
fn a_lost_worker_is_replaced_while_its_lease_still_runs_and_returns_only_when_it_answers() {
    let mut world = World::serving(&["a", "b", "c"], 2, None);
    let before = world.holding("a").clone();
    world.broken.insert("b".into());
    world.fail(FailureKind::Lost, &["b"], 1);
    let after = world.holding("a");
    assert_eq!((world.placements(), &after.id, &after.stages), (vec!["ac".into()], &before.id, &before.stages));
    assert!(after.revision > before.revision && after.reason == "worker b was lost: the cause");

    world.form();
    world.add_worker("d", 1);
    world.pass(60);
    world.elect_another();
    world.pass(60);
    assert_eq!((world.placements().len(), &*world.view.set_aside["b"].cause), (1, "the cause"));
    world.broken.clear();
    world.pass(1);
    assert_eq!(world.placements(), ["ac", "bd"]);
}

#[test]
fn a_restarted_worker_takes_its_place_again() {
    let mut world = World::serving(&["a", "b"], 2, None);
    world.broken.insert("b".into());
    world.fail(FailureKind::Lost, &["b"], 1);
    world.view.workers.remove("b");
    world.pass(10);
    assert!(world.status().error.is_some());
    world.add_worker("b", 2);
    world.decide();
    assert_eq!((world.forming().len(), world.holding("a").workers[1].instance), (1, 2));
    assert!(world.view.set_aside.is_empty());
}

#[test]
fn a_worker_whose_address_another_has_taken_is_gone() {
    let mut world = World::serving(&["a", "b"], 2, None);
    let successor = WorkerRecord { id: "c".into(), ..world.view.workers.remove("b").unwrap() };
    world.view.workers.insert("c".into(), successor);
    world.pass(2);
    assert_eq!(world.placements(), ["ac"]);
}

#[test]
fn expired_leases_and_a_new_leader_change_nothing_while_the_replica_serves() {
    let mut world = World::serving(&["a", "b", "c"], 2, None);
    let before = world.view.assignments.clone();
    world.view.workers.retain(|id, _| id == "c");
    world.view.coordinators.clear();
    world.add_coordinator("second", 2);
    world.elect_another();
    world.pass(100);
    assert_eq!(world.view.assignments, before);
}

#[test]
fn a_worker_that_keeps_getting_stuck_sits_out_longer_each_time() {
    let mut world = World::serving(&["a", "b"], 1, None);
    for seconds in [10, 20, 40] {
        world.fail(FailureKind::Stuck, &["b"], 1);
        world.pass(seconds - 1);
        assert_eq!(world.placements(), ["a"]);
        world.pass(1);
        assert_eq!(world.placements(), ["a", "b"]);
        world.form();
    }
}

#[test]
fn where_either_rank_could_be_stuck_the_one_common_to_both_failures_goes() {
    let mut world = World::serving(&["a", "b", "c"], 2, None);
    world.fail(FailureKind::Stuck, &["a", "b"], 1);
    assert_eq!(world.placements(), ["cb"]);
    world.fail(FailureKind::Stuck, &["c", "b"], 1);
    assert_eq!(world.placements(), ["ca"]);
}

#[test]
fn workers_that_cannot_reach_each_other_are_kept_apart_and_both_stay_in_use() {
    let mut world = World::serving(&["a", "b", "c"], 2, None);
    world.fail(FailureKind::Cut, &["b", "a"], 1);
    assert_eq!(world.placements(), ["ab"], "the first failure may be a passing one");
    world.fail(FailureKind::Cut, &["b", "a"], 2);
    world.form();
    world.add_worker("d", 1);
    world.pass(2);
    assert_eq!(world.placements(), ["ac", "bd"]);
}

#[test]
fn the_faults_of_one_bad_request_set_no_worker_aside() {
    let mut world = World::serving(&["a", "b"], 1, Some(1));
    (1..=3).for_each(|streak| world.fail(FailureKind::Crash, &["a"], streak));
    assert_eq!(world.placements(), ["a"]);
    world.fail(FailureKind::Crash, &["a"], 4);
    assert_eq!(world.placements(), ["b"]);
}

#[test]
fn a_draining_worker_serves_until_its_replacement_does() {
    let mut world = World::serving(&["a", "b"], 1, Some(1));
    world.view.workers.get_mut("a").unwrap().draining = true;
    world.decide();
    assert!(world.placements() == ["a", "b"] && !world.holding("a").retiring);
    world.form();
    assert_eq!(world.placements(), ["b"]);
}

#[test]
fn a_last_replica_outlasts_a_cordon_but_ends_its_streams_for_a_drain() {
    let mut world = World::serving(&["a"], 1, None);
    world.view.cordons.insert("a".into(), Cordon { id: "a".into() });
    world.pass(10);
    assert!(!world.holding("a").retiring && world.view.cordons.len() == 1);
    world.view.workers.get_mut("a").unwrap().draining = true;
    world.decide();
    assert!(world.holding("a").retiring && world.forming().is_empty());
    world.report("replica-0", ReplicaState::Stopped);
    world.decide();
    assert!(world.placements().is_empty());
}

#[test]
fn restarts_go_one_replica_at_a_time() {
    let mut world = World::serving(&["a", "b"], 1, None);
    for id in ["replica-0", "replica-1", "replica-9", "a"] {
        world.view.restarts.insert(id.into(), Restart { id: id.into() });
    }
    world.decide();
    for id in ["replica-0", "replica-1"] {
        assert_eq!(world.forming(), [id]);
        world.form();
    }
    assert_eq!(world.view.restarts.keys().collect::<Vec<_>>(), ["a"], "a worker restarts itself");
}

fn loads(world: &World) -> [usize; 2] {
    ["first", "second"].map(|id| world.view.assignments.values().filter(|it| it.coordinator.id == id).count())
}

#[test]
fn replicas_spread_over_coordinators_and_a_lost_ones_move_at_once_with_their_workers() {
    let mut world = World::serving(&["a", "b", "c"], 1, None);
    world.add_coordinator("second", 2);
    world.add_worker("d", 1);
    world.pass(2);
    world.form();
    assert_eq!(loads(&world), [3, 1]);
    world.pass(70);
    world.form();
    assert_eq!(loads(&world), [2, 2]);

    let placements = world.placements();
    world.down.set(1, true);
    world.decide();
    assert_eq!((loads(&world), world.forming().len(), world.placements()), ([0, 4], 2, placements));
}

#[test]
fn a_draining_coordinator_hands_over_one_replica_at_a_time() {
    let mut world = World::serving(&["a", "b"], 1, None);
    world.view.coordinators.get_mut("first").unwrap().draining = true;
    world.decide();
    assert!(world.forming().is_empty() && world.placements().len() == 2, "there is nobody to take them yet");
    world.add_coordinator("second", 2);
    world.decide();
    assert_eq!(loads(&world), [1, 1]);
    world.form();
    assert_eq!(loads(&world), [0, 2]);
}

#[test]
fn a_replica_whose_coordinator_cannot_reach_a_living_worker_tries_another() {
    let mut world = World::serving(&["a"], 1, None);
    world.add_coordinator("second", 2);
    world.broken.insert("a".into());
    (1..=6).for_each(|streak| world.fail(FailureKind::Lost, &["a"], streak));
    assert_eq!(loads(&world), [1, 0]);
    world.fail(FailureKind::Lost, &["a"], 7);
    world.form();
    assert!(loads(&world) == [0, 1] && world.view.set_aside.is_empty());
}
