//! Row-major buffers on the device.

use std::ops::Range;
use std::rc::Rc;

use half::{bf16, f16};

use super::device::Device;
use super::memory::{Address, DeviceBuffer};
use crate::{Dtype, Error, Result};

/// Rows start on multiples of eight elements, with zeros between them, so kernels may use 16-byte accesses.
pub struct Tensor {
    pub(super) buffer: DeviceBuffer,
    pub(super) dtype: Dtype,
    pub(super) rows: usize,
    pub(super) width: usize,
    pub(super) stride: usize,
}

/// A normalised hidden state, or one that still has to be divided by its root mean square.
pub struct Normed {
    pub(super) values: Tensor,
    /// `[part, token]` sums of squares, for as many tokens as the streamed product takes.
    pub(super) squares: DeviceBuffer,
    pub(super) pending: Option<PendingScale>,
}

#[derive(Clone, Copy)]
pub struct PendingScale {
    pub parts: usize,
    pub epsilon: f32,
}

impl Tensor {
    pub(super) fn zeroed(device: &Rc<Device>, dtype: Dtype, rows: usize, width: usize) -> Result<Self> {
        let stride = width.next_multiple_of(8);
        // Kernels read whole vectors at the end of a bias, from offsets that need not be aligned.
        let buffer = DeviceBuffer::zeroed(device, (rows * stride + 8) * dtype.bytes())?;
        Ok(Self { buffer, dtype, rows, width, stride })
    }

    /// Gives the same memory another shape. Its values keep their order only between widths that need no padding.
    pub(super) fn resize(&mut self, rows: usize, width: usize) -> Result<()> {
        let (stride, room) = (width.next_multiple_of(8), self.buffer.bytes / self.dtype.bytes() - 8);
        if rows == 0 || width == 0 || rows * stride > room {
            return Err(Error::Unsupported(format!("{rows} rows of {width} do not fit in room for {room} values")));
        }
        let changes = (rows, width) != (self.rows, self.width);
        (self.rows, self.width, self.stride) = (rows, width, stride);
        if changes && width < stride { self.clear(rows) } else { Ok(()) }
    }

    pub(super) fn clear(&self, rows: usize) -> Result<()> {
        self.buffer.clear(0, rows * self.row_bytes())
    }

    pub(super) fn address(&self) -> Address {
        self.buffer.address
    }

    pub(super) fn row_address(&self, row: usize) -> Address {
        assert!(row < self.rows);
        self.address() + (row * self.row_bytes()) as u64
    }

    pub(super) fn row_bytes(&self) -> usize {
        self.stride * self.dtype.bytes()
    }

    /// Fills the first rows from these of an equally wide tensor.
    pub(super) fn copy_rows(&self, from: &Self, rows: Range<usize>) -> Result<()> {
        assert_eq!(self.row_bytes(), from.row_bytes());
        self.buffer.copy_from(&from.buffer, rows.start * self.row_bytes(), rows.len() * self.row_bytes())
    }

    /// Fills the first rows from dense values.
    pub(super) fn write(&self, values: &[f32]) -> Result<()> {
        self.write_from(0, values)
    }

    pub(super) fn write_from(&self, first_row: usize, values: &[f32]) -> Result<()> {
        let mut bytes = vec![0; values.len() / self.width * self.row_bytes()];
        for (row, values) in bytes.chunks_exact_mut(self.row_bytes()).zip(values.chunks_exact(self.width)) {
            narrow_into(self.dtype, values.iter().copied(), row);
        }
        self.buffer.write(first_row * self.row_bytes(), &bytes)
    }

    pub(super) fn read(&self, rows: usize) -> Result<Vec<f32>> {
        let bytes: Vec<u8> = self.buffer.read(rows * self.row_bytes())?;
        Ok(bytes.chunks_exact(self.row_bytes()).flat_map(|row| self.dtype.widen(row).take(self.width)).collect())
    }
}

pub fn address_or_null(tensor: Option<&Tensor>) -> Address {
    tensor.map_or(0, Tensor::address)
}

pub fn narrow_into(dtype: Dtype, values: impl Iterator<Item = f32>, bytes: &mut [u8]) {
    for (to, value) in bytes.chunks_exact_mut(dtype.bytes()).zip(values) {
        match dtype {
            Dtype::Bf16 => to.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
            Dtype::F16 => to.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
            Dtype::F32 => to.copy_from_slice(&value.to_le_bytes()),
        }
    }
}
