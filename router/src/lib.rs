//! Turns OpenAI and gRPC requests into tokens, and tokens back into text.
//!
//! `http` and `grpc` each build a `request`, and `admission` validates it against the `catalog`. A `generation` takes
//! a seat in a `pool` for each choice, and streams its answer over a `link` to a coordinator, through `text`.

mod account;
mod admission;
pub mod auth;
mod balance;
mod catalog;
mod error;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod generation;
mod grammar;
mod grpc;
mod http;
mod limits;
mod link;
mod listeners;
mod media;
mod metrics;
mod page;
mod pool;
mod reading;
mod request;
mod request_id;
mod service;
mod tensor;
#[cfg(test)]
mod tests;
mod text;
mod waiting;

use std::sync::Arc;

use flotilla_cluster::{Cluster, monitoring::Metrics};
use tokio_util::sync::CancellationToken;

use crate::{catalog::Metadata, service::Service};
pub use crate::{
    error::Error,
    grammar::worker_compiler,
    limits::Limits,
    listeners::Listeners,
    media::{MediaDomain, MediaLimits},
    reading::{ReasoningParser, ToolCallParser, check_any_split},
};

/// The public face of a cluster. Clones are handles on the same router.
#[derive(Clone)]
pub struct Router {
    service: Arc<Service>,
    cluster: Cluster,
    metrics: Metrics,
    abandoned: CancellationToken,
}

impl Router {
    /// Registers the router's series in `metrics`, all of which it will serve.
    pub fn new(cluster: Cluster, limits: Limits, metrics: Metrics) -> Self {
        Self {
            service: Arc::new(Service::new(limits, &metrics)),
            cluster,
            metrics,
            abandoned: CancellationToken::new(),
        }
    }

    /// Serves whatever models the cluster has. After `shutdown` it accepts nothing new, and returns once the requests
    /// in flight have ended.
    pub async fn serve(self, listeners: Listeners, shutdown: CancellationToken) -> Result<(), Error> {
        let Self { service, cluster, metrics, abandoned } = self;
        let patience = service.limits.resume_timeout;
        let servers = futures::future::try_join(
            http::serve(listeners.http, service.clone(), cluster.clone(), metrics, shutdown.clone()),
            grpc::serve(listeners.grpc, service.clone(), shutdown),
        );
        tokio::select! {
            outcome = servers => outcome.map(drop),
            () = catalog::follow(cluster.view(), &service.catalog, &service.metrics, patience, &abandoned) => {
                Err(Error::stopped("cluster's store", "it no longer reports changes"))
            }
        }
    }

    /// Goes on serving, but sends clients elsewhere: it is no longer ready, and closes each HTTP connection after its
    /// answer. The HTTP port then outlasts the shutdown until the streams that are open now have ended.
    pub fn wind_down(&self) {
        self.service.farewell.begin();
    }

    /// Ends every request now, open or held, with an error that says the server is stopping.
    pub fn abandon(&self) {
        self.abandoned.cancel();
    }

    /// Waits, while [`Router::serve`] runs, until this model can answer or its checkpoint has proved unreadable.
    pub async fn ready(&self, model: &str) -> Result<(), Error> {
        let mut catalog = self.service.catalog.subscribe();
        loop {
            if let Ok(entry) = catalog.borrow_and_update().find(Some(model)) {
                if let Metadata::Failed(cause) = &entry.version().metadata {
                    return Err(Error::Model { model: model.to_owned(), cause: cause.clone() });
                }
                if entry.readiness().is_ok() {
                    return Ok(());
                }
            }
            catalog.changed().await.map_err(|error| Error::stopped("router", error))?;
        }
    }
}
