//! What a cluster's handle must do on either store. `outages` has what only etcd can suffer.

mod format_v1;
mod outages;

use futures::future::join_all;
use tokio::time::{sleep, timeout};

use super::*;
use crate::{
    Link, ModelSpec, WorkerRecord,
    store::{Write, rig::*},
};

on_both_stores! {
    the_view_follows_writes_and_skips_what_it_cannot_read,
    concurrent_updates_lose_nothing,
    a_batch_is_refused_if_a_record_changed_since_the_view,
    a_registration_comes_back_until_it_is_revoked,
    of_two_processes_with_one_name_the_later_keeps_it,
    one_candidate_leads_at_a_time_and_a_deposed_one_cannot_write,
    deleting_every_key_unloads_nothing,
}

/// Each has its own view and leases, as a process would.
fn join(rig: &Rig) -> Cluster {
    Cluster::new(rig.store(), "test", || 0)
}

fn model(name: &str) -> ModelSpec {
    ModelSpec { name: name.into(), ..ModelSpec::default() }
}

fn worker(instance: u64) -> WorkerRecord {
    WorkerRecord { id: "w".into(), instance, ..WorkerRecord::default() }
}

async fn until(cluster: &Cluster, holds: impl FnMut(&View) -> bool) -> View {
    soon(cluster.view().wait_for(holds)).await.unwrap().clone()
}

async fn put_raw(cluster: &Cluster, path: &str, value: &str) {
    let write = Write::Put { key: cluster.keys.key(path), value: value.into(), lease: None };
    cluster.keys.store.commit(Vec::new(), vec![write]).await.unwrap();
}

/// Fails if any view from now on lacks model `m` or worker `w`.
async fn without_a_gap<T>(cluster: &Cluster, work: impl Future<Output = T>) -> T {
    let whole = |view: &View| view.models.contains_key("m") && view.workers.contains_key("w");
    until(cluster, whole).await;
    let mut view = cluster.view();
    tokio::select! {
        biased;
        gap = view.wait_for(|view| !whole(view)) => panic!("records left the view: {:?}", *gap.unwrap()),
        outcome = work => outcome,
    }
}

async fn the_view_follows_writes_and_skips_what_it_cannot_read(rig: Rig) {
    let cluster = join(&rig);
    assert_eq!(cluster.snapshot().await.unwrap().incarnation, 0);
    let written = cluster.put(&model("org/kept")).await.unwrap();
    cluster.put(&model("gone")).await.unwrap();
    assert_eq!(
        until(&cluster, |view| view.link == Link::Live).await.revision_of::<ModelSpec>("org/kept"),
        Some(written)
    );

    for (path, value) in [("models/org/kept", "{"), ("models/nameless", "{}"), ("adapters/a", "{}"), ("leader", "?")] {
        put_raw(&cluster, path, value).await;
    }
    Cluster::new(rig.store(), "test2", || 0).put(&model("foreign")).await.unwrap();
    for name in ["gone", "absent"] {
        let revision = cluster.delete::<ModelSpec>(name).await.unwrap();
        let view = until(&cluster, |view| view.revision >= revision).await;
        assert_eq!(view.models.into_values().collect::<Vec<_>>(), [model("org/kept")]);
    }
}

async fn concurrent_updates_lose_nothing(rig: Rig) {
    let add_one = async |cluster: &Cluster| {
        let (view, mut batch) = (cluster.snapshot().await.unwrap(), Batch::default());
        batch.require::<ModelSpec>("m", view.revision_of::<ModelSpec>("m"));
        batch.put(&ModelSpec { generation: view.models.get("m").map_or(1, |old| old.generation + 1), ..model("m") });
        cluster.commit(batch).await
    };
    let add_five = async |cluster: Cluster| {
        for _ in 0..5 {
            while let Err(error) = add_one(&cluster).await {
                assert!(matches!(error, StoreError::Conflict), "{error}");
            }
        }
    };
    join_all((0..4).map(|_| add_five(join(&rig)))).await;
    assert_eq!(join(&rig).snapshot().await.unwrap().models["m"].generation, 20);
}

async fn a_batch_is_refused_if_a_record_changed_since_the_view(rig: Rig) {
    let cluster = join(&rig);
    cluster.put(&model("m")).await.unwrap();
    let mut batch = Batch::default();
    batch.require::<ModelSpec>("m", cluster.snapshot().await.unwrap().revision_of::<ModelSpec>("m"));
    batch.delete::<ModelSpec>("m");
    (1..Batch::MOST).for_each(|index| batch.put(&model(&index.to_string())));
    cluster.commit(batch.clone()).await.unwrap();
    assert_eq!(cluster.snapshot().await.unwrap().models.len(), Batch::MOST - 1);
    assert!(matches!(cluster.commit(batch).await, Err(StoreError::Conflict)));
}

