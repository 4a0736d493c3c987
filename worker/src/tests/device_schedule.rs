//! What a GPU is asked to do, and in which order.

use std::sync::atomic::Ordering;
use std::time::Duration;

use flotilla_proto::internal::{Batch, Sampling, SwitchExperts, command};
use tokio::task::JoinHandle;

use super::checkpoint::{saved, tiny};
use super::experts::{deepseek, placed, placement};
use super::recorder::Recorder;
use super::replica::{Layout, Replica, admission, batch, greedy, listen, load};
use crate::{Device, Error, Options, executor, service};

const LAYER: &str = "project attend residual+norm gated residual";

pub async fn start_one() -> (String, Recorder, JoinHandle<Result<(), Error>>) {
    let ((listener, address), recorder) = (listen().await, Recorder::default());
    let (options, backend) = (Options::new(Device::Cuda(0)), recorder.clone());
    let worker = tokio::spawn(service::serve_with(
        listener,
        Device::Cpu,
        move |activity, orders| executor::run_on(&|_| Ok(backend.clone()), &options, activity, orders),
        std::future::pending(),
    ));
    (address, recorder, worker)
}

pub async fn start(workers: usize) -> (Vec<String>, Vec<Recorder>) {
    let mut started = (Vec::new(), Vec::new());
    for _ in 0..workers {
        let (address, recorder, _) = start_one().await;
        started.extend([(address, recorder)]);
    }
    started
}

#[tokio::test]
async fn formation_warms_collectives_captures_graphs_and_is_undone_in_order() {
    let (folder, (workers, recorders)) = (tiny(true), start(4).await);
    let replica = Replica::form(&workers, 1, &load(folder.path()), 2).await;
    assert_eq!(replica.graph_sizes, [1, 4]);

    let body = format!("embed all_reduce normalise {LAYER} send");
    let graph = |size| format!("begin([], [], {size}) {body} {{ {body} }} finish");
    let expected = format!(
        "attention {}host(2) host(2) pool(1) begin([1], [], 0) {body} finish pool(16) {} {} begin([48], [], 0) {body} finish",
        "matrix ".repeat(5),
        graph(4),
        graph(1),
    );
    assert_eq!(recorders[0].take_log(), expected);

    let body = |rows| format!("receive normalise {LAYER}+norm {LAYER} logits(0..{rows}) gather({rows})");
    let graph = |size| format!("begin([], [], {size}) {0} {{ {0} }} finish", body(size));
    let prompt = |length| format!("begin([{length}], [{}], 0) {} sample(0..1) finish", length - 1, body(1));
    let expected = format!(
        "attention {}join(1/2) join(1/2) pool(1) pool(1) {} pool(16) pool(16) {} {} {}",
        "matrix ".repeat(9),
        prompt(1),
        graph(4),
        graph(1),
        prompt(48),
    );
    assert_eq!(recorders[3].take_log(), expected);

    Replica::form(&workers, 2, &load(folder.path()), 2).await;
    let log = recorders[3].take_log();
    assert!(log.starts_with("drop_graph drop_graph drop_group drop_group join"), "{log}");
}

