//! `flotilla model`.

use anyhow::{Context, bail, ensure};
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};
use flotilla_cluster::{Cluster, ModelSpec, ModelState, View};

use super::{known, status, table::printable};
use crate::{
    adapters, catalog,
    flags::{EtcdFlags, ModelFlags, OptionFlags, PlacementFlags},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check a model and have the cluster serve it
    Add(Box<Add>),
    /// Change a model, one replica at a time; what is not given stays as it is
    Update(Box<Update>),
    /// Stop serving a model, once its streams have ended
    Remove(Target),
    /// List the models and how each stands
    List(status::Args),
}

#[derive(clap::Args)]
pub struct Add {
    #[command(flatten)]
    etcd: EtcdFlags,
    #[command(flatten)]
    wait: Wait,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    placement: PlacementFlags,
}

#[derive(clap::Args)]
pub struct Update {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    wait: Wait,

    /// Another checkpoint to serve under this name: a name on the Hugging Face Hub, or a folder
    #[arg(long, env = "FLOTILLA_SOURCE", alias = "model", value_name = "MODEL")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    source: Option<String>,

    #[command(flatten)]
    options: OptionFlags,
    #[command(flatten)]
    placement: PlacementFlags,
}

#[derive(clap::Args)]
pub struct Target {
    /// What clients call the model
    name: String,

    #[command(flatten)]
    etcd: EtcdFlags,
}

#[derive(clap::Args)]
struct Wait {
    /// Return once the model serves, or has failed
    #[arg(long, env = "FLOTILLA_WAIT", value_parser = BoolishValueParser::new())]
    wait: bool,
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Add(args) => add(*args).await,
        Command::Update(args) => update(*args).await,
        Command::Remove(target) => remove(target).await,
        Command::List(args) => status::list_models(args).await,
    }
}

async fn add(args: Add) -> anyhow::Result<()> {
    let cluster = args.etcd.connect()?;
    let request = args.placement.applied_to(args.model.given.request(args.model.source()))?;
    let spec = save(&cluster, async |view| {
        let name = &request.name;
        ensure!(
            !view.models.contains_key(name),
            "the cluster already has model {name:?}; use `flotilla model update`, or another --served-model-name"
        );
        Ok(catalog::check(request.clone()).await?.0)
    });
    args.wait.report("Added", &cluster, &spec.await?).await
}

async fn update(args: Update) -> anyhow::Result<()> {
    let cluster = args.target.etcd.connect()?;
    let spec =
        save(&cluster, async |view| Ok(catalog::check(args.applied_to(find(view, &args.target.name)?)?).await?.0));
    args.wait.report("Updated", &cluster, &spec.await?).await
}

async fn remove(target: Target) -> anyhow::Result<()> {
    let cluster = target.etcd.connect()?;
    let view = cluster.snapshot().await?;
    // A record that cannot be read can still be removed.
    let name = match view.revision_of::<ModelSpec>(&target.name) {
        Some(_) => &target.name,
        None => &find(&view, &target.name)?.name,
    };
    cluster.delete::<ModelSpec>(name).await?;
    crate::announce(format_args!("Removed model {name:?}"));
    Ok(())
}

/// Starts over if someone else changes the model meanwhile.
pub(super) async fn save(
    cluster: &Cluster,
    make: impl AsyncFn(&View) -> anyhow::Result<ModelSpec>,
) -> anyhow::Result<ModelSpec> {
    loop {
        let view = cluster.snapshot().await?;
        match catalog::save(cluster, &view, make(&view).await?).await {
            Err(error) if catalog::is_conflict(&error) => {}
            saved => return saved,
        }
    }
}

pub(super) fn find<'a>(view: &'a View, name: &str) -> anyhow::Result<&'a ModelSpec> {
    let found = view.models.values().find(|spec| catalog::names(spec).any(|own| own == name));
    found.with_context(|| format!("there is no model {name:?}: {}", known("models", view.models.keys())))
}

