//! The keys that a router accepts.

use std::{path::PathBuf, sync::Arc};

use flotilla_cluster::security::{Fingerprint, Reloading, Result, Secret, SecurityError};

use super::{KeyName, file::Source};

/// Clones share the keys.
#[derive(Clone)]
pub struct ApiKeys {
    given: Arc<[Key]>,
    filed: Reloading<Vec<Key>>,
}

pub(super) struct Key {
    pub name: KeyName,
    pub fingerprint: Fingerprint,
}

impl Key {
    /// The complaint completes a sentence about the key.
    pub fn new(name: &str, key: &str) -> std::result::Result<Self, &'static str> {
        if key.is_empty() {
            return Err("is empty");
        } else if !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err("has a space or a character that is not ASCII, which no client could send");
        }
        Ok(Self { name: KeyName(name.into()), fingerprint: Fingerprint::of(key.as_bytes()) })
    }
}

impl ApiKeys {
    /// The keys that are `given` are named `key-1`, `key-2` and so on. Those at `path`, a file or a folder, reload.
    pub fn load(given: &[Secret], path: Option<PathBuf>) -> Result<Self> {
        let numbered = |(number, key): (u32, &Secret)| {
            let key = Key::new(&format!("key-{number}"), key.expose());
            key.map_err(|complaint| SecurityError::new(format!("--api-key number {number} {complaint}")))
        };
        let filed = match path {
            Some(path) => Reloading::follow("the API keys", move || Source::read(&path), Source::keys)?,
            None => Reloading::fixed(Vec::new()),
        };
        Ok(Self { given: (1..).zip(given).map(numbered).collect::<Result<_>>()?, filed })
    }

    /// Every key is compared, so the time taken does not depend on which one matches.
    pub(super) fn name_of(&self, key: &[u8]) -> Option<KeyName> {
        let (offered, filed) = (Fingerprint::of(key), self.filed.current());
        let keys = self.given.iter().chain(filed.iter());
        keys.fold(None, |found, key| if key.fingerprint == offered { Some(&key.name) } else { found }).cloned()
    }
}
