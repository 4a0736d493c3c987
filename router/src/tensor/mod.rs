//! Tensors that clients send: as `torch.save` writes them, which is what vLLM's clients do, or as rows of numbers.

mod archive;
mod pickle;
#[cfg(test)]
mod tests;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use flotilla_proto::internal::Form;
use half::{bf16, f16};

use crate::error::excerpt;
use pickle::Object;

const MAX_AXES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    F32,
    F16,
    Bf16,
    F64,
    I64,
}

#[derive(Debug, PartialEq)]
pub struct Tensor {
    pub shape: Vec<usize>,
    pub dtype: Dtype,
    /// Little-endian, with the last axis innermost.
    pub data: Vec<u8>,
}

/// An error completes a sentence that starts with the field's name.
pub fn read(base64: &str) -> Result<Tensor, String> {
    let letters: Vec<u8> = base64.bytes().filter(|letter| !letter.is_ascii_whitespace()).collect();
    let file = BASE64_STANDARD.decode(letters).map_err(|error| format!("is not base64: {error}"))?;
    read_saved(&file).map_err(|fault| format!("must be one dense tensor, written by `torch.save`, but {fault}"))
}

/// Nothing in the file is run: its pickle is only searched for the description of a tensor.
pub fn read_saved(file: &[u8]) -> Result<Tensor, String> {
    let entry =
        |name: &str| archive::entry(file, name).ok_or_else(|| format!("is no archive with `{}`", excerpt(name)));
    if archive::entry(file, "byteorder").is_some_and(|order| order != b"little") {
        return Err("is big-endian".into());
    }
    let saved = pickle::load(entry("data.pkl")?).ok_or("holds something else")?;
    let tensor = saved.arguments_of("torch._utils._rebuild_parameter").and_then(<[_]>::first).unwrap_or(&saved);
    let view = View::of(tensor).ok_or("holds something else")?;
    let dtype = match view.storage_class {
        "torch.FloatStorage" => Dtype::F32,
        "torch.HalfStorage" => Dtype::F16,
        "torch.BFloat16Storage" => Dtype::Bf16,
        "torch.DoubleStorage" => Dtype::F64,
        "torch.LongStorage" => Dtype::I64,
        other => return Err(format!("is a {}; use float32, bfloat16 or float16", excerpt(other))),
    };
    let data = view.gather(entry(&format!("data/{}", view.storage_key))?, dtype.bytes());
    Ok(Tensor {
        data: data.ok_or("has more values than it stores; call `contiguous` first")?,
        shape: view.shape,
        dtype,
    })
}

/// Where a tensor's values lie in its storage, counted in values.
struct View<'a> {
    storage_class: &'a str,
    storage_key: &'a str,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl<'a> View<'a> {
    fn of(tensor: &'a Object) -> Option<Self> {
        let [storage, offset, shape, strides, ..] = tensor.arguments_of("torch._utils._rebuild_tensor_v2")? else {
            return None;
        };
        let [_, Object::Text(storage_class), Object::Text(storage_key), ..] = storage.items()? else { return None };
        let sizes = |tuple: &Object| tuple.items()?.iter().map(Object::size).collect::<Option<Vec<_>>>();
        let (shape, strides) = (sizes(shape)?, sizes(strides)?);
        let is_sound = shape.len() == strides.len() && shape.len() <= MAX_AXES;
        is_sound.then_some(Self { storage_class, storage_key, offset: offset.size()?, shape, strides })
    }

    /// None if it reaches beyond the storage, or would be larger than that.
    fn gather(&self, storage: &[u8], value_bytes: usize) -> Option<Vec<u8>> {
        let bytes = self.shape.iter().try_fold(value_bytes, |bytes, &size| bytes.checked_mul(size))?;
        let mut data = Vec::with_capacity(Some(bytes).filter(|&bytes| bytes <= storage.len())?);
        // Trailing axes that lie in order are copied together.
        let (mut outer, mut run) = (self.shape.len(), 1);
        while bytes > 0 && outer > 0 && (self.strides[outer - 1] == run || self.shape[outer - 1] == 1) {
            outer -= 1;
            run *= self.shape[outer];
        }
        for mut index in 0..bytes / (run * value_bytes) {
            let mut start = self.offset;
            for (&size, &stride) in self.shape[..outer].iter().zip(&self.strides).rev() {
                start = start.checked_add((index % size).checked_mul(stride)?)?;
                index /= size;
            }
            data.extend_from_slice(storage.get(start.checked_mul(value_bytes)?..)?.get(..run * value_bytes)?);
        }
        Some(data)
    }
}

impl Dtype {
    fn bytes(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }
}

impl Tensor {
    pub fn of_floats(shape: Vec<usize>, values: impl IntoIterator<Item = f32>) -> Self {
        Self { shape, dtype: Dtype::F32, data: values.into_iter().flat_map(f32::to_le_bytes).collect() }
    }

    pub fn integers(&self) -> Option<Vec<i64>> {
        (self.dtype == Dtype::I64).then(|| self.data.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect())
    }

    /// None for integers.
    pub fn floats(&self) -> Option<Vec<f32>> {
        fn widen<const BYTES: usize>(data: &[u8], value: impl Fn([u8; BYTES]) -> f32) -> Option<Vec<f32>> {
            Some(data.as_chunks().0.iter().copied().map(value).collect())
        }
        match self.dtype {
            Dtype::F32 => widen(&self.data, f32::from_le_bytes),
            Dtype::F16 => widen(&self.data, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Dtype::Bf16 => widen(&self.data, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            Dtype::F64 => widen(&self.data, |bytes| f64::from_le_bytes(bytes) as f32),
            Dtype::I64 => None,
        }
    }

    /// Its values in one of the two types that workers read.
    pub fn into_features(self) -> Result<(Form, Bytes), String> {
        let values = self.floats().ok_or("must hold floating-point numbers, but holds integers")?;
        if let Some(value) = values.iter().find(|value| !value.is_finite()) {
            return Err(format!("must hold finite numbers, but has {value}"));
        }
        Ok(match self.dtype {
            Dtype::Bf16 => (Form::Bfloat16, self.data.into()),
            Dtype::F32 => (Form::Float32, self.data.into()),
            _ => (Form::Float32, Self::of_floats(self.shape, values).data.into()),
        })
    }
}
