//! Gets the features of waiting sequences' media to the workers. A sequence joins the line for admission once they
//! are there, and holds them until its prompt has been sent.

use std::mem;

use flotilla_proto::internal::{PAGE_TOKENS, Step};

use super::{Groups, Phase, Run, Scheduler, SequenceId, Slot, groups::GROUP_OF_SUSPECTS};
use crate::media::{Attachments, Claim};

/// The numbers and rows of the tower's steps that may still be running. A last stage that reads no features reports
/// such a step at once, so only a later step of the decoder shows that it is over.
#[derive(Default)]
pub struct TowerWork(Vec<(u64, usize)>);

impl TowerWork {
    pub fn note_done(&mut self, step: u64) {
        if self.0.binary_search_by_key(&step, |&(number, _)| number).is_err() {
            self.0.retain(|&(number, _)| number > step);
        }
    }
}

impl Groups {
    /// How many steps' deadlines the next report may take. A picture is not cut into chunks as a prompt is.
    pub fn deadlines_allowed(&self) -> u32 {
        let rows: usize = self.tower_work.0.iter().map(|&(_, rows)| rows).sum();
        1 + (rows / self.groups[GROUP_OF_SUSPECTS].config.max_step_tokens) as u32
    }

    /// Claims go in the order of the queue, and none overtakes one that does not fit.
    pub(super) fn tend_media(&mut self) {
        let mut queue = Vec::new();
        self.with_media.retain(|id| {
            for (index, group) in self.groups.iter_mut().enumerate() {
                if group.waiting.contains_key(id) {
                    queue.push((*id, index));
                    return true;
                }
                let Some(running) = group.running.get_mut(id) else { continue };
                if let Some(media) = running.sequence.media.as_mut().filter(|_| running.phase == Phase::Decode)
                    && mem::take(&mut media.claim) != Claim::None
                {
                    self.library.release(*id);
                }
                return true;
            }
            self.library.release(*id);
            false
        });
        for (place, &(id, group)) in queue.iter().enumerate() {
            let mut later = queue[place + 1..].iter().rev();
            while !self.claim(id, group) {
                // Those behind it may be waiting for it, so they give their room up.
                let holds = |&&(id, group): &&(SequenceId, usize)| {
                    self.groups[group].attachments(id).is_some_and(|media| mem::take(&mut media.claim) != Claim::None)
                };
                let Some(&(loser, _)) = later.find(holds) else { return };
                self.library.release(loser);
            }
        }
    }

    /// False if there is no room for what this waiting sequence needs.
    fn claim(&mut self, id: SequenceId, group: usize) -> bool {
        let group = &mut self.groups[group];
        let cached_tokens = group.cached_pages(&group.waiting[&id]).1 * PAGE_TOKENS;
        let Some(media) = group.attachments(id) else { return true };
        let needed = media.first_needed(cached_tokens);
        // The cache may have lost pages that it had at the last claim.
        if matches!(media.claim, Claim::Coming(first) | Claim::Ready(first) if first > needed) {
            media.claim = Claim::None;
            self.library.release(id);
        }
        if media.claim == Claim::None && !self.library.claim(id, media, needed) {
            return false;
        }
        if let Claim::Coming(first) = media.claim
            && self.library.has_all(id)
        {
            media.claim = Claim::Ready(first);
        }
        true
    }

    /// A step that runs the tower, if pixels wait for one.
    pub(super) fn plan_encodes(&mut self) -> Option<Step> {
        let lead = &self.groups[GROUP_OF_SUSPECTS];
        let (encode, owners) = self.library.take_encodes(lead.config.max_step_tokens, |id| lead.isolation.may_run(id));
        if encode.is_empty() {
            return None;
        }
        let batches = self.groups.iter_mut().map(Scheduler::sit_out).collect();
        let lead = &mut self.groups[GROUP_OF_SUSPECTS];
        // So that a fault in the tower is blamed on them.
        let runs = owners.into_iter().map(|id| Run { id, slot: Slot(0), positions: 0..0, samples: false, drafts: 0 });
        lead.in_flight.back_mut()?.extend(runs);
        self.tower_work.0.push((lead.totals.steps, encode.iter().map(|media| media.rows as usize).sum()));
        Some(Step { number: lead.totals.steps, batches, encode, ..Step::default() })
    }
}

impl Scheduler {
    fn attachments(&mut self, waiting: SequenceId) -> Option<&mut Attachments> {
        self.waiting.get_mut(&waiting)?.media.as_deref_mut()
    }
}
