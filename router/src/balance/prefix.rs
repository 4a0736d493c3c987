//! Fingerprints of a prompt's prefixes, and a bounded memory of where they were sent.

use std::{
    collections::HashSet,
    hash::{DefaultHasher, Hash, Hasher},
    mem,
};

/// The least gap between two marks.
const FIRST_STRIDE: usize = 32;
/// Later gaps are this fraction of the position, so that a prompt of a million tokens has under a hundred marks.
const STRIDE_DIVISOR: usize = 8;

/// The same in every router of a build, which is what lets them agree without talking.
pub fn fingerprint(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A prompt's first `tokens` tokens.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    pub tokens: usize,
    pub key: u64,
}

/// A prompt's marks, shortest first. All prompts have them at the same positions.
pub struct Prefixes(pub(super) Vec<Mark>);

impl Prefixes {
    /// `media` has the hash of each picture, after the first position that depends on it.
    pub fn of(prompt: &[u32], cache_salt: &str, media: &[(usize, &[u8])]) -> Self {
        let (mut marks, mut last) = (Vec::new(), Mark { tokens: 0, key: fingerprint(cache_salt) });
        while let Some(stride) = prompt[last.tokens..].get(..FIRST_STRIDE.max(last.tokens / STRIDE_DIVISOR)) {
            let tokens = last.tokens + stride.len();
            let begun = media.iter().filter(|(start, _)| (last.tokens..tokens).contains(start));
            last = Mark {
                tokens,
                key: begun.fold(fingerprint((last.key, stride)), |key, media| fingerprint((key, media))),
            };
            marks.push(last);
        }
        Self(marks)
    }
}

/// Two generations of marks. When the young one is full the old one is forgotten, so what is in use stays.
pub(super) struct Memory {
    young: HashSet<u64>,
    old: HashSet<u64>,
    generation_size: usize,
}

impl Memory {
    pub fn new(marks: usize) -> Self {
        Self { young: HashSet::new(), old: HashSet::new(), generation_size: marks / 2 }
    }

    pub fn record(&mut self, prefixes: &Prefixes, cache: u64) {
        if self.young.len() + prefixes.0.len() > self.generation_size {
            mem::swap(&mut self.young, &mut self.old);
            self.young.clear();
        }
        self.young.extend(prefixes.0.iter().map(|mark| mark.key ^ cache));
    }

    /// How many of the prompt's first tokens have been sent to this cache.
    pub fn matched(&self, prefixes: &Prefixes, cache: u64) -> usize {
        let is_known = |mark: &&Mark| [&self.young, &self.old].iter().any(|keys| keys.contains(&(mark.key ^ cache)));
        prefixes.0.iter().take_while(is_known).last().map_or(0, |mark| mark.tokens)
    }

    #[cfg(test)]
    pub fn marks(&self) -> usize {
        self.young.len() + self.old.len()
    }
}
