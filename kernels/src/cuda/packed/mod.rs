//! Weights that stay packed in device memory. `kernels/packed.cuh` gives their layout.

mod experts;
mod format;
mod matrix;
mod packer;
mod plan;
mod product;

pub use experts::PackedExperts;
pub use matrix::Part;
pub use plan::{PackedPlan, PackedTuning};
pub use product::{PackedProducts, catalog};
