//! Times collectives on the device, inside graphs too, without ever waiting for it.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use super::catalog;
use super::device::Device;
use super::kernel::{Launch, Module};
use super::memory::{DeviceBuffer, HostBuffer};
use crate::{ExchangeTime, Result};

/// A step has dozens of collectives, and timing one costs two kernels. So one in this many stands for them all. It
/// is odd, because a layer's two take turns.
const STRIDE: u64 = 11;
const WORD: u64 = size_of::<u64>() as u64;

#[derive(Clone, Copy)]
pub enum Traffic {
    Collective,
    Pipeline,
}

pub struct Stopwatch {
    module: Module,
    /// Nanoseconds in all for each kind of traffic, and then when the current call began.
    on_device: DeviceBuffer,
    reported: HostBuffer,
    taken: Cell<[u64; 2]>,
    collectives: Cell<u64>,
}

impl Stopwatch {
    pub fn new(device: &Rc<Device>) -> Result<Self> {
        Ok(Self {
            module: Module::new(device, catalog::stopwatch()),
            on_device: DeviceBuffer::zeroed(device, 3 * WORD as usize)?,
            reported: HostBuffer::new(device, 2 * WORD as usize)?,
            taken: Cell::default(),
            collectives: Cell::default(),
        })
    }

    pub fn time(&self, traffic: Traffic, queue: impl FnOnce() -> Result<()>) -> Result<()> {
        let weight = match traffic {
            Traffic::Pipeline => 1,
            Traffic::Collective if self.collectives.replace((self.collectives.get() + 1) % STRIDE) == 0 => STRIDE,
            Traffic::Collective => return queue(),
        };
        let (device, offset) = (self.on_device.address, traffic as u64 * WORD);
        let stamp = |total| {
            let arguments = [device + 2 * WORD, total, self.reported.address() + offset, weight];
            // SAFETY: the layout is the kernel's `Arguments`, and each address is of a word in these buffers.
            unsafe { self.module.launch(c"stamp", Launch::new([1, 1, 1], 1), &arguments) }
        };
        stamp(0)?;
        queue()?;
        stamp(device + offset)
    }

    pub fn take(&self) -> ExchangeTime {
        let totals = [0, 1].map(|kind| self.reported.watch(kind));
        let taken = self.taken.replace(totals);
        let [collective, pipeline] = [0, 1].map(|kind| Duration::from_nanos(totals[kind].saturating_sub(taken[kind])));
        ExchangeTime { collective, pipeline }
    }
}
