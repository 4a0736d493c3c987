//! Device memory, and host memory that the device can reach.

use std::ffi::c_void;
use std::rc::Rc;

use bytemuck::Pod;
use cudarc::driver::sys;

use super::device::{Check, Device};
use crate::Result;

/// An address on the device; 0 is null.
pub type Address = sys::CUdeviceptr;

pub struct DeviceBuffer {
    pub address: Address,
    pub bytes: usize,
    device: Rc<Device>,
}

impl DeviceBuffer {
    /// Kernels rely on padding being zero.
    pub fn zeroed(device: &Rc<Device>, bytes: usize) -> Result<Self> {
        let (mut address, bytes) = (0, bytes.max(1));
        // SAFETY: the driver only writes the address.
        unsafe { sys::cuMemAlloc_v2(&mut address, bytes) }
            .during(&format!("allocating {} MiB", bytes.div_ceil(1 << 20)))?;
        device.held_bytes.set(device.held_bytes.get() + bytes);
        let buffer = Self { address, bytes, device: device.clone() };
        buffer.clear(0, bytes)?;
        Ok(buffer)
    }

    fn range(&self, offset: usize, bytes: usize) -> Address {
        assert!(offset + bytes <= self.bytes, "{bytes} bytes at {offset} lie outside a buffer of {}", self.bytes);
        self.address + offset as u64
    }

    pub fn clear(&self, offset: usize, bytes: usize) -> Result<()> {
        // SAFETY: the range is inside the buffer.
        unsafe { sys::cuMemsetD8Async(self.range(offset, bytes), 0, bytes, self.device.fenced_stream()) }
            .during("clearing memory")
    }

    /// Queues a copy. Ordinary memory has been read when this returns; a [`HostBuffer`] is read when the copy runs.
    pub fn write<T: Pod>(&self, offset: usize, values: &[T]) -> Result<()> {
        let bytes = size_of_val(values);
        // SAFETY: both ranges are valid, and freeing a `HostBuffer` waits for the device.
        unsafe {
            sys::cuMemcpyHtoDAsync_v2(
                self.range(offset, bytes),
                values.as_ptr().cast(),
                bytes,
                self.device.fenced_stream(),
            )
        }
        .during("copying to the device")
    }

    /// Queues a copy to the start of this buffer.
    pub fn copy_from(&self, from: &Self, offset: usize, bytes: usize) -> Result<()> {
        self.copy(from.range(offset, bytes), 0, bytes)
    }

    /// Queues a copy between two ranges that do not overlap.
    pub fn copy_within(&self, from: usize, to: usize, bytes: usize) -> Result<()> {
        self.copy(self.range(from, bytes), to, bytes)
    }

    fn copy(&self, from: Address, offset: usize, bytes: usize) -> Result<()> {
        let to = self.range(offset, bytes);
        // SAFETY: both ranges are inside their buffers.
        unsafe { sys::cuMemcpyDtoDAsync_v2(to, from, bytes, self.device.fenced_stream()) }
            .during("copying on the device")
    }

    /// Queues a copy of `runs` consecutive runs of `from`, to every second run of this buffer from `offset` on.
    pub fn interleave(&self, offset: usize, from: &Self, runs: usize, run_bytes: usize) -> Result<()> {
        let device = sys::CUmemorytype::CU_MEMORYTYPE_DEVICE;
        let copy = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: device,
            srcHost: std::ptr::null(),
            srcDevice: from.range(0, runs * run_bytes),
            srcArray: std::ptr::null_mut(),
            srcPitch: run_bytes,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: device,
            dstHost: std::ptr::null_mut(),
            dstDevice: self.range(offset, (2 * runs - 1) * run_bytes),
            dstArray: std::ptr::null_mut(),
            dstPitch: 2 * run_bytes,
            WidthInBytes: run_bytes,
            Height: runs,
        };
        // SAFETY: both ranges are inside their buffers.
        unsafe { sys::cuMemcpy2DAsync_v2(&copy, self.device.fenced_stream()) }.during("copying on the device")
    }

    /// Waits for the device, then reads from the buffer's start.
    pub fn read<T: Pod>(&self, count: usize) -> Result<Vec<T>> {
        self.device.synchronise()?;
        self.peek(count)
    }

    /// Reads from the buffer's start, whatever work is queued.
    pub fn peek<T: Pod>(&self, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        self.peek_into(&mut values).map(|()| values)
    }

    pub fn peek_into<T: Pod>(&self, values: &mut [T]) -> Result<()> {
        let bytes = size_of_val(values);
        // SAFETY: both ranges are valid, and the copy has ended when the call returns.
        unsafe { sys::cuMemcpyDtoH_v2(values.as_mut_ptr().cast(), self.range(0, bytes), bytes) }
            .during("copying from the device")
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        self.device.held_bytes.set(self.device.held_bytes.get() - self.bytes);
        // SAFETY: queued work ends before the memory is freed.
        unsafe {
            sys::cuStreamSynchronize(self.device.stream);
            sys::cuMemFree_v2(self.address);
        }
    }
}

/// Page-locked memory, at the same address on the host and the device. Its owner orders the two by events.
pub struct HostBuffer {
    start: *mut c_void,
    bytes: usize,
    device: Rc<Device>,
}

impl HostBuffer {
    pub fn new(device: &Rc<Device>, bytes: usize) -> Result<Self> {
        let (mut start, bytes) = (std::ptr::null_mut(), bytes.max(1));
        // SAFETY: the memory is initialised only after it has been allocated.
        unsafe {
            sys::cuMemHostAlloc(&mut start, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP).during("pinning host memory")?;
            start.cast::<u8>().write_bytes(0, bytes);
        }
        Ok(Self { start, bytes, device: device.clone() })
    }

    pub fn address(&self) -> Address {
        self.start as Address
    }

    /// A word that the device may be writing.
    pub fn watch(&self, index: usize) -> u64 {
        assert!((index + 1) * size_of::<u64>() <= self.bytes);
        // SAFETY: the word is inside the allocation, which is aligned to a page.
        unsafe { self.start.cast::<u64>().add(index).read_volatile() }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the allocation is initialised and this long, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.cast(), self.bytes) }
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        // SAFETY: queued work ends before the memory is freed.
        unsafe {
            sys::cuStreamSynchronize(self.device.stream);
            sys::cuMemFreeHost(self.start);
        }
    }
}
