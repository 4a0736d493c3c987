//! Holds a sequence back until its adapter is in a slot on every rank. More adapters than slots take turns.

use std::collections::{BTreeMap, HashMap, HashSet};

use flotilla_proto::internal::{Adapter, AdapterLoaded, LoadAdapter, command};

use super::grammars::Action;
use crate::scheduler::{Sequence, SequenceId};

pub struct Adapters {
    ranks: usize,
    slots: Vec<Slot>,
    held: BTreeMap<SequenceId, Box<Sequence>>,
    /// The sequences that have been let through and have not left.
    users: HashMap<SequenceId, usize>,
    /// Dates what happens to slots.
    clock: u64,
    has_changed: bool,
}

#[derive(Clone, Default)]
struct Slot {
    /// Of its adapter; empty if it has none.
    digest: String,
    /// Ranks that have yet to answer.
    awaited: usize,
    failure: Option<String>,
    /// It has just been filled, and those that waited for it have not gone yet.
    is_fresh: bool,
    users: usize,
    filled_at: u64,
    last_used: u64,
}

impl Adapters {
    pub fn new(ranks: usize, slots: usize) -> Self {
        let (held, users) = Default::default();
        Self { ranks, slots: vec![Slot::default(); slots], held, users, clock: 0, has_changed: false }
    }

    pub fn hold(&mut self, id: SequenceId, sequence: Box<Sequence>) {
        self.held.insert(id, sequence);
        self.has_changed = true;
    }

    pub fn note_loaded(&mut self, AdapterLoaded { slot, failure }: AdapterLoaded) {
        if let Some(slot) = self.slots.get_mut(slot as usize).filter(|slot| slot.awaited > 0) {
            slot.awaited -= 1;
            slot.failure = slot.failure.take().or((!failure.is_empty()).then_some(failure));
            slot.is_fresh = slot.awaited == 0;
            self.has_changed |= slot.is_fresh;
        }
    }

    /// Any sequence that has ended or been cancelled, held or not.
    pub fn note_left(&mut self, id: SequenceId) {
        // One that was held may have kept a slot closed.
        self.has_changed |= self.held.remove(&id).is_some();
        if !self.users.is_empty()
            && let Some(slot) = self.users.remove(&id).map(|slot| &mut self.slots[slot])
        {
            self.clock += 1;
            (slot.users, slot.last_used) = (slot.users - 1, self.clock);
            self.has_changed |= slot.users == 0;
        }
    }

    pub fn has_changed(&self) -> bool {
        self.has_changed
    }

    /// What is due since the last call.
    pub fn actions(&mut self) -> Vec<Action> {
        let mut actions = Vec::new();
        if std::mem::take(&mut self.has_changed) {
            self.begin_turns(&mut actions);
            self.follow_queue(&mut actions);
        }
        actions
    }

    /// All that waited for an adapter go together, or a mixed queue would load one for every sequence.
    fn begin_turns(&mut self, actions: &mut Vec<Action>) {
        for index in 0..self.slots.len() {
            if !std::mem::take(&mut self.slots[index].is_fresh) {
                continue;
            }
            let (digest, failure) = (&self.slots[index].digest, self.slots[index].failure.clone());
            let waited: Vec<_> = self.held.extract_if(.., |_, sequence| adapter(sequence).digest == *digest).collect();
            for (id, sequence) in waited {
                actions.push(match &failure {
                    Some(cause) => Action::Fail(id, format!("`{}` cannot be loaded: {cause}", adapter(&sequence).name)),
                    None => self.let_through(id, sequence, index),
                });
            }
            // So that the next request tries again.
            if failure.is_some() {
                self.slots[index] = Slot::default();
            }
        }
    }

    /// An adapter without a slot takes an idle one, or closes a busy one to the sequences behind it in the queue.
    fn follow_queue(&mut self, actions: &mut Vec<Action>) {
        let (mut is_closed, mut next_in_line) = (vec![false; self.slots.len()], HashSet::new());
        for (id, sequence) in std::mem::take(&mut self.held) {
            let adapter = adapter(&sequence);
            match self.slots.iter().position(|slot| slot.digest == adapter.digest) {
                Some(index) if self.slots[index].awaited == 0 && !is_closed[index] => {
                    actions.push(self.let_through(id, sequence, index));
                    continue;
                }
                None if !next_in_line.contains(&adapter.digest) => match self.next_to_go(&is_closed) {
                    Some(index) if self.slots[index].users == 0 => actions.push(self.fill(index, adapter)),
                    Some(index) => is_closed[index] = next_in_line.insert(adapter.digest.clone()),
                    None => {}
                },
                _ => {}
            }
            self.held.insert(id, sequence);
        }
    }

