//! Bad commands and bad checkpoints are faults that name their cause, and epochs displace each other.

use std::fs;
use std::path::Path;

use flotilla_models::Tensor;
use flotilla_proto::internal::*;
use safetensors::Dtype;

use super::checkpoint::{VOCABULARY, altered, tiny};
use super::replica::{PAGES, Replica, Stream, admission, batch, first_step, greedy, listen, load, start_worker};
use crate::{Device, Options};

#[tokio::test]
async fn a_bad_step_is_a_fault_and_the_next_epoch_works() {
    let (folder, workers) = (tiny(false), [start_worker().await]);
    let good = || admission(1, &[1, 2], greedy());
    let admitting = |admission| batch(vec![admission], &[]);
    let sampling = |sampling| admitting(admission(1, &[1], sampling));
    let long = |length| Admission { pages: (0..9).collect(), ..admission(1, &vec![1; length], greedy()) };
    let cases = [
        (admitting(Admission { slot: 0, ..good() }), "slot 0 is not a free slot"),
        (admitting(Admission { slot: 4, ..good() }), "slot 4 is not a free slot"),
        (admitting(Admission { prompt: vec![], ..good() }), "none to compute"),
        (admitting(Admission { cached_tokens: 2, ..good() }), "none to compute"),
        (admitting(Admission { generated: vec![VOCABULARY], ..good() }), "token 101 is outside"),
        (admitting(Admission { pages: vec![PAGES], ..good() }), "page 16 is outside"),
        (admitting(Admission { sampling: None, ..good() }), "no sampling options"),
        (sampling(Sampling { temperature: f32::NAN, ..greedy() }), "temperature is NaN"),
        (sampling(Sampling { logprobs: Some(129), ..greedy() }), "129 top logprobs"),
        (sampling(Sampling { forced_tokens: vec![u32::MAX], ..greedy() }), "token 4294967295 is outside"),
        (Batch { dropped_slots: vec![2], ..Batch::default() }, "slot 2 holds no sequence"),
        (Batch { granted_slots: vec![0], granted_pages: vec![99], ..Batch::default() }, "page 99 is outside"),
        (Batch { granted_slots: vec![0], ..Batch::default() }, "1 slots go with 0 granted pages"),
        (Batch { accepted_slots: vec![0, 0], accepted_tokens: vec![1, 1], ..Batch::default() }, "no sample to accept"),
        (batch(vec![], &[(9, 1)]), "slot 9 holds no sequence"),
        (batch(vec![], &[(0, 0)]), "runs 0 tokens"),
        (batch(vec![], &[(0, 2)]), "runs 2 tokens up to 5, but has 4"),
        (batch(vec![], &[(0, 1), (0, 1)]), "runs twice"),
        (batch(vec![Admission { pages: vec![], ..good() }], &[(1, 1)]), "only 0 pages"),
        (batch(vec![long(60)], &[(1, 49)]), "49 tokens exceeds 48"),
        (admitting(long(65)), "more than the context of 64"),
    ];
    for (revision, (bad, words)) in (1..).zip(cases) {
        let mut replica = Replica::form(&workers, revision, &load(folder.path()), 1).await;
        assert_eq!(replica.run(first_step()).await.slots, [0]);
        replica.submit(bad, 0);
        replica.streams[0].expect_fault(words).await;
    }
    for (command, words) in [
        (
            command::Kind::Step(Step { number: 2, batches: vec![first_step()], graph_size: 0, ..Step::default() }),
            "step 2 came where step 1",
        ),
        (
            command::Kind::Step(Step { number: 1, batches: vec![first_step()], graph_size: 4, ..Step::default() }),
            "cannot use a graph",
        ),
        (command::Kind::Step(Step { number: 1, batches: vec![], graph_size: 0, ..Step::default() }), "0 batches"),
        (command::Kind::Allocate(Allocate { pages: 1, ..Allocate::default() }), "an epoch goes"),
    ] {
        let stream = &mut Replica::form(&workers, 99, &load(folder.path()), 1).await.streams[0];
        stream.send(command);
        stream.expect_fault(words).await;
    }
}

#[tokio::test]
async fn a_sequence_may_fill_the_context_but_not_pass_it() {
    let folder = tiny(false);
    let mut replica = Replica::start(&Load { max_model_len: 3, ..load(folder.path()) }, 1, 1).await;
    assert_eq!(replica.run(first_step()).await.slots, [0]);
    replica.submit(batch(vec![], &[(0, 1)]), 0);
    replica.streams[0].expect_fault("past the context of 3").await;
}

