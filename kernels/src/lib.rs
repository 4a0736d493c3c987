//! The operations that models are made of, on the CPU and on CUDA. This crate knows no model.

mod attention;
mod backend;
mod bandwidth;
mod batch;
pub mod cpu;
pub mod cuda;
mod error;
mod experts;
mod inspect;
pub mod noise;
mod weights;

pub use attention::{AttentionShape, Expansion, LatentShape, Reach, Sharpening, SparseBlocks, WideNorm};
pub use backend::{
    Backend, Capacity, ExchangeTime, Gate, LatentInputs, Linear, Memory, Norm, NormKind, Residual, StepTicket,
};
pub use bandwidth::memory_bandwidth;
pub use batch::{Batch, Choice, Filters, Input, Output, PAGE_TOKENS, PageId, Penalties, Sampled, Slot, Span};
pub use error::{Error, Result};
pub use experts::{Exchange, ExpertCounts, ExpertGroups, ExpertShape, ExpertWeights, HeldExpert, Routing, Scoring};
pub use inspect::Inspect;
pub use weights::{Dtype, StoredBlock, WeightBlock};
