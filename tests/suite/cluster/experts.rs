//! Experts move, and expert ranks die, under streams that get their undisturbed answers.

use flotilla_tests::{Api, Checkpoint, Cluster, MODEL, Server, Wave, assert_names, eventually, run, under_load_of};
use serde_json::{Value, json};

use super::assert_kept_weights;

/// Four layers of eight experts.
const FIXTURE: &str = "qwen3_moe";
const SWITCHED: &str = "flotilla_expert_layers_switched_total";

async fn cluster_of(workers: usize, coordinator: &str, options: &str) -> Cluster {
    let mut cluster = Cluster::new().await;
    cluster.add_router("").await;
    cluster.add_coordinator(coordinator).await;
    cluster.add_workers(workers, "").await;
    cluster.add_model(MODEL, &Checkpoint::of(FIXTURE), &format!("{options} --dp 1")).await;
    cluster.await_replicas(1).await;
    cluster
}

/// The model's placement after `flotilla experts` with these arguments.
pub async fn experts(cluster: &Cluster, arguments: &str) -> Value {
    let printed = cluster.operate(&format!("experts {arguments} --json")).await.success();
    serde_json::from_str::<Value>(&printed).unwrap()[0].take()
}

fn ranks(placement: &Value) -> Vec<Value> {
    placement["layers"].as_array().unwrap().iter().map(|layer| layer["ranks"].clone()).collect()
}

fn everywhere(ranks: &Value) -> Value {
    json!({"layers": (0..4).map(|layer| json!({"layer": layer, "ranks": ranks})).collect::<Vec<_>>()})
}

async fn pin(cluster: &Cluster, ranks: &Value) {
    run(&mut cluster.command("experts pin --wait --file -"), &everywhere(ranks).to_string()).await.success();
}

/// One token over and over, which keeps a few experts far busier than the rest.
async fn send_skewed_tokens(api: &Api) {
    api.choice(json!({"prompt": vec![7; 1100], "max_tokens": 1})).await;
}

#[tokio::test]
async fn a_placement_changes_under_load_and_outlives_every_process() {
    let mut cluster = cluster_of(4, "--rebalance-interval off", "--ep 2 --pp 2 --redundant-experts 2").await;
    let before = cluster.status().await;
    let last = json!([[1, 2, 4, 6, 7], [0, 1, 3, 5, 6]]);
    let moves = async {
        for ranks in [&json!([[4, 5, 6, 7], [0, 1, 2, 3]]), &json!([[7, 0, 2], [1, 3, 4, 5, 6]]), &last] {
            pin(&cluster, ranks).await;
        }
    };
    assert_eq!(under_load_of(FIXTURE, cluster.api(), moves).await.1, 0, "resumes");
    assert_eq!(cluster.node("coordinator-1").metric(SWITCHED).await, 12.0);
    assert_eq!(cluster.status().await.epochs(), before.epochs());
    assert_kept_weights(&cluster, &before.only_replica().workers);

    let everyone = ["router-1", "coordinator-1", "worker-1", "worker-2", "worker-3", "worker-4"];
    everyone.iter().for_each(|name| cluster.node(name).process.signal(libc::SIGKILL));
    cluster.etcd.kill().await;
    cluster.etcd.start().await;
    for name in everyone {
        cluster.revive(name).await;
    }
    cluster.await_replicas(1).await;
    let shown = experts(&cluster, "show").await;
    assert_eq!((ranks(&shown), &shown["pinned"]), (vec![last; 4], &json!(true)));
    assert_eq!(shown["replicas"][0]["state"], "current");
    assert_eq!(cluster.node("coordinator-1").metric(SWITCHED).await, 0.0, "workers load straight into it");
    cluster.assert_answers_of(FIXTURE).await;
}

#[tokio::test]
async fn packed_experts_move_too() {
    let mut cluster = Cluster::new().await;
    cluster.add_router("").await;
    cluster.add_coordinator("--rebalance-interval off").await;
    cluster.add_workers(2, "").await;
    cluster.add_model(MODEL, &Checkpoint::of("fp8_block"), "--ep 2 --dp 1").await;
    cluster.await_replicas(1).await;
    let swapped = json!({"layers": [{"layer": 1, "ranks": [[2, 3], [0, 1]]}]});
    run(&mut cluster.command("experts pin --wait --file -"), &swapped.to_string()).await.success();
    assert_eq!(cluster.node("coordinator-1").metric(SWITCHED).await, 1.0);
    cluster.assert_answers_of("fp8_block").await;
}

