//! Content on its way from routers to the toy workers, and what the library does with it.

use flotilla_proto::internal::{GenerateRequest, Media, Step};

use super::{Config, SequenceId, World, config, picture, prompt, request};
use crate::{media::Errand, scheduler::Blame};

/// Content that has been asked for.
pub struct Parcel {
    from: SequenceId,
    id: u64,
    content: u8,
    is_supplied: bool,
}

impl World {
    pub(super) fn run_errands(&mut self) {
        for errand in self.scheduler.library.take_errands() {
            match errand {
                Errand::Ask(from, want) => {
                    let content = self.clients[&from].request.media[want.media as usize].hash[0];
                    self.parcels.push_back(Parcel { from, id: want.ticket, content, is_supplied: false });
                }
                Errand::Forget(id) => {
                    assert!(self.parcels.iter().all(|it| it.id != id || !it.is_supplied), "forgotten on its way");
                    self.workers.iter_mut().for_each(|worker| assert!(worker.stash.remove(&id).is_some()));
                }
            }
        }
    }

    /// Takes the oldest parcel one hop further, if there is one.
    pub(super) fn carry(&mut self) -> bool {
        let Some(parcel) = self.parcels.pop_front() else { return false };
        let library = &mut self.scheduler.library;
        if parcel.is_supplied {
            let is_encoded = self.scheduler.groups[0].config.library.has_encoders;
            self.workers.iter_mut().for_each(|worker| _ = worker.stash.insert(parcel.id, (parcel.content, is_encoded)));
            library.delivered(parcel.id);
        } else if !self.clients[&parcel.from].cancelled && library.supplied(parcel.id).is_some() {
            self.parcels.push_back(Parcel { is_supplied: true, ..parcel });
        }
        true
    }

    fn uploads(&self) -> u64 {
        self.scheduler.stats().media.uploads
    }

    fn encodes(&self) -> usize {
        self.sent.iter().map(|step| step.encode.len()).sum()
    }

    /// Runs it to its end, and says how many of its tokens came from the cache.
    pub(super) fn answer(&mut self, request: GenerateRequest) -> u32 {
        let id = self.submit(request);
        self.finish();
        self.cached_tokens(id)
    }
}

fn illustrated(family: u32, media: impl Into<Vec<Media>>) -> GenerateRequest {
    GenerateRequest { media: media.into(), ..request(prompt(family, 100), 3) }
}

fn with_budget(budget: u64) -> Config {
    let mut config = config(1, 512, 512);
    config.library.budget = budget;
    config
}

#[test]
fn the_prefix_cache_tells_pictures_apart_by_content_and_by_shape() {
    let mut world = World::new(config(1, 64, 512));
    let upright = picture(1, 40..60);
    assert_eq!(world.answer(illustrated(0, [upright.clone()])), 0);
    assert_eq!(world.answer(illustrated(0, [upright.clone()])), 96);
    assert_eq!(world.answer(illustrated(0, [picture(2, 40..60)])), 32);
    assert_eq!(world.answer(illustrated(0, [Media { height: 20, width: 1, ..upright }])), 32);
    assert_eq!(world.answer(illustrated(0, [])), 32);
}

#[test]
fn under_cross_attention_every_page_depends_on_every_picture() {
    let mut world = World::new(Config { cross_pages: 3, ..config(1, 64, 512) });
    let tiled = |content| [Media { rows: 40, ..picture(content, 90..91) }];
    let cached = [1, 2, 1].map(|content| world.answer(illustrated(0, tiled(content))));
    assert_eq!(cached, [0, 0, 96]);

    let waves = [3, 4].map(|content| world.submit(illustrated(0, tiled(content))));
    world.finish();
    let [first, second] = waves.map(|id| world.clients[&id].first_token_step.unwrap());
    assert!(second >= first + 3, "the pool holds one of them at a time");
}

#[test]
fn a_picture_is_uploaded_and_encoded_once_for_all_who_share_its_salt() {
    let mut world = World::new(config(1, 512, 512));
    (0..4).for_each(|_| _ = world.submit(illustrated(0, [picture(1, 10..30), picture(1, 50..70)])));
    world.finish();
    world.answer(illustrated(100, [picture(1, 3..23)]));
    assert_eq!((world.uploads(), world.encodes()), (1, 1));
    world.answer(GenerateRequest { cache_salt: b"other".into(), ..illustrated(100, [picture(1, 3..23)]) });
    assert_eq!((world.uploads(), world.encodes()), (2, 2));
}

#[test]
fn a_picture_in_the_cached_prefix_is_not_asked_for_even_if_its_features_are_gone() {
    let mut world = World::new(with_budget(0));
    world.answer(illustrated(0, [picture(1, 10..30)]));
    assert!(world.workers[0].stash.is_empty());
    assert_eq!(world.answer(illustrated(0, [picture(1, 10..30), picture(2, 70..90)])), 64);
    assert_eq!(world.uploads(), 2);
}

#[test]
fn however_many_wait_the_workers_hold_no_more_than_the_budget_and_text_overtakes_them() {
    let mut world = World::new(with_budget(20_000));
    (0..100).for_each(|page| _ = world.submit(illustrated(page, [picture(page as u8, 10..60)])));
    let text = world.submit(request(prompt(500, 20), 1));
    while world.step() {
        assert!(world.scheduler.stats().media.bytes <= 20_000 && world.workers[0].stash.len() <= 3);
    }
    world.finish();
    assert_eq!((world.uploads(), world.clients[&text].first_token_step), (100, Some(1)));
}

#[test]
fn when_the_sequence_that_was_asked_leaves_another_is() {
    let mut world = World::new(config(1, 64, 512));
    let [first, _] = [0, 100].map(|family| world.submit(illustrated(family, [picture(1, 10..30)])));
    world.send();
    world.cancel(first);
    world.finish();
    assert_eq!(world.uploads(), 1);
}

#[test]
fn pictures_that_outweigh_a_step_get_more_time_until_the_decoder_has_run_after_them() {
    let mut world = World::new(config(2, 64, 20));
    world.submit(illustrated(0, [picture(1, 10..55), picture(2, 60..99)]));
    world.send();
    assert_eq!(world.scheduler.deadlines_allowed(), 1);
    while world.carry() {}
    world.send();
    let allowed = [(); 3].map(|()| {
        assert!(world.receive());
        world.scheduler.deadlines_allowed()
    });
    assert_eq!((world.encodes(), allowed), (2, [5, 5, 1]));
}

#[test]
fn a_fault_in_the_tower_is_blamed_on_the_pictures_owner() {
    let mut world = World::new(config(1, 64, 512));
    let owner = world.submit(illustrated(0, [picture(1, 10..30)]));
    world.send();
    while world.carry() {}
    world.sent.push(world.scheduler.next_step().unwrap());
    assert!(matches!(&world.sent[..], [Step { encode, .. }] if encode.len() == 1));
    assert_eq!(world.scheduler.blame(), Blame::Shared(vec![owner]));
}
