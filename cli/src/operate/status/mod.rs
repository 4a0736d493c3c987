//! `flotilla status`, and `flotilla model list`.

mod drawing;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use clap::builder::BoolishValueParser;
use flotilla_cluster::report::Report;
use futures::future::join_all;

use crate::{flags::EtcdFlags, pulse};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    etcd: EtcdFlags,

    /// Print JSON
    #[arg(long, env = "FLOTILLA_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let view = args.etcd.connect()?.snapshot().await?;
    let addresses: BTreeSet<_> = view.assignments.values().map(|it| &it.coordinator.address).collect();
    let pulses = join_all(addresses.into_iter().map(|address| pulse::take(address))).await;
    let report = Report::new(&args.etcd.cluster, &view, &pulses.into_iter().flatten().collect::<Vec<_>>());
    crate::announce(if args.json { serde_json::to_string_pretty(&report)? } else { drawing::cluster(&report) });
    Ok(())
}

pub async fn list_models(args: Args) -> anyhow::Result<()> {
    let models = Report::new(&args.etcd.cluster, &args.etcd.connect()?.snapshot().await?, &[]).models;
    crate::announce(if args.json { serde_json::to_string_pretty(&models)? } else { drawing::model_list(&models) });
    Ok(())
}