impl Update {
    fn applied_to(&self, old: &ModelSpec) -> anyhow::Result<ModelSpec> {
        let mut spec = ModelSpec { options: self.options.applied_to(old.options.clone()), ..old.clone() };
        if let Some(source) = &self.source {
            (spec.source, spec.commit) = (source.clone(), None);
            // They must fit the new checkpoint too.
            spec.adapters.iter_mut().for_each(|adapter| adapter.digest.clear());
        }
        adapters::replace(&mut spec, self.options.adapters.listed());
        spec.commit = self.options.revision.clone().or(spec.commit);
        if let [name, aliases @ ..] = self.options.served_model_name.as_slice() {
            ensure!(
                *name == old.name,
                "the first --served-model-name must stay {:?}, not {name:?}; give others after it, or add a new model",
                old.name
            );
            spec.aliases = aliases.to_vec();
        }
        self.placement.applied_to(self.options.with_parsers(spec))
    }
}

impl Wait {
    async fn report(&self, verb: &str, cluster: &Cluster, spec: &ModelSpec) -> anyhow::Result<()> {
        let checkpoint = spec.commit.as_ref().map_or(spec.source.clone(), |commit| format!("{}@{commit}", spec.source));
        crate::announce(format_args!("{verb} model {:?} from {}", spec.name, printable(&checkpoint)));
        if self.wait {
            until_serving(cluster, spec).await?;
            crate::announce(format_args!("Model {:?} is serving", spec.name));
        }
        Ok(())
    }
}

async fn until_serving(cluster: &Cluster, spec: &ModelSpec) -> anyhow::Result<()> {
    let (mut changes, mut obstacle, name) = (cluster.view(), None, &spec.name);
    changes.wait_for(|view| view.incarnation != 0).await?;
    loop {
        let view = changes.borrow_and_update().clone();
        let generation = view.models.get(name).map(|current| current.generation);
        ensure!(generation == Some(spec.generation), "model {name:?} was changed or removed meanwhile");
        let status = view.model_status.get(name).filter(|status| status.generation == spec.generation);
        let enough = view.serving_replicas(name).count() as u32 >= *spec.replicas().start();
        let now = match status.map(|status| (status.state, status.error.clone())) {
            Some((ModelState::Serving, _)) if enough => return Ok(()),
            Some((ModelState::Failed, cause)) => bail!("model {name:?} failed: {}", cause.unwrap_or_default()),
            _ if view.leader.is_none() => Some("no coordinator leads the cluster".to_owned()),
            other => other.and_then(|(_, error)| error),
        };
        if let Some(cause) = now.as_ref().filter(|_| now != obstacle) {
            tracing::info!("waiting: {}", printable(cause));
        }
        obstacle = now;
        changes.changed().await?;
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use flotilla_cluster::ModelOptions;

    use super::*;
    use crate::Cli;

    fn old() -> ModelSpec {
        let options =
            ModelOptions { tp: Some(2), dp: Some(3), max_num_seqs: 9, cuda_graphs: false, ..Default::default() };
        ModelSpec { name: "m".into(), source: "a/b".into(), commit: Some("c".into()), options, ..ModelSpec::default() }
    }

    fn updated(flags: &str) -> Result<ModelSpec, String> {
        let cli = Cli::try_parse_from(format!("flotilla model update m --etcd unused {flags}").split_whitespace());
        match cli.map_err(|error| error.to_string())?.command {
            crate::Command::Model(Command::Update(args)) => args.applied_to(&old()).map_err(|error| error.to_string()),
            _ => unreachable!(),
        }
    }

    #[test]
    fn an_update_changes_only_what_is_given() {
        assert_eq!(updated(""), Ok(old()));
        assert_eq!(updated("--revision v2"), Ok(ModelSpec { commit: Some("v2".into()), ..old() }));
        assert_eq!(updated("--source x/y"), Ok(ModelSpec { source: "x/y".into(), commit: None, ..old() }));
        let options = ModelOptions { tp: None, dp: None, cuda_graphs: true, ..old().options };
        let expected = ModelSpec { options, max_replicas: Some(5), ..old() };
        assert_eq!(updated("--tp auto --max-replicas 5 --no-enforce-eager"), Ok(expected));
    }

    #[test]
    fn an_update_that_contradicts_itself_is_refused() {
        assert!(updated("--min-replicas 3 --max-replicas 2").unwrap_err().contains("--min-replicas is 3"));
        assert!(updated("--dp 2 --min-replicas 1").unwrap_err().contains("cannot be used with"));
        assert!(updated("--served-model-name other").unwrap_err().contains("must stay \"m\""));
    }
}
