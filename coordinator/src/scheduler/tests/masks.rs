//! Sequences whose grammars are slow or fail.

use flotilla_proto::internal::{MaskNews, mask_news::Kind};

use super::{World, config, prompt, request};

fn news(step: u64, kind: Kind) -> MaskNews {
    MaskNews { attention_group: 0, slot: 0, step, kind: Some(kind) }
}

/// How many of the next steps run slot 0. Slot 1 must be in all of them.
fn turns(world: &mut World, steps: usize) -> usize {
    let start = world.sent.len();
    while world.sent.len() < start + steps {
        world.step();
    }
    let runs = |slot| world.sent[start..].iter().filter(|step| step.batches[0].run_slots.contains(&slot)).count();
    assert_eq!(runs(1), world.sent.len() - start);
    runs(0)
}

#[test]
fn a_sequence_with_slow_masks_runs_once_for_each_and_holds_up_no_other() {
    let mut world = World::new(config(1, 64, 64));
    (0..2).for_each(|family| _ = world.submit(request(prompt(family, 5), 100)));
    turns(&mut world, 4);
    let last = world.sent.len() as u64;
    assert_eq!(world.scheduler.note_mask(news(last - 1, Kind::WasSlow(true))), None);
    assert_eq!(turns(&mut world, 5), 0);
    world.scheduler.note_mask(news(last, Kind::WasSlow(true)));
    assert_eq!(turns(&mut world, 5), 1);
    world.scheduler.note_mask(news(last + 6, Kind::WasSlow(false)));
    assert_eq!(turns(&mut world, 5), 5);
    world.finish();
}

#[test]
fn a_failed_mask_ends_the_sequence_that_had_the_slot_in_that_step() {
    let mut world = World::new(config(1, 64, 64));
    let first = world.submit(request(prompt(0, 5), 100));
    world.send();
    assert_eq!(world.scheduler.note_mask(news(1, Kind::Failure("why".into()))), Some((first, "why".into())));
    world.cancel(first);
    world.submit(request(prompt(1, 5), 9));
    world.step();
    world.step();
    assert_eq!(world.sent[2].batches[0].admitted[0].slot, 0);
    assert_eq!(world.scheduler.note_mask(news(2, Kind::Failure("again".into()))), None);
    world.finish();
}
