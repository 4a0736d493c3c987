//! A record that lives as long as its process.

use std::sync::Arc;

use tokio::{runtime, sync::watch, task::JoinHandle, time::timeout};

use super::{Batch, LEASE_LIFE, RENEWAL_INTERVAL, RETRY_DELAY, keyspace::Keyspace, path};
use crate::{
    Record,
    store::{LeaseId, StoreError},
};

/// It renews the record's lease, and writes the record again whenever the store lacks it. Dropping it removes the record.
pub struct Registration<R> {
    record: watch::Sender<R>,
    standing: watch::Receiver<Standing>,
    keeper: JoinHandle<()>,
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Unwritten,
    Registered,
    /// A process that started later has the same name.
    Displaced,
}

impl<R: Record + Send + 'static> Registration<R> {
    pub(super) fn spawn(keys: Arc<Keyspace>, record: R, runtime: &runtime::Handle) -> Self {
        let ((record, records), (standings, standing)) = (watch::channel(record), watch::channel(Standing::Unwritten));
        Self { record, standing, keeper: runtime.spawn(Keeper { keys, lease: None, standing: standings }.run(records)) }
    }

    /// The change reaches the store as soon as it can. It must not rename the record.
    pub fn update(&self, change: impl FnOnce(&mut R)) {
        self.record.send_modify(change);
    }

    /// It stays true while the store is away.
    pub fn is_registered(&self) -> bool {
        *self.standing.borrow() == Standing::Registered
    }

    /// Removes the record. If the store is away, its lease will.
    pub async fn revoke(self) {
        drop(self.record);
        let _ = timeout(LEASE_LIFE, self.keeper).await;
    }
}

struct Keeper {
    keys: Arc<Keyspace>,
    lease: Option<LeaseId>,
    standing: watch::Sender<Standing>,
}

impl Keeper {
    async fn run<R: Record>(mut self, mut records: watch::Receiver<R>) {
        let mut failing = false;
        loop {
            let (path, batch) = {
                let record = records.borrow_and_update();
                (path::<R>(record.name()), Batch::putting(&*record))
            };
            let outcome = self.keep(&path, &batch).await;
            match &outcome {
                // The view reports outages.
                Ok(()) | Err(StoreError::Unavailable(_)) => {}
                Err(error) if !failing => tracing::warn!("cannot register as {path:?}: {error}"),
                Err(_) => {}
            }
            failing = outcome.is_err();
            if let Ok(Err(_)) = timeout(if failing { RETRY_DELAY } else { RENEWAL_INTERVAL }, records.changed()).await {
                break;
            }
        }
        if let Some(lease) = self.lease {
            let _ = self.keys.store.revoke(lease).await;
        }
    }

    async fn keep(&mut self, path: &str, batch: &Batch) -> Result<(), StoreError> {
        let lease = match self.lease {
            Some(lease) if self.keys.store.renew(lease).await? => lease,
            _ => *self.lease.insert(self.keys.store.grant(LEASE_LIFE).await?),
        };
        let before = *self.standing.borrow();
        let standing = match self.keys.get(path).await? {
            Some(entry)
                if entry.lease == Some(lease)
                    && batch.writes.get(path).and_then(Option::as_ref) == Some(&entry.value) =>
            {
                Standing::Registered
            }
            // A restarted process takes its name at once. Two that both run must not keep taking it from each other.
            Some(entry) if entry.lease.is_some_and(|other| other != lease) && before != Standing::Unwritten => {
                Standing::Displaced
            }
            _ => {
                self.keys.commit(&self.keys.incarnation().await?, batch, Some(lease)).await?;
                Standing::Registered
            }
        };
        if standing != before {
            if standing == Standing::Displaced {
                tracing::error!("another process has registered as {path:?}; give each its own --name");
            }
            self.standing.send_replace(standing);
        }
        Ok(())
    }
}
