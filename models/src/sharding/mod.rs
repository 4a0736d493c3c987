//! How an architecture splits over ranks. The coordinator plans with this arithmetic, and workers load by it.

mod adapters;
mod bytes;
mod stage;
mod tensor;
#[cfg(test)]
mod tests;
mod weights;

use std::ops::Range;

pub use stage::{StageLayout, StageRank};
pub use tensor::{DeltaHeads, HeadRanges, TensorRank};
pub use weights::Weigher;

/// What one worker holds. The first layer brings the embedding with it, and the last the head.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shard {
    pub layers: Range<usize>,
    pub rank: StageRank,
}

/// Part `index` of `total` items cut into `parts`, the larger parts first.
fn part(total: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (total / parts) + index.min(total % parts);
    start(index)..start(index + 1)
}

/// For a refusal: the ascending numbers that work.
fn choices(counts: &[usize]) -> String {
    match counts.last() {
        Some(&most) if most > 8 && most == counts.len() => format!("1 to {most}"),
        _ => counts.iter().map(usize::to_string).collect::<Vec<_>>().join(", "),
    }
}
