//! Holds a sequence back until every rank has compiled its grammar, so that no step waits for a compiler.

use std::collections::{BTreeMap, HashMap};

use flotilla_proto::internal::{ForgetGrammar, GrammarLearned, LearnGrammar, command};

use crate::scheduler::{GrammarKey, Sequence, SequenceId};

/// Bounds the workers' memory. A sequence with yet another grammar waits until one of these has no user.
const MAX_GRAMMARS: usize = 512;
/// Clients tend to use a few schemas over and over.
const IDLE_GRAMMARS: usize = 32;

pub struct Grammars {
    ranks: usize,
    known: HashMap<GrammarKey, Known>,
    held: BTreeMap<SequenceId, Box<Sequence>>,
    /// The sequences that have been let through and have not left.
    users: HashMap<SequenceId, GrammarKey>,
    /// Numbers grammars, and dates their uses.
    clock: u64,
    has_changed: bool,
}

struct Known {
    number: u64,
    /// Ranks that have yet to answer.
    awaited: usize,
    failure: Option<String>,
    users: usize,
    last_used: u64,
}

pub enum Action {
    Broadcast(command::Kind),
    Submit(SequenceId, Box<Sequence>),
    Fail(SequenceId, String),
}

impl Grammars {
    pub fn new(ranks: usize) -> Self {
        let (known, held, users) = Default::default();
        Self { ranks, known, held, users, clock: 0, has_changed: false }
    }

    pub fn hold(&mut self, id: SequenceId, sequence: Box<Sequence>) {
        self.held.insert(id, sequence);
        self.has_changed = true;
    }

    pub fn note_learned(&mut self, GrammarLearned { number, failure }: GrammarLearned) {
        if let Some(known) = self.known.values_mut().find(|known| known.number == number) {
            known.awaited = known.awaited.saturating_sub(1);
            known.failure = known.failure.take().or((!failure.is_empty()).then_some(failure));
            self.has_changed |= known.awaited == 0;
        }
    }

    /// Any sequence that has ended or been cancelled, held or not.
    pub fn note_left(&mut self, id: SequenceId) {
        self.held.remove(&id);
        if !self.users.is_empty()
            && let Some(known) = self.users.remove(&id).and_then(|key| self.known.get_mut(&key))
        {
            self.clock += 1;
            (known.users, known.last_used) = (known.users - 1, self.clock);
            self.has_changed |= known.users == 0;
        }
    }

    /// What is due since the last call.
    pub fn actions(&mut self) -> Vec<Action> {
        let mut actions = Vec::new();
        if std::mem::take(&mut self.has_changed) {
            self.release(&mut actions);
            self.forget(&mut actions);
            self.teach(&mut actions);
        }
        actions
    }

    fn release(&mut self, actions: &mut Vec<Action>) {
        for (id, mut sequence) in std::mem::take(&mut self.held) {
            let key = sequence.grammar.as_ref().map(|grammar| grammar.key).unwrap_or_default();
            match self.known.get_mut(&key).filter(|known| known.awaited == 0) {
                None => drop(self.held.insert(id, sequence)),
                Some(Known { failure: Some(cause), .. }) => actions.push(Action::Fail(id, cause.clone())),
                Some(known) => {
                    known.users += 1;
                    self.users.insert(id, key);
                    sequence.follow_grammar(known.number);
                    actions.push(Action::Submit(id, sequence));
                }
            }
        }
    }

    /// One that failed goes at once, so that the next request tries again.
    fn forget(&mut self, actions: &mut Vec<Action>) {
        let idle = self.known.iter().filter(|(_, known)| known.users == 0 && known.awaited == 0);
        let mut idle: Vec<_> = idle.map(|(key, known)| (known.failure.is_none(), known.last_used, *key)).collect();
        idle.sort_unstable();
        let kept = if self.known.len() < MAX_GRAMMARS { IDLE_GRAMMARS } else { 0 };
        for (place, (has_compiled, _, key)) in idle.iter().enumerate() {
            if (!has_compiled || place + kept < idle.len())
                && let Some(Known { number, .. }) = self.known.remove(key)
            {
                actions.push(Action::Broadcast(command::Kind::ForgetGrammar(ForgetGrammar { number })));
            }
        }
    }

