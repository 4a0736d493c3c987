//! A checkpoint's safetensors files, checked against its architecture.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use flotilla_kernels::Dtype;
use flotilla_models::{Architecture, Checkpoint};
use memmap2::Mmap;
use safetensors::SafeTensors;
use safetensors::tensor::TensorInfo;

use crate::error::{Error, Result};

/// The header's length precedes it, as a 64-bit number.
const LENGTH_BYTES: usize = 8;

pub struct TensorFiles {
    /// Empty once the shard has been loaded. A later read then fails, and does not fault, if its file has been cut.
    maps: Vec<Mmap>,
    files: Arc<[OpenFile]>,
    tensors: Arc<HashMap<String, Location>>,
}

/// It can be read even after it has been deleted or replaced.
struct OpenFile {
    path: PathBuf,
    file: File,
    modified: SystemTime,
}

struct Location {
    file: usize,
    bytes: Range<usize>,
    dtype: Dtype,
}

fn problem(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::Weights(format!("{}: {problem}", path.display()))
}

impl OpenFile {
    #[allow(unsafe_code)]
    fn map(path: &Path) -> std::io::Result<(Self, Mmap)> {
        let file = File::open(path)?;
        // SAFETY: a checkpoint is not rewritten while it loads, and the map does not outlive the load.
        let map = unsafe { Mmap::map(&file)? };
        Ok((Self { path: path.into(), modified: file.metadata()?.modified()?, file }, map))
    }

    fn read(&self, range: Range<usize>) -> std::io::Result<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        self.file.read_exact_at(&mut bytes, range.start as u64)?;
        if self.file.metadata()?.modified()? != self.modified {
            return Err(std::io::Error::other("it has been written to since the model was loaded"));
        }
        Ok(bytes)
    }
}

fn unreadable(path: &Path) -> impl FnOnce(std::io::Error) -> Error {
    move |error| problem(path, format!("cannot be read: {error}"))
}

impl TensorFiles {
    /// Checks the whole checkpoint, so that every rank gives the same verdict before any of them reads a weight.
    pub fn open(checkpoint: &Checkpoint, architecture: &mut Architecture) -> Result<Self> {
        let paths: Vec<PathBuf> = checkpoint.weight_files()?;
        let (mut files, mut maps) = (Vec::new(), Vec::new());
        let mut stored: BTreeMap<String, (usize, usize, TensorInfo)> = BTreeMap::new();
        for (file, path) in paths.iter().enumerate() {
            let (open, map) = OpenFile::map(path).map_err(unreadable(path))?;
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
            files.push(open);
            maps.push(map);
        }
        *architecture = architecture.clone().stored_as(|name| Some(stored.get(name)?.2.shape.clone()));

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
        Ok(Self { maps, files: files.into(), tensors: tensors.into() })
    }

    pub fn unmapped(&self) -> Self {
        Self { maps: Vec::new(), files: Arc::clone(&self.files), tensors: Arc::clone(&self.tensors) }
    }

    pub fn main_dtype(&self) -> Option<Dtype> {
        let values = |dtype: &Dtype| {
            let tensors = self.tensors.values().filter(|tensor| tensor.dtype == *dtype);
            tensors.map(|tensor| tensor.bytes.len() / dtype.bytes()).sum::<usize>()
        };
        [Dtype::Bf16, Dtype::F16, Dtype::F32].into_iter().max_by_key(values)
    }

    /// `name` is one of the architecture's tensors.
    pub fn read(&self, name: &str, elements: Range<usize>) -> Result<(Dtype, Cow<'_, [u8]>)> {
        let Location { file, bytes, dtype } = &self.tensors[name];
        let range = bytes.start + elements.start * dtype.bytes()..bytes.start + elements.end * dtype.bytes();
        let bytes = match self.maps.get(*file) {
            Some(map) => Cow::Borrowed(&map[range]),
            None => Cow::Owned(self.files[*file].read(range).map_err(unreadable(&self.files[*file].path))?),
        };
        Ok((*dtype, bytes))
    }
}
