use flotilla_cluster::ModelState;

use super::*;

fn failure(world: &World) -> Option<&str> {
    world.status().error.as_deref().filter(|_| world.status().state == ModelState::Failed)
}

#[test]
fn a_new_revision_is_downloaded_first_and_rolls_out_replica_by_replica() {
    let mut world = World::serving(&["a", "b"], 1, None);
    world.update("new");
    assert_eq!((world.commits(), world.status().state), (vec!["old", "old"], ModelState::Updating));
    world.finish_downloads(&Ok(()));
    assert!(world.commits() == ["old", "new"] && world.downloads.is_empty());
    world.form();
    world.finish_downloads(&Ok(()));
    assert!(world.holding("b").retiring, "its streams cannot resume on another commit");
    world.report("replica-1", ReplicaState::Stopped);
    world.decide();
    world.form();
    assert_eq!((world.commits(), world.status().state), (vec!["new", "new"], ModelState::Serving));
    assert_eq!(world.status().proven.as_ref(), world.view.models.get(MODEL));
}

#[test]
fn a_revision_that_fails_its_check_or_its_download_disturbs_nothing() {
    let mut world = World::serving(&["a", "b"], 1, None);
    let before = world.view.assignments.clone();
    world.broken.insert("bad".into());
    world.update("bad");
    world.pass(100);
    assert_eq!(failure(&world), Some("config.json is missing"));
    world.update("big");
    world.finish_downloads(&Err("the disk is full".into()));
    world.pass(1000);
    assert_eq!((failure(&world), &world.view.assignments), (Some("the disk is full"), &before));
    world.update("old");
    assert_eq!((world.status().state, &world.view.assignments), (ModelState::Serving, &before));
}

#[test]
fn a_rollout_that_cannot_load_goes_back_and_stays_halted_until_the_next_update() {
    let mut world = World::serving(&["a", "b"], 1, None);
    let untouched = world.holding("b").clone();
    world.update("new");
    world.finish_downloads(&Ok(()));
    world.fail(FailureKind::Load, &["a"], 3);
    world.form();
    world.elect_another();
    world.pass(10_000);
    assert_eq!((world.commits(), failure(&world)), (vec!["old", "old"], Some("the cause")));
    assert!(*world.holding("b") == untouched && world.downloads.is_empty());
    world.update("new");
    world.finish_downloads(&Ok(()));
    assert_eq!((world.commits(), world.status().state), (vec!["old", "new"], ModelState::Updating));
}

#[test]
fn a_new_revision_that_keeps_crashing_halts_its_rollout_too() {
    let mut world = World::serving(&["a", "b"], 1, None);
    world.update("new");
    world.finish_downloads(&Ok(()));
    world.fail(FailureKind::Crash, &["a"], 4);
    assert_eq!((world.commits(), failure(&world)), (vec!["old", "old"], Some("the cause")));
}

#[test]
fn a_model_that_loads_nowhere_is_failed_with_the_cause_and_tried_again_later() {
    let mut world = World::serving(&[], 1, Some(1));
    assert!(world.status().state == ModelState::Pending && world.status().missing_bytes > Some(0));
    ["a", "b"].iter().for_each(|id| world.add_worker(id, 1));
    world.pass(2);
    world.fail(FailureKind::Load, &["a"], 3);
    assert_eq!((world.placements(), failure(&world)), (vec!["b".into()], None));
    world.fail(FailureKind::Load, &["b"], 3);
    assert_eq!((world.placements().len(), failure(&world)), (0, Some("the cause")));
    world.pass(30);
    world.form();
    assert_eq!((world.status().state, &world.status().error), (ModelState::Serving, &None));
}

#[test]
fn a_worker_that_cannot_load_what_others_serve_is_set_aside_instead() {
    let mut world = World::serving(&["a", "b"], 1, None);
    world.fail(FailureKind::Load, &["b"], 3);
    assert!(world.placements() == ["a"] && world.view.set_aside.contains_key("b"));
    assert_eq!(world.status().state, ModelState::Serving);
}

#[test]
fn a_removed_model_ends_its_streams_and_leaves_no_record() {
    let mut world = World::serving(&["a", "b"], 1, None);
    world.view.models.clear();
    world.decide();
    let last = world.view.assignments.values().next().unwrap().clone();
    assert!(last.retiring && world.placements().len() == 1);
    world.report(&last.id, ReplicaState::Stopped);
    world.decide();
    assert!(world.view.assignments.is_empty() && world.view.model_status.is_empty());
}

#[test]
fn max_pixels_rolls_out_only_if_it_outgrows_the_room_of_the_replicas() {
    let mut world = World::serving(&["a"], 1, None);
    let mut rooms_with = |max_pixels| {
        let spec = world.view.models.get_mut(MODEL).unwrap();
        (spec.source, spec.commit, spec.options.max_pixels) = (ILLUSTRATED.into(), None, max_pixels);
        spec.generation += 1;
        world.decide();
        if world.holding("a").retiring {
            world.report(&world.holding("a").id.clone(), ReplicaState::Stopped);
            world.decide();
        }
        let has_rolled = !world.forming().is_empty();
        world.form();
        (world.holding("a").pixel_room, has_rolled)
    };
    assert_eq!(rooms_with(Some(2_000_000)), (Some(3_000_000), true));
    assert_eq!(rooms_with(Some(1_000_000)), (Some(3_000_000), false));
    assert_eq!(rooms_with(Some(2_000_000)), (Some(3_000_000), false));
    assert_eq!(rooms_with(Some(4_000_000)), (Some(6_000_000), true));
    assert_eq!(rooms_with(None), (None, true));
    assert_eq!(rooms_with(Some(1_000_000)), (None, false));
}
