//! Checks a model's adapters, and pins each to its content.

use std::collections::HashSet;

use anyhow::{Context, ensure};
use flotilla_cluster::{AdapterSpec, ModelOptions, ModelSpec};
use flotilla_models::Checkpoint;

const HIGHEST_RANK: u32 = 256;

/// Reads those that are not pinned yet, and settles the highest rank if it was left open.
pub async fn pin(mut spec: ModelSpec, model: &Checkpoint) -> anyhow::Result<ModelSpec> {
    let mut taken: HashSet<_> = crate::catalog::names(&spec).cloned().collect();
    for adapter in &mut spec.adapters {
        let name = adapter.name.clone();
        ensure!(taken.insert(name.clone()), "the name {name:?} is taken; give the adapter another");
        ensure!(
            spec.options.max_loras > 0,
            "model {:?} has no room for adapter {name:?}; give the model --enable-lora, or a --max-loras above 0",
            spec.name
        );
        if !adapter.is_pinned() {
            read(adapter, model).await.with_context(|| format!("cannot use adapter {name:?}"))?;
        }
        let (rank, highest) = (adapter.rank, spec.options.max_lora_rank.unwrap_or(HIGHEST_RANK));
        ensure!(
            rank <= HIGHEST_RANK,
            "adapter {name:?} has rank {rank}; above {HIGHEST_RANK}, merge it into its model"
        );
        ensure!(rank <= highest, "adapter {name:?} has rank {rank}; raise the model's --max-lora-rank from {highest}");
    }
    if spec.options.max_loras > 0 {
        let needed = spec.adapters.iter().map(|adapter| adapter.rank).fold(ModelOptions::USUAL_LORA_RANK, u32::max);
        spec.options.max_lora_rank.get_or_insert(needed);
    }
    Ok(spec)
}

async fn read(adapter: &mut AdapterSpec, model: &Checkpoint) -> anyhow::Result<()> {
    let (files, model) = (Checkpoint::fetch_adapter(&adapter.source, adapter.commit.as_deref()).await?, model.clone());
    adapter.source = files.name().to_owned();
    adapter.commit = Some(files.commit().to_owned()).filter(|commit| !commit.is_empty());
    let read = tokio::task::spawn_blocking(move || files.adapter(&model.adapter_targets()?)).await??;
    adapter.rank = read.rank().try_into().unwrap_or(u32::MAX);
    adapter.digest = read.digest;
    Ok(())
}

/// So that one bad adapter in a models file does not take the model's others away. `None` if no adapter is to blame.
pub async fn without_faulty(spec: ModelSpec) -> Option<ModelSpec> {
    let check = async |adapters| crate::catalog::check(ModelSpec { adapters, ..spec.clone() }).await.map(|it| it.0);
    check(Vec::new()).await.ok()?;
    let mut sound = Vec::new();
    for adapter in &spec.adapters {
        sound.extend(check(vec![adapter.clone()]).await.into_iter().flat_map(|checked| checked.adapters));
    }
    Some(if sound.is_empty() { spec } else { check(sound).await.unwrap_or(spec) })
}

/// Each of `more` takes the place of any with its name.
pub fn replace(spec: &mut ModelSpec, more: Vec<AdapterSpec>) {
    spec.adapters.retain(|old| more.iter().all(|new| new.name != old.name));
    spec.adapters.extend(more);
}

/// The adapters for a model that is declared anew. Those from the Hub stay at their commits, and those that were
/// added by a command stay for as long as the checkpoint does, and there is room.
pub fn inherited(request: &ModelSpec, stored: Option<&ModelSpec>) -> Vec<AdapterSpec> {
    let Some(stored) = stored else { return request.adapters.clone() };
    let declared = stored.declared.as_ref().map_or(&[][..], |old| &old.adapters);
    let at_same_commit = |asked: &AdapterSpec| {
        let old = stored.adapters.iter().find(|old| old.name == asked.name && old.source == asked.source);
        let commit = old.filter(|_| declared.contains(asked)).unwrap_or(asked).commit.clone();
        AdapterSpec { commit, ..asked.clone() }
    };
    let stays = |_: &&AdapterSpec| request.options.max_loras > 0 && request.source == adapted_source(stored);
    request.adapters.iter().map(at_same_commit).chain(added(stored, request).filter(stays).cloned()).collect()
}

/// Gives `spec`, whose declaration is faulty, the adapters that commands added: the earlier version goes on serving.
pub fn hold_over(spec: &mut ModelSpec, request: &ModelSpec, stored: &ModelSpec) {
    let added: Vec<_> = added(stored, request).cloned().collect();
    spec.adapted_source = (!added.is_empty()).then(|| adapted_source(stored).to_owned());
    replace(spec, added);
}

/// An adapter that could not be read keeps the content that it had.
pub fn keep_pins(spec: &mut ModelSpec, stored: &ModelSpec) {
    for adapter in spec.adapters.iter_mut().filter(|adapter| !adapter.is_pinned()) {
        if let Some(old) = stored.adapters.iter().find(|old| old.name == adapter.name && old.is_pinned()) {
            adapter.clone_from(old);
        }
    }
}

/// Those that neither the earlier declaration nor the new one names.
fn added<'a>(stored: &'a ModelSpec, request: &'a ModelSpec) -> impl Iterator<Item = &'a AdapterSpec> {
    let declared = stored.declared.iter().flat_map(|old| &old.adapters).chain(&request.adapters);
    stored.adapters.iter().filter(move |old| declared.clone().all(|other| other.name != old.name))
}

fn adapted_source(stored: &ModelSpec) -> &str {
    stored.adapted_source.as_ref().unwrap_or(&stored.declared.as_deref().unwrap_or(stored).source)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn model(adapters: &[(&str, Option<&str>)]) -> ModelSpec {
        let adapter = |&(name, commit): &(&str, Option<&str>)| AdapterSpec {
            name: name.into(),
            commit: commit.map(Into::into),
            ..AdapterSpec::default()
        };
        let options = ModelOptions { max_loras: 1, ..ModelOptions::default() };
        ModelSpec { adapters: adapters.iter().map(adapter).collect(), options, ..ModelSpec::default() }
    }

    #[test]
    fn a_new_declaration_keeps_commits_and_what_was_added_by_a_command() {
        let declared = Some(Box::new(model(&[("kept", None), ("moved", Some("v1")), ("dropped", None)])));
        let pinned = [("kept", Some("c1")), ("moved", Some("c2")), ("dropped", None), ("added", Some("c3"))];
        let (stored, request) =
            (ModelSpec { declared, ..model(&pinned) }, model(&[("kept", None), ("moved", Some("v2"))]));
        assert_eq!(inherited(&request, Some(&stored)), model(&[pinned[0], ("moved", Some("v2")), pinned[3]]).adapters);
        assert_eq!(inherited(&ModelSpec { source: "other".into(), ..model(&[]) }, Some(&stored)), []);
    }
}
