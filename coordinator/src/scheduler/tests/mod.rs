//! Drives the real scheduler against a toy worker.

mod cases;
mod groups;
mod masks;
mod media;
mod pipeline;
mod properties;
mod resumes;
mod states;
mod worker;

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
};

use flotilla_proto::internal::{Finish, GenerateRequest, GenerateUpdate, Media, Sampling, Step, StepDone, TokenRange};

use super::{Config, Groups, Scheduler, Sequence, SequenceId};
use crate::media::{LibraryConfig, MediaRules};
pub use worker::ModelWorker;

pub fn config(stages: usize, pages: u32, max_step_tokens: usize) -> Config {
    let library = LibraryConfig { budget: 1 << 20, feature_row_bytes: 100, ..LibraryConfig::default() };
    Config {
        stages,
        pages,
        max_sequences: 256,
        max_step_tokens,
        graph_sizes: vec![1, 2, 4, 8],
        saved_states: None,
        drafts: None,
        cross_pages: 0,
        library,
    }
}

/// One pixel for each of its tokens.
pub fn picture(content: u8, Range { start, end }: Range<u32>) -> Media {
    let (rows, ranges) = (end - start, vec![TokenRange { start, end }]);
    let content_bytes = 3 * u64::from(rows);
    Media { hash: vec![content], content_bytes, rows, ranges, frames: 1, height: 1, width: rows, ..Media::default() }
}

pub fn request(prompt: Vec<u32>, max_tokens: u32) -> GenerateRequest {
    let sampling = Sampling { top_p: 1.0, repetition_penalty: 1.0, vocabulary_size: 1000, ..Sampling::default() };
    GenerateRequest { prompt, max_tokens, sampling: Some(sampling), ..GenerateRequest::default() }
}

/// Prompts of different `family` share no prefix.
fn prompt(family: u32, length: usize) -> Vec<u32> {
    (0..length as u32).map(|position| family + position % 7).collect()
}

/// What the toy model answers, computed with no pages and no scheduler.
pub fn expected(request: &GenerateRequest) -> GenerateUpdate {
    let sampling = request.sampling.as_ref().unwrap();
    let mut answer = GenerateUpdate { finish: Finish::Length.into(), ..GenerateUpdate::default() };
    let mut state = sampling.seed;
    for (position, &token) in request.prompt.iter().chain(&request.generated).enumerate() {
        state = worker::next_state(state, worker::meaning(&request.media, position, token));
        if sampling.prompt_logprobs.is_some() && position + 1 < request.prompt.len() {
            answer.prompt_logprobs.push(worker::logprobs(state));
        }
    }
    for generated in request.generated.len() as u32..request.max_tokens {
        let token = worker::sample(state);
        answer.tokens.push(token);
        answer.logprobs.extend(sampling.logprobs.map(|_| worker::logprobs(state)));
        if generated >= sampling.min_tokens && sampling.stop_tokens.contains(&token) {
            answer.set_finish(Finish::StopToken);
            break;
        }
        state = worker::next_state(state, worker::meaning(&request.media, request.prompt.len(), token));
    }
    answer
}

struct Client {
    request: GenerateRequest,
    answer: GenerateUpdate,
    first_token_step: Option<u64>,
    cancelled: bool,
}

struct World {
    scheduler: Groups,
    /// One for each attention group.
    workers: Vec<ModelWorker>,
    prefix_caching: bool,
    sent: Vec<Step>,
    in_flight: VecDeque<StepDone>,
    clients: BTreeMap<SequenceId, Client>,
    parcels: VecDeque<media::Parcel>,
}

impl World {
    fn new(config: Config) -> Self {
        Self::with_groups(config, 1)
    }

    fn with_groups(config: Config, groups: usize) -> Self {
        Self {
            workers: (0..groups).map(|_| ModelWorker::new(config.clone())).collect(),
            scheduler: Groups::new(&config, groups),
            prefix_caching: true,
            sent: Vec::new(),
            in_flight: VecDeque::new(),
            clients: BTreeMap::new(),
            parcels: VecDeque::new(),
        }
    }

