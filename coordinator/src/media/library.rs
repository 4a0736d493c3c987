//! The content that a replica's workers hold, or that is on its way to them. It is synchronous and does no I/O.
//!
//! Content is asked of a router only once there is room for it, so the bytes are bounded however many requests wait.

use std::collections::{BTreeMap, HashMap, HashSet};

use flotilla_proto::internal::{Form, Media, Want};

use super::{Attachments, Claim, MediaKey};
use crate::scheduler::SequenceId;

/// Counted for each entry beside its content, which bounds the number of tiny ones.
const ENTRY_BYTES: u64 = 1024;

#[derive(Clone, Copy, Debug, Default)]
pub struct LibraryConfig {
    /// One sequence alone may exceed it, so that every request can run.
    pub budget: u64,
    pub feature_row_bytes: u64,
    /// Pixels become features on their way to the replica.
    pub has_encoders: bool,
    /// Ids count up from here. Each epoch draws its own, so that a late answer to another's question matches nothing.
    pub first_id: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LibraryStats {
    pub bytes: u64,
    pub hits: u64,
    pub uploads: u64,
}

#[derive(Debug, PartialEq)]
pub enum Errand {
    Ask(SequenceId, Want),
    Forget(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// Of this sequence's router.
    Asked(SequenceId),
    Travelling,
    /// Its pixels wait for a step that encodes them.
    Stashed,
    Ready,
}

struct Entry {
    key: MediaKey,
    media: Media,
    stage: Stage,
    bytes: u64,
    /// Each with the entry's place among its media.
    holders: BTreeMap<SequenceId, u32>,
    /// Its key in `idle`, while it is there.
    idle_since: u64,
}

#[derive(Default)]
pub struct Library {
    config: LibraryConfig,
    /// By id, which is also the order in which they were first wanted.
    entries: BTreeMap<u64, Entry>,
    ids: HashMap<MediaKey, u64>,
    held: HashMap<SequenceId, Vec<u64>>,
    /// The ready entries that nobody holds, least recently used first.
    idle: BTreeMap<u64, u64>,
    idle_bytes: u64,
    stashed: Vec<u64>,
    /// Gives ids and times.
    clock: u64,
    stats: LibraryStats,
    errands: Vec<Errand>,
}

impl Library {
    pub fn new(config: LibraryConfig) -> Self {
        Self { config, clock: config.first_id, ..Self::default() }
    }

    pub fn stats(&self) -> LibraryStats {
        self.stats
    }

    pub fn take_errands(&mut self) -> Vec<Errand> {
        std::mem::take(&mut self.errands)
    }

    /// Holds a sequence's media from `first` on, and asks for those that are missing. Does nothing if they do not fit.
    pub fn claim(&mut self, sequence: SequenceId, attachments: &mut Attachments, first: usize) -> bool {
        let (mut seen, mut more, mut own) = (HashSet::new(), 0, 0);
        for (key, media) in attachments.items[first..].iter().filter(|(key, _)| seen.insert(*key)) {
            match self.ids.get(key).map(|id| &self.entries[id]) {
                None => more += self.bytes_of(media, Stage::Travelling),
                Some(entry) if entry.holders.is_empty() && entry.stage == Stage::Ready => more += entry.bytes,
                Some(entry) => own += entry.bytes,
            }
        }
        let busy = self.stats.bytes - self.idle_bytes;
        if more > 0 && busy > own && busy + more > self.config.budget {
            return false;
        }
        for (index, (key, media)) in attachments.items.iter_mut().enumerate().skip(first) {
            media.id = self.hold(sequence, index as u32, *key, media);
        }
        attachments.claim = Claim::Coming(first);
        self.trim();
        true
    }

    pub fn has_all(&self, sequence: SequenceId) -> bool {
        self.held.get(&sequence).into_iter().flatten().all(|id| self.entries[id].stage == Stage::Ready)
    }

    pub fn release(&mut self, sequence: SequenceId) {
        for id in self.held.remove(&sequence).unwrap_or_default() {
            let Some(entry) = self.entries.get_mut(&id) else { continue };
            entry.holders.remove(&sequence);
            if let Some((&next, &media)) = entry.holders.first_key_value()
                && entry.stage == Stage::Asked(sequence)
            {
                entry.stage = Stage::Asked(next);
                self.errands.push(Errand::Ask(next, Want { media, ticket: id }));
            }
            self.settle(id);
        }
        self.trim();
    }

    /// A router has answered. The description, if the content is still to be taken to the workers.
    pub fn supplied(&mut self, id: u64) -> Option<Media> {
        let entry = self.entries.get_mut(&id).filter(|entry| matches!(entry.stage, Stage::Asked(_)))?;
        entry.stage = Stage::Travelling;
        self.stats.uploads += 1;
        Some(entry.media.clone())
    }

