//! A checkpoint's mapped safetensors files, checked against its architecture.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use flotilla_kernels::Dtype;
use flotilla_models::{Architecture, Checkpoint};
use memmap2::Mmap;
use safetensors::SafeTensors;
use safetensors::tensor::TensorInfo;

use crate::error::{Error, Result};

/// The header's length precedes it, as a 64-bit number.
const LENGTH_BYTES: usize = 8;

pub struct TensorFiles {
    maps: Vec<Mmap>,
    tensors: HashMap<String, Location>,
}

struct Location {
    file: usize,
    bytes: Range<usize>,
    dtype: Dtype,
}

fn problem(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::Weights(format!("{}: {problem}", path.display()))
}

#[allow(unsafe_code)]
fn map(path: &Path) -> std::io::Result<Mmap> {
    // SAFETY: a checkpoint is not rewritten while it loads, and the map does not outlive the load.
    unsafe { Mmap::map(&File::open(path)?) }
}

impl TensorFiles {
    /// Checks the whole checkpoint, so that every rank gives the same verdict before any of them reads a weight.
    pub fn open(checkpoint: &Checkpoint, architecture: &Architecture) -> Result<Self> {
        let paths: Vec<PathBuf> = checkpoint.weight_files()?;
        let mut maps = Vec::new();
        let mut stored: BTreeMap<String, (usize, usize, TensorInfo)> = BTreeMap::new();
        for (file, path) in paths.iter().enumerate() {
            let map = map(path).map_err(|error| problem(path, format!("cannot be read: {error}")))?;
            let (header_bytes, header) = SafeTensors::read_metadata(&map).map_err(|error| {
                problem(path, format!("is not a sound safetensors file ({error}); copy or download it again"))
            })?;
            for (name, info) in header.tensors().into_iter().filter(|(name, _)| !architecture.is_ignorable(name)) {
                if let Some((other, ..)) =
                    stored.insert(name.clone(), (file, LENGTH_BYTES + header_bytes, info.clone()))
                {
                    return Err(problem(path, format!("tensor {name:?} is also in {}", paths[other].display())));
                }
            }
            maps.push(map);
        }

        let mut tensors = HashMap::new();
        for wanted in architecture.tensors() {
            let name = wanted.name;
            let Some((file, data_start, info)) = stored.remove(&name) else {
                let message = format!("the weights lack tensor {name:?}, which config.json calls for");
                return Err(problem(checkpoint.folder(), message));
            };
            let refuse = |what: String| problem(&paths[file], format!("tensor {name:?} {what}"));
            let dtype = match info.dtype {
                safetensors::Dtype::BF16 => Dtype::Bf16,
                safetensors::Dtype::F16 => Dtype::F16,
                safetensors::Dtype::F32 => Dtype::F32,
                other => return Err(refuse(format!("is {other}; use a checkpoint in bfloat16, float16 or float32"))),
            };
            if info.shape != wanted.shape {
                return Err(refuse(format!("has shape {:?}, but config.json implies {:?}", info.shape, wanted.shape)));
            }
            let bytes = data_start + info.data_offsets.0..data_start + info.data_offsets.1;
            tensors.insert(name, Location { file, bytes, dtype });
        }
        if let Some((name, (file, ..))) = stored.first_key_value() {
            let family = architecture.family;
            let message = format!("tensor {name:?} has no place in the {family} model that config.json describes");
            return Err(problem(&paths[*file], message));
        }
        Ok(Self { maps, tensors })
    }

    /// `name` is one of the architecture's tensors.
    pub fn tensor(&self, name: &str) -> (Dtype, &[u8]) {
        let Location { file, bytes, dtype } = &self.tensors[name];
        (*dtype, &self.maps[*file][bytes.clone()])
    }
}
