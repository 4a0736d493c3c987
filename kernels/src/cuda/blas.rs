//! Matrix products through cuBLASLt, with the algorithm chosen once a shape.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ptr::{from_ref, null_mut};
use std::rc::Rc;

use cudarc::cublaslt::result::{self, CublasError};
use cudarc::cublaslt::sys::{self, cublasLtMatmulDescAttributes_t as Attribute, cudaDataType};

use super::device::Device;
use super::libraries;
use super::memory::DeviceBuffer;
use super::product::Product;
use super::tensors::Tensor;
use crate::{Dtype, Error, Result};

const WORKSPACE_BYTES: usize = 32 << 20;
/// Prompts come in every length, so the plans are forgotten now and then.
const MAX_PLANS: usize = 8192;
const TRANSPOSED: i32 = 1;

#[derive(Clone, Copy)]
pub enum Update {
    Replace,
    Add,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Shape {
    tokens: usize,
    outputs: usize,
    columns: usize,
    stride: usize,
    out_stride: usize,
    out_dtype: Dtype,
    biased: bool,
}

/// cuBLASLt is column-major, so it computes `outᵀ = weight inputᵀ`.
struct Plan {
    operation: sys::cublasLtMatmulDesc_t,
    weight: sys::cublasLtMatrixLayout_t,
    input: sys::cublasLtMatrixLayout_t,
    out: sys::cublasLtMatrixLayout_t,
    algorithm: sys::cublasLtMatmulAlgo_t,
}

fn data_type(dtype: Dtype) -> cudaDataType {
    match dtype {
        Dtype::Bf16 => cudaDataType::CUDA_R_16BF,
        Dtype::F16 => cudaDataType::CUDA_R_16F,
        Dtype::F32 => cudaDataType::CUDA_R_32F,
    }
}

impl Plan {
    fn new(handle: sys::cublasLtHandle_t, dtype: Dtype, shape: Shape) -> std::result::Result<Self, CublasError> {
        let layout = |dtype, rows: usize, columns: usize, stride: usize| {
            result::create_matrix_layout(data_type(dtype), rows as u64, columns as u64, stride as i64)
        };
        let mut plan = Self {
            operation: result::create_matmul_desc(sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, data_type(Dtype::F32))?,
            weight: layout(dtype, shape.columns, shape.outputs, shape.stride)?,
            input: layout(dtype, shape.columns, shape.tokens, shape.stride)?,
            out: layout(shape.out_dtype, shape.outputs, shape.tokens, shape.out_stride)?,
            algorithm: sys::cublasLtMatmulAlgo_t { data: [0; 8] },
        };
        plan.set(Attribute::CUBLASLT_MATMUL_DESC_TRANSA, &TRANSPOSED)?;
        if shape.biased {
            plan.set(Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE, &sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS)?;
        }
        let preference = result::create_matmul_pref()?;
        let workspace = sys::cublasLtMatmulPreferenceAttributes_t::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
        // SAFETY: the descriptors are alive, and the preference is destroyed once, after its last use.
        plan.algorithm = unsafe {
            let Self { operation, weight, input, out, .. } = plan;
            let found = result::set_matmul_pref_attribute(preference, workspace, from_ref(&WORKSPACE_BYTES).cast(), 8)
                .and_then(|()| {
                    result::get_matmul_algo_heuristic(handle, operation, weight, input, out, out, preference)
                });
            result::destroy_matmul_pref(preference)?;
            found?.algo
        };
        Ok(plan)
    }

    fn set<T>(&self, attribute: Attribute, value: &T) -> std::result::Result<(), CublasError> {
        // SAFETY: the value is as long as it is said to be.
        unsafe { result::set_matmul_desc_attribute(self.operation, attribute, from_ref(value).cast(), size_of::<T>()) }
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        // SAFETY: a queued product no longer needs its descriptors.
        unsafe {
            sys::cublasLtMatmulDescDestroy(self.operation);
            for layout in [self.weight, self.input, self.out] {
                sys::cublasLtMatrixLayoutDestroy(layout);
            }
        }
    }
}

pub struct Blas {
    handle: sys::cublasLtHandle_t,
    plans: HashMap<Shape, Plan>,
    workspace: DeviceBuffer,
    device: Rc<Device>,
}

impl Blas {
    pub fn new(device: &Rc<Device>) -> Result<Self> {
        libraries::CUBLAS_LT.load()?;
        let (workspace, mut handle) = (DeviceBuffer::zeroed(device, WORKSPACE_BYTES)?, null_mut());
        // SAFETY: the library only writes the handle.
        unsafe { sys::cublasLtCreate(&mut handle) }
            .result()
            .map_err(|error| Error::Device(format!("cuBLASLt cannot start: {:?}", error.0)))?;
        Ok(Self { handle, plans: HashMap::new(), workspace, device: device.clone() })
    }

    pub fn run(&mut self, product: Product<'_>, update: Update, out: &Tensor) -> Result<()> {
        let Product { tokens, input, normed, weight, bias } = product;
        product.assert_fits(weight.rows, out);
        assert!(normed.is_none_or(|normed| normed.pending.is_none()));
        let shape = Shape {
            tokens,
            outputs: weight.rows,
            columns: weight.width,
            stride: weight.stride,
            out_stride: out.stride,
            out_dtype: out.dtype,
            biased: bias.is_some(),
        };
        let failure = |error: CublasError| Error::Device(format!("cuBLASLt reported {:?} for {shape:?}", error.0));
        if self.plans.len() >= MAX_PLANS {
            self.plans.clear();
        }
        let plan = match self.plans.entry(shape) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(Plan::new(self.handle, weight.dtype, shape).map_err(failure)?),
        };
        if let Some(bias) = bias {
            plan.set(Attribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias.address()).map_err(failure)?;
        }
        let kept: f32 = match update {
            Update::Replace => 0.0,
            Update::Add => 1.0,
        };
        // SAFETY: the layouts describe these tensors, whose sizes were checked above.
        unsafe {
            sys::cublasLtMatmul(
                self.handle,
                plan.operation,
                from_ref(&1f32).cast(),
                weight.address() as *const _,
                plan.weight,
                input.address() as *const _,
                plan.input,
                from_ref(&kept).cast(),
                out.address() as *const _,
                plan.out,
                out.address() as *mut _,
                plan.out,
                &plan.algorithm,
                self.workspace.address as *mut _,
                WORKSPACE_BYTES,
                self.device.stream.cast(),
            )
        }
        .result()
        .map_err(failure)
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle again.
        unsafe { sys::cublasLtDestroy(self.handle) };
    }
}
