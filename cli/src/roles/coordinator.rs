//! `flotilla coordinator`.

use std::{future, path::PathBuf, time::Duration};

use anyhow::{Context, ensure};
use clap::builder::NonEmptyStringValueParser;
use flotilla_cluster::{
    Cluster, Link, ModelSpec, View,
    monitoring::{self, Metrics},
    rpc::{self, Port},
    store::StoreError,
};
use flotilla_coordinator::{Coordinator, Options};
use tokio::{net::TcpListener, time::sleep};
use tokio_util::sync::CancellationToken;

use crate::{
    adapters, catalog,
    flags::{
        EtcdFlags, ListenFlags, Listening, OptionFlags, PlacementFlags, ShutdownFlags, StepFlags, host_name, values,
    },
    models_file::ModelsFile,
    process::Signals,
};

const RETRY_DELAY: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    etcd: EtcdFlags,
    #[command(flatten)]
    listen: ListenFlags,
    #[command(flatten)]
    shutdown: ShutdownFlags,
    #[command(flatten)]
    steps: StepFlags,

    /// How long to wait for more workers after one arrives, before planning
    #[arg(long, env = "FLOTILLA_ARRIVAL_WAIT", value_name = "TIME", value_parser = values::duration)]
    #[arg(default_value = "1s")]
    arrival_wait: Duration,

    /// A model for the cluster to serve: a name on the Hugging Face Hub, or a folder
    #[arg(long, env = "FLOTILLA_MODEL", alias = "model-path", value_parser = NonEmptyStringValueParser::new())]
    model: Option<String>,

    /// A file with a line for each model to serve: the arguments of `flotilla model add`. Changes apply as it runs
    #[arg(long, env = "FLOTILLA_MODELS_FILE", value_name = "PATH", conflicts_with = "model")]
    models_file: Option<PathBuf>,

    #[command(flatten)]
    options: OptionFlags,
    #[command(flatten)]
    placement: PlacementFlags,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut signals = Signals::listen()?;
    let request =
        args.model.as_ref().map(|model| args.placement.applied_to(args.options.request(model))).transpose()?;
    ensure!(
        request.is_some() || (args.options == OptionFlags::default() && args.placement == PlacementFlags::default()),
        "model options were given, as flags or variables, without --model; add it, or use `flotilla model update`"
    );
    let models_file = args.models_file.map(ModelsFile::open).transpose()?;
    let Listening { listener, bound, advertised, name } = args.listen.bind(&args.etcd.etcd, &host_name()).await?;
    let (cluster, metrics) = args.etcd.join()?;
    args.etcd.warn_if_exposed(bound);
    crate::announce(format_args!("Flotilla coordinator {name} is listening: http://{bound}"));
    let (arrival_wait, StepFlags { step_timeout, rebalance_interval }) = (args.arrival_wait, args.steps);
    let options =
        Options { id: name.clone(), address: advertised.to_string(), arrival_wait, step_timeout, rebalance_interval };
    let coordinating = coordinate(cluster.clone(), listener, options, &metrics, signals.draining.clone());
    let declaring = async {
        if let Some(request) = request {
            declare(&cluster, request).await?;
        } else if let Some(file) = models_file {
            file.follow(&cluster, &name).await;
        }
        future::pending().await
    };
    let work = async {
        tokio::select! {
            ended = coordinating => ended,
            failed = declaring => failed,
        }
    };
    signals.allow(args.shutdown.shutdown_timeout, work).await.unwrap_or(Ok(()))
}

/// Runs a coordinator on this port until it has drained.
pub async fn coordinate(
    cluster: Cluster,
    listener: TcpListener,
    options: Options,
    metrics: &Metrics,
    draining: CancellationToken,
) -> anyhow::Result<()> {
    let coordinator = Coordinator::new(cluster, options, metrics);
    let port = Port { listener, routes: monitoring::routes(metrics.clone(), coordinator.readiness()) };
    tokio::select! {
        served = rpc::serve_coordinator(port, coordinator.service()) => served.context("the coordinator's server failed"),
        () = coordinator.run(draining) => Ok(()),
    }
}

/// Adds or updates the model, unless these very flags already did: then `model update` has the last word.
async fn declare(cluster: &Cluster, request: ModelSpec) -> anyhow::Result<()> {
    declare_after(cluster, cluster.snapshot().await.unwrap_or_default(), request).await
}

/// It checks the model without waiting for etcd, so `view` may be empty.
async fn declare_after(cluster: &Cluster, view: View, request: ModelSpec) -> anyhow::Result<()> {
    let is_declared =
        |view: &View| view.models.get(&request.name).is_some_and(|it| it.declared.as_deref() == Some(&request));
    if is_declared(&view) {
        return Ok(());
    }
    let inherited = |view: &View| adapters::inherited(&request, view.models.get(&request.name));
    let check = |adapters| catalog::check(ModelSpec { adapters, ..request.clone() });
    let mut adapters = inherited(&view);
    let mut checked = check(adapters.clone()).await?.0;
    loop {
        let view = cluster.view().wait_for(|view| view.link == Link::Live).await?.clone();
        if is_declared(&view) {
            return Ok(());
        }
        if inherited(&view) != adapters {
            adapters = inherited(&view);
            checked = check(adapters.clone()).await?.0;
        }
        let spec = ModelSpec { declared: Some(Box::new(request.clone())), ..checked.clone() };
        match catalog::save(cluster, &view, spec).await {
            Err(error) if error.is::<StoreError>() => tracing::debug!("cannot add the model yet: {error}"),
            saved => return saved.map(drop),
        }
        sleep(RETRY_DELAY).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::tests::{adaptable, add_adapter, stored};

    #[tokio::test]
    async fn new_flags_keep_an_added_adapter_even_if_etcd_was_away_at_first() {
        let ((_folder, mut request), cluster) = (adaptable(), Cluster::in_process());
        declare(&cluster, request.clone()).await.unwrap();
        add_adapter(&cluster, "added").await;
        let before = stored(&cluster).await;
        request.options.max_num_seqs = 7;
        declare_after(&cluster, View::default(), request).await.unwrap();
        let after = stored(&cluster).await;
        assert_eq!((after.options.max_num_seqs, after.adapters), (7, before.adapters));
    }
}
