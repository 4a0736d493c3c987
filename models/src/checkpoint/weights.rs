//! Lists a checkpoint's safetensors files, and catches damaged ones before any worker starts.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use serde_json::{Map, Value};

use super::{Checkpoint, Lists};
use crate::json::{Document, LFS_CURE, LFS_POINTER_START};
use crate::{Error, Result, quantisation};

pub(super) const SINGLE_FILE: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";
pub(super) const PICKLES: [&str; 2] = ["pytorch_model.bin", "pytorch_model.bin.index.json"];
pub(super) const PICKLE_CURE: &str = "the weights are only in PyTorch's pickle format; convert them to safetensors \
    with `save_pretrained` in transformers, or use a revision that has them";

/// The safetensors format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

impl Checkpoint {
    /// The files that hold the weights. Each exists and is as long as its header says.
    pub fn weight_files(&self) -> Result<Vec<PathBuf>> {
        if let Some(gguf) = self.gguf(Lists::Skipped)? {
            return gguf.check_lengths().map(|()| gguf.paths);
        }
        let is_there = |name: &String| self.folder.join(name).exists();
        let names = if self.folder.join(SINGLE_FILE).exists() {
            [SINGLE_FILE.to_owned()].into_iter().chain(self.beside_single_file().filter(is_there)).collect()
        } else if let Some(names) = self.indexed_files()? {
            names
        } else {
            self.gptq_file()?.filter(is_there).map(|name| [name].into()).ok_or_else(|| self.no_weights())?
        };
        let paths: Vec<_> = names.iter().map(|name| self.folder.join(name)).collect();
        for path in &paths {
            match damage(path) {
                Ok(None) => {}
                Ok(Some(problem)) => return Err(Error::file(path, problem)),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    return Err(Error::file(path, format!("is listed in {INDEX} but missing; copy or download it")));
                }
                Err(error) => return Err(Error::unreadable(path, &error)),
            }
        }
        Ok(paths)
    }

    /// Quantisers put a head for multi-token prediction in a second file, and both in an index. An index without the
    /// single file was left over from another checkpoint.
    pub(super) fn beside_single_file(&self) -> impl Iterator<Item = String> {
        let names = self.indexed_files().ok().flatten().filter(|names| names.contains(SINGLE_FILE));
        names.into_iter().flatten().filter(|name| name != SINGLE_FILE)
    }

    pub(super) fn gptq_file(&self) -> Result<Option<String>> {
        Ok(quantisation::gptq_weights_file(&self.folder)?.filter(|name| is_inside(name)))
    }

    /// The files that the index names, or None without an index.
    pub(super) fn indexed_files(&self) -> Result<Option<BTreeSet<String>>> {
        let Some(document) = Document::read(&self.folder.join(INDEX))? else { return Ok(None) };
        let index = document.fields();
        let map = index.object("weight_map")?.filter(|map| map.keys().next().is_some());
        let map = map.ok_or_else(|| index.refuse("weight_map", "it must give the file of each tensor"))?;
        let file_of = |tensor| {
            let name = map.text(tensor)?.filter(|name| is_inside(name));
            name.map(str::to_owned).ok_or_else(|| map.refuse(tensor, "it must name a file inside the checkpoint"))
        };
        map.keys().map(file_of).collect::<Result<_>>().map(Some)
    }

    fn no_weights(&self) -> Error {
        if let Some(pickle) = PICKLES.iter().map(|name| self.folder.join(name)).find(|path| path.exists()) {
            return Error::file(&pickle, PICKLE_CURE);
        }
        let cure = "copy or download the weights, or pass --load-format dummy to run with random ones";
        Error::file(&self.folder, format!("has neither {SINGLE_FILE} nor {INDEX}; {cure}"))
    }
}

/// Whether joining this to a folder gives a path below that folder.
pub(super) fn is_inside(name: &str) -> bool {
    let parts = || Path::new(name).components().filter(|part| *part != Component::CurDir);
    parts().next().is_some() && parts().all(|part| matches!(part, Component::Normal(_)))
}

pub(super) fn truncation(length: u64, needed: u64) -> String {
    format!("is truncated: it has {length} bytes and needs {needed}; delete it and download it again")
}

fn damage(path: &Path) -> io::Result<Option<String>> {
    let mut file = File::open(path)?;
    let length = file.metadata()?.len();
    let truncated = |needed: u64| Some(truncation(length, needed));
    let foreign = Some("is not a safetensors file; delete it and download it again".to_owned());

    let mut start = Vec::new();
    file.by_ref().take(LFS_POINTER_START.len() as u64).read_to_end(&mut start)?;
    if start == LFS_POINTER_START.as_bytes() {
        return Ok(Some(LFS_CURE.to_owned()));
    }
    let Some((&prefix, header_start)) = start.split_first_chunk::<8>() else { return Ok(truncated(8)) };
    let header_bytes = u64::from_le_bytes(prefix);
    if header_bytes > MAX_HEADER_BYTES {
        return Ok(foreign);
    }
    if length < 8 + header_bytes {
        return Ok(truncated(8 + header_bytes));
    }
    let mut header = Vec::new();
    header_start.chain(file).take(header_bytes).read_to_end(&mut header)?;
    let Ok(tensors) = serde_json::from_slice::<Map<String, Value>>(&header) else { return Ok(foreign) };
    let data_bytes = tensors.values().filter_map(|tensor| tensor["data_offsets"][1].as_u64()).max().unwrap_or(0);
    let needed = data_bytes.saturating_add(8 + header_bytes);
    Ok(if length < needed { truncated(needed) } else { None })
}
