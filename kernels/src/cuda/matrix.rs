//! A matrix of weights on the device.

use super::packed::Part;
use super::tensors::Tensor;

pub struct Matrix {
    pub(super) rows: usize,
    pub(super) width: usize,
    pub(super) storage: Storage,
}

pub enum Storage {
    Dense(Tensor),
    Packed(Vec<Part>),
}

impl From<Tensor> for Matrix {
    fn from(tensor: Tensor) -> Self {
        Self { rows: tensor.rows, width: tensor.width, storage: Storage::Dense(tensor) }
    }
}

impl Matrix {
    /// For kernels that only plain weights reach.
    pub(super) fn dense(&self) -> &Tensor {
        match &self.storage {
            Storage::Dense(tensor) => tensor,
            Storage::Packed(_) => panic!("packed weights have kernels of their own"),
        }
    }

    pub(super) fn parts(&self) -> Option<&[Part]> {
        match &self.storage {
            Storage::Dense(_) => None,
            Storage::Packed(parts) => Some(parts),
        }
    }
}
