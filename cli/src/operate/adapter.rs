//! `flotilla adapter`.

use anyhow::{Context, bail, ensure};
use clap::builder::BoolishValueParser;
use flotilla_cluster::{AdapterSpec, ModelSpec, View};
use serde_json::json;

use super::{known, model, table};
use crate::{
    adapters, catalog,
    flags::{self, EtcdFlags},
};

/// Enough of a digest or a commit to tell versions apart.
const SHOWN_DIGITS: usize = 12;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check a LoRA adapter and serve it beside its model, which keeps running
    Add(Add),
    /// Stop serving an adapter; answers under way go on
    Remove(Remove),
    /// List the adapters
    List(List),
}

#[derive(clap::Args)]
pub struct Add {
    /// What clients will give as their model, and a folder or a Hub name with an optional @REVISION
    #[arg(value_name = "NAME=PATH", value_parser = flags::adapter)]
    adapter: AdapterSpec,

    /// What clients call its base model [default: the only one with room for adapters]
    #[arg(long, env = "FLOTILLA_BASE", value_name = "NAME")]
    base: Option<String>,

    /// Take the place of the adapter that has this name
    #[arg(long, env = "FLOTILLA_REPLACE", value_parser = BoolishValueParser::new())]
    replace: bool,

    #[command(flatten)]
    etcd: EtcdFlags,
}

#[derive(clap::Args)]
pub struct Remove {
    name: String,

    #[command(flatten)]
    etcd: EtcdFlags,
}

#[derive(clap::Args)]
pub struct List {
    #[command(flatten)]
    etcd: EtcdFlags,

    /// Print JSON
    #[arg(long, env = "FLOTILLA_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Add(args) => add(args).await,
        Command::Remove(args) => remove(args).await,
        Command::List(args) => list(args).await,
    }
}

async fn add(args: Add) -> anyhow::Result<()> {
    let (cluster, name) = (args.etcd.connect()?, &args.adapter.name);
    let spec = model::save(&cluster, async |view| {
        let owner = owner(view, name);
        ensure!(
            args.replace || owner.is_none(),
            "there is already an adapter {name:?}; give --replace, or another name"
        );
        let mut spec = match (&args.base, owner) {
            (Some(base), _) => model::find(view, base)?.clone(),
            (None, Some(owner)) => owner.clone(),
            (None, None) => only_base(view)?.clone(),
        };
        adapters::replace(&mut spec, vec![args.adapter.clone()]);
        Ok(catalog::check(spec).await?.0)
    });
    crate::announce(format_args!("Added adapter {name:?} to model {:?}", spec.await?.name));
    Ok(())
}

async fn remove(Remove { name, etcd }: Remove) -> anyhow::Result<()> {
    let cluster = etcd.connect()?;
    let spec = model::save(&cluster, async |view| {
        let names = || all(view).map(|(_, adapter)| &adapter.name);
        let owner = owner(view, &name);
        let mut spec =
            owner.with_context(|| format!("there is no adapter {name:?}: {}", known("adapters", names())))?.clone();
        spec.adapters.retain(|adapter| adapter.name != name);
        Ok(spec)
    });
    crate::announce(format_args!("Removed adapter {name:?} from model {:?}", spec.await?.name));
    Ok(())
}

async fn list(args: List) -> anyhow::Result<()> {
    let view = args.etcd.connect()?.snapshot().await?;
    if args.json {
        let describe = |(model, AdapterSpec { name, source, commit, digest, rank }): (&ModelSpec, &AdapterSpec)| json!({"name": name, "model": model.name, "source": source, "commit": commit, "digest": digest, "rank": rank});
        crate::announce(format_args!("{:#}", json!({"adapters": all(&view).map(describe).collect::<Vec<_>>()})));
        return Ok(());
    }
    let short = |digits: &str| digits.chars().take(SHOWN_DIGITS).collect::<String>();
    let rows = all(&view).map(|(model, adapter)| {
        let commit = adapter.commit.as_ref().map(|commit| format!("@{}", short(commit))).unwrap_or_default();
        let digest = if adapter.is_pinned() { short(&adapter.digest) } else { "not checked".into() };
        vec![
            adapter.name.clone(),
            model.name.clone(),
            adapter.rank.to_string(),
            digest,
            adapter.source.clone() + &commit,
        ]
    });
    crate::announce(table::with_heading(&["ADAPTER", "MODEL", "RANK", "CONTENT", "SOURCE"], rows).join("\n"));
    Ok(())
}

fn all(view: &View) -> impl Iterator<Item = (&ModelSpec, &AdapterSpec)> {
    view.models.values().flat_map(|model| model.adapters.iter().map(move |adapter| (model, adapter)))
}

fn owner<'a>(view: &'a View, name: &str) -> Option<&'a ModelSpec> {
    all(view).find(|(_, adapter)| adapter.name == name).map(|(model, _)| model)
}

fn only_base(view: &View) -> anyhow::Result<&ModelSpec> {
    let fitting = view.models.values().filter(|model| model.options.max_loras > 0 || view.models.len() == 1);
    match fitting.collect::<Vec<_>>()[..] {
        [only] => Ok(only),
        _ => bail!("name the adapter's model with --base: {}", known("models", view.models.keys())),
    }
}
