//! `flotilla experts`.

mod file;
mod report;
mod subject;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, bail, ensure};
use clap::builder::BoolishValueParser;
use flotilla_cluster::{Batch, Cluster, ExpertPlacement, LayerExperts, ProvenPlacement, store::StoreError};
use flotilla_coordinator::experts::{self, Eagerness};
use tokio::time::sleep;

use super::table::printable;
use crate::flags::EtcdFlags;
use report::Report;
use subject::Subject;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show which rank holds which expert, and how evenly recent tokens load the ranks
    Show(Target),
    /// Keep the experts where they are, or put them where a file says, and stop rebalancing
    Pin(Pin),
    /// Let the balancer move the experts again
    Unpin(Change),
    /// Move experts now, to even out the load of recent tokens
    Rebalance(Change),
}

#[derive(clap::Args)]
pub struct Target {
    /// What clients call the model; it may be left out if only one has experts
    name: Option<String>,

    #[command(flatten)]
    etcd: EtcdFlags,

    /// Print JSON
    #[arg(long, env = "FLOTILLA_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
}

#[derive(clap::Args)]
pub struct Change {
    #[command(flatten)]
    target: Target,

    /// Return once every serving replica has switched
    #[arg(long, env = "FLOTILLA_WAIT", value_parser = BoolishValueParser::new())]
    wait: bool,
}

#[derive(clap::Args)]
pub struct Pin {
    #[command(flatten)]
    change: Change,

    /// A placement as `show --json` prints it, or - for standard input; layers that it leaves out stay as they are
    #[arg(long, env = "FLOTILLA_FILE", value_name = "PATH")]
    file: Option<PathBuf>,
}

/// The new placement, if there is to be one, and what to tell the operator.
type Decision = (Option<ExpertPlacement>, String);

pub async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Show(target) => {
            let subjects = subject::find(&target.etcd.connect()?.snapshot().await?, target.name.as_deref()).await?;
            target
                .print(&subjects, || subjects.iter().map(|it| Report::new(it).text()).collect::<Vec<_>>().join("\n\n"))
        }
        Command::Pin(Pin { change, file: None }) => change.make(None, |it| Ok(set_pinned(it, true))).await,
        Command::Pin(Pin { change, file: Some(path) }) => {
            let layers = file::read(&path)?;
            change.make(layers.first().map(|layer| layer.ranks.len()), |it| pin(it, &layers)).await
        }
        Command::Unpin(change) => change.make(None, |it| Ok(set_pinned(it, false))).await,
        Command::Rebalance(change) => change.make(None, rebalance).await,
    }
}

fn set_pinned(Subject { placement, .. }: &Subject, pinned: bool) -> Decision {
    let verb = if pinned { "Pinned" } else { "Unpinned" };
    let reason = format!("an operator {} it", verb.to_lowercase());
    (Some(ExpertPlacement { pinned, reason, ..placement.clone() }), format!("{verb} {}", placement.id))
}

fn pin(subject: &Subject, given: &[LayerExperts]) -> anyhow::Result<Decision> {
    let kept = subject.placement.layers.iter().filter(|old| given.iter().all(|new| new.layer != old.layer));
    let mut layers: Vec<_> = kept.chain(given).cloned().collect();
    layers.sort_by_key(|layer| layer.layer);
    experts::check(&subject.layout, &layers).context("the placement is refused, and the old one stays")?;
    let (placement, news) = set_pinned(subject, true);
    Ok((placement.map(|placement| ExpertPlacement { layers, ..placement }), news))
}

fn rebalance(Subject { placement, layout, counts, .. }: &Subject) -> anyhow::Result<Decision> {
    let id = &placement.id;
    ensure!(!placement.pinned, "{id} is pinned; run `flotilla experts unpin` first");
    ensure!(
        counts.0.iter().flatten().any(|&tokens| tokens > 0),
        "no tokens have been counted for {id} since its replicas were assigned, or their coordinator does not answer; \
         send some requests first"
    );
    let Some(outcome) = experts::rebalance(layout, &placement.layers, counts, Eagerness::ASKED) else {
        return Ok((None, format!("Left {id} as it is: no move would gain enough")));
    };
    let (summary, layers) = (outcome.summary(), outcome.layers);
    let reason = format!("an operator rebalanced it: {summary}");
    Ok((Some(ExpertPlacement { reason, layers, ..placement.clone() }), format!("Rebalanced {id}: {summary}")))
}

impl Target {
    fn print(&self, subjects: &[Subject], text: impl FnOnce() -> String) -> anyhow::Result<()> {
        let reports = || subjects.iter().map(Report::new).collect::<Vec<_>>();
        crate::announce(if self.json { serde_json::to_string(&reports())? } else { text() });
        Ok(())
    }
}

impl Change {
    /// It changes each of the model's placements, or with `ranks` those of so many expert ranks, if there are any.
    async fn make(
        &self,
        ranks: Option<usize>,
        decide: impl Fn(&Subject) -> anyhow::Result<Decision>,
    ) -> anyhow::Result<()> {
        let (cluster, name) = (self.target.etcd.connect()?, self.target.name.as_deref());
        let news = loop {
            match store(&cluster, name, ranks, &decide).await {
                Err(error) if matches!(error.downcast_ref(), Some(StoreError::Conflict)) => {}
                stored => break stored?,
            }
        };
        loop {
            let subjects = subject::find(&cluster.snapshot().await?, name).await?;
            if !self.wait || subjects.iter().all(Subject::has_settled) {
                return self.target.print(&subjects, || news.join("\n"));
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}

/// A conflict if someone else has changed a placement meanwhile.
async fn store(
    cluster: &Cluster,
    name: Option<&str>,
    ranks: Option<usize>,
    decide: &impl Fn(&Subject) -> anyhow::Result<Decision>,
) -> anyhow::Result<Vec<String>> {
    let view = cluster.snapshot().await?;
    let mut subjects = subject::find(&view, name).await?;
    let model = subjects[0].model.clone();
    ensure!(
        subjects.iter().all(|subject| subject.model == model),
        "several models have experts, so name one; `flotilla experts show` lists them"
    );
    subjects.retain(|subject| subject.layout.ep > 1);
    if subjects.is_empty() {
        bail!("model {model:?} has one expert rank, which holds every expert; spread them with --ep or --dp-attention");
    }
    if subjects.iter().any(|subject| Some(subject.layout.ep as usize) == ranks) {
        subjects.retain(|subject| Some(subject.layout.ep as usize) == ranks);
    }
    let (mut batch, mut news) = (Batch::default(), Vec::new());
    for subject in &subjects {
        let (placement, line) = decide(subject)?;
        if let Some(placement) = placement {
            batch.require::<ExpertPlacement>(&placement.id, view.revision_of::<ExpertPlacement>(&placement.id));
            let placement = ExpertPlacement { refused: None, ..placement };
            batch.put(&placement);
            batch.put(&ProvenPlacement(placement));
        }
        news.push(printable(&line));
    }
    if !batch.is_empty() {
        cluster.commit(batch).await?;
    }
    Ok(news)
}
