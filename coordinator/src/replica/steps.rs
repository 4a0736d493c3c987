//! The loop that keeps a formed replica busy.

use std::{convert::Infallible, time::Duration};

use flotilla_cluster::FailureKind;
use flotilla_proto::internal::{command, report};
use tonic::Status;

use super::{
    breakdown::Breakdown,
    courier::{self, Courier},
    grammars::{Action, Grammars},
    links::{Heard, Links},
    moves::Moves,
    timeline::Timeline,
};
use crate::{
    metrics::ReplicaMetrics,
    scheduler::{Groups, Move, SequenceId},
    service::{Event, Port, Station},
    ticks::TICK,
};

/// Runs until a worker fails, or a step takes longer than `deadline`.
pub async fn run(
    scheduler: &mut Groups,
    (links, mut courier): (&mut Links, Courier),
    port: &mut Port,
    metrics: &mut ReplicaMetrics,
    mut timeline: Timeline,
    station: &Station,
    deadline: Duration,
) -> Result<Infallible, Breakdown> {
    let mut waited = Duration::ZERO;
    let mut moves = Moves::new(station, deadline);
    let mut grammars = Grammars::new(links.ranks().count());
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
                (Heard::Report(_, report::Kind::GrammarLearned(learned)), _) => grammars.note_learned(learned),
                (Heard::Report(_, report::Kind::MaskNews(news)), _) => {
                    scheduler.note_mask(news).into_iter().for_each(|(id, cause)| refuse_grammar(port, id, &cause));
                }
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
            Some(event) = port.events.recv() => apply(scheduler, &mut timeline, &mut courier, &mut grammars, event),
            Some(delivery) = courier.next() => courier::conclude(delivery, scheduler, port)?,
        }
        while let Ok(event) = port.events.try_recv() {
            apply(scheduler, &mut timeline, &mut courier, &mut grammars, event);
        }
        for action in grammars.actions() {
            match action {
                Action::Broadcast(command) => links.broadcast(command),
                Action::Submit(id, sequence) => scheduler.submit(id, *sequence),
                Action::Fail(id, cause) => {
                    timeline.follow(id, Move::Left, metrics);
                    refuse_grammar(port, id, &cause);
                }
            }
        }
        while let Some(step) = scheduler.next_step() {
            links.broadcast(command::Kind::Step(step));
        }
        courier::run_errands(scheduler, links, port);
        // Before the outputs, so that a client which has its answer sees metrics that include it.
        metrics.observe(scheduler.stats());
        for (id, step) in scheduler.take_moves() {
            timeline.follow(id, step, metrics);
            if matches!(step, Move::Left) {
                grammars.note_left(id);
            }
        }
        links.take_efforts().for_each(|(rank, effort)| metrics.observe_effort(rank.0, &effort));
        port.deliver(outputs);
    }
}

fn refuse_grammar(port: &Port, id: SequenceId, cause: &str) {
    port.refuse(id, Status::invalid_argument(format!("the request's grammar cannot be followed: {cause}")));
}

fn apply(
    scheduler: &mut Groups,
    timeline: &mut Timeline,
    courier: &mut Courier,
    grammars: &mut Grammars,
    event: Event,
) {
    match event {
        Event::Submit(id, sequence) => {
            timeline.queued(id, &sequence);
            if sequence.grammar.is_some() { grammars.hold(id, sequence) } else { scheduler.submit(id, *sequence) }
        }
        Event::Cancel(id) => {
            grammars.note_left(id);
            scheduler.cancel(id);
        }
        Event::Supply(request) => courier.carry(request, scheduler),
    }
}
