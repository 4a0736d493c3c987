//! One leader at a time, whose writes the store refuses once another could have been elected.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::{
    sync::oneshot,
    task::JoinHandle,
    time::{Instant, sleep, timeout, timeout_at},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    Batch, Cluster, LEASE_LIFE, RENEWAL_INTERVAL, RETRY_DELAY,
    keyspace::{Incarnation, Keyspace, encode},
};
use crate::{
    Record, View, ViewReceiver,
    store::{Entry, LeaseId, Revision, StoreError},
};

pub const LEADER: &str = "leader";

#[derive(Serialize, Deserialize)]
pub struct LeaderRecord {
    pub id: String,
}

/// Dropping it resigns.
pub struct Leadership {
    keys: Arc<Keyspace>,
    term: Term,
    ended: CancellationToken,
    keeper: JoinHandle<()>,
    _resign_on_drop: DropGuard,
}

#[derive(Clone)]
struct Term {
    incarnation: Incarnation,
    elected: Revision,
    lease: LeaseId,
}

/// The campaign has a task to itself, so that one which is abandoned still gives back what it has won.
pub async fn campaign(cluster: &Cluster, id: &str) -> Leadership {
    let (ended, (won, term)) = (CancellationToken::new(), oneshot::channel());
    let candidate = Candidate { keys: cluster.keys.clone(), view: cluster.view(), ended: ended.clone() };
    let keeper = cluster.runtime.spawn(candidate.run(id.to_owned(), won));
    let resign_on_drop = ended.clone().drop_guard();
    match term.await {
        Ok(term) => Leadership { keys: cluster.keys.clone(), term, ended, keeper, _resign_on_drop: resign_on_drop },
        // The runtime is shutting down.
        Err(_) => std::future::pending().await,
    }
}

pub async fn depose(keys: &Keyspace, id: &str) -> Result<(), StoreError> {
    let is_its = |entry: &Entry| serde_json::from_slice(&entry.value).is_ok_and(|it: LeaderRecord| it.id == id);
    match keys.get(LEADER).await?.filter(is_its).and_then(|entry| entry.lease) {
        Some(lease) => keys.store.revoke(lease).await,
        None => Ok(()),
    }
}

impl Leadership {
    /// When it was elected. A later leader's is higher.
    pub fn revision(&self) -> Revision {
        self.term.elected
    }

    pub async fn commit(&self, mut batch: Batch) -> Result<Revision, StoreError> {
        let fence_only = batch.required.is_empty();
        batch.required.insert(LEADER.to_owned(), Some(self.term.elected));
        match self.keys.commit(&self.term.incarnation, &batch, None).await {
            Err(StoreError::Conflict) if fence_only || !self.still_leads().await? => {
                self.ended.cancel();
                Err(StoreError::NotLeader)
            }
            outcome => outcome,
        }
    }

    pub async fn put<R: Record>(&self, record: &R) -> Result<Revision, StoreError> {
        self.commit(Batch::putting(record)).await
    }

    pub async fn delete<R: Record>(&self, name: &str) -> Result<Revision, StoreError> {
        self.commit(Batch::deleting::<R>(name)).await
    }

    /// Waits until another candidate leads, or could.
    pub async fn lost(&self) {
        self.ended.cancelled().await;
    }

    /// Lets another candidate lead at once.
    pub async fn resign(self) {
        self.ended.cancel();
        let _ = timeout(LEASE_LIFE, self.keeper).await;
    }

    async fn still_leads(&self) -> Result<bool, StoreError> {
        let incarnation = self.keys.incarnation().await?;
        let elected = self.keys.get(LEADER).await?.map(|entry| incarnation.cluster_revision(entry.revision));
        Ok(elected == Some(self.term.elected))
    }
}

struct Candidate {
    keys: Arc<Keyspace>,
    view: ViewReceiver,
    ended: CancellationToken,
}

impl Candidate {
    async fn run(mut self, id: String, won: oneshot::Sender<Term>) {
        let (term, began) = loop {
            let vacant = |view: &View| view.link.is_up() && elected(view).is_none();
            if !matches!(self.ended.run_until_cancelled(self.view.wait_for(vacant)).await, Some(Ok(_))) {
                return;
            }
            let began = Instant::now();
            match self.claim(&id).await {
                Ok(term) => break (term, began),
                Err(error) => tracing::debug!("not elected: {error}"),
            }
            sleep(RETRY_DELAY).await;
        };
        let _ = won.send(term.clone());
        let deposed = |view: &View| view.revision >= term.elected && elected(view) != Some(term.elected);
        tokio::select! {
            () = self.ended.cancelled() => {}
            _ = self.view.wait_for(deposed) => {}
            () = renew(&self.keys, term.lease, began) => {}
        }
        self.ended.cancel();
        let _ = self.keys.store.revoke(term.lease).await;
    }

    async fn claim(&self, id: &str) -> Result<Term, StoreError> {
        let incarnation = self.keys.incarnation().await?;
        let mut batch = Batch::default();
        batch.required.insert(LEADER.to_owned(), None);
        batch.writes.insert(LEADER.to_owned(), Some(encode(LEADER, &LeaderRecord { id: id.to_owned() })?));
        let lease = self.keys.store.grant(LEASE_LIFE).await?;
        let elected = self.keys.commit(&incarnation, &batch, Some(lease)).await;
        if elected.is_err() {
            let _ = self.keys.store.revoke(lease).await;
        }
        Ok(Term { incarnation, elected: elected?, lease })
    }
}

fn elected(view: &View) -> Option<Revision> {
    view.written.get(LEADER).copied()
}

/// Returns once the lease has ended, or may have.
async fn renew(keys: &Keyspace, lease: LeaseId, mut renewed: Instant) {
    let mut delay = RENEWAL_INTERVAL;
    loop {
        sleep(delay).await;
        let asked = Instant::now();
        match timeout_at(renewed + LEASE_LIFE, keys.store.renew(lease)).await {
            Ok(Ok(true)) => (renewed, delay) = (asked, RENEWAL_INTERVAL),
            Ok(Err(_)) if renewed.elapsed() < LEASE_LIFE => delay = RETRY_DELAY,
            _ => return,
        }
    }
}
