//! `coordinator --models-file`: keeps a cluster's models as a file lists them.

mod apply;
mod parse;

use std::{convert::Infallible, fs, path::PathBuf, time::Duration};

use anyhow::Context;
use flotilla_cluster::{Cluster, Link, ModelSpec, store::StoreError};
use tokio::time::{Instant, sleep};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Between attempts at a checkpoint that cannot be read.
const RETRY_DELAY: Duration = Duration::from_secs(15);

pub struct ModelsFile {
    path: PathBuf,
    requests: Vec<ModelSpec>,
    /// The content that was last acted on, and that of the last look. `Err` is why it could not be read.
    taken: Result<String, String>,
    seen: Result<String, String>,
}

impl ModelsFile {
    pub fn open(path: PathBuf) -> anyhow::Result<Self> {
        let text =
            fs::read_to_string(&path).with_context(|| format!("cannot read --models-file {}", path.display()))?;
        let requests = parse::parse(&text).with_context(|| format!("--models-file {}", path.display()))?;
        Ok(Self { path, requests, taken: Ok(text.clone()), seen: Ok(text) })
    }

    /// Applies the file when this coordinator begins to lead, and when it changes. Only the leader does, so that
    /// coordinators with different files, as in a rollout, do not undo each other's work.
    pub async fn follow(mut self, cluster: &Cluster, coordinator: &str) -> Infallible {
        let (changes, mut due) = (cluster.view(), Some(Instant::now()));
        loop {
            let leads = {
                let view = changes.borrow();
                view.link == Link::Live && view.leader.as_deref() == Some(coordinator)
            };
            if self.reload() || !leads {
                due = Some(Instant::now());
            }
            if leads && due.is_some_and(|time| time <= Instant::now()) {
                match apply::apply(cluster, &self.requests).await {
                    Ok(is_complete) => due = (!is_complete).then(|| Instant::now() + RETRY_DELAY),
                    Err(StoreError::Conflict) => {}
                    Err(error) => tracing::warn!("cannot apply {} yet: {error}", self.path.display()),
                }
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Whether there is a new list. Content counts once it has been seen twice, since an editor may be halfway through
    /// writing it.
    fn reload(&mut self) -> bool {
        let content = fs::read_to_string(&self.path).map_err(|error| error.to_string());
        if std::mem::replace(&mut self.seen, content) != self.seen || self.seen == self.taken {
            return false;
        }
        self.taken = self.seen.clone();
        let parsed = self.taken.clone().map_err(anyhow::Error::msg).and_then(|text| parse::parse(&text));
        let keep = |error: &anyhow::Error| tracing::error!("ignoring the change to {}: {error:#}", self.path.display());
        parsed.inspect_err(keep).map(|requests| self.requests = requests).is_ok()
    }
}
