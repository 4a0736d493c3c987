//! A replica's attention groups. Each has a scheduler of its own, and they take every step together.

use std::collections::BTreeSet;

use flotilla_proto::internal::{PAGE_TOKENS, Step, StepDone};

use super::{
    Blame, Config, Move, Output, Scheduler, Sequence, SequenceId, Stats, isolation, media::TowerWork, results::Mismatch,
};
use crate::media::Library;

/// When a sequence chooses its group, each one that is there already weighs as much as computing this many tokens.
const TOKENS_PER_NEIGHBOUR: usize = 256;
/// Suspects all go to one group, which takes them in turn.
pub(super) const GROUP_OF_SUSPECTS: usize = 0;

pub struct Groups {
    pub(super) groups: Vec<Scheduler>,
    /// Each group's reports of steps that some other group has yet to report.
    reports: Vec<Vec<StepDone>>,
    /// Of groups that are equally good, the next sequence goes to this one or the first after it.
    next_in_turn: usize,
    pub library: Library,
    pub(super) with_media: BTreeSet<SequenceId>,
    /// While both have work, steps of the tower and of the decoder take turns.
    has_just_encoded: bool,
    pub(super) tower_work: TowerWork,
}

impl Groups {
    pub fn new(config: &Config, groups: usize) -> Self {
        let (reports, groups) = (vec![Vec::new(); groups], (0..groups).map(|_| Scheduler::new(config.clone())));
        let (library, with_media) = (Library::new(config.library), BTreeSet::new());
        let (groups, tower_work) = (groups.collect(), TowerWork::default());
        Self { groups, reports, next_in_turn: 0, library, with_media, has_just_encoded: false, tower_work }
    }

    pub fn submit(&mut self, id: SequenceId, sequence: Sequence) {
        let group = if self.groups.len() == 1 || isolation::is_suspect(sequence.strikes) {
            GROUP_OF_SUSPECTS
        } else {
            self.choose(&sequence)
        };
        self.with_media.extend(sequence.media.is_some().then_some(id));
        self.groups[group].submit(id, sequence);
    }

    pub fn cancel(&mut self, id: SequenceId) {
        self.groups.iter_mut().for_each(|group| group.cancel(id));
    }

    pub fn next_step(&mut self) -> Option<Step> {
        self.tend_media();
        let lead = &self.groups[GROUP_OF_SUSPECTS];
        if !lead.isolation.is_active() {
            return (lead.in_flight.len() < lead.config.steps_in_flight()).then(|| self.plan_step())?;
        }
        // With one step in flight, a fault can only be that step's.
        if !lead.in_flight.is_empty() {
            return None;
        }
        (0..2).find_map(|_| {
            self.groups[GROUP_OF_SUSPECTS].isolation.pass_turn();
            self.plan_step()
        })
    }

    /// A step counts once every group has reported it.
    pub fn absorb(&mut self, done: StepDone) -> Result<Vec<Output>, Mismatch> {
        let lead = &self.groups[0];
        let is_next = |reports: &&mut Vec<StepDone>| {
            done.number <= lead.totals.steps && done.number.checked_sub(reports.len() as u64) == lead.awaited_step()
        };
        let reports = self.reports.get_mut(done.attention_group as usize).filter(is_next);
        reports.ok_or(Mismatch::Order(done.number))?.push(done);
        let mut outputs = Vec::new();
        if self.reports.iter().all(|reports| !reports.is_empty()) {
            self.tower_work.note_done(self.reports[0][0].number);
            for (group, reports) in self.groups.iter_mut().zip(&mut self.reports) {
                outputs.append(&mut group.absorb(reports.remove(0))?);
            }
        }
        Ok(outputs)
    }

    pub fn awaited_step(&self) -> Option<u64> {
        self.groups[0].awaited_step()
    }

    pub fn blame(&self) -> Blame {
        let mut shared = Vec::new();
        for group in &self.groups {
            match group.blame() {
                Blame::Shared(ids) => shared.extend(ids),
                alone => return alone,
            }
        }
        Blame::Shared(shared)
    }

    pub fn take_moves(&mut self) -> impl Iterator<Item = (SequenceId, Move)> {
        self.groups.iter_mut().flat_map(Scheduler::take_moves)
    }

