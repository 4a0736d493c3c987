//! The loop that keeps a formed replica busy.

use std::{convert::Infallible, future, time::Duration};

use flotilla_cluster::FailureKind;
use flotilla_proto::internal::{command, report};
use tonic::Status;

use super::{
    adapters::Adapters,
    breakdown::Breakdown,
    courier::{self, Courier},
    grammars::{Action, Grammars},
    links::{Heard, Links},
    moves::Moves,
    timeline::Timeline,
};
use crate::{
    metrics::ReplicaMetrics,
    scheduler::{Groups, Move, Sequence, SequenceId},
    service::{Event, Port, Station},
    ticks::TICK,
};

/// What a sequence may wait for before the scheduler gets it, in this order.
struct Gates {
    adapters: Adapters,
    grammars: Grammars,
}

impl Gates {
    /// The sequence has its adapter, or needs none.
    fn pass_on(&mut self, id: SequenceId, sequence: Box<Sequence>, scheduler: &mut Groups) {
        if sequence.grammar.is_some() { self.grammars.hold(id, sequence) } else { scheduler.submit(id, *sequence) }
    }

    fn note_left(&mut self, id: SequenceId) {
        self.adapters.note_left(id);
        self.grammars.note_left(id);
    }
}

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
    let (ranks, adapter_slots) = (links.ranks().count(), station.assignment.model.options.max_loras as usize);
    let mut gates = Gates { adapters: Adapters::new(ranks, adapter_slots), grammars: Grammars::new(ranks) };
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
                (Heard::Report(_, report::Kind::GrammarLearned(learned)), _) => gates.grammars.note_learned(learned),
                (Heard::Report(_, report::Kind::AdapterLoaded(loaded)), _) => gates.adapters.note_loaded(loaded),
                (Heard::Report(_, report::Kind::MaskNews(news)), _) => {
                    scheduler.note_mask(news).into_iter().for_each(|(id, cause)| refuse_grammar(port, id, &cause));
                }
                (Heard::Report(rank, _), _) => {
                    return Err(Breakdown::new(FailureKind::Crash, rank, "it answered out of turn"));
                }
                (Heard::Tick, Some(step)) if waited >= deadline * scheduler.deadlines_allowed() => {
                    let deadline = deadline * scheduler.deadlines_allowed();
                    let cause = format!("it did not finish step {step} within {deadline:?}");
                    let others = links.slowest();
                    return Err(Breakdown { kind: FailureKind::Stuck, rank: others[0], others, cause });
                }
                (Heard::Tick, Some(_)) => waited += TICK,
                (Heard::Tick, None) => {}
            },
            Some(event) = port.events.recv() => apply(scheduler, &mut timeline, &mut courier, &mut gates, event),
            () = future::ready(()), if gates.adapters.has_changed() => {}
            Some(delivery) = courier.next() => courier::conclude(delivery, scheduler, port)?,
        }
        while let Ok(event) = port.events.try_recv() {
            apply(scheduler, &mut timeline, &mut courier, &mut gates, event);
        }
        for action in gates.adapters.actions() {
            match action {
                Action::Broadcast(command) => links.broadcast(command),
                Action::Submit(id, sequence) => gates.pass_on(id, sequence, scheduler),
                Action::Fail(id, cause) => {
                    timeline.follow(id, Move::Left, metrics);
                    port.refuse(id, Status::not_found(format!("the adapter {cause}")));
                }
            }
        }
        for action in gates.grammars.actions() {
            match action {
                Action::Broadcast(command) => links.broadcast(command),
                Action::Submit(id, sequence) => scheduler.submit(id, *sequence),
                Action::Fail(id, cause) => {
                    timeline.follow(id, Move::Left, metrics);
                    gates.note_left(id);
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
                gates.note_left(id);
            }
        }
        links.take_efforts().for_each(|(rank, effort)| metrics.observe_effort(rank.0, &effort));
        port.deliver(outputs);
    }
}

fn refuse_grammar(port: &Port, id: SequenceId, cause: &str) {
    port.refuse(id, Status::invalid_argument(format!("the request's grammar cannot be followed: {cause}")));
}

fn apply(scheduler: &mut Groups, timeline: &mut Timeline, courier: &mut Courier, gates: &mut Gates, event: Event) {
    match event {
        Event::Submit(id, sequence) => {
            timeline.queued(id, &sequence);
            if sequence.adapter.is_some() {
                gates.adapters.hold(id, sequence)
            } else {
                gates.pass_on(id, sequence, scheduler)
            }
        }
        Event::Cancel(id) => {
            gates.note_left(id);
            scheduler.cancel(id);
        }
        Event::Supply(request) => courier.carry(request, scheduler),
    }
}
