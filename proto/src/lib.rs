//! Flotilla's public and internal protocols.

/// The public gRPC API. Released messages and fields never change meaning.
pub mod v1 {
    tonic::include_proto!("flotilla.v1");

    /// The encoded descriptors, for server reflection.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/public_descriptors.bin"));
}

/// What the roles say to each other. It may change in any release.
pub mod internal {
    tonic::include_proto!("flotilla.internal");

    /// Peers of one replica must agree on this.
    pub const BUILD: &str = env!("CARGO_PKG_VERSION");
    /// Tokens in one KV page.
    pub const PAGE_TOKENS: usize = 16;
    /// The most entries in [`Sampling::logit_bias`].
    pub const MAX_LOGIT_BIASES: usize = 1024;
    /// The most entries in [`Sampling::stop_tokens`].
    pub const MAX_STOP_TOKENS: usize = 256;
    /// The most alternatives that a worker reports with a token.
    pub const MAX_TOP_LOGPROBS: usize = 128;
}
