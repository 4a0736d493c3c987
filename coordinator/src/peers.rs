//! Coordinators listen to each other's pulses, so that a lost one is replaced long before its lease would expire.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use flotilla_cluster::{Cluster, CoordinatorRecord, View, rpc};
use flotilla_proto::internal::{Pulse, WatchRequest};
use tokio::{sync::watch, time::sleep};
use tokio_util::task::AbortOnDropHandle;
use tonic::Streaming;

use crate::ticks::unless_silent;

const REDIAL_DELAY: Duration = Duration::from_millis(500);

/// The coordinator processes that this one cannot hear, by their instances.
#[derive(Clone, Debug, Default)]
pub struct Down(BTreeSet<u64>);

impl Down {
    pub fn contains(&self, coordinator: &CoordinatorRecord) -> bool {
        self.0.contains(&coordinator.instance)
    }

    /// Whether that is news.
    pub fn set(&mut self, instance: u64, is_down: bool) -> bool {
        if is_down { self.0.insert(instance) } else { self.0.remove(&instance) }
    }
}

pub struct Peers {
    own: CoordinatorRecord,
    down: watch::Sender<Down>,
}

impl Peers {
    pub fn new(own: CoordinatorRecord) -> Self {
        Self { own, down: watch::Sender::default() }
    }

    pub fn down(&self) -> watch::Receiver<Down> {
        self.down.subscribe()
    }

    pub async fn watch(&self, cluster: &Cluster) {
        let (mut view, mut listeners) = (cluster.view(), BTreeMap::new());
        loop {
            let peers = self.peers_in(&view.borrow_and_update());
            listeners.retain(|instance, _| peers.contains_key(instance));
            self.down.send_if_modified(|Down(down)| {
                down.retain(|instance| peers.contains_key(instance));
                false
            });
            for (instance, peer) in peers {
                let listen = || tokio::spawn(listen(peer, self.down.clone(), cluster.clone()));
                listeners.entry(instance).or_insert_with(|| AbortOnDropHandle::new(listen()));
            }
            if view.changed().await.is_err() {
                return;
            }
        }
    }

    /// One whose lease has expired may still be running replicas.
    fn peers_in(&self, view: &View) -> BTreeMap<u64, CoordinatorRecord> {
        let known = view.coordinators.values().chain(view.assignments.values().map(|it| &it.coordinator));
        let others: BTreeMap<_, _> =
            known.filter(|it| !it.is_same_process(&self.own)).map(|it| (it.instance, it)).collect();
        others.into_iter().map(|(instance, peer)| (instance, peer.clone())).collect()
    }
}

async fn listen(peer: CoordinatorRecord, down: watch::Sender<Down>, cluster: Cluster) {
    let mut was_heard = false;
    loop {
        // A connection may break for reasons of our own, so only silence or a failure to get it back counts.
        while let Some(pulses) = connect(&peer).await {
            was_heard = true;
            down.send_if_modified(|down| down.set(peer.instance, false));
            if falls_silent(pulses).await {
                break;
            }
        }
        if down.send_if_modified(|down| down.set(peer.instance, true)) {
            tracing::warn!("coordinator {} at {} does not answer", peer.id, peer.address);
        }
        // Once for each loss: two coordinators that never hear each other must not depose each other for ever.
        if std::mem::take(&mut was_heard)
            && let Err(error) = cluster.depose(&peer.id).await
        {
            tracing::debug!("cannot end the term of {}: {error}", peer.id);
        }
        sleep(REDIAL_DELAY).await;
    }
}

/// The pulses after the first, if that came from the right process.
async fn connect(peer: &CoordinatorRecord) -> Option<Streaming<Pulse>> {
    let first = async {
        let mut pulses =
            rpc::coordinator_client(&peer.address).ok()?.watch(WatchRequest::default()).await.ok()?.into_inner();
        (pulses.message().await.ok()??.instance == peer.instance).then_some(pulses)
    };
    unless_silent(first).await?
}

/// False if the stream breaks instead.
async fn falls_silent(mut pulses: Streaming<Pulse>) -> bool {
    loop {
        match unless_silent(pulses.message()).await {
            Some(Ok(Some(_))) => {}
            ended => return ended.is_none(),
        }
    }
}