#[tokio::test]
async fn a_bad_load_names_its_cause() {
    let mut stream = Stream::open(&start_worker().await, 1).await;
    let mut refuses = async |load, words: &str| {
        stream.send(command::Kind::Load(Box::new(load)));
        stream.expect_fault(words).await;
    };
    let folder = tiny(false);
    let good = || load(folder.path());
    refuses(Load { build: "0.0.0-other".into(), ..good() }, "build \"0.0.0-other\"").await;
    refuses(Load { dtype: "int3".into(), ..good() }, "\"int3\"").await;
    refuses(Load { max_model_len: 129, ..good() }, "context of 128").await;
    let placement = good().placement.map(|placement| Placement { end_layer: 4, ..placement });
    refuses(Load { placement, ..good() }, "a model of 3 layers").await;

    let extra = |name: &str| (Tensor { name: name.into(), shape: vec![4] }, Dtype::F32);
    let embedding = "tensor \"model.embed_tokens.weight\"";
    for (folder, words) in [
        (altered(false, |tensors| drop(tensors.remove(0))), format!("lack {embedding}")),
        (altered(false, |tensors| tensors[0].0.shape.reverse()), format!("{embedding} has shape [24, 101]")),
        (altered(false, |tensors| tensors[0].1 = Dtype::I32), format!("{embedding} is I32")),
        (altered(false, |tensors| tensors.push(tensors[0].clone())), format!("{embedding} is also in")),
        (altered(false, |tensors| tensors.push(extra("model.mystery"))), "\"model.mystery\" has no place".into()),
    ] {
        refuses(load(folder.path()), &words).await;
    }

    let shard = folder.path().join("model-1.safetensors");
    let whole = fs::read(&shard).unwrap();
    for damaged in [&whole[..whole.len() - 1], &whole[..5], b"version https://git-lfs.github.com/spec/v1\nsize 9\n"] {
        fs::write(&shard, damaged).unwrap();
        refuses(good(), "model-1.safetensors").await;
    }
}

fn remove_weights(folder: &Path) {
    fs::remove_file(folder.join("model-0.safetensors")).unwrap();
}

#[tokio::test]
async fn a_higher_epoch_displaces_a_lower_one_and_keeps_the_weights() {
    let (folder, workers) = (tiny(true), [start_worker().await]);
    let load = load(folder.path());
    let mut first = Replica::form(&workers, 1, &load, 1).await;
    let expected = first.run(first_step()).await;
    remove_weights(folder.path());

    let mut second = Replica::form(&workers, 2, &load, 1).await;
    first.streams[0].expect_fault("has displaced").await;
    first.streams[0].send(command::Kind::Load(Box::new(load.clone())));
    first.streams[0].expect_fault("older than").await;
    drop(first);
    assert_eq!(second.run(first_step()).await, expected);

    second.streams[0].send(command::Kind::Load(Box::new(Load { max_sequences: 5, ..load })));
    second.streams[0].expect_fault("model-0.safetensors").await;
}

#[tokio::test]
async fn a_lost_rank_faults_its_peer_and_the_replica_forms_again_without_loading() {
    let (folder, workers) = (tiny(false), [start_worker().await, start_worker().await]);
    let load = load(folder.path());
    let mut replica = Replica::form(&workers, 1, &load, 1).await;
    remove_weights(folder.path());
    replica.streams.pop();
    replica.submit(first_step(), 0);
    replica.streams[0].expect_fault("lost rank 1").await;

    // Only one rank gets this step, and waits for the other until the next epoch interrupts it.
    let stuck = Replica::form(&workers, 2, &load, 1).await;
    stuck.streams[0].send(command::Kind::Step(Step {
        number: 1,
        batches: vec![first_step()],
        graph_size: 0,
        ..Step::default()
    }));
    tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    assert_eq!(Replica::form(&workers, 3, &load, 1).await.run(first_step()).await.slots, [0]);
}

#[tokio::test]
async fn heartbeats_carry_the_last_step_and_end_at_shutdown() {
    let (folder, (listener, address)) = (tiny(false), listen().await);
    let shutdown = tokio_util::sync::CancellationToken::new();
    let worker = tokio::spawn(crate::serve(listener, Options::new(Device::Cpu), shutdown.clone().cancelled_owned()));
    let mut replica = Replica::form(&[address], 1, &load(folder.path()), 1).await;
    replica.run(first_step()).await;
    let reports = &mut replica.streams[0].reports;
    let is_effort = |report: &Report| matches!(report.kind, Some(report::Kind::Effort(_)));
    let mut heartbeat = reports.message().await.unwrap().unwrap();
    if is_effort(&heartbeat) {
        heartbeat = reports.message().await.unwrap().unwrap();
    }
    assert_eq!(
        heartbeat.kind,
        Some(report::Kind::Heartbeat(Heartbeat {
            last_finished_step: 1,
            phase: Phase::Serving.into(),
            ..Heartbeat::default()
        }))
    );
    shutdown.cancel();
    worker.await.unwrap().unwrap();
    while let Ok(Some(report)) = reports.message().await {
        assert!(report == heartbeat || is_effort(&report), "{report:?}");
    }
}
