//! One model's part of the standard Hugging Face cache, which other programs share.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::{Error, Result};

pub(super) struct Cache {
    root: PathBuf,
    locks: PathBuf,
}

pub(super) fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub(super) fn unwritable(path: &Path, cause: &io::Error) -> Error {
    Error::file(path, format!("cannot be written: {cause}; make room there, or set HF_HOME to another folder"))
}

impl Cache {
    pub fn new(cache: &Path, model: &str) -> Self {
        let folder = format!("models--{}", model.replace('/', "--"));
        Self { root: cache.join(&folder), locks: cache.join(".locks").join(folder) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.root.join("blobs").join(etag)
    }

    /// The commit that this revision was last seen at.
    pub fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let text = fs::read_to_string(self.root.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    pub fn remember(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        replace(&self.root.join("refs").join(revision), |draft| fs::write(draft, commit))
    }

    /// Gives a blob its name in a snapshot.
    pub fn link(&self, commit: &str, file: &str, etag: &str) -> Result<()> {
        let depth = 1 + Path::new(file).components().count();
        let target = format!("{}blobs/{etag}", "../".repeat(depth));
        replace(&self.snapshot(commit).join(file), |draft| {
            // Some network and FAT file systems have no links.
            std::os::unix::fs::symlink(target, draft).or_else(|_| fs::copy(self.blob(etag), draft).map(drop))
        })
    }

    /// Waits until no other process is downloading this blob, and keeps them out until the result is dropped.
    pub async fn lock(&self, file: &str, etag: &str) -> Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        create_parent(&path)?;
        create_parent(&self.blob(etag))?;
        let lock = File::options().create(true).append(true).open(&path).map_err(|error| unwritable(&path, &error))?;
        let mut announced = false;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(lock),
                Err(TryLockError::Error(error)) => return Err(unwritable(&path, &error)),
                Err(TryLockError::WouldBlock) if announced => tokio::time::sleep(Duration::from_millis(100)).await,
                Err(TryLockError::WouldBlock) => {
                    tracing::info!(file, "waiting for another process to finish downloading");
                    announced = true;
                }
            }
        }
    }
}

fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(|error| unwritable(parent, &error)))
}

/// Readers see the old entry or the new one, never a part of it.
pub(super) fn replace(path: &Path, write: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    create_parent(path)?;
    let draft = path.with_added_extension(format!("{}.draft", std::process::id()));
    // A killed process may have left it, and in containers the same process id comes round again.
    let _ = fs::remove_file(&draft);
    write(&draft).and_then(|()| fs::rename(&draft, path)).map_err(|error| unwritable(path, &error))
}