#[tokio::test]
async fn steps_queue_ahead_of_the_device_up_to_its_limit() {
    let (folder, (workers, recorders)) = (tiny(true), start(1).await);
    let mut replica = Replica::form(&workers, 1, &load(folder.path()), 1).await;
    let device = &recorders[0];
    assert_eq!(device.count("matrix"), 1 + 3 * 4, "a tied head shares the embedding");
    device.take_log();

    device.busy.store(true, Ordering::SeqCst);
    let scored = Sampling { prompt_logprobs: Some(0), presence_penalty: 1.0, ..greedy() };
    replica.submit(batch(vec![admission(2, &[1; 5], scored), admission(0, &[1], greedy())], &[(2, 5), (0, 1)]), 0);
    (0..3).for_each(|_| replica.submit(batch(vec![], &[(2, 1), (0, 1)]), 4));
    replica.submit(Batch::default(), 0);
    while device.count("finish") < 3 {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    tokio::time::sleep(Duration::from_millis(50)).await;
    let expected = format!(
        "counts(2) begin([1, 5], [1, 2, 3, 4, 5, 0], 0) embed normalise {LAYER}+norm {LAYER}+norm {LAYER} \
         logits(0..4) sample(0..4) logits(4..6) sample(4..6) finish{}",
        " begin([1, 1], [0, 1], 4) replay sample(0..2) finish".repeat(2),
    );
    assert_eq!(device.take_log(), expected);

    device.busy.store(false, Ordering::SeqCst);
    for number in 1..=5 {
        let done = replica.done().await;
        assert_eq!((done.number, done.slots), (number, if number < 5 { vec![2, 0] } else { vec![] }));
    }
    replica.submit(batch(vec![], &[(0, 1)]), 2);
    replica.streams[0].expect_fault("no graph of size 2").await;
}

#[tokio::test]
async fn a_prompts_last_block_runs_only_on_the_rows_that_are_sampled() {
    let (folder, (workers, recorders)) = (tiny(true), start(1).await);
    let mut replica = Replica::form(&workers, 1, &load(folder.path()), 1).await;
    recorders[0].take_log();
    let start = format!("embed normalise {LAYER}+norm {LAYER}+norm project attend residual");

    replica.submit(batch(vec![admission(0, &[1; 40], greedy())], &[(0, 20)]), 0);
    replica.done().await;
    assert_eq!(recorders[0].take_log(), format!("begin([20], [], 0) {start} finish"));

    replica.submit(batch(vec![], &[(0, 20)]), 0);
    replica.done().await;
    let ending = "keep_outputs normalise gated residual logits(0..1) sample(0..1) finish";
    assert_eq!(recorders[0].take_log(), format!("begin([20], [19], 0) {start} {ending}"));
}

#[tokio::test]
async fn attention_groups_warm_and_capture_their_exchange_and_keep_their_graphs_when_experts_move() {
    let (folder, (workers, recorders)) = (saved(deepseek(), |_| {}), start(2).await);
    let layout = Layout { tensor_ranks: 1, attention_groups: 2, expert_ranks: 2 };
    let mut replica = Replica::form_as(&workers, 1, &placed(folder.path(), &[1, 2], 2, 0), 1, layout).await;
    let device = &recorders[1];
    assert_eq!(["slots(15)", "expert", "join(1/2)"].map(|entry| device.count(entry)), [1, 2 * 4, 1]);

    let attention = "project project normalise project attend_latent residual+norm";
    let forward = |rows: [usize; 2]| {
        let layer = format!("{attention} gated experts({rows:?}) add_experts");
        format!("embed normalise {attention} gated residual+norm {layer} {layer}")
    };
    let prompt = |rows: [usize; 2]| {
        format!("begin([{}], [{}], 0) {} logits(0..1) sample(0..1) finish", rows[1], rows[1] - 1, forward(rows))
    };
    let graph = |size| {
        format!("begin([], [], {size}) {0} logits(0..{size}) {{ {0} logits(0..{size}) }} finish", forward([size; 2]))
    };
    let warm_up = [prompt([1, 1]), prompt([2, 1]), ["pool(16)"; 3].join(" "), graph(4), graph(1), prompt([48; 2])];
    let log = device.take_log();
    assert!(log.ends_with(&warm_up.join(" ")), "{log}");

    replica.run_groups(vec![batch(vec![admission(0, &[1; 5], greedy())], &[(0, 5)]), Batch::default()]).await;
    assert_eq!(device.take_log(), format!("begin([], [], 1) {} finish", forward([5, 1])));

    replica.prepare(1, vec![placement(1, 2, 1, Some(3))]).await;
    replica.broadcast(&command::Kind::SwitchExperts(SwitchExperts { number: 1 }));
    replica.submit_groups(vec![batch(vec![], &[(0, 1)]), Batch::default()], 4);
    replica.groups_done().await;
    assert_eq!(device.take_log(), format!("{}place begin([], [], 4) replay finish", "expert ".repeat(4)));
}

#[tokio::test]
async fn a_panic_is_a_fault_and_the_next_epoch_loads_afresh() {
    let (folder, (workers, recorders)) = (tiny(true), start(1).await);
    let mut replica = Replica::form(&workers, 1, &load(folder.path()), 1).await;
    recorders[0].panics.store(true, Ordering::SeqCst);
    replica.submit(batch(vec![admission(0, &[1], greedy())], &[(0, 1)]), 0);
    replica.streams[0].expect_fault("panicked: as ordered").await;
    recorders[0].panics.store(false, Ordering::SeqCst);
    Replica::form(&workers, 2, &load(folder.path()), 1).await;
    assert_eq!(recorders[0].count("attention"), 2);
}
