//! Expands a fixture's weight recipe, in the format that `fixtures/generator/materialise.py` defines.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::reference::read_json;

pub(crate) const RECIPE: &str = "weights.json";
pub(crate) const STORED: &str = "stored.safetensors";

pub(crate) type Tensors = BTreeMap<String, Tensor>;

#[derive(Clone)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Tensor {
    /// Equal tensors, end to end, under a new shape.
    pub fn stacked(parts: &[Self], shape: &[usize]) -> Self {
        Self {
            dtype: parts[0].dtype,
            shape: shape.into(),
            bytes: parts.iter().flat_map(|part| part.bytes.clone()).collect(),
        }
    }

    /// The reverse of [`Self::stacked`].
    pub fn pieces(&self, shape: &[usize]) -> Vec<Self> {
        let bytes = self.bytes.chunks(shape.iter().product::<usize>() * self.dtype.bitsize() / 8);
        bytes.map(|bytes| Self { dtype: self.dtype, shape: shape.into(), bytes: bytes.into() }).collect()
    }

    /// With the last two of its three axes exchanged.
    pub fn transposed(&self) -> Self {
        let [count, rows, columns] = self.shape[..] else { panic!("{:?} is not three axes", self.shape) };
        let size = self.dtype.bitsize() / 8;
        let sources = (0..count * columns * rows).map(|index| {
            let (matrix, column, row) = (index / (columns * rows), index / rows % columns, index % rows);
            ((matrix * rows + row) * columns + column) * size
        });
        let bytes = sources.flat_map(|source| &self.bytes[source..source + size]).copied().collect();
        Self { dtype: self.dtype, shape: vec![count, columns, rows], bytes }
    }

    /// The same values in another type.
    pub fn converted(&self, dtype: Dtype) -> Self {
        let values = self.bytes.chunks(self.dtype.bitsize() / 8).map(|bytes| match self.dtype {
            Dtype::BF16 => bf16::from_le_bytes(bytes.try_into().unwrap()).to_f32(),
            Dtype::F32 => f32::from_le_bytes(bytes.try_into().unwrap()),
            other => panic!("no fixture holds {other}"),
        });
        let bytes = match dtype {
            Dtype::BF16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
            Dtype::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
            Dtype::F32 => values.flat_map(f32::to_le_bytes).collect(),
            other => panic!("cannot convert to {other}"),
        };
        Self { dtype, shape: self.shape.clone(), bytes }
    }
}

#[derive(Deserialize)]
struct Recipe {
    files: BTreeMap<String, BTreeMap<String, Entry>>,
    sha256: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Entry {
    Drawn(Drawn),
    Stored {},
}

#[derive(Deserialize)]
struct Drawn {
    shape: Vec<usize>,
    seed: u64,
    scale: f32,
    tail_row: Option<usize>,
    tail_scale: Option<f32>,
}

impl Drawn {
    fn draw(&self) -> Tensor {
        let count: usize = self.shape.iter().product();
        let tail = self.tail_row.map_or(count, |row| row * (count / self.shape[0]));
        let mut bytes = Vec::with_capacity(2 * count);
        for index in 0..count {
            let scale = if index < tail { self.scale } else { self.tail_scale.unwrap() };
            bytes.extend_from_slice(&bf16::from_f32(unit(self.seed, index as u64) * scale).to_le_bytes());
        }
        Tensor { dtype: Dtype::BF16, shape: self.shape.clone(), bytes }
    }
}

/// Output `index` of SplitMix64 started at `seed`, its top 24 bits mapped to [-1, 1).
fn unit(seed: u64, index: u64) -> f32 {
    let mut z = seed.wrapping_add((index + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    ((z ^ (z >> 31)) >> 40) as f32 / (1 << 23) as f32 - 1.0
}

/// Writes the safetensors files that `fixture` describes into `out`.
pub(crate) fn materialise(fixture: &Path, out: &Path) {
    let recipe: Recipe = read_json(&fixture.join(RECIPE));
    // A model whose norms have no weights stores nothing.
    let stored = Some(fixture.join(STORED)).filter(|path| path.exists()).map(|path| read(&path)).unwrap_or_default();
    for (file, entries) in recipe.files {
        let (mut tensors, mut bytes) = (Tensors::new(), Vec::new());
        for (name, entry) in entries {
            let tensor = match entry {
                Entry::Drawn(drawn) => drawn.draw(),
                Entry::Stored {} => stored[&name].clone(),
            };
            bytes.extend_from_slice(&tensor.bytes);
            tensors.insert(name, tensor);
        }
        assert_eq!(sha256(&bytes), recipe.sha256[&file], "{file} of {} does not match its recipe", fixture.display());
        write(&out.join(file), &tensors);
    }
}

pub(crate) fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(crate) fn read(path: &Path) -> Tensors {
    let bytes = fs::read(path).unwrap();
    let owned =
        |view: TensorView| Tensor { dtype: view.dtype(), shape: view.shape().into(), bytes: view.data().into() };
    SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(|(name, view)| (name, owned(view))).collect()
}

pub(crate) fn write(path: &Path, tensors: &Tensors) {
    let views = tensors
        .iter()
        .map(|(name, tensor)| (name, TensorView::new(tensor.dtype, tensor.shape.clone(), &tensor.bytes).unwrap()));
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}
