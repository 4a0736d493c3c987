//! The models that are served, and the replicas that can answer for each.

mod follower;
mod model;
mod replica;

use std::sync::Arc;

pub use follower::{follow, unix_time};
pub use model::Model;
pub use replica::{Occupancy, Replica};

use crate::{
    error::{ApiResult, ErrorKind, excerpt},
    metrics::ModelMetrics,
};

#[derive(Default)]
pub struct Catalog(Vec<Arc<Entry>>);

pub struct Entry {
    /// Its served name, then its aliases.
    names: Vec<String>,
    created: i64,
    pub state: ModelState,
    replicas: Vec<Replica>,
    /// The least context among its replicas, so that any of them can take any request.
    replica_context: Option<u32>,
    last_error: Option<String>,
    pub metrics: ModelMetrics,
}

#[derive(Clone)]
pub enum ModelState {
    Loading,
    Loaded(Arc<Model>),
    Failed(String),
}

/// A model as clients see it.
pub struct ModelCard {
    pub id: String,
    pub created: i64,
    pub max_model_len: u32,
}

impl Catalog {
    /// A request that names no model means the only one.
    pub fn find(&self, name: Option<&str>) -> ApiResult<&Arc<Entry>> {
        let served = || self.0.iter().map(|entry| entry.name()).collect::<Vec<_>>().join(", ");
        match (name, &self.0[..]) {
            (_, []) => Err(ErrorKind::Unavailable.because("no model is served yet")),
            (None, [only]) => Ok(only),
            (None, _) => Err(ErrorKind::Invalid.because(format!("`model` must be one of: {}", served())).at("model")),
            (Some(name), entries) => entries.iter().find(|entry| entry.is_called(name)).ok_or_else(|| {
                let message = format!("The model `{}` does not exist. Served here: {}", excerpt(name), served());
                ErrorKind::UnknownModel.because(message).at("model")
            }),
        }
    }

    /// One for each name of each model whose checkpoint has been read.
    pub fn cards(&self) -> Vec<ModelCard> {
        self.0.iter().flat_map(|entry| entry.names.iter().filter_map(|name| entry.card(name).ok())).collect()
    }

    /// `Ok` if some model can answer, and otherwise why none can.
    pub fn readiness(&self) -> Result<(), String> {
        if self.0.iter().any(|entry| entry.readiness().is_ok()) {
            return Ok(());
        }
        let first = self.0.first().map(|entry| entry.name());
        self.find(first).and_then(|entry| entry.readiness()).map_err(|error| error.message)
    }
}

impl Entry {
    pub fn name(&self) -> &str {
        &self.names[0]
    }

    fn is_called(&self, name: &str) -> bool {
        self.names.iter().any(|own| own == name)
    }

    pub fn model(&self) -> ApiResult<&Arc<Model>> {
        let unavailable = |why: &str| Err(ErrorKind::Unavailable.because(format!("`{}` {why}", self.name())));
        match &self.state {
            ModelState::Loaded(model) => Ok(model),
            ModelState::Loading => unavailable("is still loading"),
            ModelState::Failed(cause) => unavailable(&format!("failed to load: {cause}")),
        }
    }

    /// The most tokens of a prompt and its answer together.
    pub fn context_length(&self) -> ApiResult<u32> {
        Ok(self.replica_context.unwrap_or(self.model()?.context_length))
    }

    pub fn card(&self, name: &str) -> ApiResult<ModelCard> {
        Ok(ModelCard { id: name.to_owned(), created: self.created, max_model_len: self.context_length()? })
    }

    pub fn least_loaded_replica(&self) -> ApiResult<&Replica> {
        self.replicas.iter().min_by_key(|replica| replica.load.sequences()).ok_or_else(|| {
            let cause = self.last_error.as_deref().unwrap_or("its workers are starting");
            ErrorKind::Unavailable.because(format!("no replica of `{}` is ready: {cause}", self.name()))
        })
    }

    pub fn readiness(&self) -> ApiResult<()> {
        self.model().and(self.least_loaded_replica()).map(drop)
    }
}
