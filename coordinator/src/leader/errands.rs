//! The slow work that the policy asks for and hears back about.

use std::sync::Arc;

use flotilla_cluster::{LoadFormat, ModelSpec, WorkerRecord, rpc};
use flotilla_models::{Checkpoint, Files};
use flotilla_proto::internal::{FetchRequest, Phase, report};
use futures::stream;
use tokio::task::JoinSet;
use tonic::{Code, Status};

use crate::{planner::Demand, replica::describe, ticks::unless_silent};

#[derive(Clone, Debug, PartialEq)]
pub enum Errand {
    /// Read a version's config, and see that its options suit it.
    Check(ModelSpec),
    /// Have a worker download a version's weights.
    Fetch(WorkerRecord, ModelSpec),
    /// See whether a worker is fit for a shard again.
    Probe(WorkerRecord),
}

pub enum Outcome {
    Checked(ModelSpec, Result<Arc<Demand>, String>),
    Fetched(WorkerRecord, ModelSpec, Result<(), String>),
    Probed(WorkerRecord, bool),
}

/// Dropping it abandons them.
#[derive(Default)]
pub struct Errands(JoinSet<Outcome>);

impl Errands {
    pub fn start(&mut self, errand: Errand) {
        self.0.spawn(async move {
            match errand {
                Errand::Check(spec) => Outcome::Checked(spec.clone(), check(&spec).await),
                Errand::Fetch(worker, spec) => {
                    Outcome::Fetched(worker.clone(), spec.clone(), fetch(&worker, spec).await)
                }
                Errand::Probe(worker) => {
                    Outcome::Probed(worker.clone(), unless_silent(probe(&worker)).await.flatten().is_some())
                }
            }
        });
    }

    pub async fn next(&mut self) -> Option<Outcome> {
        loop {
            match self.0.join_next().await? {
                Ok(outcome) => return Some(outcome),
                Err(error) => tracing::error!("one of the leader's tasks failed: {error}"),
            }
        }
    }
}

async fn check(spec: &ModelSpec) -> Result<Arc<Demand>, String> {
    // Workers download a Hub model's weights. A folder must have them already.
    let has_weights = spec.commit.is_none() && spec.options.load_format != LoadFormat::Dummy;
    let files = if has_weights { Files::WithWeights } else { Files::Metadata };
    let checkpoint = Checkpoint::fetch(&spec.source, spec.commit.as_deref(), files).await;
    let architecture =
        checkpoint.and_then(|checkpoint| checkpoint.architecture()).map_err(|error| error.to_string())?;
    let architecture = crate::drafter::with_draft(architecture, &mut spec.options.clone(), true).await;
    let architecture = architecture.map_err(|error| error.to_string())?;
    Demand::new(&architecture, &spec.options).map(Arc::new).map_err(|error| error.to_string())
}

async fn fetch(worker: &WorkerRecord, spec: ModelSpec) -> Result<(), String> {
    let Ok(mut client) = rpc::worker_client(&worker.address) else { return Ok(()) };
    let is_about_the_worker = |status: &Status| {
        std::error::Error::source(status).is_some()
            || matches!(status.code(), Code::Unimplemented | Code::Cancelled | Code::Unauthenticated)
    };
    match client.fetch(FetchRequest { model: spec.source, commit: spec.commit.unwrap_or_default() }).await {
        Err(status) if !is_about_the_worker(&status) => Err(format!("{} failed: {}", worker.id, describe(&status))),
        // A worker that is out of reach says nothing about the version, and its replica will notice.
        _ => Ok(()),
    }
}

/// A stream with no commands gets heartbeats, and disturbs no epoch.
async fn probe(worker: &WorkerRecord) -> Option<()> {
    let mut reports = rpc::worker_client(&worker.address).ok()?.control(stream::pending()).await.ok()?.into_inner();
    match reports.message().await.ok()??.kind? {
        report::Kind::Heartbeat(heartbeat) if heartbeat.phase() != Phase::Stuck => Some(()),
        _ => None,
    }
}
