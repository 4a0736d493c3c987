//! Describes tensors to Hopper's copy engine.

use cudarc::driver::sys;

use super::device::Check;
use super::tensors::Tensor;
use crate::Result;

/// Columns in a box: 128 bytes, the width of the swizzle.
pub const BOX_COLUMNS: usize = 64;

/// The copy engine reads zeros beyond a tensor, but slowly, so the map also covers rows that the batch leaves unused.
pub fn tensor_map(tensor: &Tensor, box_rows: usize) -> Result<sys::CUtensorMap> {
    let mut map = sys::CUtensorMap { opaque: [0; 16] };
    // SAFETY: each array has an entry for each of the two dimensions; strides leave out the first.
    unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut map,
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            2,
            tensor.address() as *mut _,
            [tensor.width as u64, tensor.rows as u64].as_ptr(),
            [tensor.row_bytes() as u64].as_ptr(),
            [BOX_COLUMNS as u32, box_rows as u32].as_ptr(),
            [1, 1].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    }
    .during("describing a tensor")?;
    Ok(map)
}
