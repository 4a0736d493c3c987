//! The loop that keeps a formed replica busy.

use std::{convert::Infallible, time::Duration};

use flotilla_proto::internal::{command, report};

use super::links::{Failure, Heard, Links, TICK};
use crate::{
    metrics::ReplicaMetrics,
    scheduler::Scheduler,
    service::{Event, Port},
};

/// Runs until a worker fails, or a step takes longer than `deadline`.
pub async fn run(
    mut scheduler: Scheduler,
    links: &mut Links,
    port: &mut Port,
    metrics: &mut ReplicaMetrics,
    deadline: Duration,
) -> Result<Infallible, Failure> {
    let mut waited = Duration::ZERO;
    loop {
        let mut outputs = Vec::new();
        tokio::select! {
            heard = links.next() => match (heard?, scheduler.awaited_step()) {
                (Heard::Report(rank, report::Kind::StepDone(done)), _) => {
                    waited = Duration::ZERO;
                    outputs = scheduler.absorb(done).map_err(|error| Failure { rank, cause: error.to_string() })?;
                }
                (Heard::Report(rank, _), _) => return Err(Failure { rank, cause: "it answered out of turn".into() }),
                (Heard::Tick, Some(step)) if waited >= deadline => {
                    let cause = format!("it did not finish step {step} within {deadline:?}");
                    return Err(Failure { rank: links.slowest(), cause });
                }
                (Heard::Tick, Some(_)) => waited += TICK,
                (Heard::Tick, None) => {}
            },
            Some(event) = port.events.recv() => apply(&mut scheduler, event),
        }
        while let Ok(event) = port.events.try_recv() {
            apply(&mut scheduler, event);
        }
        while let Some(step) = scheduler.next_step() {
            links.broadcast(command::Kind::Step(step));
        }
        // Before the outputs, so that a client which has its answer sees metrics that include it.
        metrics.observe(scheduler.stats());
        port.deliver(outputs);
    }
}

fn apply(scheduler: &mut Scheduler, event: Event) {
    match event {
        Event::Submit(id, sequence) => scheduler.submit(id, *sequence),
        Event::Cancel(id) => scheduler.cancel(id),
    }
}