    fn teach(&mut self, actions: &mut Vec<Action>) {
        for grammar in self.held.values().filter_map(|sequence| sequence.grammar.as_ref()) {
            if self.known.len() < MAX_GRAMMARS && !self.known.contains_key(&grammar.key) {
                self.clock += 1;
                let number = self.clock;
                let known = Known { number, awaited: self.ranks, failure: None, users: 0, last_used: number };
                self.known.insert(grammar.key, known);
                let order = LearnGrammar { number, lark: grammar.lark.clone() };
                actions.push(Action::Broadcast(command::Kind::LearnGrammar(order)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use flotilla_proto::internal::GenerateRequest;

    use super::*;
    use crate::{media::MediaRules, scheduler::tests::request};

    fn hold(grammars: &mut Grammars, arrival: usize, grammar: usize) -> SequenceId {
        let request = GenerateRequest { grammar: grammar.to_string(), ..request(vec![1], 1) };
        let (id, rules) = (SequenceId::new(arrival as u64, false), MediaRules::default());
        grammars.hold(id, Box::new(Sequence::new(request, false, rules)));
        id
    }

    /// One letter for each action. The numbers of the grammars to learn are added to `taught`.
    fn act(grammars: &mut Grammars, taught: &mut Vec<u64>) -> String {
        let letter = |action| match action {
            Action::Broadcast(command::Kind::LearnGrammar(order)) => {
                taught.push(order.number);
                'L'
            }
            Action::Broadcast(_) => 'F',
            Action::Submit(..) => 'S',
            Action::Fail(..) => 'X',
        };
        grammars.actions().into_iter().map(letter).collect()
    }

    #[test]
    fn a_grammar_is_learned_once_by_every_rank_and_tried_again_after_a_failure() {
        let (mut grammars, mut taught) = (Grammars::new(2), Vec::new());
        let ids = [7, 7, 7, 8].into_iter().enumerate().map(|(arrival, grammar)| hold(&mut grammars, arrival, grammar));
        let cancelled = ids.collect::<Vec<_>>()[1];
        assert_eq!(act(&mut grammars, &mut taught), "LL");
        grammars.note_left(cancelled);
        for (grammar, failure, expected) in [(0, "", ""), (1, "no", ""), (0, "", "SS"), (1, "", "XF")] {
            grammars.note_learned(GrammarLearned { number: taught[grammar], failure: failure.into() });
            assert_eq!(act(&mut grammars, &mut taught), expected);
        }
        hold(&mut grammars, 4, 7);
        hold(&mut grammars, 5, 8);
        assert_eq!(act(&mut grammars, &mut taught), "SL");
    }

    #[test]
    fn workers_hold_a_bounded_number_of_grammars() {
        let (mut grammars, mut taught) = (Grammars::new(1), Vec::new());
        let ids: Vec<_> = (0..=MAX_GRAMMARS).map(|number| hold(&mut grammars, number, number)).collect();
        assert_eq!(act(&mut grammars, &mut taught), "L".repeat(MAX_GRAMMARS));
        taught.iter().for_each(|&number| grammars.note_learned(GrammarLearned { number, failure: String::new() }));
        assert_eq!(act(&mut grammars, &mut taught), "S".repeat(MAX_GRAMMARS));
        grammars.note_left(ids[0]);
        assert_eq!(act(&mut grammars, &mut taught), "FL");
        grammars.note_learned(GrammarLearned { number: taught[MAX_GRAMMARS], failure: String::new() });
        assert_eq!(act(&mut grammars, &mut taught), "S");
        for id in ids {
            grammars.note_left(id);
            grammars.actions();
        }
        assert_eq!(grammars.known.len(), IDLE_GRAMMARS);
    }
}
