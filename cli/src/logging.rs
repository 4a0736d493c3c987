//! Logs go to standard error, which leaves standard output to results.

use std::io::{self, IsTerminal};

use clap::ValueEnum;
use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, clap::Args)]
pub struct LogFlags {
    /// How much to log to standard error; RUST_LOG overrides it
    #[arg(long, env = "FLOTILLA_LOG_LEVEL", global = true, ignore_case = true, default_value = "info")]
    log_level: Level,

    /// Lines for people, or one JSON object a line
    #[arg(long, env = "FLOTILLA_LOG_FORMAT", global = true, ignore_case = true, default_value = "text")]
    log_format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Level {
    Error,
    #[value(alias = "warning")]
    Warn,
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

impl LogFlags {
    pub fn init(self) {
        let filter = match std::env::var(EnvFilter::DEFAULT_ENV) {
            Ok(directives) if !directives.is_empty() => directives,
            _ => format!("error,flotilla={}", spelling(&self.log_level)),
        };
        let logs = tracing_subscriber::fmt()
            .with_env_filter(EnvFilter::new(filter))
            .with_writer(io::stderr)
            .with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
            .log_internal_errors(false);
        match self.log_format {
            Format::Text => logs.with_target(false).init(),
            Format::Json => {
                logs.json().flatten_event(true).init();
                std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
            }
        }
    }

    /// Says why the command failed.
    pub fn report(self, error: &anyhow::Error) {
        match self.log_format {
            Format::Json if tracing::enabled!(tracing::Level::ERROR) => tracing::error!("{error:#}"),
            _ => eprintln!("error: {error:#}"),
        }
    }

    /// Makes a child process log in the same way.
    pub fn arguments(self) -> [String; 2] {
        [format!("--log-level={}", spelling(&self.log_level)), format!("--log-format={}", spelling(&self.log_format))]
    }
}

fn spelling(choice: &impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}
