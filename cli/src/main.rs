//! The `flotilla` command.

mod bench;
mod chat;
mod client;
mod flags;
mod logging;
mod serve;
mod system;
mod worker_child;

use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};

use clap::{Parser, Subcommand};

use logging::LogLevel;

/// Distributed inference for Hugging Face language models
#[derive(Parser)]
#[command(name = "flotilla", version, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// How much to log to standard error; RUST_LOG overrides it
    #[arg(long, env = "FLOTILLA_LOG_LEVEL", global = true, ignore_case = true, default_value = "info")]
    log_level: LogLevel,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a model on this machine, over OpenAI's HTTP API and gRPC
    Serve(Box<serve::Args>),
    /// Talk to a served model in the terminal
    Chat(chat::Args),
    /// Time any OpenAI-compatible server
    Bench(bench::Args),
    #[command(name = worker_child::COMMAND, hide = true)]
    WorkerChild(worker_child::Args),
}

fn main() -> ExitCode {
    let cli = Cli::parse_from(std::env::args_os().map(flags::respell));
    logging::init(cli.log_level);
    match run(cli) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli) -> anyhow::Result<()> {
    system::raise_open_file_limit();
    let mut builder = match cli.command {
        // A worker computes on threads of its own, and its one stream is quickest without hand-offs.
        Command::WorkerChild(_) => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    let runtime = builder.enable_all().build()?;
    let outcome = runtime.block_on(async {
        match cli.command {
            Command::Serve(args) => serve::run(*args, cli.log_level).await,
            Command::Chat(args) => chat::run(args).await,
            Command::Bench(args) => bench::run(args).await,
            Command::WorkerChild(args) => worker_child::run(args).await,
        }
    });
    // Blocking work, such as loading a tokenizer, must not delay the exit.
    runtime.shutdown_background();
    outcome
}

/// Prints a line for whoever started this process. It is no error if they have stopped listening.
fn announce(line: impl Display) {
    let _ = writeln!(io::stdout(), "{line}");
}