    fn submit(&mut self, request: GenerateRequest) -> SequenceId {
        let id = SequenceId::new(self.clients.len() as u64, request.resumed);
        let cross_pages = self.scheduler.groups[0].config.cross_pages;
        let rules = MediaRules { takes_pictures: true, cross_pages, pixel_room: None };
        self.scheduler.submit(id, Sequence::new(request.clone(), self.prefix_caching, rules));
        let answer = GenerateUpdate::default();
        self.clients.insert(id, Client { request, answer, first_token_step: None, cancelled: false });
        id
    }

    fn cancel(&mut self, id: SequenceId) {
        self.scheduler.cancel(id);
        self.clients.get_mut(&id).unwrap().cancelled = true;
    }

    /// Sends every step that the scheduler has.
    fn send(&mut self) {
        while let Some(step) = self.scheduler.next_step() {
            assert_eq!(step.batches.len(), self.workers.len());
            self.in_flight.extend(self.workers.iter_mut().enumerate().map(|(group, worker)| worker.run(&step, group)));
            self.sent.push(step);
        }
        self.run_errands();
    }

    /// Returns one group's result of the oldest step, if there is one.
    fn receive(&mut self) -> bool {
        let Some(done) = self.in_flight.pop_front() else { return false };
        let number = done.number;
        for output in self.scheduler.absorb(done).unwrap() {
            let client = self.clients.get_mut(&output.id).unwrap();
            assert!(!client.cancelled && client.answer.finish() == Finish::Unspecified, "output after the end");
            assert!(client.answer.tokens.is_empty() || client.answer.cached_tokens == output.cached_tokens);
            assert!(client.answer.tokens.is_empty() || output.prompt_logprobs.is_empty());
            client.first_token_step = client.first_token_step.or(output.token.map(|_| number));
            output.append_to(&mut client.answer);
        }
        true
    }

    fn step(&mut self) -> bool {
        self.send();
        (0..self.workers.len()).filter(|_| self.receive()).count() + usize::from(self.carry()) > 0
    }

    fn assert_consistent(&self) {
        for Scheduler { pool, running, free_slots, free_cross_pages, config, .. } in &self.scheduler.groups {
            pool.assert_held(running.values().flat_map(|running| running.pages.iter().copied()));
            assert_eq!(running.len() + free_slots.len(), config.max_sequences as usize);
            let held: usize = running.values().map(|running| running.cross_pages.len()).sum();
            assert_eq!(held + free_cross_pages.len(), config.cross_pages as usize);
        }
    }

    /// Runs until there is nothing to do, and checks every answer.
    fn finish(&mut self) {
        while self.step() {
            assert!(self.sent.len() < 100_000, "the scheduler makes no progress");
        }
        self.assert_consistent();
        let stats = self.scheduler.stats();
        assert_eq!((stats.running, stats.waiting, stats.pages_used), (0, 0, 0));
        assert!(stats.media.bytes <= self.scheduler.groups[0].config.library.budget);
        assert!(self.workers[0].stash.values().all(|&(_, is_encoded)| is_encoded), "pixels were left behind");
        for Client { request, answer, cancelled, .. } in self.clients.values() {
            let expected = GenerateUpdate { cached_tokens: answer.cached_tokens, ..expected(request) };
            if *cancelled {
                assert!(expected.tokens.starts_with(&answer.tokens));
            } else {
                assert_eq!(answer, &expected);
            }
            assert!(answer.cached_tokens as usize <= request.prompt.len());
        }
    }

    fn cached_tokens(&self, id: SequenceId) -> u32 {
        self.clients[&id].answer.cached_tokens
    }

    fn run_counts(&self) -> Vec<&[u32]> {
        self.sent.iter().map(|step| &step.batches[0].run_counts[..]).collect()
    }
}
