//! What a router lets one request ask for.

use std::time::Duration;

use flotilla_proto::internal::MAX_TOP_LOGPROBS;
use flotilla_router::Limits;

use super::{
    media::MediaFlags,
    values::{bytes, count, duration},
};

/// serde_json parses no deeper than this.
const DEEPEST_JSON: u32 = 127;

#[derive(clap::Args)]
#[command(next_help_heading = "Limits")]
pub struct LimitFlags {
    /// The largest request body
    #[arg(long, env = "FLOTILLA_MAX_BODY_BYTES", value_name = "SIZE", value_parser = bytes)]
    #[arg(default_value_t = Limits::default().max_body_bytes)]
    max_body_bytes: usize,

    /// The deepest nesting in a request's JSON
    #[arg(long, env = "FLOTILLA_MAX_JSON_DEPTH", value_name = "N", value_parser = count::<1, DEEPEST_JSON>)]
    #[arg(default_value_t = Limits::default().max_json_depth as u32)]
    max_json_depth: u32,

    /// The most choices in one request
    #[arg(long, env = "FLOTILLA_MAX_N", value_name = "N", value_parser = count::<1, 65_536>)]
    #[arg(default_value_t = Limits::default().max_n)]
    max_n: u32,

    /// The most stop strings in one request
    #[arg(long, env = "FLOTILLA_MAX_STOP_STRINGS", value_name = "N", value_parser = count::<0, 65_536>)]
    #[arg(default_value_t = Limits::default().max_stop_strings as u32)]
    max_stop_strings: u32,

    /// The most alternatives reported with a token's logprob
    #[arg(long, env = "FLOTILLA_MAX_LOGPROBS", value_name = "N")]
    #[arg(value_parser = count::<0, { MAX_TOP_LOGPROBS as u32 }>, default_value_t = Limits::default().max_logprobs)]
    max_logprobs: u32,

    /// The most bytes of requests that may be waiting
    #[arg(long, env = "FLOTILLA_MAX_WAITING_BYTES", value_name = "SIZE", value_parser = bytes)]
    #[arg(default_value_t = Limits::default().max_waiting_bytes)]
    max_waiting_bytes: usize,

    /// How long a client may leave its stream unread before it is disconnected
    #[arg(long, env = "FLOTILLA_STALLED_READER_TIMEOUT", value_name = "TIME", value_parser = duration)]
    #[arg(default_value = "60s")]
    stalled_reader_timeout: Duration,

    /// How long a request is held while no replica can take it
    #[arg(long, env = "FLOTILLA_RESUME_TIMEOUT", value_name = "TIME", value_parser = duration)]
    #[arg(default_value = "120s")]
    resume_timeout: Duration,

    /// When a gRPC client is asked to connect again, so that it can reach a new router; its calls go on
    #[arg(long, env = "FLOTILLA_GRPC_MAX_CONNECTION_AGE", value_name = "TIME", value_parser = duration)]
    #[arg(default_value = "5m")]
    grpc_max_connection_age: Duration,

    #[command(flatten)]
    media: MediaFlags,
}

impl LimitFlags {
    pub fn limits(&self) -> Limits {
        Limits {
            max_body_bytes: self.max_body_bytes,
            max_json_depth: self.max_json_depth as usize,
            max_n: self.max_n,
            max_stop_strings: self.max_stop_strings as usize,
            max_logprobs: self.max_logprobs,
            max_waiting_bytes: self.max_waiting_bytes,
            stalled_reader_timeout: self.stalled_reader_timeout,
            resume_timeout: self.resume_timeout,
            grpc_max_connection_age: self.grpc_max_connection_age,
            media: self.media.limits(),
        }
    }
}
