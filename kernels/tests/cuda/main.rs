//! Each CUDA kernel against the CPU's operation, on random inputs at awkward sizes. They need a GPU, so they are
//! ignored unless asked for: `scripts/test-gpu`.

mod adapters;
mod attention;
mod cross;
mod delta;
mod experts;
mod latent;
mod norms;
mod packed;
mod products;
mod rowwise;
mod sampling;
mod schemes;
mod sequences;
mod sheets;
mod support;
