//! Makes the back end for a device and an assignment.

use flotilla_kernels::Dtype;
use flotilla_kernels::cpu::{CpuBackend, CpuOptions, Interrupt};
use flotilla_kernels::cuda::CudaBackend;

use super::assignment::Assignment;
use crate::Options;
use crate::error::{Error, Result};

pub fn cpu(options: &Options, interrupt: &Interrupt, assignment: &Assignment) -> Result<CpuBackend> {
    let matrix_dtype = match assignment.dtype {
        // Widening as they are read gives the same float32 results from half the memory.
        None | Some(Dtype::F32) => assignment.stored_dtype().filter(|_| assignment.dummy_weights),
        narrow => narrow,
    };
    let threads = options.cpu_threads();
    let options =
        CpuOptions { threads, peer_address: options.peer_address, matrix_dtype, interrupt: interrupt.clone() };
    Ok(CpuBackend::new(assignment.capacity, options)?)
}

pub fn cuda(ordinal: usize, interrupt: &Interrupt, assignment: &Assignment) -> Result<CudaBackend> {
    let dtype = match (assignment.dtype, assignment.stored_dtype()) {
        (Some(Dtype::F32), _) => {
            return Err(Error::Setup(
                "a GPU cannot run --dtype float32; use bfloat16 or float16, or --device cpu".into(),
            ));
        }
        (Some(dtype), _) | (None, Some(dtype @ Dtype::F16)) => dtype,
        (None, _) => Dtype::Bf16,
    };
    Ok(CudaBackend::new(ordinal, dtype, assignment.capacity)?.interrupted_by(interrupt.clone()))
}
