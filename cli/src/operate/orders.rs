//! `flotilla cordon`, `uncordon` and `restart`.

use anyhow::{bail, ensure};
use flotilla_cluster::{Cordon, Restart, View};

use super::known;
use crate::flags::EtcdFlags;

#[derive(clap::Args)]
pub struct Args {
    /// A worker or a replica, as `status` names it. The word worker or replica may come first
    #[arg(value_name = "NAME", num_args = 1..=2, required = true)]
    target: Vec<String>,

    #[command(flatten)]
    etcd: EtcdFlags,
}

impl Args {
    /// The target's kind and id.
    fn find(&self, view: &View) -> anyhow::Result<(&'static str, String)> {
        let (wanted, id) = match self.target.as_slice() {
            [id] => (None, id),
            [kind, id] if kind == "worker" || kind == "replica" => (Some(kind.as_str()), id),
            other => bail!("give one worker or replica at a time, not {other:?}"),
        };
        let kinds = [("worker", view.workers.contains_key(id)), ("replica", view.assignments.contains_key(id))];
        match kinds.into_iter().find(|&(kind, exists)| exists && wanted.is_none_or(|wanted| wanted == kind)) {
            Some((kind, _)) => Ok((kind, id.clone())),
            None => bail!(
                "there is no {} {id:?} in cluster {:?}: {}, and {}",
                wanted.unwrap_or("worker or replica"),
                self.etcd.cluster,
                known("workers", view.workers.keys()),
                known("replicas", view.assignments.keys())
            ),
        }
    }
}

pub async fn cordon(args: Args) -> anyhow::Result<()> {
    let cluster = args.etcd.connect()?;
    let (kind, id) = args.find(&cluster.snapshot().await?)?;
    cluster.put(&Cordon { id: id.clone() }).await?;
    crate::announce(format_args!("Cordoned {kind} {id}"));
    Ok(())
}

pub async fn uncordon(args: Args) -> anyhow::Result<()> {
    let cluster = args.etcd.connect()?;
    let view = cluster.snapshot().await?;
    // A cordon outlives its worker, so that the worker is still cordoned when it comes back.
    let id = match args.target.as_slice() {
        [id] => id.clone(),
        [kind, id] if kind == "worker" => id.clone(),
        _ => args.find(&view)?.1,
    };
    if !view.cordons.contains_key(&id) {
        args.find(&view)?;
    }
    cluster.delete::<Cordon>(&id).await?;
    crate::announce(format_args!("Uncordoned {id}"));
    Ok(())
}

pub async fn restart(args: Args) -> anyhow::Result<()> {
    let cluster = args.etcd.connect()?;
    let view = cluster.snapshot().await?;
    let (kind, id) = args.find(&view)?;
    let stopping = view.workers.get(&id).is_some_and(|worker| worker.draining);
    ensure!(!stopping, "worker {id:?} is already draining; try again once it is back");
    cluster.put(&Restart { id: id.clone() }).await?;
    crate::announce(format_args!("Restarting {kind} {id}"));
    Ok(())
}
