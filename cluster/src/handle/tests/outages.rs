//! An etcd that is late, dead, frozen, wiped, rolled back or short of a member.

use std::process::Command;

use tempfile::TempDir;

use super::*;

fn connect(etcd: &Etcd) -> Cluster {
    Cluster::etcd(&[etcd.endpoint()], Default::default(), "test")
}

#[tokio::test]
async fn everything_waits_for_an_etcd_that_starts_late() {
    let [mut etcd] = Etcd::members();
    let cluster = connect(&etcd);
    let (registration, view) = (cluster.register(worker(1)), cluster.view());
    let error = cluster.snapshot().await.unwrap_err().to_string();
    assert!(error.contains(&format!("cannot reach etcd at {} (Connection refused", etcd.endpoint())), "{error}");
    assert_eq!((view.borrow().link, registration.is_registered()), (Link::Connecting, false));
    etcd.launch();
    let _leadership = soon(cluster.campaign("one")).await;
    assert_eq!(until(&cluster, |view| view.workers.len() == 1).await.link, Link::Live);
}

#[tokio::test]
async fn a_frozen_etcd_keeps_the_view_and_ends_the_term() {
    let etcd = Etcd::start().await;
    let cluster = connect(&etcd);
    let (registration, leadership) = (cluster.register(worker(1)), cluster.campaign("one").await);
    leadership.put(&model("m")).await.unwrap();
    without_a_gap(&cluster, async {
        etcd.signal("STOP");
        soon(leadership.lost()).await;
        until(&cluster, |view| view.link == Link::Lost).await;
        assert!(registration.is_registered());
        etcd.signal("CONT");
        until(&cluster, |view| view.link == Link::Settling).await;
        assert!(soon(cluster.campaign("one")).await.revision() > leadership.revision());
        until(&cluster, |view| view.link == Link::Live).await;
    })
    .await;
}

#[tokio::test]
async fn a_wiped_etcd_is_refilled_and_its_revisions_go_on_rising() {
    let mut etcd = Etcd::start().await;
    let (cluster, operator) = (connect(&etcd), connect(&etcd));
    let (_registration, leadership) = (cluster.register(worker(1)), cluster.campaign("one").await);
    let dies_unseen = operator.register(WorkerRecord { id: "dead".into(), ..worker(2) });
    for name in (0..Batch::MOST + 20).map(|index| index.to_string()).chain(["m".into()]) {
        operator.put(&model(&name)).await.unwrap();
    }
    let old = until(&cluster, |view| view.models.contains_key("m") && view.workers.len() == 2).await;
    let new = without_a_gap(&cluster, async {
        etcd.kill();
        dies_unseen.revoke().await;
        etcd.data = TempDir::new().unwrap();
        etcd.launch();
        until(&cluster, |view| view.incarnation > old.incarnation && view.link == Link::Live).await
    })
    .await;
    assert_eq!(new.workers.keys().collect::<Vec<_>>(), ["w"]);
    assert!(matches!(leadership.put(&model("late")).await, Err(StoreError::NotLeader)));
    let newcomer = connect(&etcd);
    assert_eq!(newcomer.snapshot().await.unwrap().models, old.models);
    assert!(newcomer.put(&model("m")).await.unwrap() > old.revision);
}

#[tokio::test]
async fn a_process_that_sleeps_through_a_wipe_does_not_undo_a_later_removal() {
    let mut etcd = Etcd::start().await;
    let awake = connect(&etcd);
    for name in ["kept", "removed"] {
        awake.put(&model(name)).await.unwrap();
    }
    let old = until(&awake, |view| view.models.len() == 2).await;
    let ((listed, has_listed), (wake, woken)) = (tokio::sync::oneshot::channel(), std::sync::mpsc::channel());
    let endpoint = etcd.endpoint();
    let sleeper = tokio::task::spawn_blocking(move || {
        runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let cluster = Cluster::etcd(&[endpoint], Default::default(), "test");
            listed.send(until(&cluster, |view| view.models.len() == 2).await).unwrap();
            // This blocks the whole runtime, and the view's task with it.
            woken.recv().unwrap();
            until(&cluster, |view| view.incarnation > old.incarnation).await
        })
    });
    has_listed.await.unwrap();
    etcd.kill();
    etcd.data = TempDir::new().unwrap();
    etcd.launch();
    until(&awake, |view| view.incarnation > old.incarnation).await;
    awake.delete::<ModelSpec>("removed").await.unwrap();
    wake.send(()).unwrap();
    assert_eq!(sleeper.await.unwrap().models.keys().collect::<Vec<_>>(), ["kept"]);
}

#[tokio::test]
async fn revisions_go_on_rising_after_a_backup_is_restored() {
    let mut etcd = Etcd::start().await;
    let (cluster, backup) = (connect(&etcd), TempDir::new().unwrap());
    cluster.put(&model("old")).await.unwrap();
    etcd.kill();
    let copied = Command::new("cp").arg("-a").arg(etcd.data.path().join("member")).arg(backup.path()).status();
    assert!(copied.unwrap().success());
    etcd.launch();
    etcd.answering().await;
    cluster.put(&model("new")).await.unwrap();
    let before = until(&cluster, |view| view.models.len() == 2).await;
    etcd.kill();
    etcd.data = backup;
    etcd.launch();
    let after = until(&cluster, |view| view.incarnation > before.incarnation).await;
    assert!(after.revision > before.revision);
    assert_eq!(after.models, before.models);
}

#[tokio::test]
async fn one_member_of_three_can_freeze_but_a_member_alone_is_not_believed() {
    let mut members = Etcd::members::<3>();
    members.iter_mut().for_each(Etcd::launch);
    join_all(members.iter().map(Etcd::answering)).await;
    let cluster = Cluster::etcd(&members.each_ref().map(Etcd::endpoint), Default::default(), "test");
    let _registration = cluster.register(worker(1));
    cluster.put(&model("m")).await.unwrap();
    without_a_gap(&cluster, async {
        members[0].signal("STOP");
        members[1].answering().await;
        connect(&members[1]).put(&model("later")).await.unwrap();
        until(&cluster, |view| view.models.contains_key("later") && view.link == Link::Live).await;
        members[1].kill();
        until(&cluster, |view| view.link == Link::Lost).await;
    })
    .await;
    // Until the last member notices that it has no leader, it does not answer at all.
    let alone = connect(&members[2]);
    soon(async { while !alone.snapshot().await.unwrap_err().to_string().contains("no leader") {} }).await;
}
