//! Workers and coordinators come and go, and the layout follows.

use flotilla_tests::{
    Checkpoint, Cluster, MODEL, STREAMS, Status, Tensor, Wave, assert_names, flotilla, run, under_load,
};
use safetensors::Dtype;
use serde_json::{Value, json};

use super::assert_kept_weights;

#[tokio::test]
async fn workers_are_scaled_from_1_to_4_to_2() {
    let mut cluster = Cluster::of(1, "").await;
    let first = cluster.await_replicas(1).await;

    let (grown, resumes) = under_load(cluster.api(), async {
        cluster.add_workers(3, "").await;
        cluster.await_replicas(4).await
    })
    .await;
    assert_eq!(resumes, 0);
    assert!(grown.epochs().contains(&first.epochs()[0]), "the first replica formed again: {grown:#?}");

    let wave = Wave::start(&cluster).await;
    for replica in &grown.replicas {
        assert!(cluster.node("coordinator-1").running_on(&replica.id).await > 0, "{} has no stream", replica.id);
    }
    for worker in ["worker-1", "worker-4"] {
        cluster.node(worker).process.signal(libc::SIGTERM);
    }
    wave.finish().await;
    for worker in ["worker-1", "worker-4"] {
        cluster.await_drained(worker).await;
    }

    let shrunk = cluster.await_replicas(2).await;
    assert!(shrunk.epochs().iter().all(|epoch| grown.epochs().contains(epoch)), "{shrunk:#?}");
    Wave::start(&cluster).await.finish().await;
}

#[tokio::test]
async fn every_worker_and_coordinator_is_restarted_in_turn() {
    let mut cluster = Cluster::new().await;
    cluster.add_coordinator("").await;
    cluster.populate(4, "--tp 1 --pp 2").await;
    let status = cluster.await_replicas(2).await;
    let workers: Vec<String> = status.workers.into_iter().map(|worker| worker.id).collect();

    let mut resumes = 0;
    for name in workers.iter().chain(status.coordinators.iter().map(|coordinator| &coordinator.id)) {
        let restart = under_load(cluster.api(), async {
            cluster.terminate(name).await;
            cluster.revive(name).await;
            cluster.node(name).await_ready().await;
            cluster.await_replicas(2).await;
        });
        resumes += restart.await.1;
    }
    assert!(resumes > 0, "no stream was ever handed over");
    assert!(workers.iter().all(|worker| cluster.node(worker).process.is_alive()));
}

#[tokio::test]
async fn sigterm_to_a_rank_hands_its_streams_over_and_the_other_rank_outlives_it() {
    let mut cluster = Cluster::of(3, "--tp 2 --pp 1 --dp 1").await;
    let workers = cluster.await_replicas(1).await.only_replica().workers.clone();

    // This one cannot be waited for.
    let mut endless = cluster.endless_stream().await;
    let wave = Wave::start(&cluster).await;
    let handed_over = async {
        cluster.terminate(&workers[1]).await;
        wave.finish().await;
        let replica = cluster.await_replicas(1).await.only_replica().id.clone();
        assert_eq!(cluster.node("coordinator-1").running_on(&replica).await, 1);
    };
    tokio::select! {
        () = handed_over => {}
        () = async { while endless.next().await.is_some() {} } => panic!("the long stream was ended"),
    }
    assert!(cluster.resumes().await > 0);
    assert_kept_weights(&cluster, &workers[..1]);
}

#[tokio::test]
async fn sigterm_to_a_coordinator_hands_its_replica_over() {
    let mut cluster = Cluster::of(2, "--tp 1 --pp 2").await;
    let workers = cluster.await_replicas(1).await.only_replica().workers.clone();
    let heir = cluster.add_coordinator("").await;
    cluster.node(&heir).await_ready().await;

    let wave = Wave::start(&cluster).await;
    cluster.terminate("coordinator-1").await;
    wave.finish().await;

    let status = cluster.await_replicas(1).await;
    assert_eq!((status.leader.as_ref(), &status.only_replica().coordinator), (Some(&heir), &heir));
    assert_eq!(status.coordinators.len(), 1);
    assert_kept_weights(&cluster, &workers);
}

