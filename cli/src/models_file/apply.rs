//! Writes the difference between a list of models and the cluster's.

use flotilla_cluster::{Batch, Cluster, ModelSpec, View, store::StoreError};
use futures::future::join_all;

use crate::{adapters, catalog};

/// Returns whether every model is now as listed. A model that no file ever listed is left alone.
pub async fn apply(cluster: &Cluster, requests: &[ModelSpec]) -> Result<bool, StoreError> {
    let view = cluster.snapshot().await?;
    let is_listed = |name: &String| requests.iter().any(|request| request.name == *name);
    let removed: Vec<_> = view.models.values().filter(|old| old.from_file && !is_listed(&old.name)).collect();
    let is_applied = |request: &&ModelSpec| {
        view.models.get(&request.name).is_some_and(|old| old.from_file && !old.unchecked && declares(old, request))
    };
    let changed = join_all(requests.iter().filter(|it| !is_applied(it)).map(|request| resolve(&view, request))).await;

    // All in one batch, so that a name can pass from one model to another.
    let is_kept = |old: &&ModelSpec| removed.iter().copied().chain(&changed).all(|other| other.name != old.name);
    let kept: Vec<_> = view.models.values().filter(is_kept).collect();
    let (mut batch, mut is_complete) = (Batch::default(), true);
    for old in &removed {
        tracing::info!("removing model {:?}, which the models file no longer lists", old.name);
        batch.delete::<ModelSpec>(&old.name);
        commit_if_full(cluster, &mut batch).await?;
    }
    for spec in &changed {
        is_complete &= !spec.unchecked;
        let stored = view.models.get(&spec.name);
        if let Err(error) = catalog::ensure_names_free(kept.iter().copied(), spec) {
            tracing::error!("cannot apply model {:?} of the models file: {error}", spec.name);
            is_complete = false;
        } else if stored.is_none_or(|old| *old != ModelSpec { generation: old.generation, ..spec.clone() }) {
            tracing::info!("applying model {:?} of the models file", spec.name);
            catalog::stage(&mut batch, &view, spec.clone());
            commit_if_full(cluster, &mut batch).await?;
        }
    }
    if !batch.is_empty() {
        cluster.commit(batch).await?;
    }
    Ok(is_complete)
}

async fn commit_if_full(cluster: &Cluster, batch: &mut Batch) -> Result<(), StoreError> {
    if batch.len() == Batch::MOST {
        cluster.commit(std::mem::take(batch)).await?;
    }
    Ok(())
}

fn declares(spec: &ModelSpec, request: &ModelSpec) -> bool {
    spec.declared.as_deref() == Some(request)
}

/// A model that fails its check is stored all the same. The leader then shows the cause wherever operators and clients
/// look, and an earlier version keeps serving.
async fn resolve(view: &View, request: &ModelSpec) -> ModelSpec {
    let wanted = ModelSpec {
        commit: pinned_commit(view, request).or_else(|| request.commit.clone()),
        declared: Some(Box::new(request.clone())),
        from_file: true,
        adapters: adapters::inherited(request, view.models.get(&request.name)),
        ..request.clone()
    };
    match catalog::check(wanted.clone()).await {
        Ok((spec, _)) => spec,
        Err(error) => {
            tracing::error!("model {:?} of the models file cannot be served: {error:#}", request.name);
            let (sound, stored) = (adapters::without_faulty(wanted.clone()).await, view.models.get(&request.name));
            let (is_model_faulty, mut spec) = (sound.is_none(), sound.unwrap_or(wanted));
            if let Some(stored) = stored {
                if is_model_faulty {
                    adapters::hold_over(&mut spec, request, stored);
                }
                adapters::keep_pins(&mut spec, stored);
            }
            ModelSpec { unchecked: true, ..spec }
        }
    }
}

/// Changing an option, or undoing a mistake, must not move the model to wherever its branch has gone since.
fn pinned_commit(view: &View, request: &ModelSpec) -> Option<String> {
    let proven = view.model_status.get(&request.name).and_then(|status| status.proven.as_ref());
    let is_same_checkpoint = |old: &&ModelSpec| {
        let asked = old.declared.as_ref().map(|it| (&it.source, &it.commit));
        !old.unchecked && old.source == request.source && asked == Some((&request.source, &request.commit))
    };
    view.models.get(&request.name).into_iter().chain(proven).find(is_same_checkpoint)?.commit.clone()
}

#[cfg(test)]
mod tests {
    use flotilla_cluster::{AdapterSpec, ModelOptions};

    use super::*;
    use crate::catalog::tests::{adaptable, add_adapter, stored};

    /// Whether the line passed, and the model's adapters that routers then offer.
    async fn outcome(cluster: &Cluster, line: &ModelSpec) -> (bool, Vec<String>) {
        let is_complete = apply(cluster, std::slice::from_ref(line)).await.unwrap();
        let offered = stored(cluster).await.adapters.into_iter().filter(AdapterSpec::is_pinned);
        (is_complete, offered.map(|adapter| adapter.name).collect())
    }

    #[tokio::test]
    async fn an_added_adapter_outlasts_any_faulty_line_but_not_another_checkpoint() {
        let ((_folder, good), (_other_folder, other), cluster) = (adaptable(), adaptable(), Cluster::in_process());
        let mistyped = |source: &str| ModelSpec { source: source.into(), ..good.clone() };
        let too_deep = ModelOptions { pp: Some(99), max_loras: 0, ..good.options.clone() };
        outcome(&cluster, &good).await;
        add_adapter(&cluster, "added").await;
        for line in [mistyped("/no/such"), mistyped("/nor/this"), ModelSpec { options: too_deep, ..other.clone() }] {
            assert_eq!(outcome(&cluster, &line).await, (false, vec!["added".into()]));
            let before = stored(&cluster).await;
            outcome(&cluster, &line).await;
            assert_eq!(stored(&cluster).await, before, "trying again writes nothing");
        }
        assert_eq!(outcome(&cluster, &good).await, (true, vec!["added".into()]));
        assert_eq!(stored(&cluster).await.adapted_source, None);

        outcome(&cluster, &mistyped("/no/such")).await;
        assert_eq!(outcome(&cluster, &other).await, (true, vec![]));
    }

    #[tokio::test]
    async fn a_listed_adapter_keeps_its_content_through_a_faulty_line() {
        let ((_folder, good), cluster) = (adaptable(), Cluster::in_process());
        let listed = AdapterSpec { name: "listed".into(), source: "/gone".into(), ..AdapterSpec::default() };
        outcome(&cluster, &good).await;
        add_adapter(&cluster, "listed").await;
        let (line, before) = (ModelSpec { adapters: vec![listed], ..good }, stored(&cluster).await);
        cluster.put(&ModelSpec { declared: Some(Box::new(line.clone())), ..before.clone() }).await.unwrap();

        assert!(!outcome(&cluster, &ModelSpec { source: "/no/such".into(), ..line }).await.0);
        assert_eq!(stored(&cluster).await.adapters, before.adapters);
    }
}
