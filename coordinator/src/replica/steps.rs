//! The loop that keeps a formed replica busy.

use std::{convert::Infallible, time::Duration};

use flotilla_cluster::FailureKind;
use flotilla_proto::internal::{command, report};

use super::{
    breakdown::Breakdown,
    links::{Heard, Links},
    moves::Moves,
    timeline::Timeline,
};
use crate::{
    metrics::ReplicaMetrics,
    scheduler::Groups,
    service::{Event, Port, Station},
    ticks::TICK,
};

/// Runs until a worker fails, or a step takes longer than `deadline`.
pub async fn run(
    scheduler: &mut Groups,
    links: &mut Links,
    port: &mut Port,
    metrics: &mut ReplicaMetrics,
    mut timeline: Timeline,
    station: &Station,
    deadline: Duration,
) -> Result<Infallible, Breakdown> {
    let mut waited = Duration::ZERO;
    let mut moves = Moves::new(station, deadline);
    loop {
        let mut outputs = Vec::new();
        tokio::select! {
            heard = links.next() => match (moves.follow(heard?, links)?, scheduler.awaited_step()) {
                (Heard::Report(rank, report::Kind::StepDone(done)), _) => {
                    waited = Duration::ZERO;
                    let absorbed = scheduler.absorb(done);
                    outputs = absorbed.map_err(|error| Breakdown::new(FailureKind::Crash, rank, error.to_string()))?;
                }
                (Heard::Report(_, report::Kind::ExpertsPrepared(_)), _) => {}
                (Heard::Report(rank, _), _) => {
                    return Err(Breakdown::new(FailureKind::Crash, rank, "it answered out of turn"));
                }
                (Heard::Tick, Some(step)) if waited >= deadline => {
                    let cause = format!("it did not finish step {step} within {deadline:?}");
                    let others = links.slowest();
                    return Err(Breakdown { kind: FailureKind::Stuck, rank: others[0], others, cause });
                }
                (Heard::Tick, Some(_)) => waited += TICK,
                (Heard::Tick, None) => {}
            },
            Some(event) = port.events.recv() => apply(scheduler, &mut timeline, event),
        }
        while let Ok(event) = port.events.try_recv() {
            apply(scheduler, &mut timeline, event);
        }
        while let Some(step) = scheduler.next_step() {
            links.broadcast(command::Kind::Step(step));
        }
        // Before the outputs, so that a client which has its answer sees metrics that include it.
        metrics.observe(scheduler.stats());
        scheduler.take_moves().for_each(|(id, step)| timeline.follow(id, step, metrics));
        links.take_efforts().for_each(|(rank, effort)| metrics.observe_effort(rank.0, &effort));
        port.deliver(outputs);
    }
}

fn apply(scheduler: &mut Groups, timeline: &mut Timeline, event: Event) {
    match event {
        Event::Submit(id, sequence) => {
            timeline.queued(id, &sequence);
            scheduler.submit(id, *sequence);
        }
        Event::Cancel(id) => scheduler.cancel(id),
    }
}
