//! The media of one sequence.

use flotilla_proto::internal::{Media, MediaKind, PAGE_TOKENS};
use sha2::{Digest, Sha256};

use crate::cache::Mark;

/// A digest of all that a medium's features depend on, and of the cache salt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MediaKey([u8; 32]);

impl MediaKey {
    fn new(salt: &[u8], media: &Media) -> Self {
        let mut digest = Sha256::new();
        for bytes in [salt, &media.hash] {
            digest.update((bytes.len() as u64).to_le_bytes());
            digest.update(bytes);
        }
        let shape = [media.kind as u32, media.form as u32, media.rows, media.frames, media.height, media.width];
        let scales = [media.seconds_per_frame].into_iter().chain(media.mean.iter().chain(&media.std).copied());
        shape.into_iter().chain(scales.map(f32::to_bits)).for_each(|number| digest.update(number.to_le_bytes()));
        Self(digest.finalize().into())
    }
}

/// How far the library has come with a sequence's media. Each number is that of the first medium that it holds for
/// the sequence; those before lie in the cached prefix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Claim {
    #[default]
    None,
    Coming(usize),
    Ready(usize),
}

#[derive(Debug)]
pub struct Attachments {
    /// In the order of their tokens.
    pub items: Vec<(MediaKey, Media)>,
    pub claim: Claim,
    /// Every token may attend to every picture, so the prefix cache spares none.
    is_cross_attended: bool,
}

impl Attachments {
    /// `None` for a prompt of text alone.
    pub fn new(media: Vec<Media>, salt: &[u8], is_cross_attended: bool) -> Option<Box<Self>> {
        let items: Vec<_> = media.into_iter().map(|media| (MediaKey::new(salt, &media), media)).collect();
        (!items.is_empty()).then(|| Box::new(Self { items, claim: Claim::None, is_cross_attended }))
    }

    /// What the prefix cache's keys must cover beside tokens, each with the first page that depends on it.
    pub fn marks(&self) -> Vec<Mark> {
        let mark = |(key, media): &(MediaKey, Media)| {
            let first = media.ranges.first().filter(|_| !self.is_cross_attended).map_or(0, |range| range.start);
            let ranges = media.ranges.iter().flat_map(|range| [range.start, range.end]);
            let numbers = [media.ranges.len() as u32].into_iter().chain(ranges).flat_map(u32::to_le_bytes);
            (first as usize / PAGE_TOKENS, key.0.into_iter().chain(numbers).collect())
        };
        self.items.iter().map(mark).collect()
    }

    /// The first medium whose features are needed to go on from `cached_tokens`.
    pub fn first_needed(&self, cached_tokens: usize) -> usize {
        let is_cached = |media: &Media| media.ranges.last().is_some_and(|range| range.end as usize <= cached_tokens);
        self.items.partition_point(|(_, media)| !self.is_cross_attended && is_cached(media))
    }

    pub fn is_ready_from(&self, cached_tokens: usize) -> bool {
        matches!(self.claim, Claim::Ready(first) if first <= self.first_needed(cached_tokens))
    }

    pub fn cross_pages(&self) -> usize {
        if self.is_cross_attended { cross_pages(self.items.iter().map(|(_, media)| media)) } else { 0 }
    }

    /// For an admission.
    pub fn described(&self, cached_tokens: usize) -> Vec<Media> {
        let first = self.first_needed(cached_tokens);
        let describe = |(index, (_, media)): (usize, &(_, Media))| Media {
            id: if index < first { 0 } else { media.id },
            ..media.clone()
        };
        self.items.iter().enumerate().map(describe).collect()
    }
}

pub fn cross_pages<'a>(media: impl Iterator<Item = &'a Media>) -> usize {
    let pictures = media.filter(|media| media.kind() != MediaKind::PromptEmbeddings);
    pictures.map(|media| media.rows as usize).sum::<usize>().div_ceil(PAGE_TOKENS)
}
