//! Finds a checkpoint and reads its config into an architecture.

mod architecture;
mod checkpoint;
mod error;
mod families;
mod json;
mod quantisation;
mod rope;
mod sharding;
mod vision;

pub use architecture::{
    Draft, Wiring,
    Architecture, Attention, DeltaNet, Dense, Dtype, ExpertGroups, ExpertParameters, Experts, FeedForward, Gate, Head,
    LatentAttention, Layer, Mixer, Norm, NormKind, NormSpan, Parameter, Projection, QkNorms, QueryCompression, Reach,
    Routing, RowRun, Scoring, Sharpening, SparseBlocks, Tensor,
};
pub use checkpoint::{
    Adapter, AdapterTargets, UpdateSlice,
    AddedToken, Checkpoint, Filter, Processor, Treatment, Files, GgufBlock, GgufTensor, GgufType, Pooler, Pooling, Progress, SamplingDefaults, TiktokenDialect, TokenizerConfig, TokenizerFile,
    TokenizerFormat,
};
pub use error::{Error, Result};
pub use quantisation::{Packing, Quantisation, Rounding, Scheme};
pub use rope::Rope;
pub use sharding::{DeltaHeads, HeadRanges, Shard, StageLayout, StageRank, TensorRank, Weigher};
pub use vision::{
    Activation, Block, Cutting, MediaShape, Mlp, PatchRope, Readout, ReadoutPart, Share, Table, TableIndex, Tower,
    TowerAttention, TowerRoom, TowerStep, VideoStyle, Vision, VisionTokens,
};
