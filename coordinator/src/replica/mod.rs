//! A replica's life: form, serve, fail, and form again under a new epoch.

mod formation;
mod links;
mod steps;
#[cfg(test)]
mod tests;

use std::time::Duration;

use flotilla_cluster::{Backoff, Cluster, ModelSpec, ReplicaRecord, ReplicaState, ViewReceiver, WorkerRecord};
use flotilla_proto::internal::PAGE_TOKENS;
use tokio::{runtime::Handle, time::sleep};

use crate::{
    Error, Layout,
    layout::Hardware,
    metrics::ReplicaMetrics,
    scheduler::{self, Scheduler},
    service::{Limits, Port, Service, Session},
};
use links::{Failure, Links};

/// What a replica serves, and how it is split.
#[derive(Clone)]
pub struct Assignment {
    pub spec: ModelSpec,
    pub layout: Layout,
}

impl Assignment {
    fn max_step_tokens(&self) -> u32 {
        self.spec.options.max_num_batched_tokens.unwrap_or(match self.layout.hardware {
            Hardware::Cpu => 512,
            Hardware::Cuda => 8192,
        })
    }

    fn step_deadline(&self) -> Duration {
        Duration::from_secs(match self.layout.hardware {
            Hardware::Cpu => 900,
            Hardware::Cuda => 60,
        })
    }
}

pub struct Replica {
    pub assignment: Assignment,
    pub record: ReplicaRecord,
    pub cluster: Cluster,
    pub view: ViewReceiver,
    pub service: Service,
    pub metrics: ReplicaMetrics,
    /// Where the gRPC service runs.
    pub service_runtime: Handle,
}

impl Replica {
    /// Returns only if the store fails.
    pub async fn run(mut self) -> Result<(), Error> {
        let mut backoff = Backoff::default();
        while let Some(workers) = self.registered_workers().await {
            self.record.epoch.attempt += 1;
            self.publish(ReplicaState::Forming).await?;
            match self.form(&workers).await {
                Ok((links, config)) => backoff.ran_for(self.serve(links, config, &workers).await?),
                Err(failure) => {
                    self.record_failure(&failure, &workers).await?;
                    self.evict(&workers[failure.rank.0]).await?;
                }
            }
            sleep(backoff.next_delay()).await;
        }
        Ok(())
    }

    /// Waits until all are in the store.
    async fn registered_workers(&mut self) -> Option<Vec<WorkerRecord>> {
        let ids = &self.record.workers;
        let view = self.view.wait_for(|view| ids.iter().all(|id| view.workers.contains_key(id))).await.ok()?;
        ids.iter().map(|id| view.workers.get(id).cloned()).collect()
    }

    async fn form(&self, workers: &[WorkerRecord]) -> Result<(Links, scheduler::Config), Failure> {
        let mut links = Links::open(self.record.epoch.into(), workers)?;
        let config = formation::form(&mut links, &self.assignment).await?;
        Ok((links, config))
    }

    /// Serves until the epoch fails, and says how long that was.
    async fn serve(
        &mut self,
        mut links: Links,
        config: scheduler::Config,
        workers: &[WorkerRecord],
    ) -> Result<Duration, Error> {
        let began = tokio::time::Instant::now();
        let mut port = self.open_session(config.pages);
        let scheduler = Scheduler::new(config);
        self.publish(ReplicaState::Serving).await?;
        let deadline = self.assignment.step_deadline();
        let Err(failure) = steps::run(scheduler, &mut links, &mut port, &mut self.metrics, deadline).await;
        drop(links);
        // The record changes first, so that a client which retries is not sent back here.
        port.fail(self.record_failure(&failure, workers).await?);
        Ok(began.elapsed())
    }

    fn open_session(&mut self, pages: u32) -> Port {
        let Assignment { spec, layout } = &self.assignment;
        let pool_tokens = pages.saturating_mul(PAGE_TOKENS as u32);
        let context_length = layout.max_model_len.min(pool_tokens);
        if context_length < layout.max_model_len {
            let model = layout.max_model_len;
            tracing::warn!("the KV pool limits the context to {context_length} tokens, of the model's {model}");
        }
        let (replica, epoch) = (&self.record.id, self.record.epoch);
        tracing::info!(%replica, %epoch, kv_tokens = pool_tokens, context_length, "the replica is serving");
        self.record.context_length = context_length;
        self.metrics.epoch_began(pages);
        let limits = Limits {
            commit: spec.commit.clone().unwrap_or_default(),
            vocabulary: layout.vocabulary,
            context_length: context_length as usize,
            sequences: spec.options.max_num_seqs as usize + spec.options.max_waiting_requests as usize,
        };
        let (session, port) = Session::open(limits, spec.options.prefix_caching, &self.service_runtime);
        self.service.route(replica, session);
        port
    }

    async fn record_failure(&mut self, failure: &Failure, workers: &[WorkerRecord]) -> Result<String, Error> {
        let worker = &workers[failure.rank.0];
        let cause = format!("{} on {} failed: {}", worker.id, worker.device, failure.cause);
        tracing::error!(replica = %self.record.id, epoch = %self.record.epoch, "{cause}");
        self.metrics.epoch_failed();
        self.record.last_error = Some(cause.clone());
        self.publish(ReplicaState::Failed).await?;
        Ok(cause)
    }

    /// A worker that cannot take part in a fresh epoch is stuck or broken. Removing its record tells whoever
    /// started it to start another.
    async fn evict(&self, worker: &WorkerRecord) -> Result<(), Error> {
        let is_still_registered = self.view.borrow().workers.get(&worker.id) == Some(worker);
        if is_still_registered {
            self.cluster.delete::<WorkerRecord>(&worker.id).await?;
        }
        Ok(())
    }

    async fn publish(&mut self, state: ReplicaState) -> Result<(), Error> {
        self.record.state = state;
        self.cluster.put(&self.record).await?;
        Ok(())
    }
}
