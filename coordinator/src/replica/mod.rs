//! A replica's life under one assignment: form, serve, fail, and form again. It needs nothing of the store.

mod adapters;
mod breakdown;
mod courier;
mod formation;
mod grammars;
mod links;
mod moves;
mod pools;
mod steps;
mod timeline;

use std::{sync::Arc, time::Duration};

use flotilla_cluster::{Assignment, Epoch, Failure, FailureKind, WorkerRecord};
use flotilla_proto::internal::PAGE_TOKENS;
use tokio::{
    runtime::Handle,
    time::{Instant, sleep},
};

use crate::{
    encoders,
    media::MediaRules,
    metrics::ReplicaMetrics,
    scheduler::{self, Groups},
    service::{Limits, Port, Session, Station},
    ticks::back_off,
};
use breakdown::Breakdown;
use courier::Courier;
use formation::Formed;
pub use formation::{LOAD_DEADLINE, encoder_load};
use links::Links;
pub use links::describe;
use timeline::Timeline;

const CPU_STEP_DEADLINE: Duration = Duration::from_secs(900);
const GPU_STEP_DEADLINE: Duration = Duration::from_secs(60);
/// Serving for this long ends a streak of failures.
pub const STABLE_AFTER: Duration = Duration::from_secs(10);
const FIRST_DELAY: Duration = Duration::from_millis(250);
const DELAY_IF_STUCK: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_secs(8);

pub struct Replica {
    pub station: Arc<Station>,
    pub step_timeout: Option<Duration>,
    pub metrics: ReplicaMetrics,
    /// Where the gRPC service runs.
    pub service_runtime: Handle,
}

impl Replica {
    pub async fn run(self) {
        let (station, runtime, metrics) = (self.station.clone(), self.service_runtime.clone(), self.metrics.encoders());
        tokio::select! {
            () = self.run_epochs() => {}
            _ = encoders::supervise(&station.encoders, &station.assignment, &runtime, &metrics) => {}
        }
    }

    async fn run_epochs(mut self) {
        let mut streak = 0;
        self.metrics.clear_load();
        loop {
            let epoch = self.station.begin_epoch();
            let failure = match self.form(epoch).await {
                Ok((links, formed)) => self.serve(epoch, links, formed, &mut streak).await,
                Err(breakdown) => self.report(epoch, breakdown, &mut streak),
            };
            sleep(retry_delay(failure.kind, failure.streak)).await;
        }
    }

    fn step_deadline(&self) -> Duration {
        let on_cpu = self.station.assignment.workers.iter().any(WorkerRecord::is_cpu);
        self.step_timeout.unwrap_or(if on_cpu { CPU_STEP_DEADLINE } else { GPU_STEP_DEADLINE })
    }

    async fn form(&self, epoch: Epoch) -> Result<(Links, Formed), Breakdown> {
        let mut links = Links::open(epoch.into(), self.station.clone())?;
        let formed = formation::form(&mut links, &self.station, self.step_deadline()).await?;
        Ok((links, formed))
    }

    async fn serve(&mut self, epoch: Epoch, mut links: Links, formed: Formed, streak: &mut u32) -> Failure {
        let (began, deadline) = (Instant::now(), self.step_deadline());
        let Formed { config, keeps_features } = formed;
        let (station, runtime) = (self.station.clone(), self.service_runtime.clone());
        let courier = Courier::new(epoch.into(), station, keeps_features, deadline, runtime);
        let mut port = self.open_session(epoch, &config);
        let mut scheduler = Groups::new(&config, self.station.assignment.split().attention_groups as usize);
        let timeline = Timeline::new(&self.station.assignment, epoch);
        let Err(breakdown) = steps::run(
            &mut scheduler,
            (&mut links, courier),
            &mut port,
            &mut self.metrics,
            timeline,
            &self.station,
            deadline,
        )
        .await;
        drop(links);
        let stuck_for = if breakdown.kind == FailureKind::Stuck { deadline } else { Duration::ZERO };
        if began.elapsed().saturating_sub(stuck_for) >= STABLE_AFTER {
            *streak = 0;
        }
        let blame = (breakdown.kind == FailureKind::Crash).then(|| scheduler.blame());
        // The state changes first, so that a resume is not sent back here.
        let failure = self.report(epoch, breakdown, streak);
        port.fail(failure.cause.clone(), blame);
        failure
    }

    fn open_session(&mut self, epoch: Epoch, config: &scheduler::Config) -> Port {
        let pages = config.pages;
        let Assignment { id: replica, model, max_model_len, vocabulary, .. } = &self.station.assignment;
        let pool_tokens = pages.saturating_mul(PAGE_TOKENS as u32);
        let context_length = pool_tokens.min(*max_model_len);
        if context_length < *max_model_len {
            tracing::warn!("the KV pool limits the context to {context_length} tokens, of the model's {max_model_len}");
        }
        tracing::info!(%replica, %epoch, kv_tokens = pool_tokens, context_length, "the replica is serving");
        let groups = self.station.assignment.split().attention_groups;
        self.metrics.epoch_began(&self.station.assignment, pages.saturating_mul(groups));
        let limits = Limits {
            commit: model.commit.clone().unwrap_or_default(),
            vocabulary: *vocabulary,
            context_length: context_length as usize,
            sequences: config.max_sequences as usize * groups as usize + model.options.max_waiting_requests as usize,
            adapter_room: model.options.adapter_room(),
            input_only_tokens: self.station.assignment.input_only_tokens,
            media: MediaRules {
                takes_pictures: config.library.feature_row_bytes > 0,
                cross_pages: config.cross_pages,
                pixel_room: self.station.assignment.pixel_room,
            },
        };
        let (session, port) = Session::open(limits, model.options.prefix_caching, &self.service_runtime);
        self.station.serve(session, self.metrics.load());
        port
    }

    fn report(&mut self, epoch: Epoch, breakdown: Breakdown, streak: &mut u32) -> Failure {
        *streak = streak.saturating_add(1);
        let Assignment { id: replica, workers, .. } = &self.station.assignment;
        let worker = &workers[breakdown.rank.0];
        let cause = format!("{} on {} failed: {}", worker.id, worker.device, breakdown.cause);
        tracing::error!(%replica, %epoch, "{cause}");
        self.metrics.epoch_failed(breakdown.kind);
        let suspects = breakdown.suspects().map(|rank| workers[rank.0].id.clone()).collect();
        let failure = Failure { epoch, kind: breakdown.kind, suspects, cause, streak: *streak };
        self.station.fail(failure.clone());
        failure
    }
}

/// The first retry comes at once: it either works, or shows which worker is gone. A stuck worker may well form again
/// and only then get stuck, so the leader gets time to replace it first.
pub fn retry_delay(kind: FailureKind, streak: u32) -> Duration {
    let least = if kind == FailureKind::Stuck { DELAY_IF_STUCK } else { Duration::ZERO };
    if streak < 2 { least } else { back_off(FIRST_DELAY, streak - 1, LONGEST_DELAY).max(least) }
}
