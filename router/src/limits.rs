//! The bounds on what clients may ask of a router.

use std::time::Duration;

use crate::MediaLimits;

/// The bounds on what clients may ask of a router.
#[derive(Clone, Debug)]
pub struct Limits {
    /// The largest HTTP body or gRPC message.
    pub max_body_bytes: usize,
    /// How deeply a body's JSON may nest.
    pub max_json_depth: usize,
    /// The most answers to one prompt.
    pub max_n: u32,
    pub max_stop_strings: usize,
    /// The most alternatives reported with a token.
    pub max_logprobs: u32,
    /// The most bytes held by requests that have no token yet.
    pub max_waiting_bytes: usize,
    /// How long a client may pause while it sends a body, or leave a response unread.
    pub stalled_reader_timeout: Duration,
    /// How long a request, new or resumed, is held while no replica can take it.
    pub resume_timeout: Duration,
    /// When a gRPC client is asked to connect again, so that new routers get a share of it. Its calls run to their end.
    pub grpc_max_connection_age: Duration,
    pub media: MediaLimits,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_body_bytes: 32 << 20,
            max_json_depth: 64,
            max_n: 128,
            max_stop_strings: 32,
            max_logprobs: 20,
            max_waiting_bytes: 2 << 30,
            stalled_reader_timeout: Duration::from_secs(60),
            resume_timeout: Duration::from_secs(120),
            grpc_max_connection_age: Duration::from_secs(300),
            media: MediaLimits::default(),
        }
    }
}
