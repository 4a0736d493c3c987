/// Why an operation failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The device or one of its libraries is missing.
    #[error("{0}")]
    Unavailable(String),
    /// The back end cannot run these sizes or this type.
    #[error("{0}")]
    Unsupported(String),
    /// An allocation did not fit.
    #[error("{0}")]
    OutOfMemory(String),
    /// The device or a library reported a fault.
    #[error("{0}")]
    Device(String),
    /// A peer was lost, or a collective passed its deadline.
    #[error("{0}")]
    Collective(String),
}

pub type Result<T> = std::result::Result<T, Error>;
