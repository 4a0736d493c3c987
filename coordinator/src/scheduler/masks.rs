//! Keeps a sequence whose grammar is slow out of steps until its next mask is ready, so that no other waits for it.

use flotilla_proto::internal::{MaskNews, mask_news::Kind};

use super::{Groups, Running, SequenceId};

impl Running {
    pub(super) fn awaits_mask(&self) -> bool {
        self.slow_mask_after.is_some_and(|step| step < self.last_step)
    }
}

impl Groups {
    /// Returns the sequence and the cause, if its grammar has failed. It has then left.
    pub fn note_mask(&mut self, news: MaskNews) -> Option<(SequenceId, String)> {
        let group = self.groups.get_mut(news.attention_group as usize)?;
        let is_meant = |running: &Running| running.slot.0 == news.slot && running.admitted_in_step <= news.step;
        let (&id, running) = group.running.iter_mut().find(|(_, running)| is_meant(running))?;
        match news.kind? {
            Kind::WasSlow(was_slow) => {
                running.slow_mask_after = was_slow.then_some(news.step);
                None
            }
            Kind::Failure(cause) => {
                group.cancel(id);
                Some((id, cause))
            }
        }
    }
}
