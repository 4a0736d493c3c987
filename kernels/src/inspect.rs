//! Direct access to buffers, so that one back end can be checked against another.

use crate::{Backend, Result};

/// Values are dense rows of the buffer's width. Each call waits for the device.
pub trait Inspect: Backend {
    fn write_activations(&mut self, buffer: &mut Self::Activations, values: &[f32]) -> Result<()>;
    fn read_activations(&mut self, buffer: &Self::Activations, rows: usize) -> Result<Vec<f32>>;
    fn write_logits(&mut self, buffer: &mut Self::Logits, values: &[f32]) -> Result<()>;
    fn read_logits(&mut self, buffer: &Self::Logits, rows: usize) -> Result<Vec<f32>>;
}
