//! The CUDA back end. Its libraries are loaded, and its kernels compiled, when it starts.

// Nearly every file here calls a C API.
#![allow(unsafe_code)]

mod abort;
mod adapters;
mod attention;
mod attention_work;
mod backend;
mod blas;
mod catalog;
mod compile;
mod delta;
mod device;
mod expert_products;
mod expert_routing;
mod experts;
mod kernel;
mod latent;
mod libraries;
mod masks;
mod matrix;
mod memory;
mod nccl;
mod norm;
mod packed;
mod product;
mod rearrange;
mod residual;
mod rope;
mod rowwise;
mod sampler;
mod sheet_attention;
mod sheets;
mod staging;
mod step;
mod stopwatch;
mod streamed;
mod tensor_map;
mod tensors;
mod tiled_gate;
mod tuning;
mod upload;

pub use backend::CudaBackend;
pub use catalog::compile_catalog;
pub use device::{DeviceInfo, devices};
pub use nccl::shared_device_env;
#[doc(hidden)]
pub use packed::PackedPlan;
#[doc(hidden)]
pub use tuning::{Handover, StreamPlan, Tuning};
