//! Brings checkpoints into this machine's cache. A download outlives the epoch that asked for it.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use flotilla_models::{Checkpoint, Files, Progress};
use tokio::runtime;
use tokio::sync::watch;

use crate::error::{Error, Result};
use crate::lock;

/// How long a download goes on while nobody waits for it.
const UNWANTED_TIME: Duration = Duration::from_secs(30);

/// `None` until the download has ended.
type Outcome = Option<Result<(), String>>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Wanted {
    pub model: String,
    /// Empty for a folder.
    pub commit: String,
    pub files: Files,
}

#[derive(Clone, Default)]
pub struct Downloads {
    running: Arc<Mutex<HashMap<Wanted, Running>>>,
}

struct Running {
    outcome: watch::Sender<Outcome>,
    progress: Progress,
}

pub struct Download {
    outcome: watch::Receiver<Outcome>,
    pub progress: Progress,
}

impl Wanted {
    /// Fails unless all of it is on this machine.
    pub fn open(&self) -> Result<Checkpoint> {
        let checkpoint = Checkpoint::open(&self.model, &self.commit)?;
        if self.files.has_weights() {
            checkpoint.weight_files()?;
        }
        Ok(checkpoint)
    }
}

impl Downloads {
    /// Starts or joins the download, unless the files are here already. It reads the disk.
    pub fn request(&self, wanted: &Wanted) -> Result<Option<Download>> {
        match wanted.open() {
            Err(_) if !wanted.commit.is_empty() => {}
            opened => return opened.map(|_| None),
        }
        let mut running = lock(&self.running);
        let running = match running.entry(wanted.clone()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(
                self.start(wanted.clone())
                    .map_err(|error| Error::Setup(format!("cannot start a download: {error}")))?,
            ),
        };
        Ok(Some(Download { outcome: running.outcome.subscribe(), progress: running.progress.clone() }))
    }

    /// On a thread of its own: TLS and a slow disk must delay neither heartbeats nor steps.
    fn start(&self, wanted: Wanted) -> std::io::Result<Running> {
        let (outcome, progress) = (watch::Sender::new(None), Progress::default());
        let download = self.clone().run(wanted, outcome.clone(), progress.clone());
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        std::thread::Builder::new().name("download".into()).spawn(move || runtime.block_on(download))?;
        Ok(Running { outcome, progress })
    }

    async fn run(self, wanted: Wanted, outcome: watch::Sender<Outcome>, progress: Progress) {
        let unwanted = async {
            loop {
                outcome.closed().await;
                tokio::time::sleep(UNWANTED_TIME).await;
                if outcome.is_closed() {
                    break;
                }
            }
        };
        let ended = tokio::select! {
            fetched = Checkpoint::fetch_commit(&wanted.model, &wanted.commit, wanted.files, &progress) => {
                fetched.map(drop).map_err(|error| error.to_string())
            }
            () = unwanted => Err("the download was given up".to_owned()),
        };
        lock(&self.running).remove(&wanted);
        outcome.send_replace(Some(ended));
    }
}

impl Download {
    pub fn outcome(&self) -> Option<Result<()>> {
        self.outcome.borrow().clone().map(|outcome| outcome.map_err(Error::Setup))
    }

    pub async fn finish(mut self) -> Result<()> {
        let _ = self.outcome.wait_for(Option::is_some).await;
        self.outcome().unwrap_or_else(|| Err(Error::Setup("the worker is stopping".into())))
    }
}
