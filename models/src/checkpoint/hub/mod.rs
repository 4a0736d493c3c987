//! Fetches one commit of a model from the Hugging Face Hub into the standard cache.

mod adapter;
mod cache;
mod download;
mod gguf;
#[cfg(test)]
mod mock;
mod progress;
mod remote;
mod settings;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

pub(super) use adapter::fetch_adapter;
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::{MultiProgress, ProgressDrawTarget};
pub use progress::Progress;
pub(super) use settings::Settings;

use self::cache::Cache;
use self::remote::{Failure, Remote, RemoteFile};
use super::gguf::header_copy;
use super::{CONFIG, Checkpoint, Files, generation, pooling, processor, tokenizer, vocabulary, weights};
use crate::{Error, Result, quantisation};

const FILES_AT_ONCE: usize = 8;
const RETRIES: u32 = 2;

/// `owner/name`, or a bare name as the oldest models have. A GGUF file's name or type may follow.
pub(super) fn is_model_name(text: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter))
    };
    let (repository, _) = split_name(text);
    repository.split('/').count() <= 2 && repository.split('/').all(is_part)
}

/// The repository, and the names under which to look for the file that describes the model.
fn split_name(model: &str) -> (&str, Vec<String>) {
    gguf::split_name(model).unwrap_or_else(|| (model, vec![CONFIG.to_owned()]))
}

fn at_commit(model: &str, cache: &Cache, commit: String, described_in: String) -> Checkpoint {
    let gguf_file = Some(described_in).filter(|name| name != CONFIG);
    Checkpoint { name: model.to_owned(), folder: cache.snapshot(&commit), commit, gguf_file }
}

pub(super) fn cached(settings: &Settings, model: &str, revision: &str) -> Result<Checkpoint> {
    let (repository, names) = split_name(model);
    let cache = Cache::new(&settings.cache, repository);
    let found = cache.commit(revision).and_then(|commit| {
        let is_there = |path: PathBuf| path.exists() || header_copy(&path).exists();
        let name = names.into_iter().find(|name| is_there(cache.snapshot(&commit).join(name)));
        let name = name.or_else(|| gguf::cached_of_type(model, &cache.snapshot(&commit)))?;
        Some(at_commit(model, &cache, commit, name))
    });
    found.ok_or_else(|| {
        let place = settings.cache.display();
        Error::unavailable(model, format!("revision {revision:?} is not in the cache at {place}"))
    })
}

pub(super) async fn fetch(
    settings: &Settings,
    model: &str,
    revision: &str,
    files: Files,
    progress: &Progress,
) -> Result<Checkpoint> {
    if !weights::is_inside(revision) {
        return Err(Error::unavailable(model, format!("{revision:?} is not the name of a branch, tag or commit")));
    }
    let from_cache = cached(settings, model, revision).and_then(|checkpoint| checkpoint.checked(files));
    if settings.offline {
        return from_cache.map_err(|error| error.with_note("HF_HUB_OFFLINE is set, so nothing was downloaded"));
    }
    let (repository, names) = split_name(model);
    let remote = Remote::new(settings, repository)?;
    // With a copy to fall back on, a dead network is not worth waiting for.
    let retries = if from_cache.is_ok() { 0 } else { RETRIES };
    let config = match find_any(&remote, revision, &names, retries).await.transpose() {
        Some(outcome) => outcome,
        None => gguf::find_listed(&remote, model, revision, &names[0], retries).await,
    };
    let RemoteFile { commit, name, .. } = match (config, from_cache) {
        (Ok(config), _) => config,
        (Err(error), Ok(checkpoint)) => {
            tracing::warn!(commit = checkpoint.commit, "using the cached copy: {error}");
            return Ok(checkpoint);
        }
        (Err(error), Err(_)) => return Err(error),
    };

    let cache = Cache::new(&settings.cache, repository);
    let target = if settings.show_progress { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
    let checkpoint = at_commit(model, &cache, commit, name);
    let fetch = Fetch { remote, cache, checkpoint, progress, bars: MultiProgress::with_draw_target(target) };
    match &fetch.checkpoint.gguf_file {
        Some(name) => fetch.gguf(name, files).await?,
        None => {
            if let Err(error) = fetch.safetensors(files).await {
                return Err(fetch.pointing_to_gguf(error).await);
            }
        }
    }
    if files == Files::Config {
        // The revision is not remembered, since it would name a commit that cannot be served offline.
        return Ok(fetch.checkpoint);
    }
    let checkpoint = fetch.checkpoint.checked(files)?;
    // Last, so that an interrupted update leaves the revision at a commit that is whole.
    fetch.cache.remember(revision, &checkpoint.commit)?;
    Ok(checkpoint)
}

async fn find_any(remote: &Remote<'_>, revision: &str, names: &[String], retries: u32) -> Result<Option<RemoteFile>> {
    for name in names {
        if let Some(file) = find(remote, revision, name, retries).await? {
            return Ok(Some(file));
        }
    }
    Ok(None)
}

async fn find(remote: &Remote<'_>, revision: &str, name: &str, retries: u32) -> Result<Option<RemoteFile>> {
    let mut failures = 0;
    loop {
        match remote.find(revision, name).await {
            Err(Failure::Passing(_)) if failures < retries => {
                tokio::time::sleep(remote.settings.retry_delay * (1 << failures)).await;
                failures += 1;
            }
            outcome => return outcome.map_err(|failure| remote.give_up(name, failure)),
        }
    }
}

struct Fetch<'a> {
    remote: Remote<'a>,
    cache: Cache,
    checkpoint: Checkpoint,
    progress: &'a Progress,
    bars: MultiProgress,
}

