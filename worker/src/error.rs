pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message is complete by itself.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The worker cannot start, or cannot work with these settings.
    #[error("{0}")]
    Setup(String),
    /// The checkpoint's tensors are not those of its config.
    #[error("{0}")]
    Weights(String),
    /// The coordinator broke the protocol.
    #[error("bad command: {0}")]
    Command(String),
    /// The worker panicked.
    #[error("{0}")]
    Crash(String),
    /// Its device has failed or stopped answering, and only a new process can use it again.
    #[error("{0}")]
    Unrecoverable(String),
    #[error(transparent)]
    Model(#[from] flotilla_models::Error),
    #[error(transparent)]
    Backend(#[from] flotilla_kernels::Error),
}

/// Returns [`Error::Command`] with this message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::Error::Command(format!($($message)+))),
        }
    };
}
pub(crate) use require;
