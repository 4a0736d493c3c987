//! Whom a fault blames, what a worker says of itself, and when it gives up.

use std::sync::atomic::Ordering;
use std::time::Duration;

use flotilla_cluster::rpc;
use flotilla_models::Checkpoint;
use flotilla_proto::internal::*;

use super::checkpoint::tiny;
use super::device_schedule::{start, start_one};
use super::replica::{Replica, Stream, batch, first_step, load, start_worker, start_worker_with};
use crate::{Device, Options};

async fn await_phase(stream: &mut Stream, phase: Phase) -> Heartbeat {
    let heard = async {
        loop {
            match stream.reports.message().await.unwrap().unwrap().kind {
                Some(report::Kind::Heartbeat(heartbeat)) if heartbeat.phase() == phase => return heartbeat,
                _ => {}
            }
        }
    };
    tokio::time::timeout(Duration::from_secs(60), heard).await.unwrap()
}

#[tokio::test]
async fn a_lost_peer_is_not_the_workers_own_fault() {
    let (folder, workers) = (tiny(false), [start_worker().await, start_worker().await]);
    for (revision, stages, kind) in [(1, 1, FaultKind::TensorPeer), (2, 2, FaultKind::UpstreamPeer)] {
        let mut replica = Replica::form(&workers, revision, &load(folder.path()), stages).await;
        replica.streams.remove(0);
        replica.submit(first_step(), 0);
        assert_eq!(replica.streams[0].expect_fault("in step 1").await, kind);
    }
    let mut stale = Stream::open(&workers[0], 1).await;
    stale.send(command::Kind::Load(Box::new(load(folder.path()))));
    assert_eq!(stale.expect_fault("older than").await, FaultKind::Refused);
}

#[tokio::test]
async fn a_new_epoch_ends_the_wait_for_a_rank_that_never_joins() {
    let (folder, workers) = (tiny(false), [start_worker().await, start_worker().await]);
    let (load, mut host) = (load(folder.path()), Stream::open(&workers[0], 1).await);
    let placement = load.placement.map(|placement| Placement { tensor_ranks: 2, ..placement });
    host.send(command::Kind::Load(Box::new(Load { placement, ..load.clone() })));
    host.answer().await;
    host.send(command::Kind::Join(Join::default()));
    await_phase(&mut host, Phase::Joining).await;
    // Left alone, it would wait a minute.
    let formed = tokio::time::timeout(Duration::from_secs(10), Replica::form(&workers, 2, &load, 1)).await;
    assert_eq!(formed.unwrap().run(first_step()).await.slots, [0]);
}

#[tokio::test]
async fn a_device_fault_is_reported_and_ends_the_worker() {
    let (folder, (address, recorder, worker)) = (tiny(true), start_one().await);
    let mut replica = Replica::form(&[address], 1, &load(folder.path()), 1).await;
    replica.run(first_step()).await;
    recorder.faults.store(true, Ordering::SeqCst);
    replica.submit(batch(vec![], &[(0, 1)]), 0);
    assert_eq!(replica.streams[0].expect_fault("in step 2: an illegal address").await, FaultKind::Own);
    let error = worker.await.unwrap().unwrap_err().to_string();
    assert!(error.contains("an illegal address") && error.contains("exiting"), "{error}");
}

#[tokio::test]
async fn a_device_that_never_finishes_is_stuck_and_ends_the_worker() {
    let (folder, (address, recorder, worker)) = (tiny(true), start_one().await);
    let mut replica = Replica::form(std::slice::from_ref(&address), 1, &load(folder.path()), 1).await;
    recorder.busy.store(true, Ordering::SeqCst);
    recorder.take_log();
    replica.submit(first_step(), 0);
    while recorder.count("finish") == 0 {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    drop(replica);
    await_phase(&mut Stream::open(&address, 2).await, Phase::Stuck).await;
    assert!(worker.await.unwrap().unwrap_err().to_string().contains("did not finish a step"));
}

#[tokio::test]
async fn a_load_reports_its_progress_and_stops_only_for_a_different_shard() {
    let folder = tiny(true);
    for (max_sequences, loads) in [(4, 1), (5, 2)] {
        let (workers, recorders) = start(1).await;
        recorders[0].loads_slowly.store(true, Ordering::SeqCst);
        let mut first = Stream::open(&workers[0], 1).await;
        first.send(command::Kind::Load(Box::new(load(folder.path()))));
        while await_phase(&mut first, Phase::Loading).await.done_bytes == 0 {}
        Replica::form(&workers, 2, &Load { max_sequences, ..load(folder.path()) }, 1).await;
        assert_eq!(recorders[0].count("attention"), loads);
        assert!(recorders[0].count("matrix") < 2 * 13);
    }
}

#[tokio::test]
async fn the_memory_cap_bounds_weights_and_kv_together() {
    let folder = tiny(false);
    let load = Load { dtype: "bfloat16".into(), ..load(folder.path()) };
    let weights = 2 * Checkpoint::open(&load.model, "").unwrap().architecture().unwrap().parameters();
    // Keys and values of 16 tokens in 3 layers, for 2 heads of 8 float32 elements. Values are padded to 16.
    let page = 16 * 3 * 2 * (8 + 16) * 4;
    let loading_under = async |cap| {
        let address = start_worker_with(Options { memory: Some(cap), ..Options::new(Device::Cpu) }).await;
        let stream = Stream::open(&address, 1).await;
        stream.send(command::Kind::Load(Box::new(load.clone())));
        stream.send(command::Kind::Join(Join::default()));
        stream
    };
    loading_under(weights - 1).await.expect_fault(&format!("{weights} bytes of weights exceed")).await;

    let mut stream = loading_under(weights + 6 * page - 1).await;
    stream.answer().await;
    assert!(matches!(stream.answer().await, report::Kind::Joined(Joined { page_capacity: 5, .. })));
    stream.send(command::Kind::Allocate(Allocate { pages: 6, ..Allocate::default() }));
    stream.expect_fault("--memory").await;
}

#[tokio::test]
async fn a_fetch_checks_a_folder() {
    let (folder, mut client) = (tiny(false), rpc::worker_client(&start_worker().await).unwrap());
    let request = FetchRequest { model: folder.path().display().to_string(), commit: String::new() };
    client.fetch(request.clone()).await.unwrap();
    std::fs::remove_file(folder.path().join("model-1.safetensors")).unwrap();
    assert!(client.fetch(request).await.unwrap_err().message().contains("model-1.safetensors"));
}
