//! Carries the tokens that outputs are allowed to the device. They are known only once the step has begun.

use std::rc::Rc;

use super::device::Device;
use super::memory::{Address, DeviceBuffer, HostBuffer};
use crate::{Capacity, Error, Result};

pub struct Masks {
    words: usize,
    /// One for each of the staging lanes, which say when a buffer is free again.
    lanes: Vec<HostBuffer>,
    on_device: DeviceBuffer,
    /// In bytes, of the current step.
    written: usize,
    sent: usize,
}

impl Masks {
    pub fn new(device: &Rc<Device>, capacity: &Capacity, lanes: usize) -> Result<Self> {
        let words = capacity.vocabulary.div_ceil(32);
        let bytes = capacity.sequences * words * size_of::<u32>();
        let lanes = (0..lanes).map(|_| HostBuffer::new(device, bytes)).collect::<Result<_>>()?;
        Ok(Self { words, lanes, on_device: DeviceBuffer::zeroed(device, bytes)?, written: 0, sent: 0 })
    }

    pub fn begin(&mut self) {
        (self.written, self.sent) = (0, 0);
    }

    /// Returns the word at which the mask will begin.
    pub fn add(&mut self, lane: usize, mask: &[u32]) -> Result<u32> {
        let (start, mask) = (self.written, bytemuck::cast_slice(&mask[..mask.len().min(self.words)]));
        self.written += self.words * size_of::<u32>();
        let room = self.lanes[lane].bytes().get_mut(start..self.written);
        let room = room.ok_or_else(|| Error::Unsupported("a step has more masks than sequences".into()))?;
        let (given, rest) = room.split_at_mut(mask.len());
        given.copy_from_slice(mask);
        rest.fill(0);
        Ok((start / size_of::<u32>()) as u32)
    }

    /// Queues the copy of those that have been added. None if the step has no masks.
    pub fn send(&mut self, lane: usize) -> Result<Option<Address>> {
        if self.sent < self.written {
            self.on_device.write(self.sent, &self.lanes[lane].bytes()[self.sent..self.written])?;
            self.sent = self.written;
        }
        Ok((self.written > 0).then_some(self.on_device.address))
    }
}
