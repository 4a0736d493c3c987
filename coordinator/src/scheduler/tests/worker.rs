//! A worker with a toy model, which checks every rule of the step protocol.
//!
//! A token's KV is a hash of all the tokens up to it, so a page that is stale, foreign or overwritten is noticed when
//! it is read. The seed stands in for the cache salt, which a worker is not told.

use std::collections::{BTreeMap, HashMap};

use flotilla_proto::internal::{Admission, Batch, Logprobs, Media, PAGE_TOKENS, SlotLogprobs, Step, StepDone};

use super::super::Config;

pub fn next_state(state: u64, token: u32) -> u64 {
    let mixed = (state ^ u64::from(token)).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    mixed ^ (mixed >> 29)
}

/// The medium that stands at a position, if it is not cross-attended.
fn medium_at(media: &[Media], position: usize) -> Option<&Media> {
    media
        .iter()
        .find(|it| !is_cross_attended(it) && (it.ranges[0].start..it.ranges[0].end).contains(&(position as u32)))
}

fn is_cross_attended(media: &Media) -> bool {
    media.rows != media.ranges[0].end - media.ranges[0].start
}

/// What the model reads for a token.
pub fn meaning(media: &[Media], position: usize, token: u32) -> u32 {
    // Every step reads every token again, and unoptimised iterators are slow even when empty.
    if media.is_empty() {
        return token;
    }
    let seen = media.iter().filter(|it| is_cross_attended(it)).chain(medium_at(media, position));
    seen.fold(token, |token, media| token.wrapping_mul(31) ^ (u32::from(media.hash[0]) + 1) << 10 ^ media.height << 20)
}

pub fn sample(state: u64) -> u32 {
    (state % 50) as u32
}

pub fn logprobs(state: u64) -> Logprobs {
    Logprobs { logprob: -((state % 10_007) as f32), ..Logprobs::default() }
}

struct Resident {
    admission: Admission,
    tokens: Vec<u32>,
    computed: usize,
}

impl Resident {
    fn meaning(&self, position: usize) -> u32 {
        meaning(&self.admission.media, position, self.tokens[position])
    }

    fn cell(&self, position: usize) -> usize {
        self.admission.pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS
    }
}

pub struct ModelWorker {
    config: Config,
    kv: Vec<u64>,
    /// A recurrent state is the same hash.
    states: Vec<u64>,
    /// The slot that last filled each.
    cross_pages: Vec<u32>,
    /// By id: the content, and whether it has been encoded.
    pub stash: HashMap<u64, (u8, bool)>,
    slots: BTreeMap<u32, Resident>,
    steps: u64,
}

impl ModelWorker {
    pub fn new(config: Config) -> Self {
        let states = vec![0; config.saved_states.map_or(0, |saved| config.max_sequences + saved) as usize];
        let (cross_pages, stash) = (vec![0; config.cross_pages as usize], HashMap::new());
        Self {
            kv: vec![0; config.pages as usize * PAGE_TOKENS],
            states,
            cross_pages,
            stash,
            config,
            slots: BTreeMap::new(),
            steps: 0,
        }
    }

    pub fn run(&mut self, step: &Step, group: usize) -> StepDone {
        self.steps += 1;
        assert_eq!(step.number, self.steps);
        let batch = &step.batches[group];
        assert_eq!(step.batches.iter().any(|batch| !batch.run_slots.is_empty()), step.encode.is_empty());
        for media in &step.encode {
            assert_eq!(self.stash.insert(media.id, (media.hash[0], true)), Some((media.hash[0], false)));
        }
        assert!(batch.run_counts.iter().sum::<u32>() as usize <= self.config.max_step_tokens);
        assert!(!batch.run_counts.contains(&0));
        assert!(batch.run_slots.iter().enumerate().all(|(index, slot)| !batch.run_slots[..index].contains(slot)));
        if step.graph_size > 0 {
            assert!(step.graph_size as usize >= batch.run_slots.len() && batch.run_counts.iter().all(|&it| it == 1));
        }
        self.apply(batch);

        // All reads come before any write: a page may be shared only from the step after the one that fills it.
        let states: Vec<_> = batch.run_slots.iter().map(|slot| self.read(*slot)).collect();
        let mut done = StepDone { number: step.number, attention_group: group as u32, ..StepDone::default() };
        for ((&slot, &count), state) in batch.run_slots.iter().zip(&batch.run_counts).zip(states) {
            self.compute(slot, count as usize, state, &mut done);
        }
        done
    }

