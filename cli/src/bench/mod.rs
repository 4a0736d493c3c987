//! `flotilla bench`: times any OpenAI-compatible server on fixed workloads.

mod measure;
mod report;
mod workload;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::BoolishValueParser;
use clap::value_parser;
use serde_json::{Map, Value};

use self::report::Summary;
use self::workload::Workload;
use crate::client::{Client, ServerArgs};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    server: ServerArgs,
    /// A workload to run; repeat it or use commas. Built in: single, batch32, mixed, prefill [default: all]
    #[arg(long, env = "FLOTILLA_WORKLOAD", value_name = "NAME", value_delimiter = ',')]
    workload: Vec<String>,
    /// Workloads to use in place of the built-in ones, as {"NAME": {"temperature": 0, "requests": [[IN, OUT], ...]}}
    #[arg(long, env = "FLOTILLA_WORKLOADS", value_name = "FILE")]
    workloads: Option<PathBuf>,
    /// Timed runs of each workload [default: 5, and 2 for mixed]
    #[arg(long, env = "FLOTILLA_RUNS", value_parser = value_parser!(u32).range(1..))]
    runs: Option<u32>,
    /// Runs to discard first
    #[arg(long, env = "FLOTILLA_WARMUP_RUNS", default_value_t = 1)]
    warmup_runs: u32,
    /// Prompts are random token ids below this
    #[arg(long, env = "FLOTILLA_VOCAB_SIZE", default_value_t = 500, value_parser = value_parser!(u32).range(2..))]
    vocab_size: u32,
    /// A JSON object of fields to add to every request, such as {"top_p": 0.9}
    #[arg(long, env = "FLOTILLA_EXTRA_BODY", value_name = "JSON", default_value = "{}")]
    extra_body: Map<String, Value>,
    /// Models, such as adapters, that a workload's requests name in turn; repeat it or use commas [default: --model]
    #[arg(long, env = "FLOTILLA_SPREAD", value_name = "NAME", value_delimiter = ',')]
    spread: Vec<String>,
    /// Print JSON in place of the table
    #[arg(long, env = "FLOTILLA_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let mut workloads = workload::select(workload::load(args.workloads.as_deref())?, &args.workload)?;
    workloads.iter_mut().for_each(|workload| workload.extra_body.clone_from(&args.extra_body));
    workloads.iter_mut().for_each(|workload| workload.spread.clone_from(&args.spread));
    let client = Client::connect(args.server).await?;
    let mut summaries = Vec::new();
    let mut outcome = Ok(());
    for workload in &workloads {
        let runs = args.runs.unwrap_or(workload.default_runs());
        match time(&client, workload, args.warmup_runs, runs, args.vocab_size).await {
            Ok(summary) => summaries.push(summary),
            Err(error) => {
                outcome = Err(error).with_context(|| format!("workload {:?} failed", workload.name));
                break;
            }
        }
    }
    // Workloads that finished before a failure are still worth their figures.
    if !summaries.is_empty() {
        let text = if args.json { report::json(&client.model, &summaries)? } else { report::table(&summaries) };
        io::stdout().write_all((text + "\n").as_bytes())?;
    }
    outcome
}

/// Requests are made for this many runs at a time, so that the server does not rest between them.
const PREPARED_RUNS: usize = 8;

async fn time(client: &Client, workload: &Workload, warmups: u32, runs: u32, vocabulary: u32) -> Result<Summary> {
    let name = workload.name.escape_debug();
    let prepare = || (0..PREPARED_RUNS).map(|_| measure::prepare(client, workload, vocabulary)).collect::<Vec<_>>();
    let mut coming = std::iter::repeat_with(prepare).flatten();
    for (number, prepared) in (1..=warmups).zip(&mut coming) {
        let run = measure::run(client, prepared).await?;
        eprintln!("{name}: warm-up {number} of {warmups} took {:.3} s", run.wall.as_secs_f64());
    }
    let mut timed = Vec::new();
    for (number, prepared) in (1..=runs).zip(coming) {
        let run = measure::run(client, prepared).await?;
        eprintln!("{name}: run {number} of {runs} took {:.3} s", run.wall.as_secs_f64());
        timed.push(run);
    }
    let summary = Summary::new(workload, &timed);
    if summary.cached_tokens > 0 {
        eprintln!("{name}: the prefix cache served {} prompt tokens; raise --vocab-size", summary.cached_tokens);
    }
    Ok(summary)
}