    /// Every rank that needs it has it.
    pub fn delivered(&mut self, id: u64) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        if entry.media.form() == Form::Pixels && !self.config.has_encoders {
            entry.stage = Stage::Stashed;
            self.stashed.push(id);
            self.settle(id);
        } else {
            self.make_ready(id);
        }
    }

    /// It will never be delivered. The sequences that wait for it, which must be cancelled.
    pub fn lost(&mut self, id: u64) -> Vec<SequenceId> {
        let holders: Vec<_> = self.remove(id).into_iter().flat_map(|entry| entry.holders.into_keys()).collect();
        holders.iter().for_each(|&holder| self.release(holder));
        holders
    }

    /// For a step to encode: at least one medium, and no more than fit `most_rows`, with whom they are for. Steps run
    /// in order, so they count as ready from here on.
    pub fn take_encodes(
        &mut self,
        most_rows: usize,
        may_run: impl Fn(SequenceId) -> bool,
    ) -> (Vec<Media>, Vec<SequenceId>) {
        let (mut encodes, mut owners, mut rows) = (Vec::new(), Vec::new(), 0);
        self.stashed.sort_unstable();
        self.stashed.retain(|id| {
            let Entry { media, holders, .. } = &self.entries[id];
            let mut holders = holders.keys().copied().filter(|&holder| may_run(holder)).peekable();
            let is_taken = holders.peek().is_some() && (rows == 0 || rows + media.rows as usize <= most_rows);
            if is_taken {
                rows += media.rows as usize;
                encodes.push(media.clone());
                owners.extend(holders);
            }
            !is_taken
        });
        encodes.iter().for_each(|media| self.make_ready(media.id));
        (encodes, owners)
    }

    fn bytes_of(&self, media: &Media, stage: Stage) -> u64 {
        let features = u64::from(media.rows) * self.config.feature_row_bytes;
        ENTRY_BYTES
            + match media.form() {
                Form::Pixels if stage == Stage::Ready => features,
                Form::Pixels => features + media.content_bytes,
                _ => media.content_bytes,
            }
    }

    fn hold(&mut self, sequence: SequenceId, index: u32, key: MediaKey, media: &Media) -> u64 {
        let known = self.ids.get(&key).copied();
        let id = known.unwrap_or_else(|| self.ask(sequence, index, key, media));
        let entry = self.entries.get_mut(&id).expect("every id has its entry");
        if entry.holders.insert(sequence, index).is_none() {
            self.held.entry(sequence).or_default().push(id);
            self.stats.hits += u64::from(known.is_some());
        }
        if self.idle.remove(&entry.idle_since).is_some() {
            self.idle_bytes -= entry.bytes;
        }
        id
    }

    fn ask(&mut self, sequence: SequenceId, index: u32, key: MediaKey, media: &Media) -> u64 {
        self.clock += 1;
        let (id, stage) = (self.clock, Stage::Asked(sequence));
        let (bytes, media) = (self.bytes_of(media, stage), Media { id, ranges: Vec::new(), ..media.clone() });
        self.entries.insert(id, Entry { key, media, stage, bytes, holders: BTreeMap::new(), idle_since: 0 });
        self.ids.insert(key, id);
        self.stats.bytes += bytes;
        self.errands.push(Errand::Ask(sequence, Want { media: index, ticket: id }));
        id
    }

    fn make_ready(&mut self, id: u64) {
        let bytes = self.bytes_of(&self.entries[&id].media, Stage::Ready);
        if let Some(entry) = self.entries.get_mut(&id) {
            self.stats.bytes -= entry.bytes - bytes;
            (entry.stage, entry.bytes) = (Stage::Ready, bytes);
        }
        self.settle(id);
        self.trim();
    }

    /// Decides what becomes of an entry if nobody holds it.
    fn settle(&mut self, id: u64) {
        let Some(entry) = self.entries.get_mut(&id).filter(|entry| entry.holders.is_empty()) else { return };
        match entry.stage {
            Stage::Asked(_) | Stage::Stashed => drop(self.remove(id)),
            // Forgetting it now might overtake it.
            Stage::Travelling => {}
            Stage::Ready => {
                self.clock += 1;
                entry.idle_since = self.clock;
                self.idle.insert(self.clock, id);
                self.idle_bytes += entry.bytes;
            }
        }
    }

    fn trim(&mut self) {
        while self.stats.bytes > self.config.budget
            && let Some((_, id)) = self.idle.pop_first()
        {
            self.idle_bytes -= self.remove(id).map_or(0, |entry| entry.bytes);
        }
    }

    fn remove(&mut self, id: u64) -> Option<Entry> {
        let entry = self.entries.remove(&id)?;
        self.ids.remove(&entry.key);
        self.stashed.retain(|&stashed| stashed != id);
        self.stats.bytes -= entry.bytes;
        if !matches!(entry.stage, Stage::Asked(_)) {
            self.errands.push(Errand::Forget(id));
        }
        Some(entry)
    }
}