#[tokio::test]
async fn sigterm_to_a_router_lets_its_streams_finish() {
    let mut cluster = Cluster::of(1, "").await;
    cluster.await_replicas(1).await;
    let leaving = cluster.add_router("--shutdown-timeout 150s").await;
    cluster.node(&leaving).await_ready().await;

    let wave = Wave::start(cluster.node(&leaving)).await;
    // A frozen worker keeps the streams open for as long as the test needs.
    cluster.node("worker-1").process.signal(libc::SIGSTOP);
    cluster.node(&leaving).process.signal(libc::SIGTERM);
    cluster.node(&leaving).await_unready().await;
    assert_eq!(wave.in_flight(), STREAMS);
    cluster.node("worker-1").process.signal(libc::SIGCONT);

    wave.finish_with(&cluster).await;
    cluster.await_drained(&leaving).await;
}

const LESS_THAN_THE_WEIGHTS: &str = "12MB";

/// `llama` with zeros that change no answer: six layers and 12.4 MB, which outweigh the KV of a few streams.
fn padded_llama() -> Checkpoint {
    let (checkpoint, growth) = (Checkpoint::of("llama"), 8);
    checkpoint
        .set("config.json", json!({"num_hidden_layers": 6, "intermediate_size": 128 * growth, "dtype": "float32"}));
    checkpoint.edit_tensors(|tensors| {
        for (name, stored) in std::mem::take(tensors) {
            let mut tensor = stored.converted(Dtype::F32);
            if name.contains(".mlp.") {
                let axis = usize::from(name.contains("down_proj"));
                let run = 4 * tensor.shape[axis..].iter().product::<usize>();
                tensor.bytes = tensor
                    .bytes
                    .chunks(run)
                    .flat_map(|run| [run, &vec![0; run.len() * (growth - 1)]].concat())
                    .collect();
                tensor.shape[axis] *= growth;
            }
            if let Some(part) = name.strip_prefix("model.layers.0.") {
                let zeros = Tensor { bytes: vec![0; tensor.bytes.len()], ..tensor.clone() };
                tensors.extend([4, 5].map(|layer| (format!("model.layers.{layer}.{part}"), zeros.clone())));
            }
            tensors.insert(name, tensor);
        }
    });
    checkpoint
}

/// Asserts that the only replica holds each of the six layers once, on `workers` workers, and as wide and as deep as
/// `flotilla plan` would have it.
async fn assert_partitioned_over(status: &Status, checkpoint: &Checkpoint, workers: usize) {
    let replica = status.only_replica();
    assert_eq!((replica.tp * replica.pp, replica.ranks.len()), (workers, workers), "{status:#?}");
    let layers: Vec<usize> =
        replica.ranks.iter().step_by(replica.tp).flat_map(|it| it.layers[0]..it.layers[1]).collect();
    assert_eq!(layers, [0, 1, 2, 3, 4, 5]);

    let mut plan = flotilla(&format!("plan --json --device cpu --workers {workers}x{LESS_THAN_THE_WEIGHTS}"));
    let plan: Value = serde_json::from_str(&run(plan.arg(checkpoint.path()), "").await.success()).unwrap();
    assert_eq!(json!([plan["replicas"][0]["tp"], plan["replicas"][0]["pp"]]), json!([replica.tp, replica.pp]));
}

#[tokio::test]
async fn a_model_that_no_worker_can_hold_is_partitioned_and_then_partitioned_again() {
    let mut cluster = Cluster::new().await;
    cluster.add_router("").await;
    cluster.add_coordinator("").await;
    let (checkpoint, capped) = (padded_llama(), format!("--memory {LESS_THAN_THE_WEIGHTS}"));
    cluster.add_model(MODEL, &checkpoint, "").await;
    cluster.add_worker(&capped).await;
    let is_short = |status: &Status| status.model(MODEL).unwrap().missing_bytes.is_some_and(|missing| missing > 0);
    let alone = cluster.await_status("it does not fit", |status| status.workers.len() == 1 && is_short(status)).await;
    assert!(alone.replicas.is_empty() && !cluster.is_ready().await);
    assert_names(&cluster.operate("status").await.success(), &[alone.model(MODEL).unwrap().error.as_ref().unwrap()]);

    cluster.add_workers(2, &capped).await;
    cluster
        .await_status("all three hold a part", |status| status.replicas.iter().any(|it| it.workers.len() == 3))
        .await;
    let three = cluster.await_replicas(1).await;
    assert_partitioned_over(&three, &checkpoint, 3).await;
    assert!(!is_short(&three));
    cluster.assert_answers_of("llama").await;

    let wave = Wave::start_until(&cluster, STREAMS / 2).await;
    cluster.node(&three.only_replica().workers[1]).process.signal(libc::SIGKILL);
    wave.finish_resumed().await;
    assert_partitioned_over(&cluster.await_replicas(1).await, &checkpoint, 2).await;
    cluster.assert_answers_of("llama").await;
}
