//! Keeps a [`View`] equal to the store, and refills a store that comes back empty.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::StreamExt;
use tokio::{
    runtime,
    sync::watch,
    time::{Instant, sleep, sleep_until},
};

use super::{
    Batch, RETRY_DELAY,
    election::{LEADER, LeaderRecord},
    keyspace::{INCARNATION, Incarnation, Keyspace},
};
use crate::{
    Link, View, ViewReceiver,
    store::{Change, Entry, Keys, Listing, Revision, StoreError},
};

/// Holds the incarnation's own record once the records of the one before have been written back.
const RESTORED: &str = "restored";
/// Long enough for every process that is alive to register again.
const SETTLING_TIME: Duration = Duration::from_secs(4);

pub fn spawn(keys: Arc<Keyspace>, runtime: &runtime::Handle) -> ViewReceiver {
    let (sender, receiver) = watch::channel(View::default());
    runtime.spawn(async move {
        let follower = Follower { keys: &keys, sender: &sender, mirror: Mirror::default(), settles: Instant::now() };
        tokio::select! {
            () = sender.closed() => {}
            () = follower.run() => {}
        }
    });
    receiver
}

pub fn snapshot(keys: &Keyspace, listing: Listing) -> View {
    let incarnation = listing.find(&keys.key(INCARNATION)).and_then(Incarnation::read).unwrap_or_default();
    let mut view = View { link: Link::Live, ..View::default() };
    Mirror::default().replace(&mut view, keys, incarnation, listing);
    view
}

struct Follower<'a> {
    keys: &'a Keyspace,
    sender: &'a watch::Sender<View>,
    mirror: Mirror,
    /// When [`Link::Settling`] ends.
    settles: Instant,
}

impl Follower<'_> {
    async fn run(mut self) {
        let mut said_so = false;
        loop {
            let error = match self.follow().await {
                Ok(()) | Err(StoreError::Compacted | StoreError::Conflict) => continue,
                Err(error) => error,
            };
            let link = self.sender.borrow().link;
            match link {
                Link::Live | Link::Settling => {
                    tracing::warn!("what is running carries on, and changes wait: {error}");
                    self.sender.send_modify(|view| view.link = Link::Lost);
                }
                Link::Connecting if !std::mem::replace(&mut said_so, true) => tracing::warn!("waiting: {error}"),
                Link::Connecting | Link::Lost => {}
            }
            sleep(RETRY_DELAY).await;
        }
    }

    /// Lists, then watches until the incarnation changes.
    async fn follow(&mut self) -> Result<(), StoreError> {
        let (incarnation_key, restored_key) = (self.keys.key(INCARNATION), self.keys.key(RESTORED));
        let incarnation = self.keys.incarnation().await?;
        let listing = self.keys.store.read(Keys::Under(&self.keys.prefix)).await?;
        let holds_incarnation = |key| listing.find(key).is_some_and(|entry| entry.value == incarnation.stored());
        if !holds_incarnation(&incarnation_key) {
            return Ok(());
        }
        let reborn = ![0, incarnation.id].contains(&self.mirror.incarnation.id);
        if reborn && !holds_incarnation(&restored_key) && self.restore(&incarnation, &listing).await? {
            return Ok(());
        }
        let mut changes = self.keys.store.watch(&self.keys.prefix, listing.revision).await?;
        self.sender.send_modify(|view| {
            if reborn || view.link == Link::Lost {
                tracing::info!("the store is back");
                (view.link, self.settles) = (Link::Settling, Instant::now() + SETTLING_TIME);
            } else if view.link == Link::Connecting {
                view.link = Link::Live;
            }
            self.mirror.replace(view, self.keys, incarnation, listing);
        });
        loop {
            let settling = self.sender.borrow().link == Link::Settling;
            let group = tokio::select! {
                group = changes.next() => group.unwrap_or(Err(StoreError::Compacted))?,
                () = sleep_until(self.settles), if settling => {
                    self.sender.send_modify(|view| self.mirror.settle(view));
                    continue;
                }
            };
            if group.iter().any(|change| change.key() == incarnation_key) {
                return Ok(());
            }
            self.sender.send_modify(|view| {
                // A process that started after the loss learns of it only in this way.
                if group.iter().any(|change| change.key() == restored_key) {
                    (view.link, self.settles) = (Link::Settling, Instant::now() + SETTLING_TIME);
                }
                group.into_iter().for_each(|change| self.mirror.apply(view, self.keys, change));
            });
        }
    }

    /// Writes back a batch of the unleased records that the store has lost, and returns whether there were any. The last
    /// batch marks the incarnation restored, so that a process which wakes later does not undo a removal.
    async fn restore(&self, incarnation: &Incarnation, listing: &Listing) -> Result<bool, StoreError> {
        let mut lost =
            self.mirror.entries.iter().filter(|(path, entry)| {
                entry.lease.is_none() && path.contains('/') && listing.find(&entry.key).is_none()
            });
        let mut batch = Batch::default();
        for (path, entry) in lost.by_ref().take(Batch::MOST) {
            batch.required.insert(path.clone(), None);
            batch.writes.insert(path.clone(), Some(entry.value.clone()));
        }
        let records = batch.len();
        if records == 0 {
            return Ok(false);
        }
        let marker = listing.find(&self.keys.key(RESTORED));
        batch.required.insert(RESTORED.to_owned(), marker.map(|entry| incarnation.cluster_revision(entry.revision)));
        if lost.next().is_none() {
            batch.writes.insert(RESTORED.to_owned(), Some(incarnation.stored().to_vec()));
        }
        self.keys.commit(incarnation, &batch, None).await?;
        tracing::warn!(records, "the store had lost records, and this process has written them back");
        Ok(true)
    }
}

