//! A model's files on this machine: a folder, a GGUF file, or one commit in the Hugging Face cache.

mod adapter;
mod generation;
mod gguf;
mod hub;
mod pooling;
mod processor;
#[cfg(test)]
mod tests;
mod tokenizer;
mod vocabulary;
mod weights;

use std::path::{Path, PathBuf};

pub use adapter::{Adapter, AdapterTargets, UpdateSlice};
pub use generation::SamplingDefaults;
pub use gguf::{GgufBlock, GgufTensor, GgufType};
pub use hub::Progress;
pub use pooling::{Pooler, Pooling};
pub use processor::{Filter, Processor, Treatment};
pub use tokenizer::{AddedToken, TokenizerConfig};
pub use vocabulary::{TiktokenDialect, TokenizerFile, TokenizerFormat};

use self::gguf::Lists;
use crate::json::Document;
use crate::{Architecture, Error, Result};

const CONFIG: &str = "config.json";

/// Which of a checkpoint's files are needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Files {
    /// Only what describes the architecture.
    Config,
    /// Configs, tokenizer and chat templates.
    Metadata,
    WithWeights,
    /// These two are of a draft, which has no tokenizer and is no model by itself.
    DraftConfig,
    DraftWeights,
}

impl Files {
    pub fn has_weights(self) -> bool {
        matches!(self, Self::WithWeights | Self::DraftWeights)
    }

    fn are_a_drafts(self) -> bool {
        matches!(self, Self::DraftConfig | Self::DraftWeights)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    name: String,
    commit: String,
    folder: PathBuf,
    /// Within the folder. It stands in for every other file.
    gguf_file: Option<String>,
}

impl Checkpoint {
    /// Finds a folder or a model on the Hub, downloads what is missing, and checks that we can run it.
    pub async fn fetch(model: &str, revision: Option<&str>, files: Files) -> Result<Self> {
        let revision = revision.filter(|revision| !revision.is_empty());
        if !expand_home(model).exists() && hub::is_model_name(model) {
            return Self::fetch_commit(model, revision.unwrap_or("main"), files, &Progress::default()).await;
        }
        let checkpoint = Self::in_folder(model)?;
        if let Some(revision) = revision {
            let problem = format!("it is a folder, which has no revision {revision:?}; leave out --revision");
            return Err(Error::unavailable(model, problem));
        }
        checkpoint.checked(files)
    }

    /// Fetches from the Hub, whatever folders exist.
    pub async fn fetch_commit(model: &str, commit: &str, files: Files, progress: &Progress) -> Result<Self> {
        if !hub::is_model_name(model) {
            return Err(Error::unavailable(model, "it is not a Hub name of the form owner/name"));
        }
        hub::fetch(&hub::Settings::from_environment(), model, commit, files, progress).await
    }

    /// Opens what [`Self::fetch`] left on this machine, by its [`Self::name`] and [`Self::commit`]. It uses no network.
    pub fn open(model: &str, commit: &str) -> Result<Self> {
        if commit.is_empty() {
            Self::in_folder(model)
        } else {
            hub::cached(&hub::Settings::from_environment(), model, commit)
        }
    }

    /// The Hub name, or the absolute path of the folder or the file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Empty for a folder.
    pub fn commit(&self) -> &str {
        &self.commit
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// What describes the model, for messages.
    pub fn config_name(&self) -> &'static str {
        if self.gguf_file.is_some() { "the GGUF header" } else { CONFIG }
    }

    pub fn architecture(&self) -> Result<Architecture> {
        if let Some(gguf) = self.gguf(Lists::Skipped)? {
            return gguf.check_tokenizer().and_then(|()| gguf.architecture());
        }
        let mut architecture = Architecture::from_config(&self.config()?, Some(&self.folder))?;
        self.drop_unusable_head(&mut architecture)?;
        Ok(architecture)
    }

    /// The target, with the EAGLE or EAGLE-3 draft that this checkpoint holds.
    pub fn drafting_for(&self, target: Architecture) -> Result<Architecture> {
        let config = self.config()?;
        let mut draft = crate::families::eagle::read(&config.fields(), &target)?;
        draft.model.quantisation = crate::quantisation::read(&draft.model, &config.fields(), Some(&self.folder))?;
        target.with_draft(draft)
    }

    fn in_folder(model: &str) -> Result<Self> {
        let path = expand_home(model);
        let problem = match path.metadata() {
            Ok(metadata) if metadata.is_dir() => {
                let folder = path.canonicalize().map_err(|error| Error::unreadable(&path, &error))?;
                let gguf_file = gguf::only_one_in(&folder)?;
                return Ok(Self {
                    name: folder.to_string_lossy().into_owned(),
                    commit: String::new(),
                    folder,
                    gguf_file,
                });
            }
            Ok(_) if gguf::is_gguf(model) => {
                // The file keeps its own name, since in the Hub's cache it is a link to a digest.
                let file = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
                let folder =
                    path.with_file_name(".").canonicalize().map_err(|error| Error::unreadable(&path, &error))?;
                let name = folder.join(&file).to_string_lossy().into_owned();
                return Ok(Self { name, commit: String::new(), folder, gguf_file: Some(file) });
            }
            Ok(_) => {
                format!("it is a file; name the folder that holds {CONFIG} and the safetensors files, or a .gguf file")
            }
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => format!("cannot be read: {error}"),
            Err(_) => "there is no such folder, and it is not a Hub name of the form owner/name".to_owned(),
        };
        Err(Error::unavailable(model, problem))
    }

    fn checked(self, files: Files) -> Result<Self> {
        if files.are_a_drafts() { self.config().map(drop) } else { self.architecture().map(drop) }?;
        if files.has_weights() {
            self.weight_files()?;
        }
        Ok(self)
    }

    fn config(&self) -> Result<Document> {
        if let Some(gguf) = self.gguf(Lists::Skipped)? {
            return gguf.config();
        }
        let path = self.folder.join(CONFIG);
        let cure = "is missing; name a folder that holds a checkpoint in the Hugging Face format";
        Document::read(&path)?.ok_or_else(|| Error::file(&path, cure))
    }
}

/// No shell expands `~` in a variable that comes from a unit file or a manifest.
fn expand_home(path: &str) -> PathBuf {
    match (path.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => PathBuf::from(path),
    }
}
