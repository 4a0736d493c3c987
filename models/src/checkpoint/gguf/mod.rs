//! A checkpoint in GGUF, which holds its config, tokenizer and template beside its weights.

mod header;
mod model;
mod tensors;
#[cfg(test)]
pub(super) mod tests;
mod tokenizer;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufReader, ErrorKind};
use std::path::{Path, PathBuf};

pub(super) use header::{Header, Lists};
pub use tensors::{GgufBlock, GgufTensor, GgufType};
pub(super) use tokenizer::END_TOKENS;

use super::Checkpoint;
use crate::json::Document;
use crate::{Error, Result};

const EXTENSION: &str = ".gguf";
const PARTS: &str = "split.count";

pub(super) struct Gguf {
    /// Of its parts, in order.
    pub paths: Vec<PathBuf>,
    settings: Document,
    headers: Vec<Header>,
}

impl Checkpoint {
    /// None for a checkpoint in safetensors.
    pub fn gguf_tensors(&self) -> Result<Option<Vec<GgufTensor>>> {
        self.gguf(Lists::Skipped)?.map(|gguf| gguf.named_tensors()).transpose()
    }

    pub(super) fn gguf(&self, lists: Lists) -> Result<Option<Gguf>> {
        let Some(name) = &self.gguf_file else { return Ok(None) };
        let paths: Vec<_> = parts(name).iter().map(|part| self.folder.join(part)).collect();
        let mut headers = paths.iter().map(|path| read_header(path, lists)).collect::<Result<Vec<_>>>()?;
        let settings = Document::new(&paths[0], std::mem::take(&mut headers[0].settings));
        let fields = settings.fields();
        if fields.count(PARTS, 0..=usize::MAX)?.is_some_and(|count| count.max(1) != paths.len()) {
            return Err(
                fields.refuse(PARTS, "keep all the parts together, named as NAME-00001-of-00002.gguf and so on")
            );
        }
        Ok(Some(Gguf { paths, settings, headers }))
    }
}

impl Gguf {
    /// By the file's own names.
    fn tensors(&self) -> Result<Vec<GgufTensor>> {
        let mut tensors = Vec::new();
        for (file, header) in self.headers.iter().enumerate() {
            let mut next = Some(0);
            for header::Entry { name, shape, kind, offset } in &header.tensors {
                let refuse = |problem: String| Error::file(&self.paths[file], format!("tensor {name:?} {problem}"));
                let (kind, columns) = (GgufType::numbered(*kind).map_err(refuse)?, shape[shape.len() - 1]);
                let row_bytes = kind.row_bytes(columns);
                let row_bytes =
                    row_bytes.ok_or_else(|| refuse(format!("has rows of {columns}, not of whole blocks")))?;
                let size = (shape.iter().product::<usize>() / columns * row_bytes) as u64;
                // Tensors lie end to end, so this catches a wrong type or shape, whose bytes would pass for weights.
                if next != Some(*offset) {
                    return Err(refuse("does not start where the one before it ends; download the file again".into()));
                }
                next = offset.checked_add(size).and_then(|end| end.checked_next_multiple_of(header.alignment));
                let start = header.data_start.saturating_add(*offset).min(u64::MAX - size);
                tensors.push(GgufTensor {
                    name: name.clone(),
                    shape: shape.clone(),
                    kind,
                    file,
                    bytes: start..start + size,
                });
            }
        }
        Ok(tensors)
    }

    pub fn check_lengths(&self) -> Result<()> {
        let tensors = self.tensors()?;
        for (file, path) in self.paths.iter().enumerate() {
            let length = path.metadata().map_err(|error| Error::unreadable(path, &error))?.len();
            let needed = tensors.iter().filter(|tensor| tensor.file == file).map(|tensor| tensor.bytes.end).max();
            if let Some(needed) = needed.filter(|&needed| needed > length) {
                return Err(Error::file(path, super::weights::truncation(length, needed)));
            }
        }
        Ok(())
    }
}

fn read_header(path: &Path, lists: Lists) -> Result<Header> {
    let file = File::open(path).or_else(|error| File::open(header_copy(path)).map_err(|_| error));
    file.and_then(|file| Header::read(BufReader::new(file), lists)).map_err(|error| match error.kind() {
        ErrorKind::InvalidData => Error::file(path, error.to_string()),
        ErrorKind::UnexpectedEof => {
            Error::file(path, "is truncated inside its header; delete it and download it again")
        }
        ErrorKind::NotFound => Error::file(path, "is missing; copy or download it"),
        _ => Error::unreadable(path, &error),
    })
}

/// Where a machine that needs no weights keeps the start of a file on the Hub.
pub(super) fn header_copy(path: &Path) -> PathBuf {
    path.with_added_extension("header")
}

pub(super) fn is_gguf(name: &str) -> bool {
    name.to_ascii_lowercase().ends_with(EXTENSION)
}

/// A large model is cut into `NAME-00001-of-00003.gguf` and so on, and any one of those stands for all.
pub(super) fn parts(name: &str) -> Vec<String> {
    let number = |text: &str| text.parse::<u16>().ok().filter(|&number| text.len() == 5 && number > 0);
    let numbered = || {
        let (start, count) = name.strip_suffix(EXTENSION)?.rsplit_once("-of-")?;
        let (stem, _) = start.rsplit_once('-').filter(|(_, part)| number(part).is_some())?;
        Some((1..=number(count)?).map(|part| format!("{stem}-{part:05}-of-{count}{EXTENSION}")).collect())
    };
    numbered().unwrap_or_else(|| vec![name.to_owned()])
}

/// Each model among these files, by its first part. A vision tower's file and an importance matrix are none.
pub(super) fn models_among(names: impl IntoIterator<Item = String>) -> Vec<String> {
    let is_model = |path: &String| {
        let name = path.rsplit('/').next().unwrap_or(path).to_ascii_lowercase();
        let is_importance = name.starts_with("imatrix") || name.ends_with(".imatrix.gguf");
        is_gguf(&name) && !name.starts_with('.') && !name.contains("mmproj") && !is_importance
    };
    let models = names.into_iter().filter(is_model).map(|name| parts(&name).swap_remove(0));
    Vec::from_iter(BTreeSet::from_iter(models))
}

/// The model in a folder. Publishers often put a config beside it, so that counts only with safetensors.
pub(super) fn only_one_in(folder: &Path) -> Result<Option<String>> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    if names.iter().any(|name| name == super::CONFIG) && names.iter().any(|name| name.contains(".safetensors")) {
        return Ok(None);
    }
    let mut models = models_among(names);
    match models.len() {
        0 | 1 => Ok(models.pop()),
        _ => Err(Error::file(folder, format!("holds several GGUF models ({}); name one file", models.join(", ")))),
    }
}
