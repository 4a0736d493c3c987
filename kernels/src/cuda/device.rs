//! One card: its context, its stream, and the events and graphs on that stream.

use std::cell::Cell;
use std::ptr::null_mut;
use std::rc::Rc;

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::libraries;
use crate::{Dtype, Error, Memory, Result};

/// A CUDA device that this process can see.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    pub ordinal: usize,
    pub name: String,
    pub total_bytes: usize,
}

pub trait Check<T> {
    /// Names what was being done, as in "copying weights".
    fn during(self, activity: &str) -> Result<T>;
}

impl<T> Check<T> for std::result::Result<T, DriverError> {
    fn during(self, activity: &str) -> Result<T> {
        self.map_err(|error| match error.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::OutOfMemory(format!(
                "the GPU ran out of memory while {activity}; free some, lower the limits, or use more GPUs"
            )),
            code => Error::Device(format!("CUDA reported {code:?} while {activity}")),
        })
    }
}

impl Check<()> for CUresult {
    fn during(self, activity: &str) -> Result<()> {
        self.result().during(activity)
    }
}

fn device_count() -> Result<usize> {
    libraries::DRIVER.load()?;
    let count = result::init().and_then(|()| result::device::get_count());
    count.map(|count| count as usize).map_err(|error| Error::Unavailable(format!("CUDA cannot start: {:?}", error.0)))
}

/// Lists the devices without creating a context on any.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    let describe = |ordinal: usize| {
        let handle = result::device::get(ordinal as i32)?;
        // SAFETY: the handle has just come from the driver.
        let total_bytes = unsafe { result::device::total_mem(handle) }?;
        Ok(DeviceInfo { ordinal, name: result::device::get_name(handle)?, total_bytes })
    };
    (0..device_count()?).map(|ordinal| describe(ordinal).during("listing devices")).collect()
}

pub struct Device {
    handle: sys::CUdevice,
    pub stream: sys::CUstream,
    /// 90 for Hopper.
    pub capability: u32,
    pub multiprocessors: usize,
    /// The most shared memory that one block may have.
    pub shared_bytes: usize,
    /// What weights and activations are stored in.
    pub dtype: Dtype,
    pub held_bytes: Cell<usize>,
    /// Whether the next kernel may start before the last thing queued has ended.
    pub may_overlap: Cell<bool>,
}

impl Device {
    /// Makes the card's context current on this thread.
    pub fn open(ordinal: usize, dtype: Dtype) -> Result<Rc<Self>> {
        if dtype == Dtype::F32 {
            return Err(Error::Unsupported("float32 runs only on the CPU; use bfloat16 or float16 on CUDA".into()));
        }
        let count = device_count()?;
        if ordinal >= count {
            return Err(Error::Unavailable(format!(
                "there is no cuda:{ordinal}; this machine has {count} CUDA devices"
            )));
        }
        let activity = "opening the device";
        let handle = result::device::get(ordinal as i32).during(activity)?;
        let attribute = |attribute| {
            // SAFETY: the handle is valid.
            unsafe { result::device::get_attribute(handle, attribute) }.map(|value| value as usize).during(activity)
        };
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        if major < 8 {
            return Err(Error::Unsupported(format!(
                "cuda:{ordinal} has compute capability {major}.{minor}; Flotilla needs 8.0 (Ampere) or later"
            )));
        }
        // SAFETY: the handle is valid, and the context is released only when the device is dropped.
        unsafe { result::primary_ctx::retain(handle).and_then(|context| result::ctx::set_current(context)) }
            .during(activity)?;
        Ok(Rc::new(Self {
            handle,
            stream: result::stream::create(result::stream::StreamKind::NonBlocking).during(activity)?,
            capability: (major * 10 + minor) as u32,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            dtype,
            held_bytes: Cell::new(0),
            may_overlap: Cell::new(false),
        }))
    }

    pub fn memory(&self) -> Result<Memory> {
        let (free, total) = result::mem_get_info().during("measuring free memory")?;
        Ok(Memory { total, free, held: self.held_bytes.get() })
    }

    /// The stream, for work that is not a kernel and that the next kernel must wait for in full.
    pub fn fenced_stream(&self) -> sys::CUstream {
        self.may_overlap.set(false);
        self.stream
    }

    pub fn synchronise(&self) -> Result<()> {
        // SAFETY: the stream lives as long as the device.
        unsafe { sys::cuStreamSynchronize(self.stream) }.during("waiting for the device")
    }

    /// Seconds that the device takes over what `queue` gives it.
    pub fn time(self: &Rc<Self>, queue: impl FnOnce() -> Result<()>) -> Result<f32> {
        let event = || Event::with_flags(self, sys::CUevent_flags::CU_EVENT_DEFAULT);
        let (start, end) = (event()?, event()?);
        start.record()?;
        queue()?;
        end.record()?;
        end.wait()?;
        // SAFETY: both events have passed.
        unsafe { result::event::elapsed(start.handle, end.handle) }.map(|millis| millis / 1e3).during("timing a kernel")
    }

    pub fn begin_capture(&self) -> Result<()> {
        // Relaxed, because NCCL queues its kernels from a thread of its own.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream lives as long as the device.
        unsafe { sys::cuStreamBeginCapture_v2(self.fenced_stream(), mode) }.during("starting to record a graph")
    }

    pub fn end_capture(self: &Rc<Self>) -> Result<Graph> {
        let (mut recorded, mut executable) = (null_mut(), null_mut());
        // SAFETY: the recording is destroyed once, after the executable graph has been made from it.
        unsafe {
            sys::cuStreamEndCapture(self.fenced_stream(), &mut recorded).during("recording a graph")?;
            let made = sys::cuGraphInstantiateWithFlags(&mut executable, recorded, 0);
            sys::cuGraphDestroy(recorded);
            made.during("building a graph")?;
        }
        Ok(Graph { executable, device: self.clone() })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: everything that uses the stream or the context holds an `Rc` of the device.
        unsafe {
            sys::cuStreamDestroy_v2(self.stream);
            sys::cuDevicePrimaryCtxRelease_v2(self.handle);
        }
    }
}

pub struct Graph {
    executable: sys::CUgraphExec,
    device: Rc<Device>,
}

impl Graph {
    pub(super) fn launch(&self) -> Result<()> {
        // SAFETY: the graph is alive, and `Backend::replay` requires the same of its buffers.
        unsafe { sys::cuGraphLaunch(self.executable, self.device.fenced_stream()) }.during("replaying a graph")
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the driver frees a graph that is still running when it ends.
        unsafe { sys::cuGraphExecDestroy(self.executable) };
    }
}

/// A point in the device's stream.
pub struct Event {
    handle: sys::CUevent,
    device: Rc<Device>,
}

impl Event {
    pub fn new(device: &Rc<Device>) -> Result<Self> {
        Self::with_flags(device, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    fn with_flags(device: &Rc<Device>, flags: sys::CUevent_flags) -> Result<Self> {
        let handle = result::event::create(flags).during("creating an event")?;
        Ok(Self { handle, device: device.clone() })
    }

    pub fn record(&self) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        unsafe { sys::cuEventRecord(self.handle, self.device.fenced_stream()) }.during("recording an event")
    }

    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        match unsafe { sys::cuEventQuery(self.handle) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => status.during("running a step").map(|()| true),
        }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { sys::cuEventSynchronize(self.handle) }.during("waiting for the device")
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing uses the event again.
        unsafe { sys::cuEventDestroy_v2(self.handle) };
    }
}
