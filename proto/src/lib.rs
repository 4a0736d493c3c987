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
    /// The most draft tokens in a run.
    pub const MAX_DRAFTS: usize = 7;

    /// The most rows that a step samples from. Each costs a vocabulary of memory, and drafts seldom pay beyond 256.
    pub fn sampled_rows(sequences: usize, drafts: usize) -> usize {
        (sequences * (1 + drafts)).min(256).max(sequences)
    }

    impl Pooling {
        /// The positions that it pools in a prompt of so many tokens.
        pub fn rows(self, prompt_tokens: usize) -> std::ops::Range<usize> {
            match self {
                Self::None => prompt_tokens..prompt_tokens,
                Self::Last => prompt_tokens.saturating_sub(1)..prompt_tokens,
                Self::Mean => 0..prompt_tokens,
                Self::First => 0..prompt_tokens.min(1),
            }
        }
    }
}
