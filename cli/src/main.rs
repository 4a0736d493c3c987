//! The `flotilla` command.

mod adapters;
mod bench;
mod catalog;
mod chat;
mod client;
mod flags;
mod logging;
mod models_file;
mod operate;
mod picture;
mod plan;
mod process;
mod pulse;
mod roles;
mod serve;
mod traces;

use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use clap::{Parser, Subcommand};

use logging::LogFlags;
use operate::{adapter, experts, model, orders, status};

/// How long tasks have to be dropped at the exit, which logs the usage of the requests that were still open.
const WIND_DOWN: Duration = Duration::from_millis(250);

/// Distributed inference for Hugging Face language models
#[derive(Parser)]
#[command(name = "flotilla", version, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    #[command(flatten)]
    logs: LogFlags,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a model on this machine, over OpenAI's HTTP API and gRPC
    Serve(Box<serve::Args>),
    /// Join a cluster as a router, which clients talk to
    Router(Box<roles::router::Args>),
    /// Join a cluster as a coordinator, which plans and schedules replicas
    Coordinator(Box<roles::coordinator::Args>),
    /// Join a cluster with a worker for each device
    Worker(Box<roles::worker::Args>),
    /// Add, change, remove or list a cluster's models
    #[command(subcommand)]
    Model(model::Command),
    /// Add, remove or list LoRA adapters while their models run
    #[command(subcommand)]
    Adapter(adapter::Command),
    /// Draw a cluster's models, replicas and workers
    Status(status::Args),
    /// Show, pin or rebalance where a model's experts are
    #[command(subcommand)]
    Experts(experts::Command),
    /// Move the work off a worker, or stop new requests to a replica
    Cordon(orders::Args),
    /// Undo a cordon
    Uncordon(orders::Args),
    /// Drain and restart a worker, or form a replica again
    Restart(orders::Args),
    /// Show how a model would be spread over workers, with no cluster
    Plan(Box<plan::Args>),
    /// Talk to a served model in the terminal
    Chat(chat::Args),
    /// Time any OpenAI-compatible server
    Bench(bench::Args),
    #[command(name = serve::child::COMMAND, hide = true)]
    WorkerChild(serve::child::Args),
}

impl Command {
    /// What traces call this process, if it has any spans to export.
    fn service(&self) -> Option<&'static str> {
        match self {
            Self::Serve(_) => Some("flotilla"),
            Self::Router(_) => Some("flotilla-router"),
            Self::Coordinator(_) => Some("flotilla-coordinator"),
            _ => self.is_worker().then_some("flotilla-worker"),
        }
    }

    fn is_worker(&self) -> bool {
        matches!(self, Self::Worker(_) | Self::WorkerChild(_))
    }
}

fn main() -> ExitCode {
    let cli = Cli::parse_from(std::env::args_os().map(flags::respell));
    let (logs, is_worker) = (cli.logs, cli.command.is_worker());
    logs.init();
    let status = run(cli).inspect_err(|error| logs.report(error)).map_or(1, |()| 0);
    traces::flush();
    if is_worker {
        process::system::exit_at_once(status);
    }
    status.into()
}

fn run(cli: Cli) -> anyhow::Result<()> {
    process::system::raise_open_file_limit();
    cli.command.service().map_or(Ok(()), traces::start)?;
    let mut builder = match cli.command.is_worker() {
        // A worker computes on threads of its own, and its one stream is quickest without hand-offs.
        true => tokio::runtime::Builder::new_current_thread(),
        false => tokio::runtime::Builder::new_multi_thread(),
    };
    let runtime = builder.enable_all().build()?;
    let outcome = runtime.block_on(async {
        match cli.command {
            Command::Serve(args) => serve::run(*args, cli.logs).await,
            Command::Router(args) => roles::router::run(*args).await,
            Command::Coordinator(args) => roles::coordinator::run(*args).await,
            Command::Worker(args) => roles::worker::run(*args).await,
            Command::Model(command) => model::run(command).await,
            Command::Adapter(command) => adapter::run(command).await,
            Command::Status(args) => status::run(args).await,
            Command::Experts(command) => experts::run(command).await,
            Command::Cordon(args) => orders::cordon(args).await,
            Command::Uncordon(args) => orders::uncordon(args).await,
            Command::Restart(args) => orders::restart(args).await,
            Command::Plan(args) => plan::run(*args).await,
            Command::Chat(args) => chat::run(args).await,
            Command::Bench(args) => bench::run(args).await,
            Command::WorkerChild(args) => serve::child::run(args).await,
        }
    });
    // Blocking work, such as loading a tokenizer, must not delay the exit for longer.
    runtime.shutdown_timeout(WIND_DOWN);
    outcome
}

/// Prints a line for whoever started this process. It is no error if they have stopped listening.
fn announce(line: impl Display) {
    let _ = writeln!(io::stdout(), "{line}");
}
