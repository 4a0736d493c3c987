//! Finds a checkpoint and reads its config into an architecture.

mod architecture;
mod checkpoint;
mod error;
mod families;
mod json;
mod rope;
mod sharding;

pub use architecture::{
    Architecture, Attention, Dense, Dtype, FeedForward, Head, HeadNorms, Layer, Mixer, Norm, Projection, Tensor,
};
pub use checkpoint::{AddedToken, Checkpoint, Files, Progress, SamplingDefaults, TokenizerConfig};
pub use error::{Error, Result};
pub use rope::Rope;
pub use sharding::{HeadRanges, Shard, TensorRank};