async fn a_registration_comes_back_until_it_is_revoked(rig: Rig) {
    let cluster = join(&rig);
    let registration = cluster.register(worker(1));
    until(&cluster, |view| view.workers.contains_key("w")).await;
    registration.update(|record| record.draining = true);
    let draining = |view: &View| view.workers.get("w").is_some_and(|record| record.draining);
    let first = until(&cluster, draining).await.revision_of::<WorkerRecord>("w");
    sleep(LEASE_LIFE + RENEWAL_INTERVAL).await;
    assert_eq!(cluster.snapshot().await.unwrap().revision_of::<WorkerRecord>("w"), first);

    let lease = cluster.keys.get("workers/w").await.unwrap().unwrap().lease.unwrap();
    cluster.keys.store.revoke(lease).await.unwrap();
    until(&cluster, |view| draining(view) && view.revision_of::<WorkerRecord>("w") > first).await;
    let deleted = cluster.delete::<WorkerRecord>("w").await.unwrap();
    until(&cluster, |view| draining(view) && view.revision > deleted).await;
    registration.revoke().await;
    assert!(cluster.snapshot().await.unwrap().workers.is_empty());
}

async fn of_two_processes_with_one_name_the_later_keeps_it(rig: Rig) {
    let cluster = join(&rig);
    let earlier = cluster.register(worker(1));
    let holder_once_earlier_is = async |registered| {
        while earlier.is_registered() != registered {
            sleep(RETRY_DELAY).await;
        }
        cluster.snapshot().await.unwrap().workers["w"].instance
    };
    assert_eq!(holder_once_earlier_is(true).await, 1);
    let later = join(&rig).register(worker(2));
    assert_eq!(holder_once_earlier_is(false).await, 2);
    drop(later);
    assert_eq!(holder_once_earlier_is(true).await, 1);
}

async fn one_candidate_leads_at_a_time_and_a_deposed_one_cannot_write(rig: Rig) {
    let (one, other) = (join(&rig), join(&rig));
    let first = one.campaign("one").await;
    other.depose("someone else").await.unwrap();
    assert!(timeout(LEASE_LIFE + RENEWAL_INTERVAL, other.campaign("abandoned")).await.is_err());
    first.put(&model("m")).await.unwrap();
    let mut stale = Batch::putting(&model("m"));
    stale.require::<ModelSpec>("m", None);
    assert!(matches!(first.commit(stale.clone()).await, Err(StoreError::Conflict)));

    other.depose("one").await.unwrap();
    let second = other.campaign("other").await;
    first.lost().await;
    assert!(second.revision() > first.revision());
    assert!(matches!(first.delete::<ModelSpec>("m").await, Err(StoreError::NotLeader)));
    assert!(matches!(first.commit(stale).await, Err(StoreError::NotLeader)));
    let view = one.snapshot().await.unwrap();
    assert_eq!((view.leader.as_deref(), view.models.len()), (Some("other"), 1));
    second.resign().await;
    assert_eq!(one.snapshot().await.unwrap().leader, None);
}

async fn deleting_every_key_unloads_nothing(rig: Rig) {
    let cluster = join(&rig);
    let _registration = cluster.register(worker(1));
    cluster.put(&model("m")).await.unwrap();
    let old = until(&cluster, |view| view.models.len() + view.workers.len() == 2).await;
    let wipe = async {
        let entries = cluster.keys.store.read(Keys::Under("/")).await.unwrap().entries;
        let deletions = entries.into_iter().map(|entry| Write::Delete { key: entry.key }).collect();
        cluster.keys.store.commit(Vec::new(), deletions).await.unwrap();
        until(&cluster, |view| view.incarnation > old.incarnation && view.link == Link::Live).await
    };
    assert!(without_a_gap(&cluster, wipe).await.revision > old.revision);
    let stored = cluster.snapshot().await.unwrap();
    assert_eq!((stored.models, stored.workers), (old.models, old.workers));
}

#[tokio::test]
async fn a_view_whose_watch_was_compacted_lists_again() {
    let cluster = Cluster::in_process();
    cluster.put(&model("removed")).await.unwrap();
    until(&cluster, |view| view.models.len() == 1).await;
    // Nothing here yields, so the view's task sees none of these writes until they are all made.
    cluster.delete::<ModelSpec>("removed").await.unwrap();
    for index in 0..2000 {
        cluster.put(&model(&index.to_string())).await.unwrap();
    }
    let view = until(&cluster, |view| view.models.len() > 1).await;
    assert_eq!((view.models.len(), view.link), (2000, Link::Live));
}
