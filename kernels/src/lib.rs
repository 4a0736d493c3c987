//! The operations that models are made of, on the CPU and on CUDA. This crate knows no model.

mod adapters;
mod attention;
mod backend;
mod bandwidth;
mod batch;
pub mod cpu;
pub mod cuda;
mod delta;
mod error;
mod experts;
mod inspect;
pub mod noise;
mod packed;
mod sheets;
mod weights;

pub use adapters::{AdapterShape, AdapterSlot, LowRank};
pub use attention::{
    AttentionShape, CacheFormat, CacheScales, Expansion, LatentShape, Reach, RopeShape, Sharpening, SparseBlocks,
    WideNorm,
};
pub use backend::{
    Backend, Capacity, ExchangeTime, Gate, LatentInputs, Linear, Memory, Norm, NormKind, Overlay, Residual, RowOrder,
    StepTicket, Update,
};
pub use bandwidth::memory_bandwidth;
pub use batch::{
    Batch, Choice, Cross, Drafting, Filters, Input, MAX_DRAFTS, Output, PAGE_TOKENS, PageId, Penalties, RopePositions,
    Sampled, Sight, Slot, Span, StateId,
};
pub use delta::{DeltaShape, DeltaWeights};
pub use error::{Error, Result};
pub use experts::{Exchange, ExpertCounts, ExpertGroups, ExpertShape, ExpertWeights, HeldExpert, Routing, Scoring};
pub use inspect::Inspect;
pub use packed::{Codes, Groups, INT4_GROUP, PackedBlock, Quantisation};
pub use sheets::{Activation, Columns, HostRows, Segment, SheetAttentionShape, Sheets, Tap};
pub use weights::{Dtype, StoredBlock, WeightBlock};