    /// Of busy slots it is always the same one, whose turn began first, so that it empties in the end.
    fn next_to_go(&self, is_closed: &[bool]) -> Option<usize> {
        let open = self.slots.iter().enumerate().filter(|&(index, slot)| slot.awaited == 0 && !is_closed[index]);
        let order = |slot: &Slot| if slot.users == 0 { (false, slot.last_used) } else { (true, slot.filled_at) };
        open.min_by_key(|(_, slot)| order(slot)).map(|(index, _)| index)
    }

    fn fill(&mut self, index: usize, adapter: &Adapter) -> Action {
        self.clock += 1;
        let (digest, now) = (adapter.digest.clone(), self.clock);
        self.slots[index] = Slot { digest, awaited: self.ranks, filled_at: now, last_used: now, ..Slot::default() };
        let order = LoadAdapter { slot: index as u32, adapter: Some(adapter.clone()) };
        Action::Broadcast(command::Kind::LoadAdapter(order))
    }

    fn let_through(&mut self, id: SequenceId, mut sequence: Box<Sequence>, index: usize) -> Action {
        self.slots[index].users += 1;
        self.users.insert(id, index);
        sequence.adapter_slot = Some(index as u32);
        Action::Submit(id, sequence)
    }
}

fn adapter(sequence: &Sequence) -> &Adapter {
    sequence.adapter.as_deref().expect("only sequences with adapters are held")
}

#[cfg(test)]
mod tests {
    use flotilla_proto::internal::GenerateRequest;

    use super::*;
    use crate::{media::MediaRules, scheduler::tests::request};

    fn id(arrival: u64) -> SequenceId {
        SequenceId::new(arrival, false)
    }

    /// Each letter is a sequence with the adapter of that name.
    fn hold(adapters: &mut Adapters, first: u64, names: &str) {
        for (arrival, name) in (first..).zip(names.chars()) {
            let adapter = Some(Adapter { name: name.into(), digest: name.into(), ..Adapter::default() });
            let request = GenerateRequest { adapter, ..request(vec![1], 1) };
            adapters.hold(id(arrival), Box::new(Sequence::new(request, false, MediaRules::default())));
        }
    }

    fn act(adapters: &mut Adapters) -> String {
        let describe = |action| match action {
            Action::Broadcast(command::Kind::LoadAdapter(it)) => {
                format!("load {}{}", it.adapter.unwrap().name, it.slot)
            }
            Action::Broadcast(_) => unreachable!(),
            Action::Submit(_, it) => format!("run {}{}", adapter(&it).name, it.adapter_slot.unwrap()),
            Action::Fail(_, cause) => cause,
        };
        adapters.actions().into_iter().map(describe).collect::<Vec<_>>().join(", ")
    }

    fn answer(adapters: &mut Adapters, slot: u32, failure: &str) -> String {
        adapters.note_loaded(AdapterLoaded { slot, failure: failure.into() });
        act(adapters)
    }

    #[test]
    fn a_sequence_waits_for_every_rank_and_a_failure_is_not_remembered() {
        let mut adapters = Adapters::new(2, 2);
        hold(&mut adapters, 0, "aaba");
        assert_eq!(act(&mut adapters), "load a0, load b1");
        adapters.note_left(id(1));
        assert_eq!([answer(&mut adapters, 0, ""), answer(&mut adapters, 1, "gone")], ["", ""]);
        assert_eq!(answer(&mut adapters, 0, ""), "run a0, run a0");
        assert_eq!(answer(&mut adapters, 1, ""), "`b` cannot be loaded: gone");
        hold(&mut adapters, 4, "ab");
        assert_eq!(act(&mut adapters), "run a0, load b1");
    }

    #[test]
    fn a_busy_adapter_cannot_keep_its_slot_from_one_that_waits() {
        let mut adapters = Adapters::new(1, 2);
        hold(&mut adapters, 0, "ab");
        act(&mut adapters);
        assert_eq!([answer(&mut adapters, 0, ""), answer(&mut adapters, 1, "")], ["run a0", "run b1"]);
        hold(&mut adapters, 2, "cabc");
        assert_eq!(act(&mut adapters), "run b1");
        adapters.note_left(id(0));
        assert_eq!(act(&mut adapters), "load c0");
        assert_eq!(answer(&mut adapters, 0, ""), "run c0, run c0");
        // Now `a` waits, and closes the slot of `b` until its client gives up.
        hold(&mut adapters, 6, "b");
        assert_eq!(act(&mut adapters), "");
        adapters.note_left(id(3));
        assert_eq!(act(&mut adapters), "run b1");
    }
}
