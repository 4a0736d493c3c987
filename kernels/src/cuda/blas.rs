//! Matrix products through cuBLASLt, with the algorithm chosen once a shape.

use std::collections::HashMap;
use std::ptr::{from_ref, null_mut};
use std::rc::Rc;

use cudarc::cublaslt::result::{self, CublasError};
use cudarc::cublaslt::sys::{self, cublasLtMatmulDescAttributes_t as Attribute, cudaDataType};

use super::device::Device;
use super::libraries;
use super::memory::{Address, DeviceBuffer};
use super::product::Product;
use super::tensors::Tensor;
use crate::{Dtype, Error, Result, Update};

const WORKSPACE_BYTES: usize = 32 << 20;
/// Prompts come in every length, so the plans are forgotten now and then.
const MAX_PLANS: usize = 8192;
const TRANSPOSED: i32 = 1;
const TIMED_ALGORITHMS: usize = 8;
const TRIALS: usize = 3;
const EVICTION_BYTES: usize = 96 << 20;
/// A later suggestion must take at most this share of the time, so that noise does not decide.
const WORTHWHILE: f32 = 0.97;

type Outcome<T> = std::result::Result<T, CublasError>;

/// How the algorithm for a new shape is chosen.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Search {
    First,
    /// Waits for the device, so it cannot be part of a graph.
    Timed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Shape {
    tokens: usize,
    outputs: usize,
    columns: usize,
    weight_stride: usize,
    input_stride: usize,
    out_stride: usize,
    out_dtype: Dtype,
    biased: bool,
    update: Update,
    heads: Option<Heads>,
}

/// One product for each head, on neighbouring columns of the input and of the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    pub count: usize,
    /// A head's columns in the input, of which the product reads the first `columns`.
    pub input_step: usize,
    pub columns: usize,
    pub outputs: usize,
    /// A head's rows in the weights, and the first of them that the product reads.
    pub weight_step: usize,
    pub first_row: usize,
    /// The weights are stored `[in, out]`.
    pub transposed: bool,
}

impl Shape {
    fn failure(self, error: CublasError) -> Error {
        Error::Device(format!("cuBLASLt reported {:?} for {self:?}", error.0))
    }
}

/// cuBLASLt is column-major, so it computes `outᵀ = weight inputᵀ`.
struct Plan {
    shape: Shape,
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

fn repeat(layout: sys::cublasLtMatrixLayout_t, count: usize, step: usize) -> Outcome<()> {
    use sys::cublasLtMatrixLayoutAttribute_t::{
        CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT as COUNT, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET as STEP,
    };
    // SAFETY: each value has the type that its attribute takes.
    unsafe {
        result::set_matrix_layout_attribute(layout, COUNT, from_ref(&(count as i32)).cast(), size_of::<i32>())?;
        result::set_matrix_layout_attribute(layout, STEP, from_ref(&(step as i64)).cast(), size_of::<i64>())
    }
}

impl Plan {
    fn new(dtype: Dtype, shape: Shape) -> Outcome<Self> {
        let layout = |dtype, rows: usize, columns: usize, stride: usize| {
            result::create_matrix_layout(data_type(dtype), rows as u64, columns as u64, stride as i64)
        };
        let transposed = shape.heads.is_some_and(|heads| heads.transposed);
        let (weight_width, weight_rows) =
            if transposed { (shape.outputs, shape.columns) } else { (shape.columns, shape.outputs) };
        let plan = Self {
            shape,
            operation: result::create_matmul_desc(sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, data_type(Dtype::F32))?,
            weight: layout(dtype, weight_width, weight_rows, shape.weight_stride)?,
            input: layout(dtype, shape.columns, shape.tokens, shape.input_stride)?,
            out: layout(shape.out_dtype, shape.outputs, shape.tokens, shape.out_stride)?,
            algorithm: sys::cublasLtMatmulAlgo_t { data: [0; 8] },
        };
        if !transposed {
            plan.set(Attribute::CUBLASLT_MATMUL_DESC_TRANSA, &TRANSPOSED)?;
        }
        if let Some(heads) = shape.heads {
            repeat(plan.weight, heads.count, heads.weight_step * shape.weight_stride)?;
            repeat(plan.input, heads.count, heads.input_step)?;
            repeat(plan.out, heads.count, heads.outputs)?;
        }
        if shape.biased {
            plan.set(Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE, &sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS)?;
        }
        Ok(plan)
    }

    /// The library's suggestions, best first.
    fn algorithms(&self, handle: sys::cublasLtHandle_t, most: usize) -> Outcome<Vec<sys::cublasLtMatmulAlgo_t>> {
        let preference = result::create_matmul_pref()?;
        let workspace = sys::cublasLtMatmulPreferenceAttributes_t::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
        let (Self { operation, weight, input, out, .. }, mut found) = (self, 0);
        // SAFETY: results are plain data, there is room for `most`, and the preference is destroyed once.
        unsafe {
            let mut results = vec![std::mem::zeroed::<sys::cublasLtMatmulHeuristicResult_t>(); most];
            let asked = result::set_matmul_pref_attribute(preference, workspace, from_ref(&WORKSPACE_BYTES).cast(), 8)
                .and_then(|()| {
                    let room = results.as_mut_ptr();
                    sys::cublasLtMatmulAlgoGetHeuristic(
                        handle,
                        *operation,
                        *weight,
                        *input,
                        *out,
                        *out,
                        preference,
                        most as i32,
                        room,
                        &mut found,
                    )
                    .result()
                });
            result::destroy_matmul_pref(preference).and(asked)?;
            Ok(results[..found as usize].iter().map(|result| result.algo).collect())
        }
    }

