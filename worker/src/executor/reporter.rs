//! The way back to the coordinator of one epoch.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use flotilla_kernels::ExchangeTime;
use flotilla_proto::internal::{Effort, Epoch, Fault, FaultKind, Placement, Report, Step, report};
use tokio::sync::mpsc::UnboundedSender;

use super::meter::Meter;
use crate::activity::Activity;
use crate::lock;

#[derive(Clone)]
pub struct Reporter {
    pub epoch: Option<Epoch>,
    stream: UnboundedSender<tonic::Result<Report>>,
    last_finished_step: Arc<AtomicU64>,
    /// Present once the epoch serves. Only heartbeats compete with the executor for it.
    meter: Arc<Mutex<Option<Meter>>>,
}

impl Reporter {
    pub fn new(stream: UnboundedSender<tonic::Result<Report>>) -> Self {
        Self { epoch: None, stream, last_finished_step: Arc::default(), meter: Arc::default() }
    }

    /// On the same stream.
    pub fn for_epoch(&self, epoch: Option<Epoch>) -> Self {
        Self { epoch, ..Self::new(self.stream.clone()) }
    }

    pub fn shares_stream_with(&self, other: &Self) -> bool {
        self.stream.same_channel(&other.stream)
    }

    pub fn send(&self, kind: report::Kind) {
        // The service notices a closed stream, and ends the epoch.
        let _ = self.stream.send(Ok(Report { epoch: self.epoch, kind: Some(kind) }));
    }

    pub fn fault(&self, kind: FaultKind, message: impl ToString) {
        self.send(report::Kind::Fault(Fault { message: message.to_string(), kind: kind.into() }));
    }

    pub fn start_meter(&self, placement: Placement) {
        *lock(&self.meter) = Some(Meter::new(placement, Instant::now()));
    }

    pub fn submitted(&self, step: &Step) {
        if let Some(meter) = &mut *lock(&self.meter) {
            meter.submitted(step, Instant::now());
        }
    }

    pub fn finished(&self, step: u64, exchange: Option<ExchangeTime>) {
        if let Some(meter) = &mut *lock(&self.meter) {
            meter.finished(exchange, Instant::now());
        }
        self.last_finished_step.store(step, Ordering::Relaxed);
    }

    pub fn heartbeat(&self, activity: &Activity) {
        let last_finished_step = self.last_finished_step.load(Ordering::Relaxed);
        self.send(report::Kind::Heartbeat(activity.heartbeat(last_finished_step)));
        let effort = lock(&self.meter).as_mut().map(|meter| meter.take(Instant::now()));
        if let Some(effort) = effort {
            let (tower_counts, tower_micros) = activity.tower_times.take();
            self.send(report::Kind::Effort(Effort { tower_counts, tower_micros, ..effort }));
        }
    }
}
