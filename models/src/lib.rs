//! Finds a checkpoint and reads its config into an architecture.

mod architecture;
mod checkpoint;
mod error;
mod families;
mod json;
mod rope;
mod sharding;

pub use architecture::{
    Architecture, Attention, Dense, Dtype, ExpertGroups, ExpertParameters, Experts, FeedForward, Gate, Head,
    LatentAttention, Layer, Mixer, Norm, NormKind, NormSpan, Parameter, Projection, QkNorms, QueryCompression, Reach,
    Routing, RowRun, Scoring, Sharpening, SparseBlocks, Tensor,
};
pub use checkpoint::{
    AddedToken, Checkpoint, Files, Progress, SamplingDefaults, TiktokenDialect, TokenizerConfig, TokenizerFile,
    TokenizerFormat,
};
pub use error::{Error, Result};
pub use rope::Rope;
pub use sharding::{HeadRanges, Shard, StageLayout, StageRank, TensorRank};
