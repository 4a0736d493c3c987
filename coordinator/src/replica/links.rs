//! The streams to a replica's workers in one epoch, and the watch on their heartbeats.

use std::{error::Error, time::Duration};

use flotilla_cluster::{WorkerRecord, rpc};
use flotilla_proto::internal::{Command, Epoch, Report, command, report};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream, SelectAll},
};
use tokio::{
    sync::mpsc,
    time::{Instant, Interval, MissedTickBehavior, interval_at},
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;

/// Waiting is counted in ticks, so that time for which this process was itself suspended counts against nobody.
pub const TICK: Duration = Duration::from_millis(100);
const SILENCE_LIMIT: Duration = Duration::from_secs(3);

/// A worker's position in its replica: stage by stage, then by tensor rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank(pub usize);

/// Why an epoch ended.
#[derive(Debug)]
pub struct Failure {
    pub rank: Rank,
    pub cause: String,
}

pub enum Heard {
    Report(Rank, report::Kind),
    Tick,
}

struct Link {
    commands: mpsc::UnboundedSender<Command>,
    silent_for: Duration,
    last_finished_step: u64,
}

pub struct Links {
    epoch: Epoch,
    links: Vec<Link>,
    reports: SelectAll<BoxStream<'static, (Rank, Result<Report, Status>)>>,
    ticks: Interval,
}

impl Links {
    /// Dropping the links closes the streams, which ends the epoch on every worker.
    pub fn open(epoch: Epoch, workers: &[WorkerRecord]) -> Result<Self, Failure> {
        let mut ticks = interval_at(Instant::now() + TICK, TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut links, mut reports) = (Vec::new(), SelectAll::new());
        for (index, worker) in workers.iter().enumerate() {
            let rank = Rank(index);
            let mut client = rpc::worker_client(&worker.address)
                .map_err(|error| Failure { rank, cause: format!("its address is not valid: {error}") })?;
            let (commands, receiver) = mpsc::unbounded_channel();
            let call = async move { client.control(UnboundedReceiverStream::new(receiver)).await };
            let replies = stream::once(call).map_ok(tonic::Response::into_inner).try_flatten();
            let end = stream::once(async { Err(Status::unavailable("it closed its stream")) });
            reports.push(replies.chain(end).map(move |report| (rank, report)).boxed());
            links.push(Link { commands, silent_for: Duration::ZERO, last_finished_step: 0 });
        }
        Ok(Self { epoch, links, reports, ticks })
    }

    pub fn ranks(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.links.len()).map(Rank)
    }

    pub fn send(&self, rank: Rank, command: command::Kind) {
        // A stream that has closed shows up among the reports.
        let _ = self.links[rank.0].commands.send(Command { epoch: Some(self.epoch), kind: Some(command) });
    }

    pub fn broadcast(&self, command: command::Kind) {
        for (rank, command) in self.ranks().zip(std::iter::repeat_n(command, self.links.len())) {
            self.send(rank, command);
        }
    }

    /// The first of the ranks that have finished the fewest steps.
    pub fn slowest(&self) -> Rank {
        self.ranks().min_by_key(|rank| self.links[rank.0].last_finished_step).unwrap_or(Rank(0))
    }

    /// The next tick, or report other than a heartbeat. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Heard, Failure> {
        loop {
            tokio::select! {
                Some((rank, report)) = self.reports.next() => {
                    let report = report.map_err(|status| Failure { rank, cause: describe(&status) })?;
                    if let Some(kind) = self.note(rank, report)? {
                        return Ok(Heard::Report(rank, kind));
                    }
                }
                _ = self.ticks.tick() => return self.count_silence().map(|()| Heard::Tick),
            }
        }
    }

    fn note(&mut self, rank: Rank, report: Report) -> Result<Option<report::Kind>, Failure> {
        let link = &mut self.links[rank.0];
        link.silent_for = Duration::ZERO;
        let is_current = report.epoch == Some(self.epoch);
        match report.kind {
            // A worker that refuses this epoch may answer under another.
            Some(report::Kind::Fault(fault)) => Err(Failure { rank, cause: fault.message }),
            Some(report::Kind::Heartbeat(heartbeat)) if is_current => {
                link.last_finished_step = heartbeat.last_finished_step;
                Ok(None)
            }
            kind => Ok(kind.filter(|_| is_current)),
        }
    }

    fn count_silence(&mut self) -> Result<(), Failure> {
        for (index, link) in self.links.iter_mut().enumerate() {
            link.silent_for += TICK;
            if link.silent_for >= SILENCE_LIMIT {
                return Err(Failure { rank: Rank(index), cause: format!("no heartbeat for {SILENCE_LIMIT:?}") });
            }
        }
        Ok(())
    }
}

fn describe(status: &Status) -> String {
    match std::iter::successors(status.source(), |&error| error.source()).last() {
        Some(root) => format!("its connection broke ({root})"),
        None => status.message().to_owned(),
    }
}
