//! Carries each step's metadata to the device, and its results back.

use std::rc::Rc;

use bytemuck::Pod;

use super::device::{Device, Event};
use super::memory::{Address, DeviceBuffer, HostBuffer};
use super::sampler::{self, ResultPlace};
use crate::{Error, Result, Sampled, StepTicket};

/// The room on the device is for every sequence at the longest context. Few steps need more than this, and one that
/// does is copied from ordinary memory, which waits for the step before.
const MOST_PINNED_BYTES: usize = 4 << 20;

/// Appends arrays to a step's metadata. Arrays of the same lengths in the same order get the same addresses in
/// every step, which is what lets a graph find them.
pub struct Writer<'a> {
    bytes: &'a mut Vec<u8>,
    to: &'a DeviceBuffer,
}

impl Writer<'_> {
    pub fn array<T: Pod>(&mut self, values: &[T]) -> Result<Address> {
        let start = self.bytes.len().next_multiple_of(16);
        if start + size_of_val(values) > self.to.bytes {
            return Err(Error::Unsupported("a step is larger than the back end's capacity".into()));
        }
        self.bytes.resize(start, 0);
        self.bytes.extend_from_slice(bytemuck::cast_slice(values));
        Ok(self.to.address + start as u64)
    }
}

/// The host memory of one step in flight.
struct Lane {
    metadata: HostBuffer,
    results: HostBuffer,
    places: Vec<ResultPlace>,
    done: Event,
}

pub struct Staging {
    on_device: DeviceBuffer,
    written: Vec<u8>,
    lanes: Vec<Lane>,
    /// The step being built.
    current: StepTicket,
}

impl Staging {
    pub fn new(device: &Rc<Device>, lanes: usize, metadata_bytes: usize, result_bytes: usize) -> Result<Self> {
        let lane = |_| {
            let (metadata, results) = (
                HostBuffer::new(device, metadata_bytes.min(MOST_PINNED_BYTES))?,
                HostBuffer::new(device, result_bytes)?,
            );
            Ok(Lane { metadata, results, places: Vec::new(), done: Event::new(device)? })
        };
        let lanes = (0..lanes).map(lane).collect::<Result<_>>()?;
        Ok(Self {
            on_device: DeviceBuffer::zeroed(device, metadata_bytes)?,
            written: Vec::new(),
            lanes,
            current: StepTicket(0),
        })
    }

    fn lane_of(&self, step: StepTicket) -> usize {
        step.0 as usize % self.lanes.len()
    }

    /// The current step's. What the host keeps by this number is free again once the step has begun.
    pub fn lane(&self) -> usize {
        self.lane_of(self.current)
    }

    /// No graph may have been recorded, and no step be in flight.
    pub fn reserve(&mut self, device: &Rc<Device>, metadata_bytes: usize) -> Result<()> {
        if metadata_bytes > self.on_device.bytes {
            self.on_device = DeviceBuffer::zeroed(device, metadata_bytes)?;
            for lane in &mut self.lanes {
                lane.metadata = HostBuffer::new(device, metadata_bytes.min(MOST_PINNED_BYTES))?;
            }
        }
        Ok(())
    }

    /// Lets `fill` write the metadata and say where results will lie, then queues the copy.
    pub fn begin<T>(&mut self, fill: impl FnOnce(&mut Writer<'_>, &mut Vec<ResultPlace>) -> Result<T>) -> Result<T> {
        let lane = self.lane_of(self.current);
        let lane = &mut self.lanes[lane];
        lane.done.wait()?;
        lane.places.clear();
        self.written.clear();
        let staged = fill(&mut Writer { bytes: &mut self.written, to: &self.on_device }, &mut lane.places)?;
        let mut pinned = lane.metadata.bytes().get_mut(..self.written.len());
        pinned.iter_mut().for_each(|pinned| pinned.copy_from_slice(&self.written));
        self.on_device.write(0, pinned.as_deref().unwrap_or(&self.written))?;
        Ok(staged)
    }

    /// Kernels write the current step's results here, straight into host memory.
    pub fn results(&self) -> Address {
        self.lanes[self.lane_of(self.current)].results.address()
    }

    pub fn finish(&mut self) -> Result<StepTicket> {
        let step = self.current;
        self.lanes[self.lane_of(step)].done.record()?;
        self.current.0 += 1;
        Ok(step)
    }

    pub fn poll(&mut self, step: StepTicket) -> Result<Option<Vec<Sampled>>> {
        let lane = self.lane_of(step);
        let lane = &mut self.lanes[lane];
        Ok(lane.done.has_passed()?.then(|| sampler::read_results(lane.results.bytes(), &lane.places)))
    }
}
