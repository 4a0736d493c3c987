//! Reads single scales and codes out of a tensor's bytes, which need not be aligned.

use std::borrow::Cow;

use flotilla_kernels::Codes;
use half::{bf16, f16};
use safetensors::Dtype;

use crate::error::Result;
use crate::loader::store::{Entry, Store};

/// The types that scales come in.
pub const FLOATS: &[Dtype] = &[Dtype::F32, Dtype::F16, Dtype::BF16, Dtype::F8_E4M3, Dtype::F8_E8M0];

pub struct Numbers<'a> {
    pub dtype: Dtype,
    pub bytes: Cow<'a, [u8]>,
}

impl<'a> Numbers<'a> {
    pub fn read(store: &'a Store, entry: &Entry) -> Result<Self> {
        Ok(Self { dtype: entry.dtype, bytes: store.all(entry)? })
    }

    fn at<const BYTES: usize>(&self, index: usize) -> [u8; BYTES] {
        self.bytes.as_chunks().0[index]
    }

    /// Of a tensor of one of [`FLOATS`].
    pub fn float(&self, index: usize) -> f32 {
        match self.dtype {
            Dtype::F16 => f16::from_le_bytes(self.at(index)).to_f32(),
            Dtype::BF16 => bf16::from_le_bytes(self.at(index)).to_f32(),
            Dtype::F8_E4M3 => Codes::Fp8.level(self.bytes[index]),
            Dtype::F8_E8M0 => 2_f32.powi(i32::from(self.bytes[index]) - 127),
            _ => f32::from_le_bytes(self.at(index)),
        }
    }

    pub fn word(&self, index: usize) -> u32 {
        u32::from_le_bytes(self.at(index))
    }
}
