//! The bytes of a checkpoint's files, and the tensors that lie in them.

use std::borrow::Cow;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use flotilla_kernels::Dtype;
use memmap2::Mmap;
use safetensors::SafeTensors;

use crate::error::{Error, Result};

/// The header's length precedes it, as a 64-bit number.
const LENGTH_BYTES: usize = 8;

pub struct Store {
    /// Empty once the shard has been loaded. A later read then fails, and does not fault, if its file has been cut.
    maps: Vec<Mmap>,
    files: Arc<[OpenFile]>,
}

/// It can be read even after it has been deleted or replaced.
struct OpenFile {
    path: PathBuf,
    file: File,
    modified: SystemTime,
}

#[derive(Clone)]
pub struct Entry {
    pub file: usize,
    pub bytes: Range<usize>,
    pub dtype: safetensors::Dtype,
    pub shape: Vec<usize>,
}

pub fn problem(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::Weights(format!("{}: {problem}", path.display()))
}

fn unreadable(path: &Path) -> impl FnOnce(std::io::Error) -> Error {
    move |error| problem(path, format!("cannot be read: {error}"))
}

impl Entry {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn plain_dtype(&self) -> Option<Dtype> {
        match self.dtype {
            safetensors::Dtype::BF16 => Some(Dtype::Bf16),
            safetensors::Dtype::F16 => Some(Dtype::F16),
            safetensors::Dtype::F32 => Some(Dtype::F32),
            _ => None,
        }
    }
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

impl Store {
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        let opened = paths.iter().map(|path| OpenFile::map(path).map_err(unreadable(path)));
        let (files, maps): (Vec<_>, _) = opened.collect::<Result<_>>()?;
        Ok(Self { maps, files: files.into() })
    }

    pub fn unmapped(&self) -> Self {
        Self { maps: Vec::new(), files: Arc::clone(&self.files) }
    }

    pub fn path(&self, entry: &Entry) -> &Path {
        &self.files[entry.file].path
    }

    /// Of files in that format.
    pub fn safetensors(&self) -> Result<Vec<(String, Entry)>> {
        let mut entries = Vec::new();
        for (file, (open, map)) in self.files.iter().zip(&self.maps).enumerate() {
            let (header_bytes, header) = SafeTensors::read_metadata(map).map_err(|error| {
                problem(&open.path, format!("is not a sound safetensors file ({error}); copy or download it again"))
            })?;
            let start = LENGTH_BYTES + header_bytes;
            entries.extend(header.tensors().into_iter().map(|(name, info)| {
                let bytes = start + info.data_offsets.0..start + info.data_offsets.1;
                (name, Entry { file, bytes, dtype: info.dtype, shape: info.shape.clone() })
            }));
        }
        Ok(entries)
    }

    pub fn all(&self, entry: &Entry) -> Result<Cow<'_, [u8]>> {
        self.read(entry, 0..entry.bytes.len())
    }

    /// These of a tensor's bytes.
    pub fn read(&self, entry: &Entry, part: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let range = entry.bytes.start + part.start..entry.bytes.start + part.end;
        match self.maps.get(entry.file) {
            Some(map) => {
                map.get(range).map(Cow::Borrowed).ok_or_else(|| problem(self.path(entry), "has been cut short"))
            }
            None => self.files[entry.file].read(range).map(Cow::Owned).map_err(unreadable(self.path(entry))),
        }
    }
}
