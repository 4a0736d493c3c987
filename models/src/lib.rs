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
    Architecture, Attention, DeltaNet, Dense, Draft, Dtype, ExpertGroups, ExpertParameters, Experts, FeedForward, Gate,
    Head, LatentAttention, Layer, Mixer, Norm, NormKind, NormSpan, Parameter, Projection, QkNorms, QueryCompression,
    Reach, Routing, RowRun, Scoring, Sharpening, SparseBlocks, Tensor, Wiring,
};
pub use checkpoint::{
    Adapter, AdapterTargets, AddedToken, Checkpoint, Files, Filter, GgufBlock, GgufTensor, GgufType, Pooler, Pooling,
    Processor, Progress, SamplingDefaults, TiktokenDialect, TokenizerConfig, TokenizerFile, TokenizerFormat, Treatment,
    UpdateSlice,
};
pub use error::{Error, Result};
pub use quantisation::{CacheType, Packing, Quantisation, Rounding, Scheme};
pub use rope::Rope;
pub use sharding::{DeltaHeads, HeadRanges, Shard, StageLayout, StageRank, TensorRank, Weigher};
pub use vision::{
    Activation, Block, Cutting, MediaShape, Mlp, PatchRope, Readout, ReadoutPart, Share, Table, TableIndex, Tower,
    TowerAttention, TowerRoom, TowerStep, VideoStyle, Vision, VisionTokens,
};