impl Fetch<'_> {
    /// A model that we cannot run is refused here, before its weights are downloaded.
    async fn safetensors(&self, files: Files) -> Result<()> {
        self.get_all([CONFIG].into_iter().chain(quantisation::FILES)).await?;
        if !files.are_a_drafts() {
            self.checkpoint.architecture()?;
        }
        if matches!(files, Files::Metadata | Files::WithWeights) {
            self.metadata().await?;
        }
        if files.has_weights() {
            self.weights().await?;
        }
        Ok(())
    }

    async fn metadata(&self) -> Result<()> {
        let others = [vocabulary::JSON, generation::GENERATION_CONFIG, pooling::MODULES];
        let missing = self.get_all(tokenizer::FILES.into_iter().chain(others)).await?;
        for name in self.checkpoint.pooling_files() {
            self.get(&name).await?;
        }
        if missing.contains(&vocabulary::JSON) {
            self.get_all(vocabulary::OTHER_FORMATS).await?;
            self.checkpoint.tokenizer_file()?;
        }
        if self.checkpoint.architecture()?.vision.is_some() {
            self.get_all(processor::FILES).await?;
        }
        Ok(())
    }

    async fn weights(&self) -> Result<()> {
        let fail = |problem: String| Err(Error::unavailable(self.remote.model, problem));
        if !self.get_all([weights::SINGLE_FILE, weights::INDEX]).await?.contains(&weights::SINGLE_FILE) {
            let others: Vec<_> = self.checkpoint.beside_single_file().collect();
            return self.get_all(others.iter().map(String::as_str)).await.map(drop);
        }
        let Some(shards) = self.checkpoint.indexed_files()? else {
            if let Some(name) = self.checkpoint.gptq_file()?
                && self.get(&name).await?
            {
                return Ok(());
            }
            for pickle in weights::PICKLES {
                if find(&self.remote, &self.checkpoint.commit, pickle, RETRIES).await?.is_some() {
                    return fail(format!("it has {pickle}: {}", weights::PICKLE_CURE));
                }
            }
            let (single, index) = (weights::SINGLE_FILE, weights::INDEX);
            return fail(format!("it has neither {single} nor {index}; use a model with safetensors weights"));
        };
        match self.get_all(shards.iter().map(String::as_str)).await?.first() {
            Some(shard) => fail(format!("{} lists {shard}, which the Hub lacks; try another revision", weights::INDEX)),
            None => Ok(()),
        }
    }

    /// Returns the names that the Hub does not have.
    async fn get_all<'n>(&self, names: impl IntoIterator<Item = &'n str>) -> Result<Vec<&'n str>> {
        // All are listed before any is downloaded, so that progress has its total from the start.
        let find = |name| async move { Ok((name, find(&self.remote, &self.checkpoint.commit, name, RETRIES).await?)) };
        let lookups: Vec<_> = names.into_iter().map(find).collect();
        let found: Vec<_> = stream::iter(lookups).buffered(FILES_AT_ONCE).try_collect().await?;
        let (mut missing, mut downloads) = (Vec::new(), Vec::new());
        for (name, file) in found {
            let Some(file) = file else {
                missing.push(name);
                continue;
            };
            let file = RemoteFile { commit: self.checkpoint.commit.clone(), ..file };
            self.progress.expect(&self.cache.blob(&file.etag), file.size.unwrap_or(0));
            downloads.push(async move { download::download(&self.remote, &self.cache, &file, &self.bars).await });
        }
        stream::iter(downloads).buffer_unordered(FILES_AT_ONCE).try_collect::<()>().await?;
        Ok(missing)
    }

    /// Returns whether the Hub has the file.
    async fn get(&self, name: &str) -> Result<bool> {
        Ok(self.get_all([name]).await?.is_empty())
    }
}
