//! Fetches the two files of a PEFT adapter.

use indicatif::{MultiProgress, ProgressDrawTarget};

use super::{Cache, Fetch, Progress, RETRIES, Remote, Settings, find, is_model_name};
use crate::checkpoint::adapter::{CONFIG, NO_WEIGHTS, WEIGHTS};
use crate::checkpoint::weights::is_inside;
use crate::{Checkpoint, Error, Result};

pub async fn fetch_adapter(settings: &Settings, name: &str, revision: &str) -> Result<Checkpoint> {
    let refuse = |problem: String| Error::unavailable(name, problem);
    if !is_model_name(name) || !is_inside(revision) {
        return Err(refuse(format!("there is no such folder, and it is not a Hub name with a revision {revision:?}")));
    }
    let cache = Cache::new(&settings.cache, name);
    let at =
        |commit: String| Checkpoint { name: name.into(), folder: cache.snapshot(&commit), commit, gguf_file: None };
    let is_whole = |found: &Checkpoint| [CONFIG, WEIGHTS].iter().all(|file| found.folder.join(file).exists());
    let cached = cache.commit(revision).map(at).filter(is_whole);
    if settings.offline || cached.as_ref().is_some_and(|found| found.commit == revision) {
        return cached.ok_or_else(|| refuse(format!("revision {revision:?} is not cached, and HF_HUB_OFFLINE is set")));
    }

    let remote = Remote::new(settings, name)?;
    let checkpoint = match (find(&remote, revision, CONFIG, if cached.is_some() { 0 } else { RETRIES }).await, cached) {
        (Ok(Some(config)), _) => at(config.commit),
        (Ok(None), _) => {
            return Err(refuse(format!(
                "there is no such folder, and the Hub has no {CONFIG} for it at revision {revision:?}; check the name"
            )));
        }
        (Err(error), Some(found)) => {
            tracing::warn!(commit = found.commit, "using the cached copy: {error}");
            return Ok(found);
        }
        (Err(error), None) => return Err(error),
    };
    let target = if settings.show_progress { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
    let (progress, bars) = (&Progress::default(), MultiProgress::with_draw_target(target));
    let fetch = Fetch { remote, cache, checkpoint, progress, bars };
    if let Some(missing) = fetch.get_all([CONFIG, WEIGHTS]).await?.first() {
        return Err(refuse(format!("it has no {missing}; {NO_WEIGHTS}")));
    }
    fetch.cache.remember(revision, &fetch.checkpoint.commit)?;
    Ok(fetch.checkpoint)
}
