//! Keeps each encoder loaded: an epoch, its failure, and the next.

use std::{convert::Infallible, time::Duration};

use flotilla_cluster::{Assignment, Encoder, EncoderRecord, Epoch, Failure, FailureKind, ReplicaState, rpc};
use flotilla_proto::internal::{Command, FaultKind, Heartbeat, Phase, command, report};
use futures::{StreamExt, TryStreamExt, stream, stream::FuturesUnordered};
use tokio::{
    runtime::Handle,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use super::{Encoders, Post, calls::Line};
use crate::{
    metrics::EncoderMetrics,
    replica::{LOAD_DEADLINE, STABLE_AFTER, describe, encoder_load, retry_delay},
    ticks::{self, SILENCE_LIMIT, TICK},
};

type Ending = (FailureKind, String);

/// Follows the assignment's encoders. Their pictures travel on `runtime`.
pub async fn supervise(
    encoders: &Encoders,
    assignment: &Assignment,
    runtime: &Handle,
    metrics: &EncoderMetrics,
) -> Infallible {
    let (mut wanted, mut tenures) = (encoders.wanted.subscribe(), FuturesUnordered::new());
    encoders.posts.send_replace(Vec::new());
    loop {
        let current = wanted.borrow_and_update().clone();
        encoders.posts.send_modify(|posts| {
            let mut old = std::mem::take(posts);
            for encoder in current {
                let kept = old.iter().position(|post| post.encoder == encoder).map(|place| old.swap_remove(place));
                posts.push(kept.unwrap_or_else(|| {
                    tenures.push(Tenure { encoders, assignment, runtime, metrics, encoder: encoder.clone() }.last());
                    let record = EncoderRecord { worker: encoder.worker.id.clone(), ..EncoderRecord::default() };
                    Post { encoder, record, heartbeat: Heartbeat::default(), line: None }
                }));
            }
        });
        encoders.changes.send_replace(());
        encoders.count(metrics);
        tokio::select! {
            _ = wanted.changed() => {}
            Some(()) = tenures.next() => {}
        }
    }
}

struct Tenure<'a> {
    encoders: &'a Encoders,
    assignment: &'a Assignment,
    runtime: &'a Handle,
    metrics: &'a EncoderMetrics,
    encoder: Encoder,
}

impl Tenure<'_> {
    /// Until the encoder has lost its post.
    async fn last(self) {
        let mut posts = self.encoders.posts.subscribe();
        let dismissal = async { posts.wait_for(|all| all.iter().all(|it| it.encoder != self.encoder)).await.is_ok() };
        tokio::select! {
            _ = dismissal => {}
            _ = self.run_epochs() => {}
        }
    }

    async fn run_epochs(&self) -> Infallible {
        let (worker, mut streak) = (&self.encoder.worker, 0_u32);
        let mut epoch = Epoch { revision: self.assignment.encoder_revision(&self.encoder), attempt: 0 };
        loop {
            epoch.attempt += 1;
            self.encoders.change(&self.encoder, |post| post.record.epoch = epoch);
            let mut served_since = None;
            let Err((kind, cause)) = self.serve(epoch, &mut served_since).await;
            let was_stable = served_since.is_some_and(|since: Instant| since.elapsed() >= STABLE_AFTER);
            streak = if was_stable { 1 } else { streak.saturating_add(1) };
            let cause = format!("encoder {} on {} failed: {cause}", worker.id, worker.device);
            tracing::error!(replica = %self.assignment.id, %epoch, "{cause}");
            let failure = Some(Failure { epoch, kind, suspects: vec![worker.id.clone()], cause, streak });
            self.encoders.change(&self.encoder, |post| {
                (post.record.state, post.record.failure) = (ReplicaState::Failed, failure);
                (post.heartbeat, post.line) = Default::default();
            });
            self.encoders.count(self.metrics);
            sleep(retry_delay(kind, streak)).await;
        }
    }

    async fn serve(&self, epoch: Epoch, served_since: &mut Option<Instant>) -> Result<Infallible, Ending> {
        let (address, wire_epoch) = (&self.encoder.worker.address, epoch.into());
        let connect =
            || rpc::worker_client(address).map_err(|_| (FailureKind::Lost, "its address is not valid".into()));
        let (mut control, client) = (connect()?, {
            let _connection_runs_there = self.runtime.enter();
            connect()?
        });
        let (ended, stuck) = (CancellationToken::new(), CancellationToken::new());
        let _ends_its_calls = ended.clone().drop_guard();
        let line = Line { epoch: wire_epoch, client, calls: 0, ended, stuck: stuck.clone() };

        let load = Command {
            epoch: Some(wire_epoch),
            kind: Some(command::Kind::Load(Box::new(encoder_load(self.assignment)))),
        };
        let call = async move { control.control(stream::iter([load]).chain(stream::pending())).await };
        let mut reports = stream::once(call).map_ok(tonic::Response::into_inner).try_flatten().boxed();
        let (mut ticks, mut latest) = (ticks::start(), Heartbeat::default());
        let (mut silent_for, mut stalled_for) = (Duration::ZERO, Duration::ZERO);
        loop {
            let report = tokio::select! {
                report = reports.next() => report.ok_or_else(|| (FailureKind::Lost, "it closed its stream".to_owned()))?,
                () = stuck.cancelled() => return Err((FailureKind::Stuck, "it did not finish a picture in time".into())),
                _ = ticks.tick() => {
                    (silent_for, stalled_for) = (silent_for + TICK, stalled_for + TICK);
                    if silent_for >= SILENCE_LIMIT {
                        return Err((FailureKind::Lost, format!("no heartbeat for {SILENCE_LIMIT:?}")));
                    } else if served_since.is_none() && stalled_for >= LOAD_DEADLINE {
                        return Err((FailureKind::Stuck, format!("it did not load within {LOAD_DEADLINE:?}")));
                    }
                    continue;
                }
            };
            silent_for = Duration::ZERO;
            match report.map_err(|status| (FailureKind::Lost, describe(&status)))?.kind {
                Some(report::Kind::Fault(fault)) => {
                    let own = if served_since.is_some() { FailureKind::Crash } else { FailureKind::Load };
                    let kind = if fault.kind() == FaultKind::Refused { FailureKind::Refused } else { own };
                    return Err((kind, fault.message));
                }
                Some(report::Kind::Heartbeat(beat)) if beat.phase() == Phase::Stuck => {
                    return Err((FailureKind::Stuck, "its device has not let go of an earlier epoch".into()));
                }
                Some(report::Kind::Heartbeat(beat)) if beat != latest => {
                    (latest, stalled_for) = (beat, Duration::ZERO);
                    self.encoders.change(&self.encoder, |post| post.heartbeat = beat);
                }
                Some(report::Kind::Ready(_)) => {
                    tracing::info!(replica = %self.assignment.id, %epoch, "encoder {} is serving", self.encoder.worker.id);
                    *served_since = Some(Instant::now());
                    self.encoders.change(&self.encoder, |post| {
                        (post.record.state, post.record.failure) = (ReplicaState::Serving, None);
                        post.line = Some(line.clone());
                    });
                    self.encoders.count(self.metrics);
                }
                Some(report::Kind::Effort(effort)) => self.metrics.observe_effort(&effort),
                _ => {}
            }
        }
    }
}
