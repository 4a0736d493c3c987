//! Loads compiled programs and launches their kernels.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::rc::Rc;
use std::thread::JoinHandle;

use cudarc::driver::sys::{self, CUfunction_attribute as Attribute, CUlaunchAttributeID as AttributeId};

use super::compile::Program;
use super::device::{Check, Device};
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub struct Launch {
    grid: [usize; 3],
    threads: usize,
    shared_bytes: usize,
    cluster: usize,
}

impl Launch {
    pub fn new(grid: [usize; 3], threads: usize) -> Self {
        Self { grid, threads, shared_bytes: 0, cluster: 1 }
    }

    pub fn shared(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Groups this many blocks along x.
    pub fn cluster(self, cluster: usize) -> Self {
        Self { cluster, ..self }
    }
}

/// A program that compiles in the background from the moment it is made, so compiling overlaps loading weights.
pub struct Module {
    device: Rc<Device>,
    compiling: Cell<Option<JoinHandle<Result<Vec<u8>>>>>,
    handle: Cell<sys::CUmodule>,
    kernels: RefCell<Vec<(&'static CStr, sys::CUfunction)>>,
}

impl Module {
    pub fn new(device: &Rc<Device>, program: Program) -> Self {
        let capability = device.capability;
        let compiling = Cell::new(Some(std::thread::spawn(move || program.cached(capability))));
        Self { device: device.clone(), compiling, handle: Cell::new(null_mut()), kernels: RefCell::default() }
    }

    /// Waits for the compiler, if it is still running.
    pub fn load(&self) -> Result<sys::CUmodule> {
        if let Some(compiling) = self.compiling.take() {
            let code = compiling.join().map_err(|_| Error::Device("the kernel compiler panicked".into()))??;
            let mut handle = null_mut();
            // SAFETY: the code is a whole image from NVRTC.
            unsafe { sys::cuModuleLoadData(&mut handle, code.as_ptr().cast()) }.during("loading a kernel")?;
            self.handle.set(handle);
        }
        Ok(self.handle.get())
    }

    fn kernel(&self, name: &'static CStr) -> Result<sys::CUfunction> {
        if let Some(&(_, kernel)) = self.kernels.borrow().iter().find(|(known, _)| *known == name) {
            return Ok(kernel);
        }
        let (mut kernel, mut fixed_bytes, activity) = (null_mut(), 0, "preparing a kernel");
        // SAFETY: the module is loaded, and each call is given the handle that the one before checked.
        unsafe {
            sys::cuModuleGetFunction(&mut kernel, self.load()?, name.as_ptr()).during(activity)?;
            sys::cuFuncGetAttribute(&mut fixed_bytes, Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel)
                .during(activity)?;
            let most = self.device.shared_bytes as i32 - fixed_bytes;
            sys::cuFuncSetAttribute(kernel, Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most)
                .during(activity)?;
            // Kernels can share a multiprocessor only if they divide its memory in the same way.
            sys::cuFuncSetAttribute(kernel, Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)
                .during(activity)?;
        }
        self.kernels.borrow_mut().push((name, kernel));
        Ok(kernel)
    }

    /// # Safety
    /// `arguments` has the layout of the kernel's one parameter, and its addresses cover what the launch touches.
    pub unsafe fn launch<A>(&self, name: &'static CStr, launch: Launch, arguments: &A) -> Result<()> {
        let kernel = self.kernel(name)?;
        // SAFETY: an attribute is plain data, and zero is the one that the driver ignores.
        let mut attributes: [sys::CUlaunchAttribute; 2] = unsafe { std::mem::zeroed() };
        let mut used = 0;
        if self.device.may_overlap.replace(true) && self.device.capability >= 90 {
            attributes[used].id = AttributeId::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attributes[used].value.programmaticStreamSerializationAllowed = 1;
            used += 1;
        }
        if launch.cluster > 1 {
            attributes[used].id = AttributeId::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
            attributes[used].value.clusterDim.x = launch.cluster as u32;
            attributes[used].value.clusterDim.y = 1;
            attributes[used].value.clusterDim.z = 1;
            used += 1;
        }
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0] as u32,
            gridDimY: launch.grid[1] as u32,
            gridDimZ: launch.grid[2] as u32,
            blockDimX: launch.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes as u32,
            hStream: self.device.stream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: used as u32,
        };
        let mut parameters = [std::ptr::from_ref(arguments).cast_mut().cast::<c_void>()];
        // SAFETY: the caller vouches for the arguments, which the driver copies before it returns.
        unsafe { sys::cuLaunchKernelEx(&config, kernel, parameters.as_mut_ptr(), null_mut()) }
            .during(name.to_str().unwrap_or("launching a kernel"))
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // NVRTC must not be running when the process exits.
        self.compiling.take().map(JoinHandle::join);
        if !self.handle.get().is_null() {
            // SAFETY: queued kernels end before their code is unloaded.
            unsafe {
                sys::cuStreamSynchronize(self.device.stream);
                sys::cuModuleUnload(self.handle.get());
            }
        }
    }
}