    pub fn stats(&self) -> Stats {
        let add = |sum: Stats, more: Stats| Stats {
            running: sum.running + more.running,
            waiting: sum.waiting + more.waiting,
            pages_used: sum.pages_used + more.pages_used,
            steps: sum.steps,
            preemptions: sum.preemptions + more.preemptions,
            computed_tokens: sum.computed_tokens + more.computed_tokens,
            generated_tokens: sum.generated_tokens + more.generated_tokens,
            cached_tokens: sum.cached_tokens + more.cached_tokens,
            saved_states: sum.saved_states + more.saved_states,
            drafts: sum.drafts + more.drafts,
            draft_tokens: sum.draft_tokens + more.draft_tokens,
            accepted_tokens: sum.accepted_tokens + more.accepted_tokens,
            draft_length: sum.draft_length.max(more.draft_length),
            media: sum.media,
        };
        Stats {
            media: self.library.stats(),
            ..self.groups.iter().map(Scheduler::stats).reduce(add).unwrap_or_default()
        }
    }

    fn choose(&mut self, sequence: &Sequence) -> usize {
        let cost = |group: &Scheduler| {
            let neighbours = group.running.len() + group.waiting.len();
            neighbours * TOKENS_PER_NEIGHBOUR + sequence.tokens.len() - group.shared_pages(sequence) * PAGE_TOKENS
        };
        let in_turn = (0..self.groups.len()).map(|offset| (self.next_in_turn + offset) % self.groups.len());
        let chosen = in_turn.min_by_key(|&group| cost(&self.groups[group])).unwrap_or(0);
        self.next_in_turn = chosen + 1;
        chosen
    }

    fn plan_step(&mut self) -> Option<Step> {
        let step = match self.has_just_encoded {
            true => self.plan_runs().or_else(|| self.plan_encodes()),
            false => self.plan_encodes().or_else(|| self.plan_runs()),
        }?;
        self.has_just_encoded = !step.encode.is_empty();
        Some(step)
    }

    fn plan_runs(&mut self) -> Option<Step> {
        self.relieve();
        let runs_alone = self.groups[GROUP_OF_SUSPECTS].isolation.turn().is_some();
        let plan = |(index, group): (usize, &mut Scheduler)| {
            (!runs_alone || index == GROUP_OF_SUSPECTS).then(|| group.plan_step())?
        };
        let parts: Vec<_> = self.groups.iter_mut().enumerate().map(plan).collect();
        let number = parts.iter().flatten().next()?.number;
        let sizes = parts.iter().flatten().map(|part| part.graph_size);
        let graph_size = sizes.clone().max().filter(|_| sizes.clone().all(|size| size > 0)).unwrap_or(0);
        let drafts = parts.iter().flatten().map(|part| part.drafts).max().unwrap_or(0);
        let mut batches = Vec::with_capacity(parts.len());
        for (group, part) in self.groups.iter_mut().zip(parts) {
            match part {
                Some(part) => batches.extend(part.batches),
                None => batches.push(group.sit_out()),
            }
        }
        Some(Step { number, batches, graph_size, drafts, ..Step::default() })
    }

    /// Moves a sequence that waits for room to each group that has room and no queue.
    fn relieve(&mut self) {
        if self.groups.len() == 1 {
            return;
        }
        let blocked = self.groups.iter().enumerate().filter_map(|(index, group)| {
            let (&id, sequence) = group.waiting.first_key_value()?;
            (!isolation::is_suspect(sequence.strikes) && !group.has_room_for(sequence)).then_some((id, index))
        });
        let mut blocked: Vec<_> = blocked.collect();
        blocked.sort_unstable();
        for (id, from) in blocked {
            let sequence = &self.groups[from].waiting[&id];
            let open =
                self.groups.iter().enumerate().filter(|(_, it)| it.waiting.is_empty() && it.has_room_for(sequence));
            if let Some((to, _)) = open.min_by_key(|(_, group)| group.running.len())
                && let Some(sequence) = self.groups[from].waiting.remove(&id)
            {
                self.groups[to].waiting.insert(id, sequence);
            }
        }
    }
}

impl Scheduler {
    /// The leading pages of this sequence that are in the cache, or that the latest arrivals will put there.
    fn shared_pages(&self, sequence: &Sequence) -> usize {
        let keys = sequence.reusable_keys();
        let latest = self.waiting.values().next_back().into_iter();
        let latest = latest.chain(self.running.values().next_back().map(|running| &running.sequence));
        let common = latest.map(|other| keys.iter().zip(other.keys()).take_while(|(one, other)| one == other).count());
        common.fold(keys.partition_point(|key| self.pool.contains(key)), usize::max)
    }

    /// Even with nothing from the cache.
    fn has_room_for(&self, sequence: &Sequence) -> bool {
        let pages = sequence.tokens.len().div_ceil(PAGE_TOKENS) + self.running.len();
        !self.free_slots.is_empty()
            && self.pool.owned() + pages <= self.config.pages as usize
            && sequence.cross_pages() <= self.free_cross_pages.len()
    }
}
