//! What every store must do.

use futures::StreamExt;
use tokio::time::sleep;

use super::{rig::*, *};

on_both_stores! {
    writes_raise_the_revision_and_reads_keep_to_their_keys,
    a_transaction_happens_whole_and_only_if_its_conditions_hold,
    a_watch_replays_what_it_missed_and_then_follows,
    a_watch_from_before_a_compaction_says_so_and_ends,
    a_lease_holds_its_keys_while_it_is_renewed,
    revoking_a_lease_spares_a_key_that_another_has_taken,
}

const LIFE: Duration = Duration::from_secs(3);

fn put(key: &str, lease: Option<LeaseId>) -> Write {
    Write::Put { key: key.into(), value: key.into(), lease }
}

fn delete(key: &str) -> Write {
    Write::Delete { key: key.into() }
}

async fn write(store: &dyn Store, writes: impl Into<Vec<Write>>) -> Revision {
    store.commit(Vec::new(), writes.into()).await.unwrap().unwrap()
}

async fn keys(store: &dyn Store, keys: Keys<'_>) -> Vec<String> {
    store.read(keys).await.unwrap().entries.into_iter().map(|entry| entry.key).collect()
}

async fn writes_raise_the_revision_and_reads_keep_to_their_keys(rig: Rig) {
    let store = &*rig.store();
    let first = write(store, [put("a/é", None), put("a0", None), put("a", None)]).await;
    let second = write(store, [put("a/1", None)]).await;
    assert_eq!(second.0, first.0 + 1);
    assert_eq!(store.commit(Vec::new(), vec![delete("absent")]).await.unwrap(), None);
    assert_eq!(keys(store, Keys::Under("a/")).await, ["a/1", "a/é"]);
    let listing = store.read(Keys::One("a")).await.unwrap();
    assert_eq!(listing.revision, second);
    assert_eq!(listing.entries, [Entry { key: "a".into(), value: "a".into(), revision: first, lease: None }]);
}

async fn a_transaction_happens_whole_and_only_if_its_conditions_hold(rig: Rig) {
    let store = &*rig.store();
    let written = write(store, [put("k/old", None)]).await;
    let at = |key: &str, revision| Condition::WrittenAt(key.into(), revision);
    let holds = |key: &str, value: &str| Condition::Holds(key.into(), value.into());
    let (true_ones, swap) = (
        vec![at("k/old", Some(written)), at("k/new", None), holds("k/old", "k/old")],
        vec![delete("k/old"), put("k/new", None)],
    );
    let later = Some(Revision(written.0 + 1));
    for false_one in
        [at("k/old", None), at("k/old", later), at("k/new", later), holds("k/old", "x"), holds("k/new", "")]
    {
        let conditions = [true_ones.clone(), vec![false_one]].concat();
        assert!(matches!(store.commit(conditions, swap.clone()).await, Err(StoreError::Conflict)));
    }
    assert_eq!(keys(store, Keys::Under("k/")).await, ["k/old"]);
    assert_eq!(store.commit(true_ones, swap).await.unwrap(), later);
    assert_eq!(keys(store, Keys::Under("k/")).await, ["k/new"]);
}

async fn a_watch_replays_what_it_missed_and_then_follows(rig: Rig) {
    let store = &*rig.store();
    let seen = write(store, [put("a/old", None)]).await;
    let revision = write(store, [put("a/new", None)]).await;
    let mut changes = store.watch("a/", seen).await.unwrap();
    let entry = Entry { key: "a/new".into(), value: "a/new".into(), revision, lease: None };
    assert_eq!(changes.next().await.unwrap().unwrap(), [Change::Put(entry)]);
    let later_writes = async {
        sleep(Duration::from_millis(1500)).await;
        write(store, [put("b/other", None)]).await;
        write(store, [delete("a/old"), delete("a/new")]).await
    };
    let (group, revision) = tokio::join!(changes.next(), later_writes);
    assert_eq!(group.unwrap().unwrap(), ["a/old", "a/new"].map(|key| Change::Delete { key: key.into(), revision }));
}

async fn a_watch_from_before_a_compaction_says_so_and_ends(rig: Rig) {
    let store = &*rig.store();
    let seen = write(store, [put("a/1", None)]).await;
    write(store, [delete("a/1")]).await;
    rig.compact().await;
    let mut changes = store.watch("a/", seen).await.unwrap();
    assert!(matches!(changes.next().await, Some(Err(StoreError::Compacted))));
    assert!(changes.next().await.is_none());
}

async fn a_lease_holds_its_keys_while_it_is_renewed(rig: Rig) {
    let store = &*rig.store();
    let lease = store.grant(LIFE).await.unwrap();
    let written = write(store, [put("a/1", Some(lease))]).await;
    for _ in 0..8 {
        sleep(LIFE / 6).await;
        assert!(store.renew(lease).await.unwrap());
    }
    assert_eq!(store.read(Keys::One("a/1")).await.unwrap().entries[0].lease, Some(lease));
    let expiry = store.watch("a/", written).await.unwrap().next().await.unwrap().unwrap();
    assert!(matches!(&expiry[..], [Change::Delete { key, .. }] if key == "a/1"));
    assert!(!store.renew(lease).await.unwrap());
    assert!(matches!(store.commit(Vec::new(), vec![put("a/1", Some(lease))]).await, Err(StoreError::Refused(_))));
}

async fn revoking_a_lease_spares_a_key_that_another_has_taken(rig: Rig) {
    let store = &*rig.store();
    let (old, new) = (store.grant(LIFE * 10).await.unwrap(), store.grant(LIFE * 10).await.unwrap());
    write(store, [put("a/1", Some(old)), put("a/2", Some(old))]).await;
    write(store, [put("a/2", Some(new))]).await;
    for _ in 0..2 {
        store.revoke(old).await.unwrap();
    }
    assert_eq!(keys(store, Keys::Under("a/")).await, ["a/2"]);
}
