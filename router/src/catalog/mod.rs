//! The models that are served, and the versions of each.

mod follower;
mod loader;
mod model;

use std::sync::Arc;

use flotilla_cluster::AdapterSpec;
pub use follower::{follow, unix_time};
pub use loader::Metadata;
pub use model::{Model, read_tokens};

use crate::{
    error::{ApiResult, ErrorKind, excerpt},
    link::News,
    media::{Policy, Target},
    pool::{Load, Pool},
    reading::Parsers,
};

pub struct Catalog {
    entries: Vec<Arc<Entry>>,
    /// The latest pulse of each coordinator that can be heard.
    pub news: Vec<Arc<News>>,
    /// Why it cannot say which models there are.
    closed: Option<&'static str>,
}

pub struct Entry {
    /// Its served name, then its aliases.
    names: Vec<String>,
    adapters: Vec<AdapterSpec>,
    created: i64,
    pub parsers: Parsers,
    /// The one that the operator asked for, then any that replicas still run.
    versions: Vec<Version>,
}

/// One checkpoint of a model. A request stays with the version that it was tokenised for.
pub struct Version {
    name: String,
    pub metadata: Metadata,
    pub pool: Arc<Pool>,
    /// The least among its replicas, so that any of them can take any request.
    context: Option<u32>,
    /// The cluster has given up on it.
    is_hopeless: bool,
    policy: Policy,
}

/// A model as clients see it.
pub struct ModelCard {
    pub id: String,
    pub created: i64,
    pub max_model_len: u32,
    /// For an adapter, the model that it changes.
    pub parent: Option<String>,
}

impl Default for Catalog {
    fn default() -> Self {
        Self { entries: Vec::new(), news: Vec::new(), closed: Some("the cluster's store has not answered yet") }
    }
}

impl Catalog {
    /// A request that names no model means the only one.
    pub fn find(&self, name: Option<&str>) -> ApiResult<&Arc<Entry>> {
        if let Some(why) = self.closed {
            return Err(ErrorKind::Unavailable.because(why));
        }
        let served = || {
            let names = self.entries.iter().flat_map(|entry| [entry.name()].into_iter().chain(entry.adapter_names()));
            names.collect::<Vec<_>>().join(", ")
        };
        match (name, &self.entries[..]) {
            (None, []) => Err(ErrorKind::Unavailable.because("no model is served yet")),
            (None, [only]) => Ok(only),
            (None, _) => Err(ErrorKind::Invalid.because(format!("`model` must be one of: {}", served())).at("model")),
            (Some(name), entries) => entries.iter().find(|entry| entry.is_called(name)).ok_or_else(|| {
                let served = if entries.is_empty() { "none".to_owned() } else { served() };
                let message = format!("The model `{}` does not exist. Served here: {served}", excerpt(name));
                ErrorKind::UnknownModel.because(message).at("model")
            }),
        }
    }

    /// One for each name of each model whose checkpoint has been read.
    pub fn cards(&self) -> Vec<ModelCard> {
        self.entries.iter().flat_map(|entry| entry.all_names().filter_map(|name| entry.card(name).ok())).collect()
    }

    /// Each model's, over all its versions.
    pub fn loads(&self) -> Vec<(String, Load)> {
        let load_of = |entry: &Entry| {
            let mut load = Load::default();
            entry.versions.iter().for_each(|version| version.pool.add_to(&mut load));
            load
        };
        self.entries.iter().map(|entry| (entry.name().to_owned(), load_of(entry))).collect()
    }

    /// `Ok` if some model can answer, and otherwise why none can.
    pub fn readiness(&self) -> Result<(), String> {
        if self.entries.iter().any(|entry| entry.readiness().is_ok()) {
            return Ok(());
        }
        let first = self.entries.first().map(|entry| entry.name());
        self.find(first).and_then(|entry| entry.readiness()).map_err(|error| error.message)
    }
}

impl Entry {
    pub fn name(&self) -> &str {
        &self.names[0]
    }

    fn is_called(&self, name: &str) -> bool {
        self.all_names().any(|own| own == name)
    }

    fn all_names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str).chain(self.adapter_names())
    }

    fn adapter_names(&self) -> impl Iterator<Item = &str> {
        self.adapters.iter().map(|adapter| adapter.name.as_str())
    }

    pub fn adapter(&self, name: &str) -> Option<&AdapterSpec> {
        self.adapters.iter().find(|adapter| adapter.name == name)
    }

    /// The version for a new request. In a rollout that is the new one, whose streams will have somewhere to resume,
    /// unless the old one is clearly less busy.
    pub fn version(&self) -> &Version {
        let ready = self.versions.iter().filter_map(|version| Some((version, version.mean_load().ok()?)));
        let chosen = ready.reduce(|best, other| if best.1 > other.1 + other.1 / 4 + 2 { other } else { best });
        let has_hope = |version: &&Version| !version.is_hopeless && !matches!(version.metadata, Metadata::Failed(_));
        chosen.map(|(version, _)| version).or_else(|| self.versions.iter().find(has_hope)).unwrap_or(&self.versions[0])
    }

    pub fn card(&self, name: &str) -> ApiResult<ModelCard> {
        let parent = self.adapter(name).map(|_| self.name().to_owned());
        Ok(ModelCard {
            id: name.to_owned(),
            created: self.created,
            parent,
            max_model_len: self.version().context_length()?,
        })
    }

    pub fn readiness(&self) -> ApiResult<()> {
        self.version().mean_load().map(drop)
    }
}

impl Version {
    pub fn model(&self) -> ApiResult<&Arc<Model>> {
        let unavailable = |why: &str| Err(ErrorKind::Unavailable.because(format!("`{}` {why}", self.name)));
        match &self.metadata {
            Metadata::Loaded(model) => Ok(model),
            Metadata::Loading => unavailable("is still loading"),
            Metadata::Failed(cause) => unavailable(&format!("failed to load: {cause}")),
        }
    }

    /// The most tokens of a prompt and its answer together.
    pub fn context_length(&self) -> ApiResult<u32> {
        Ok(self.context.unwrap_or(self.model()?.context_length))
    }

    pub fn target(&self) -> ApiResult<Target> {
        Ok(Target { model: self.model()?.clone(), context: self.context_length()?, policy: self.policy })
    }

    /// Or why it cannot take a request now.
    fn mean_load(&self) -> ApiResult<usize> {
        self.model().and_then(|_| self.pool.mean_load())
    }
}
