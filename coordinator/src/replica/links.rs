//! The streams to a replica's workers in one epoch, and the watch on their heartbeats.

use std::{error::Error, sync::Arc, time::Duration};

use flotilla_cluster::{FailureKind, rpc};
use flotilla_proto::internal::{Command, Effort, Epoch, Heartbeat, Phase, Report, command, report};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream, SelectAll},
};
use tokio::{sync::mpsc, time::Interval};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;

use super::breakdown::{Breakdown, Rank};
use crate::{
    service::Station,
    ticks::{self, SILENCE_LIMIT, TICK},
};

/// When a rank dies or faults, its neighbours may say that they lost it before its own news arrives.
const WAIT_FOR_ROOT_CAUSE: Duration = Duration::from_millis(300);

pub enum Heard {
    Report(Rank, report::Kind),
    Tick,
}

struct Link {
    commands: mpsc::UnboundedSender<Command>,
    silent_for: Duration,
    has_spoken: bool,
    heartbeat: Heartbeat,
}

pub struct Links {
    epoch: Epoch,
    station: Arc<Station>,
    links: Vec<Link>,
    reports: SelectAll<BoxStream<'static, (Rank, Result<Report, Status>)>>,
    ticks: Interval,
    /// A rank's word that it lost another, and how long ago that came.
    symptom: Option<(Breakdown, Duration)>,
    efforts: Vec<(Rank, Effort)>,
}

impl Links {
    /// Dropping the links closes the streams, which ends the epoch on every worker.
    pub fn open(epoch: Epoch, station: Arc<Station>) -> Result<Self, Breakdown> {
        let (mut links, mut reports) = (Vec::new(), SelectAll::new());
        for (index, worker) in station.assignment.workers.iter().enumerate() {
            let rank = Rank(index);
            let mut client = rpc::worker_client(&worker.address).map_err(|error| {
                Breakdown::new(FailureKind::Lost, rank, format!("its address is not valid: {error}"))
            })?;
            let (commands, receiver) = mpsc::unbounded_channel();
            let call = async move { client.control(UnboundedReceiverStream::new(receiver)).await };
            let replies = stream::once(call).map_ok(tonic::Response::into_inner).try_flatten();
            let end = stream::once(async { Err(Status::unavailable("it closed its stream")) });
            reports.push(replies.chain(end).map(move |report| (rank, report)).boxed());
            let (silent_for, heartbeat) = Default::default();
            links.push(Link { commands, silent_for, has_spoken: false, heartbeat });
        }
        Ok(Self { epoch, station, links, reports, ticks: ticks::start(), symptom: None, efforts: Vec::new() })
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

    /// The ranks that have finished the fewest steps, in the first stage that has any: later stages wait for it.
    pub fn slowest(&self) -> Vec<Rank> {
        let width = self.station.assignment.split().width();
        let place = |rank: &Rank| (self.links[rank.0].heartbeat.last_finished_step, rank.0 / width);
        let last = self.ranks().map(|rank| place(&rank)).min();
        self.ranks().filter(|rank| Some(place(rank)) == last).collect()
    }

    /// Changes for as long as any rank is getting somewhere.
    pub fn progress(&self) -> Vec<(Phase, u64)> {
        self.links.iter().map(|link| (link.heartbeat.phase(), link.heartbeat.done_bytes)).collect()
    }

    /// Those reported since the last call.
    pub fn take_efforts(&mut self) -> impl Iterator<Item = (Rank, Effort)> {
        self.efforts.drain(..)
    }

    pub fn is_loading(&self) -> bool {
        self.links.iter().any(|link| matches!(link.heartbeat.phase(), Phase::Downloading | Phase::Loading))
    }

    /// The next tick, or report other than a heartbeat. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Heard, Breakdown> {
        loop {
            tokio::select! {
                Some((rank, report)) = self.reports.next() => {
                    let report = report.map_err(|status| Breakdown::new(FailureKind::Lost, rank, describe(&status)))?;
                    if let Some(kind) = self.note(rank, report)? {
                        return Ok(Heard::Report(rank, kind));
                    }
                }
                _ = self.ticks.tick() => return self.tick().map(|()| Heard::Tick),
            }
        }
    }

    fn note(&mut self, rank: Rank, report: Report) -> Result<Option<report::Kind>, Breakdown> {
        let (width, ranks) = (self.station.assignment.split().width(), self.links.len());
        let link = &mut self.links[rank.0];
        (link.silent_for, link.has_spoken) = (Duration::ZERO, true);
        let is_current = report.epoch == Some(self.epoch);
        match report.kind {
            // A worker that refuses this epoch may answer under another.
            Some(report::Kind::Fault(fault)) => {
                let breakdown = Breakdown::from_fault(fault, rank, width, ranks);
                if breakdown.kind != FailureKind::Cut {
                    return Err(breakdown);
                }
                self.symptom.get_or_insert((breakdown, Duration::ZERO));
                Ok(None)
            }
            Some(report::Kind::Heartbeat(heartbeat)) if heartbeat.phase() == Phase::Stuck => {
                Err(Breakdown::new(FailureKind::Stuck, rank, "its device is stuck in an earlier epoch"))
            }
            Some(report::Kind::Heartbeat(heartbeat)) if is_current => {
                link.heartbeat = heartbeat;
                Ok(None)
            }
            Some(report::Kind::Effort(effort)) => {
                self.efforts.extend(is_current.then_some((rank, effort)));
                Ok(None)
            }
            Some(report::Kind::ExpertUse(counted)) if is_current => {
                self.station.experts.iter().for_each(|desk| desk.count(rank.0, &counted));
                Ok(None)
            }
            kind => Ok(kind.filter(|_| is_current && self.symptom.is_none())),
        }
    }

    fn tick(&mut self) -> Result<(), Breakdown> {
        for (index, link) in self.links.iter_mut().enumerate() {
            link.silent_for += TICK;
            if link.silent_for >= SILENCE_LIMIT {
                let cause = format!("no heartbeat for {SILENCE_LIMIT:?}");
                return Err(Breakdown::new(FailureKind::Lost, Rank(index), cause));
            }
        }
        let has_waited = |(_, waited): &mut (Breakdown, Duration)| {
            *waited += TICK;
            *waited >= WAIT_FOR_ROOT_CAUSE
        };
        if let Some((breakdown, _)) = self.symptom.take_if(has_waited) {
            return Err(breakdown);
        }
        if self.links.iter().all(|link| link.has_spoken) {
            self.station.hear(self.links.iter().map(|link| link.heartbeat).collect());
        }
        Ok(())
    }
}

pub fn describe(status: &Status) -> String {
    match std::iter::successors(status.source(), |&error| error.source()).last() {
        Some(root) => format!("its connection broke ({root})"),
        None => status.message().to_owned(),
    }
}
