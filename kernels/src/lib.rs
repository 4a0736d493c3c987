//! The operations that models are made of, on the CPU and on CUDA. This crate knows no model.

mod backend;
mod bandwidth;
mod batch;
pub mod cpu;
pub mod cuda;
mod error;
mod inspect;
pub mod noise;
mod weights;

pub use backend::{AttentionShape, Backend, Capacity, ExchangeTime, Linear, Memory, Norm, Residual, StepTicket};
pub use bandwidth::memory_bandwidth;
pub use batch::{Batch, Choice, Filters, Input, Output, PAGE_TOKENS, PageId, Penalties, Sampled, Slot, Span};
pub use error::{Error, Result};
pub use inspect::Inspect;
pub use weights::{Dtype, StoredBlock, WeightBlock};
