//! Holds one shard of a model and runs the steps that it is sent.

mod activity;
mod adapters;
mod downloads;
mod error;
mod executor;
mod experts;
mod guides;
mod layers;
mod loader;
mod options;
mod resources;
mod sequences;
mod service;
mod stash;
#[cfg(test)]
mod tests;
mod vision;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use error::Error;
pub use guides::Compiler;
pub use options::{Device, Options};
pub use resources::{Description, describe};
pub use service::serve;

/// No lock here guards an invariant that a panic could break.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
