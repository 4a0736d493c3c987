//! Rope's table on the device.

use std::rc::Rc;

use super::device::Device;
use super::memory::{Address, DeviceBuffer};
use crate::{Result, RopeShape};

pub struct Rope {
    table: DeviceBuffer,
    pub(super) size: usize,
    pub(super) last_position: u32,
    /// For the second axis and the third, a bit for each pair that follows it.
    pub(super) axes: [[u64; 2]; 2],
}

impl Rope {
    pub(super) fn new(device: &Rc<Device>, shape: RopeShape<'_>, values: &[f32]) -> Result<Self> {
        let table = DeviceBuffer::zeroed(device, size_of_val(values))?;
        table.write(0, values)?;
        let mut axes = [[0; 2]; 2];
        // No attention takes a head with more pairs than there are bits.
        for (pair, &axis) in shape.axes.iter().enumerate().take(128).filter(|(_, axis)| **axis > 0) {
            axes[usize::from(axis) - 1][pair / 64] |= 1 << (pair % 64);
        }
        let last_position = (values.len() / shape.size.max(1)).saturating_sub(1) as u32;
        Ok(Self { table, size: shape.size, last_position, axes })
    }

    pub(super) fn address(&self) -> Address {
        self.table.address
    }
}

/// A row's three positions, as one aligned load.
pub fn place([first, second, third]: [u32; 3]) -> [u32; 4] {
    [first, second, third, 0]
}
