//! Values that follow the files that they were made from.

use std::{
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::{Arc, PoisonError, RwLock},
    thread,
    time::Duration,
};

use super::{Result, SecurityError};

/// Contents are compared, not times or events, so it works on any file system and however a file is replaced.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_FILE_BYTES: u64 = 16 << 20;

#[derive(Clone, PartialEq)]
pub struct File {
    pub path: PathBuf,
    bytes: Vec<u8>,
}

impl File {
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let read = fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
        if read.map_err(unreadable(path))? as u64 > MAX_FILE_BYTES {
            return Err(SecurityError::file(path, "is too large to hold keys or certificates"));
        }
        Ok(Self { path: path.to_owned(), bytes })
    }

    /// The files in a folder, by name, without the hidden ones in which Kubernetes keeps a Secret's versions.
    pub fn read_folder(folder: &Path) -> Result<Vec<Self>> {
        let entries = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let entries = entries.map_err(unreadable(folder))?;
        let shown = entries.iter().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
        let mut paths: Vec<_> = shown.map(fs::DirEntry::path).filter(|path| path.is_file()).collect();
        paths.sort();
        paths.iter().map(|path| Self::read(path)).collect()
    }

    pub fn text(&self) -> Result<&str> {
        let text = str::from_utf8(&self.bytes).map_err(|_| self.error("is not text in UTF-8"))?;
        Ok(text.trim_start_matches('\u{feff}'))
    }

    pub fn error(&self, complaint: impl std::fmt::Display) -> SecurityError {
        SecurityError::file(&self.path, complaint)
    }
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> SecurityError {
    move |error| SecurityError::file(path, format!("cannot be read: {error}"))
}

/// A value that is made again when its files change, and kept if the new ones are bad. Clones share it.
pub struct Reloading<T>(Arc<RwLock<Arc<T>>>);

impl<T> Clone for Reloading<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Send + Sync + 'static> Reloading<T> {
    pub fn fixed(value: T) -> Self {
        Self(Arc::new(RwLock::new(Arc::new(value))))
    }

    /// `what` names the value in logs. Only the first `read` and `parse` must succeed.
    pub fn follow<Files: PartialEq + Send + 'static>(
        what: &'static str,
        read: impl Fn() -> Result<Files> + Send + 'static,
        parse: impl Fn(&Files) -> Result<T> + Send + 'static,
    ) -> Result<Self> {
        let unusable = |cause: &dyn std::fmt::Display| SecurityError::new(format!("cannot use {what}: {cause}"));
        let files = read().map_err(|error| unusable(&error))?;
        let value = Self::fixed(parse(&files).map_err(|error| unusable(&error))?);
        let slot = Arc::downgrade(&value.0);
        let poll = move || {
            let read = || read().map_err(|error| error.to_string());
            let (mut handled, mut changed) = (Ok(files), None);
            loop {
                thread::sleep(POLL_INTERVAL);
                let Some(slot) = slot.upgrade() else { return };
                let (now, before) = (read(), changed.take());
                if now == handled {
                    continue;
                }
                // Only what two polls agree on counts: a file may be half written, or ahead of its companion.
                if before.as_ref() != Some(&now) {
                    changed = Some(now);
                    continue;
                }
                match now.as_ref().map_err(SecurityError::new).and_then(&parse) {
                    Ok(fresh) => {
                        *slot.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(fresh);
                        tracing::info!("reloaded {what}");
                    }
                    Err(error) => tracing::error!("cannot reload {what}, so nothing has changed: {error}"),
                }
                handled = now;
            }
        };
        thread::Builder::new().name("reload".into()).spawn(poll).map_err(|error| unusable(&error))?;
        Ok(value)
    }

    pub fn current(&self) -> Arc<T> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
