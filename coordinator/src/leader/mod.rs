//! The elected coordinator's loop: read the view, decide, and write the difference.

mod errands;
mod policy;
mod writes;

use std::time::Instant;

use flotilla_cluster::{
    Batch, Cluster, CoordinatorRecord, Leadership, Link, ViewReceiver,
    store::{Revision, StoreError},
};
use futures::future::OptionFuture;
use tokio::{
    sync::watch,
    time::{sleep, sleep_until},
};
use tokio_util::sync::CancellationToken;

use crate::{Options, experts::keeper, peers::Down, ticks::TICK};
use errands::Errands;
use policy::Policy;

/// Campaigns, leads, and campaigns again, until told to resign.
pub async fn stand(
    cluster: &Cluster,
    own: &CoordinatorRecord,
    options: &Options,
    mut down: watch::Receiver<Down>,
    resign: &CancellationToken,
) {
    while let Some(leadership) = resign.run_until_cancelled(cluster.campaign(&own.id)).await {
        tracing::info!("this coordinator now leads the cluster");
        tokio::select! {
            () = lead(&leadership, cluster.view(), &mut down, Policy::new(options.arrival_wait)) => {}
            () = keeper::run(&leadership, cluster.view(), options.rebalance_interval) => {}
            () = leadership.lost() => tracing::warn!("this coordinator no longer leads the cluster"),
            () = resign.cancelled() => {}
        }
        leadership.resign().await;
    }
}

async fn lead(leadership: &Leadership, mut views: ViewReceiver, down: &mut watch::Receiver<Down>, mut policy: Policy) {
    let (mut errands, mut written) = (Errands::default(), leadership.revision());
    loop {
        // The copy is for the writers of the view, which a slow plan would otherwise hold up.
        let fresh = views.wait_for(|view| view.link == Link::Live && view.revision >= written).await;
        let Ok(view) = fresh.map(|view| view.clone()) else { return };
        let mut decision = policy.decide(&view, &down.borrow_and_update().clone(), Instant::now());
        decision.errands.drain(..).for_each(|errand| errands.start(errand));

        let batches = writes::between(&view, &decision);
        if batches.is_empty() {
            let alarm = decision.wake_at.map(|at| sleep_until(at.into()));
            tokio::select! {
                Ok(()) = views.changed() => {}
                Ok(()) = down.changed() => {}
                Some(outcome) = errands.next() => policy.learn(outcome, Instant::now()),
                Some(()) = OptionFuture::from(alarm) => {}
                else => return,
            }
        } else if let Err(error) = commit(leadership, batches, &mut written).await {
            tracing::warn!("cannot write the plan: {error}");
            sleep(TICK).await;
        }
    }
}

async fn commit(leadership: &Leadership, batches: Vec<Batch>, written: &mut Revision) -> Result<(), StoreError> {
    for batch in batches {
        *written = leadership.commit(batch).await?;
    }
    Ok(())
}
