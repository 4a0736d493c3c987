//! Moves weights to the device. All cores fill one pinned buffer while the other is being copied.

use std::rc::Rc;

use rayon::prelude::*;

use super::device::{Device, Event};
use super::memory::{DeviceBuffer, HostBuffer};
use super::rowwise::{RandomRows, Rowwise};
use super::tensors::{Tensor, narrow_into};
use crate::{Error, Result, StoredBlock, WeightBlock};

const BUFFER_BYTES: usize = 32 << 20;

pub struct Uploader {
    device: Rc<Device>,
    /// Made for the first stored block, and kept, since experts also move while the model serves.
    buffers: Vec<(HostBuffer, Event)>,
}

impl Uploader {
    pub fn new(device: &Rc<Device>) -> Self {
        Self { device: device.clone(), buffers: Vec::new() }
    }

    pub fn fill(
        &mut self,
        rowwise: &Rowwise,
        block: &WeightBlock<'_>,
        matrix: &Tensor,
        first_row: usize,
    ) -> Result<()> {
        match *block {
            WeightBlock::Stored(stored) => self.copy(&stored, matrix, first_row),
            WeightBlock::Random { rows: 0, .. } => Ok(()),
            WeightBlock::Random { rows, seed, std, first_index, row_stride } => {
                let part = RandomRows { first_row, rows, seed, deviation: std, first_index, index_stride: row_stride };
                rowwise.fill_random(matrix, part)
            }
            WeightBlock::Packed(_) | WeightBlock::Quantised { .. } => {
                Err(Error::Unsupported("packed weights cannot be loaded into a plain matrix".into()))
            }
        }
    }

    pub fn copy(&mut self, block: &StoredBlock<'_>, matrix: &Tensor, first_row: usize) -> Result<()> {
        let (dtype, width, row_bytes) = (matrix.dtype, matrix.width, matrix.row_bytes());
        if row_bytes > BUFFER_BYTES {
            return Err(Error::Unsupported(format!("a matrix of {width} columns is too wide for CUDA")));
        }
        self.write_rows(&matrix.buffer, first_row * row_bytes, block.rows, row_bytes, |row, to| {
            let from = block.row(row, width);
            let (values, padding) = to.split_at_mut(width * dtype.bytes());
            if block.dtype == dtype {
                values.copy_from_slice(from);
            } else {
                narrow_into(dtype, block.dtype.widen(from), values);
            }
            padding.fill(0);
        })
    }

    /// `write` fills the whole of a row, given its number.
    pub fn write_rows(
        &mut self,
        to: &DeviceBuffer,
        offset: usize,
        rows: usize,
        row_bytes: usize,
        write: impl Fn(usize, &mut [u8]) + Sync,
    ) -> Result<()> {
        while self.buffers.len() < 2 {
            self.buffers.push((HostBuffer::new(&self.device, BUFFER_BYTES)?, Event::new(&self.device)?));
        }
        let rows_at_once = BUFFER_BYTES / row_bytes;
        for start in (0..rows).step_by(rows_at_once) {
            self.buffers.swap(0, 1);
            let (buffer, copied) = &mut self.buffers[0];
            copied.wait()?;
            let bytes = &mut buffer.bytes()[..rows_at_once.min(rows - start) * row_bytes];
            let numbered = bytes.par_chunks_exact_mut(row_bytes).enumerate();
            numbered.with_min_len(64).for_each(|(row, bytes)| write(start + row, bytes));
            to.write(offset + start * row_bytes, bytes)?;
            copied.record()?;
        }
        Ok(())
    }
}
