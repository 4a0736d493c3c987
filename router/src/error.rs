//! Why a router cannot run, and why a request cannot be answered.

use std::{fmt::Display, io};

/// The most characters of a client's own text that an error repeats.
const EXCERPT_CHARACTERS: usize = 80;

/// Why a router cannot start, or has stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot listen for {protocol} on {host}:{port}: {cause}. Choose another with --host or {flag}")]
    Listen { protocol: &'static str, flag: &'static str, host: String, port: u16, cause: io::Error },
    #[error("cannot serve {model}: {cause}")]
    Model { model: String, cause: String },
    #[error("the {part} failed: {cause}")]
    Stopped { part: &'static str, cause: String },
}

impl Error {
    pub(crate) fn stopped(part: &'static str, cause: impl Display) -> Self {
        Self::Stopped { part, cause: cause.to_string() }
    }
}

/// What a client is told, in either protocol.
#[derive(Clone, Debug)]
pub struct ApiError {
    pub kind: ErrorKind,
    pub message: String,
    /// The field at fault.
    pub param: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Invalid,
    ContextExceeded,
    Unauthenticated,
    UnknownModel,
    UnknownRoute,
    WrongMethod,
    TooLarge,
    /// The client stopped sending or reading.
    Stalled,
    DeadlineExceeded,
    Overloaded,
    Unavailable,
    Internal,
}

pub type ApiResult<T> = Result<T, ApiError>;

impl ErrorKind {
    pub fn because(self, message: impl Into<String>) -> ApiError {
        ApiError { kind: self, message: message.into(), param: None }
    }

    pub fn code(self) -> &'static str {
        match self {
            Self::Invalid => "invalid_request",
            Self::ContextExceeded => "context_length_exceeded",
            Self::Unauthenticated => "invalid_api_key",
            Self::UnknownModel => "model_not_found",
            Self::UnknownRoute => "unknown_url",
            Self::WrongMethod => "method_not_allowed",
            Self::TooLarge => "request_too_large",
            Self::Stalled => "client_stalled",
            Self::DeadlineExceeded => "deadline_exceeded",
            Self::Overloaded => "overloaded",
            Self::Unavailable => "unavailable",
            Self::Internal => "internal_error",
        }
    }
}

impl ApiError {
    /// `complaint` completes a sentence that starts with the field's name.
    pub fn field(param: impl Into<String>, complaint: impl Display) -> Self {
        let param = param.into();
        ErrorKind::Invalid.because(format!("`{param}` {complaint}")).at(param)
    }

    /// For a protocol that has other names for some fields.
    pub fn renamed(mut self, names: &[(&str, &str)]) -> Self {
        for (usual, own) in names {
            self.message = self.message.replace(&format!("`{usual}`"), &format!("`{own}`"));
            if self.param.as_deref() == Some(usual) {
                self.param = Some((*own).to_owned());
            }
        }
        self
    }

    pub fn at(self, param: impl Into<String>) -> Self {
        Self { param: Some(param.into()), ..self }
    }
}

/// The start of a client's text, to quote in an error.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(EXCERPT_CHARACTERS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}