    fn apply(&mut self, batch: &Batch) {
        for slot in &batch.dropped_slots {
            self.slots.remove(slot).expect("an empty slot was dropped");
        }
        for admission in &batch.admitted {
            let tokens = [&admission.prompt[..], &admission.generated].concat();
            let computed = admission.cached_tokens as usize;
            assert!(admission.slot < self.config.max_sequences && computed < tokens.len());
            for media in admission.media.iter().filter(|media| is_cross_attended(media)) {
                assert_eq!(self.stash[&media.id], (media.hash[0], true));
                assert!(admission.cross_pages.len() * PAGE_TOKENS >= media.rows as usize);
            }
            admission.cross_pages.iter().for_each(|&page| self.cross_pages[page as usize] = admission.slot);
            let resident = Resident { admission: admission.clone(), tokens, computed };
            assert!(self.slots.insert(admission.slot, resident).is_none(), "a slot was admitted twice");
        }
        for (slot, &page) in batch.granted_slots.iter().zip(&batch.granted_pages) {
            self.slots.get_mut(slot).unwrap().admission.pages.push(page);
        }
        batch.state_copies.iter().for_each(|copy| self.states[copy.to as usize] = self.states[copy.from as usize]);
        assert!(self.config.is_pipelined() || batch.accepted_slots.is_empty());
        for (slot, &token) in batch.accepted_slots.iter().zip(&batch.accepted_tokens) {
            self.slots.get_mut(slot).unwrap().tokens.push(token);
        }
    }

    fn read(&self, slot: u32) -> u64 {
        let resident = &self.slots[&slot];
        let mut state = resident.admission.sampling.as_ref().unwrap().seed;
        for position in 0..resident.computed {
            state = next_state(state, resident.meaning(position));
            assert_eq!(self.kv[resident.cell(position)], state, "slot {slot} reads foreign KV at {position}");
        }
        let recurrent = self.states.get(slot as usize).filter(|_| resident.computed > 0);
        assert!(recurrent.is_none_or(|&recurrent| recurrent == state), "slot {slot} reads a foreign state");
        assert!(resident.admission.cross_pages.iter().all(|&page| self.cross_pages[page as usize] == slot));
        state
    }

    fn compute(&mut self, slot: u32, count: usize, mut state: u64, done: &mut StepDone) {
        let resident = self.slots.get_mut(&slot).unwrap();
        let sampling = resident.admission.sampling.as_ref().unwrap();
        let mut reported = SlotLogprobs { slot, ..SlotLogprobs::default() };
        for position in resident.computed..resident.computed + count {
            if let Some(media) = medium_at(&resident.admission.media, position) {
                assert_eq!(self.stash.get(&media.id), Some(&(media.hash[0], true)), "slot {slot} lacks features");
            }
            state = next_state(state, resident.meaning(position));
            self.kv[resident.cell(position)] = state;
            if sampling.prompt_logprobs.is_some() && position + 1 < resident.admission.prompt.len() {
                reported.prompt.push(logprobs(state));
            }
        }
        resident.computed += count;
        self.states.get_mut(slot as usize).into_iter().for_each(|recurrent| *recurrent = state);
        if resident.computed == resident.tokens.len() {
            done.slots.push(slot);
            done.tokens.push(sample(state));
            reported.sampled.extend(sampling.logprobs.map(|_| logprobs(state)));
            if !self.config.is_pipelined() {
                resident.tokens.push(sample(state));
            }
        }
        if !reported.prompt.is_empty() || !reported.sampled.is_empty() {
            done.logprobs.push(reported);
        }
    }
}
