//! Moves experts while the replica serves.

use std::time::Duration;

use flotilla_cluster::FailureKind;
use flotilla_proto::internal::report;

use super::{
    breakdown::{Breakdown, Rank},
    links::{Heard, Links},
};
use crate::{experts::Mover, service::Station, ticks::TICK};

/// A rank may have gigabytes to read from a slow disk, and loads them between steps.
const SHORTEST_DEADLINE: Duration = Duration::from_secs(600);
const STEPS_TO_PREPARE: u32 = 10;

pub struct Moves<'a> {
    mover: Option<Mover<'a>>,
    deadline: Duration,
}

impl<'a> Moves<'a> {
    pub fn new(Station { assignment, experts, .. }: &'a Station, step_deadline: Duration) -> Self {
        let mover = experts.as_ref().map(|desk| Mover::new(desk, &assignment.stages, assignment.workers.len()));
        Self { mover, deadline: step_deadline.saturating_mul(STEPS_TO_PREPARE).max(SHORTEST_DEADLINE) }
    }

    /// Acts on what was heard, and hands it on.
    pub fn follow(&mut self, heard: Heard, links: &Links) -> Result<Heard, Breakdown> {
        let Some(mover) = &mut self.mover else { return Ok(heard) };
        let switch = match &heard {
            &Heard::Report(rank, report::Kind::ExpertsPrepared(prepared)) => mover
                .prepared(rank.0, prepared.number)
                .map_err(|_| Breakdown::new(FailureKind::Crash, rank, "it prepared experts out of turn"))?,
            Heard::Report(..) => return Ok(heard),
            Heard::Tick => {
                if let overdue @ &[first, ..] = mover.overdue(TICK, self.deadline) {
                    let cause = format!("it did not load its new experts within {:?}", self.deadline);
                    let others = overdue.iter().copied().map(Rank).collect();
                    return Err(Breakdown { kind: FailureKind::Stuck, rank: Rank(first), others, cause });
                }
                None
            }
        };
        switch.into_iter().chain(mover.begin()).for_each(|command| links.broadcast(command));
        Ok(heard)
    }
}
