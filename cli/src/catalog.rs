//! Checks a model, and puts it among a cluster's.

use anyhow::ensure;
use flotilla_cluster::{Batch, Cluster, LoadFormat, ModelSpec, View, store::StoreError};
use flotilla_coordinator::{drafter::with_draft, planner::Demand};
use flotilla_models::{Checkpoint, Files};

/// The model at exactly this checkpoint.
pub fn pinned(request: ModelSpec, checkpoint: &Checkpoint) -> ModelSpec {
    let commit = Some(checkpoint.commit().to_owned()).filter(|commit| !commit.is_empty());
    ModelSpec { source: checkpoint.name().to_owned(), commit, unchecked: false, adapted_source: None, ..request }
}

/// Resolves the revision in `request.commit`, and refuses a checkpoint or options that no workers could serve.
/// It downloads no weights.
pub async fn check(request: ModelSpec) -> anyhow::Result<(ModelSpec, Demand)> {
    let checkpoint = Checkpoint::fetch(&request.source, request.commit.as_deref(), Files::Metadata).await?;
    let mut spec = crate::adapters::pin(pinned(request, &checkpoint), &checkpoint).await?;
    let architecture = with_draft(checkpoint.architecture()?, &mut spec.options, true).await?;
    let demand = Demand::new(&architecture, &spec.options)?;
    if spec.commit.is_none() && spec.options.load_format != LoadFormat::Dummy {
        checkpoint.weight_files()?;
    }
    Ok((spec, demand))
}

/// Stores the next generation of a model, unless its record has changed since `view`.
pub async fn save(cluster: &Cluster, view: &View, spec: ModelSpec) -> anyhow::Result<ModelSpec> {
    ensure_names_free(view.models.values(), &spec)?;
    let mut batch = Batch::default();
    let spec = stage(&mut batch, view, spec);
    cluster.commit(batch).await?;
    Ok(spec)
}

pub fn ensure_names_free<'a>(models: impl Iterator<Item = &'a ModelSpec>, spec: &ModelSpec) -> anyhow::Result<()> {
    for other in models.filter(|other| other.name != spec.name) {
        for adapter in &spec.adapters {
            let (name, model) = (&adapter.name, &other.name);
            let free = all_names(other).all(|taken| taken != name);
            ensure!(free, "model {model:?} already answers to {name:?}; give the adapter another name");
        }
        for name in names(spec) {
            let free = all_names(other).all(|taken| taken != name);
            ensure!(free, "model {:?} already answers to {name:?}; choose another --served-model-name", other.name);
        }
    }
    Ok(())
}

/// The write that [`save`] makes, as part of a larger batch.
pub fn stage(batch: &mut Batch, view: &View, mut spec: ModelSpec) -> ModelSpec {
    // The status of a model that was just removed must not pass for this one's.
    let reported = view.model_status.get(&spec.name).map(|status| status.generation);
    let stored = view.models.get(&spec.name).map(|old| old.generation);
    spec.generation = reported.max(stored).unwrap_or(0).saturating_add(1);
    batch.require::<ModelSpec>(&spec.name, view.revision_of::<ModelSpec>(&spec.name));
    batch.put(&spec);
    spec
}

/// Whether [`save`] failed only because the record, or the store itself, was new since the view.
pub fn is_conflict(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(StoreError::Conflict))
}

/// With those of its adapters.
pub fn all_names(spec: &ModelSpec) -> impl Iterator<Item = &String> {
    names(spec).chain(spec.adapters.iter().map(|adapter| &adapter.name))
}

pub fn names(spec: &ModelSpec) -> impl Iterator<Item = &String> {
    [&spec.name].into_iter().chain(&spec.aliases)
}

#[cfg(test)]
pub mod tests {
    use flotilla_cluster::{AdapterSpec, ModelOptions};
    use tempfile::TempDir;

    use super::*;

    const NAME: &str = "model";

    /// A model with room for adapters, which passes its check for as long as the folder is there.
    pub fn adaptable() -> (TempDir, ModelSpec) {
        let folder = TempDir::new().unwrap();
        let config = r#"{"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 64,
            "intermediate_size": 64, "vocab_size": 512}"#;
        std::fs::write(folder.path().join("config.json"), config).unwrap();
        let options = ModelOptions { load_format: LoadFormat::Dummy, max_loras: 1, ..ModelOptions::default() };
        let source = folder.path().to_str().unwrap().into();
        (folder, ModelSpec { name: NAME.into(), source, options, ..ModelSpec::default() })
    }

    pub async fn stored(cluster: &Cluster) -> ModelSpec {
        cluster.snapshot().await.unwrap().models[NAME].clone()
    }

    /// Leaves the record as `adapter add` does.
    pub async fn add_adapter(cluster: &Cluster, name: &str) {
        let mut spec = stored(cluster).await;
        spec.adapters.push(AdapterSpec { name: name.into(), digest: "1".into(), rank: 8, ..AdapterSpec::default() });
        cluster.put(&spec).await.unwrap();
    }
}
