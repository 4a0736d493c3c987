use std::io;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message is complete by itself: it says what was wrong and what to do.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file is missing, damaged, or asks for something that we do not run.
    #[error("{}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    /// The model could not be found or downloaded.
    #[error("cannot get model {model:?}: {problem}")]
    Unavailable { model: String, problem: String },
    /// The model cannot be split that way.
    #[error("{0}")]
    Layout(String),
}

impl Error {
    pub(crate) fn file(path: &Path, problem: impl Into<String>) -> Self {
        Self::File { path: path.to_owned(), problem: problem.into() }
    }

    pub(crate) fn unreadable(path: &Path, cause: &io::Error) -> Self {
        Self::file(path, format!("cannot be read: {cause}"))
    }

    pub(crate) fn unavailable(model: &str, problem: impl Into<String>) -> Self {
        Self::Unavailable { model: model.to_owned(), problem: problem.into() }
    }

    pub(crate) fn with_note(mut self, note: &str) -> Self {
        let (Self::File { problem, .. } | Self::Unavailable { problem, .. } | Self::Layout(problem)) = &mut self;
        problem.extend([" (", note, ")"]);
        self
    }
}
