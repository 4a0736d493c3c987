//! How fast a GPU is, without starting a context on it.

use cudarc::driver::result::device;
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
};

use crate::cuda::{self, DeviceInfo};

/// Peak gigabytes a second from its memory, which bound decoding. `None` if the driver does not say.
#[allow(unsafe_code)]
pub fn memory_bandwidth(gpu: &DeviceInfo) -> Option<f32> {
    // This loads the driver, without which the calls below would panic.
    cuda::devices().ok()?;
    let handle = device::get(gpu.ordinal.try_into().ok()?).ok()?;
    // SAFETY: the handle has just come from the driver.
    let read = |attribute| unsafe { device::get_attribute(handle, attribute) }.ok().filter(|&value| value > 0);
    let (kilohertz, bits) =
        (read(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?, read(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?);
    // Two transfers a cycle.
    Some(2.0 * kilohertz as f32 * bits as f32 / 8e6)
}
