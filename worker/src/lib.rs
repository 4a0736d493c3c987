//! Holds one shard of a model and runs the steps that it is sent.

mod error;
mod executor;
mod layers;
mod loader;
mod options;
mod sequences;
mod service;
#[cfg(test)]
mod tests;

pub use error::Error;
pub use options::{Device, Options};
pub use service::serve;