#[tokio::test]
async fn an_invalid_placement_is_refused_and_an_operator_rebalances() {
    let cluster = cluster_of(2, "--rebalance-interval off", "--ep 2 --dp-attention --redundant-experts 2").await;
    assert_names(&cluster.operate("experts rebalance").await.failure(), &["no tokens have been counted"]);
    assert_names(&cluster.operate("experts show other").await.failure(), &["no model \"other\"", MODEL]);
    let sound = json!([[0, 2, 4], [1, 3, 5, 6, 7]]);
    pin(&cluster, &sound).await;

    let mut invalid = everywhere(&json!([[0, 1, 2], [4, 5, 6, 7]]));
    let refusal = run(&mut cluster.command("experts pin --file -"), &invalid.to_string()).await.failure();
    assert_names(&refusal, &["layer 0 gives expert 3 to no rank", "the old one stays"]);
    let id = format!("{MODEL}/ep2+2");
    invalid["id"] = json!(id);
    for (record, reason) in [(invalid.to_string(), "expert 3 to no rank"), ("{\"layers\": 7}".into(), "not valid")] {
        let key = format!("/flotilla/default/v1/expert-placements/{id}");
        cluster.etcd.control(&["put", &key, &record]).await;
        eventually("the leader undoes it", async || cluster.etcd.control(&["get", &key]).await.contains(reason)).await;
        let shown = experts(&cluster, "show").await;
        assert_eq!((ranks(&shown), &shown["pinned"]), (vec![sound.clone(); 4], &json!(true)));
        assert_names(&cluster.operate("status").await.success(), &["2 attention groups", "pinned", reason]);
    }
    assert_eq!(cluster.node("coordinator-1").metric(SWITCHED).await, 4.0);

    send_skewed_tokens(&cluster).await;
    cluster.node("coordinator-1").await_metric("flotilla_expert_tokens_total", 1100.0 * 2.0 * 4.0).await;
    assert_names(&cluster.operate("experts rebalance").await.failure(), &["pinned", "unpin"]);
    let before = experts(&cluster, &format!("unpin {MODEL}")).await["imbalance"].as_f64().unwrap();
    let after = experts(&cluster, "rebalance --wait").await;
    assert!(after["imbalance"].as_f64().unwrap() < before.min(1.1), "from {before} to {after}");
    assert_eq!((&after["refused"], &after["replicas"][0]["state"]), (&Value::Null, &json!("current")));
    cluster.assert_answers_of(FIXTURE).await;
}

#[tokio::test]
async fn serve_rebalances_by_itself() {
    let server = Server::of(FIXTURE, "--ep 2 --redundant-experts 2 --rebalance-interval 200ms").await;
    send_skewed_tokens(&server).await;
    eventually("experts have moved", async || server.metric(SWITCHED).await > 0.0).await;
    server.await_metric("flotilla_expert_layers_moving", 0.0).await;
    let imbalance = server.metric("flotilla_expert_imbalance").await / 4.0;
    assert!(imbalance < 1.1, "{imbalance}");
    server.assert_answers_of(FIXTURE).await;
}

/// A spare takes the rank's place in the pinned placement, and the other rank keeps what it holds.
async fn assert_survives_a_killed_rank(options: &str) {
    let cluster = cluster_of(3, "", options).await;
    pin(&cluster, &json!([[1, 3, 5, 7], [0, 2, 4, 6]])).await;
    let before = cluster.status().await.only_replica().workers.clone();

    let wave = Wave::start_of(FIXTURE, &cluster).await;
    cluster.node(&before[1]).process.signal(libc::SIGKILL);
    wave.finish_resumed().await;

    let after = cluster.await_replicas(1).await.only_replica().workers.clone();
    assert!(after[0] == before[0] && after[1] != before[1], "from {before:?} to {after:?}");
    assert_kept_weights(&cluster, &after);
}

#[tokio::test]
async fn an_expert_rank_is_killed() {
    assert_survives_a_killed_rank("--ep 2").await;
}

#[tokio::test]
async fn an_attention_group_is_killed() {
    assert_survives_a_killed_rank("--ep 2 --dp-attention").await;
}