/// The entries that a view was made from, by path.
#[derive(Default)]
struct Mirror {
    incarnation: Incarnation,
    entries: BTreeMap<String, Entry>,
    /// Leased entries that the store lacks, kept while their owners may yet register again.
    lingering: BTreeSet<String>,
}

impl Mirror {
    fn replace(&mut self, view: &mut View, keys: &Keyspace, incarnation: Incarnation, listing: Listing) {
        view.incarnation = incarnation.id;
        self.incarnation = incarnation;
        let gone = self.entries.values().filter(|entry| listing.find(&entry.key).is_none());
        let gone = gone.map(|entry| Change::Delete { key: entry.key.clone(), revision: Revision(0) });
        for change in gone.collect::<Vec<_>>().into_iter().chain(listing.entries.into_iter().map(Change::Put)) {
            self.apply(view, keys, change);
        }
        view.revision = keys.reached(&self.incarnation, listing.revision);
    }

    fn apply(&mut self, view: &mut View, keys: &Keyspace, change: Change) {
        let path = change.key()[keys.prefix.len()..].to_owned();
        view.revision = keys.reached(&self.incarnation, change.revision());
        let old = self.entries.get(&path);
        match change {
            Change::Put(entry) => {
                if old.is_none_or(|old| old.value != entry.value) {
                    show(view, &path, Some(&entry.value));
                }
                view.written.insert(path.clone(), view.revision);
                self.lingering.remove(&path);
                self.entries.insert(path, entry);
            }
            _ if view.link == Link::Settling && path != LEADER && old.is_some_and(|old| old.lease.is_some()) => {
                self.lingering.insert(path);
            }
            Change::Delete { .. } => self.remove(view, &path),
        }
    }

    fn settle(&mut self, view: &mut View) {
        view.link = Link::Live;
        std::mem::take(&mut self.lingering).iter().for_each(|path| self.remove(view, path));
    }

    fn remove(&mut self, view: &mut View, path: &str) {
        self.entries.remove(path);
        view.written.remove(path);
        show(view, path, None);
    }
}

fn show(view: &mut View, path: &str, value: Option<&[u8]>) {
    match path {
        LEADER => view.leader = value.and_then(|it| serde_json::from_slice(it).ok()).map(|it: LeaderRecord| it.id),
        INCARNATION | RESTORED => {}
        _ => view.apply(path, value),
    }
}