    fn set<T>(&self, attribute: Attribute, value: &T) -> Outcome<()> {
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
    plans: HashMap<(Shape, Search), Plan>,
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

    pub fn run(&mut self, product: Product<'_>, update: Update, search: Search, out: &Tensor) -> Result<()> {
        let Product { tokens, normed, weight, bias, .. } = product;
        product.assert_fits(weight.rows, out);
        assert!(normed.is_none_or(|normed| normed.pending.is_none()));
        let shape = Shape {
            tokens,
            outputs: weight.rows,
            columns: weight.width,
            weight_stride: weight.dense().stride,
            input_stride: product.input.stride,
            out_stride: out.stride,
            out_dtype: out.dtype,
            biased: bias.is_some(),
            update,
            heads: None,
        };
        self.run_shape(shape, product, search, out)
    }

    pub fn run_heads(&mut self, heads: Heads, product: Product<'_>, out: &Tensor) -> Result<()> {
        let Product { tokens, input, weight, .. } = product;
        let (rows, width) =
            if heads.transposed { (heads.columns, heads.outputs) } else { (heads.outputs, heads.columns) };
        assert!(weight.width == width && heads.first_row + rows <= heads.weight_step && product.bias.is_none());
        assert!(weight.rows == heads.count * heads.weight_step && out.width == heads.count * heads.outputs);
        assert!(input.width == heads.count * heads.input_step && heads.columns <= heads.input_step);
        assert!(tokens <= input.rows.min(out.rows));
        let shape = Shape {
            tokens,
            outputs: heads.outputs,
            columns: heads.columns,
            weight_stride: weight.dense().stride,
            input_stride: input.stride,
            out_stride: out.stride,
            out_dtype: out.dtype,
            biased: false,
            update: Update::Replace,
            heads: Some(heads),
        };
        self.run_shape(shape, product, Search::First, out)
    }

    fn run_shape(&mut self, shape: Shape, product: Product<'_>, search: Search, out: &Tensor) -> Result<()> {
        if self.plans.len() >= MAX_PLANS {
            self.plans.retain(|(_, search), _| *search == Search::Timed);
        }
        if !self.plans.contains_key(&(shape, search)) {
            let plan = self.plan(shape, product, search, out)?;
            self.plans.insert((shape, search), plan);
        }
        self.multiply(&self.plans[&(shape, search)], product, out.address())
    }

    fn plan(&self, shape: Shape, product: Product<'_>, search: Search, out: &Tensor) -> Result<Plan> {
        let mut plan = Plan::new(product.input.dtype, shape).map_err(|error| shape.failure(error))?;
        let most = if search == Search::Timed { TIMED_ALGORITHMS } else { 1 };
        let algorithms = plan.algorithms(self.handle, most).map_err(|error| shape.failure(error))?;
        let none = || Error::Unsupported(format!("cuBLASLt has no algorithm for {shape:?}"));
        let mut best = (f32::INFINITY, *algorithms.first().ok_or_else(none)?);
        if algorithms.len() > 1 {
            // In a step the weights come from memory, so each trial first pushes them out of the cache.
            let trial_out = DeviceBuffer::zeroed(&self.device, (shape.tokens * out.row_bytes()).max(EVICTION_BYTES))?;
            for algorithm in algorithms {
                plan.algorithm = algorithm;
                let mut seconds = 0.0;
                for trial in 0..=TRIALS {
                    trial_out.clear(0, EVICTION_BYTES)?;
                    let took = self.device.time(|| self.multiply(&plan, product, trial_out.address))?;
                    // The first trial loads the kernel.
                    seconds = if trial == 1 { took } else { took.min(seconds) };
                }
                if seconds < best.0 * WORTHWHILE {
                    best = (seconds, algorithm);
                }
            }
        }
        plan.algorithm = best.1;
        Ok(plan)
    }

    fn multiply(&self, plan: &Plan, product: Product<'_>, out: Address) -> Result<()> {
        let (Product { input, bias, scale, .. }, weight) = (product, product.weight.dense());
        let skipped = plan.shape.heads.map_or(0, |heads| heads.first_row * weight.row_bytes());
        let failure = |error| plan.shape.failure(error);
        if let Some(bias) = bias {
            plan.set(Attribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias.address()).map_err(failure)?;
        }
        let kept: f32 = if plan.shape.update == Update::Add { 1.0 } else { 0.0 };
        // SAFETY: the layouts describe these tensors, whose sizes the callers checked.
        unsafe {
            sys::cublasLtMatmul(
                self.handle,
                plan.operation,
                from_ref(&scale).cast(),
                (weight.address() + skipped as u64) as *const _,
                plan.weight,
                input.address() as *const _,
                plan.input,
                from_ref(&kept).cast(),
                out as *const _,
                plan.out,
                out as *mut _,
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
