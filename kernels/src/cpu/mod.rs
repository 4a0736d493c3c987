//! The CPU back end. It computes in float32 as each operation is called, and is the reference for the others.

mod activation;
mod adapters;
mod attend;
mod attention;
mod backend;
mod buffer;
mod delta;
mod elementwise;
mod exchange;
mod experts;
mod group;
mod latent;
mod link;
mod matrix;
mod norm;
mod packed;
mod panel;
mod product;
mod rope;
mod routing;
mod sampler;
mod sheet_attention;
mod sheets;
mod simd;
mod step;
mod team;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, Ipv4Addr};

pub use backend::CpuBackend;
pub use link::Interrupt;

use crate::Dtype;

#[derive(Clone, Debug)]
pub struct CpuOptions {
    /// Counts the thread that calls the back end.
    pub threads: usize,
    /// Where groups hosted here listen. The other ranks must be able to dial it.
    pub peer_address: IpAddr,
    /// Rounds plain matrices to this type. Without it they stay as they are stored, and random ones are float32.
    pub matrix_dtype: Option<Dtype>,
    pub interrupt: Interrupt,
}

impl Default for CpuOptions {
    fn default() -> Self {
        Self {
            threads: std::thread::available_parallelism().map_or(1, usize::from),
            peer_address: Ipv4Addr::LOCALHOST.into(),
            matrix_dtype: None,
            interrupt: Interrupt::default(),
        }
    }
}
