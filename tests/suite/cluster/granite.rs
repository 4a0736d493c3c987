//! Measurements on a real mixture of experts: the balance of its ranks, and the planner's estimate of their memory.

use std::{fs, path::Path};

use flotilla_tests::{Cluster, GRANITE, MODEL, Reference, flotilla, run};
use futures::future::join_all;
use serde_json::{Value, json};

use super::experts::experts;

const LAYERS: usize = 24;
const RANKS: usize = 4;
const CHOSEN: usize = 8;
const TOKENS_A_PASSAGE: usize = 256;

/// Legal English from Debian's `base-files`, this project's manual, and its Rust. No file is in both sets.
const SEEN: [&str; 9] = [
    "/usr/share/common-licenses/GPL-3",
    "/usr/share/common-licenses/Apache-2.0",
    "/usr/share/common-licenses/Artistic",
    "docs/api.md",
    "docs/cluster.md",
    "docs/testing.md",
    "router/src/text/stop.rs",
    "cluster/src/store/memory.rs",
    "cli/src/chat.rs",
];
const UNSEEN: [&str; 9] = [
    "/usr/share/common-licenses/MPL-2.0",
    "/usr/share/common-licenses/GFDL-1.3",
    "/usr/share/common-licenses/CC0-1.0",
    "docs/architecture.md",
    "docs/routing.md",
    "docs/bench-and-chat.md",
    "kernels/src/cpu/sampler.rs",
    "coordinator/src/cache/mod.rs",
    "models/src/json.rs",
];

/// Runs two passages of each file, from a third and from two thirds of the way in.
async fn read(cluster: &Cluster, files: &[&str]) {
    let counter = "flotilla_expert_tokens_total";
    let (coordinator, mut passages) = (cluster.node("coordinator-1"), Vec::new());
    let before = coordinator.metric(counter).await;
    for file in files {
        let text = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(file)).unwrap();
        let tokens = cluster.tokenize(json!({"prompt": text})).await;
        passages.extend([1, 2].map(|third| tokens[tokens.len() / 3 * third..][..TOKENS_A_PASSAGE].to_vec()));
    }
    for passages in passages.chunks(2) {
        join_all(passages.iter().map(|prompt| cluster.choice(json!({"prompt": prompt, "max_tokens": 1})))).await;
    }
    coordinator.await_metric(counter, before + (passages.len() * TOKENS_A_PASSAGE * CHOSEN * LAYERS) as f64).await;
}

fn column<T: serde::de::DeserializeOwned>(placement: &Value, field: &str) -> Vec<T> {
    let layers = placement["layers"].as_array().unwrap().iter();
    layers.map(|layer| serde_json::from_value(layer[field].clone()).unwrap()).collect()
}

/// For each layer, the busiest rank's load over the mean. Routing does not depend on the placement.
fn peaks(placement: &Value, tokens: &[Vec<f64>]) -> Vec<f64> {
    let peak = |(ranks, tokens): (Vec<Vec<usize>>, &Vec<f64>)| {
        let share = |expert: &usize| tokens[*expert] / ranks.iter().filter(|held| held.contains(expert)).count() as f64;
        let busiest = ranks.iter().map(|held| held.iter().map(share).sum()).fold(0.0, f64::max);
        busiest * RANKS as f64 / tokens.iter().sum::<f64>()
    };
    column(placement, "ranks").into_iter().zip(tokens).map(peak).collect()
}

#[tokio::test]
#[ignore = "a measurement of some minutes; it needs the Hub or its cache, and Debian's licence texts"]
async fn rebalancing_evens_out_unseen_text_and_the_planner_knows_the_memory() {
    let reference = Reference::of(GRANITE);
    let (repository, revision) = (reference.repository.unwrap(), reference.revision.unwrap());
    let model = format!("{repository} --revision {revision} --ep {RANKS} --pp 1 --no-enable-prefix-caching");
    let mut cluster = Cluster::alone().await;
    cluster.add_router("").await;
    cluster.add_coordinator("--rebalance-interval off").await;
    let workers = cluster.add_workers(RANKS, "").await;
    let memory =
        |cluster: &Cluster| workers.iter().map(|it| cluster.node(it).process.resident_bytes()).collect::<Vec<_>>();
    let idle = memory(&cluster);
    cluster.operate(&format!("model add {model} --served-model-name {MODEL}")).await.success();
    cluster.await_replicas(1).await;

    let plan = run(&mut flotilla(&format!("plan {model} --device cpu --workers {RANKS}x4GiB --json")), "").await;
    let plan: Value = serde_json::from_str(&plan.success()).unwrap();
    let estimate = plan["replicas"][0]["stages"][0]["weight_bytes"].as_f64().unwrap();
    let growth: Vec<_> = memory(&cluster).iter().zip(idle).map(|(loaded, idle)| (loaded - idle) as f64).collect();
    println!("the plan gives a rank {estimate} bytes, and loading took {growth:?}");

    read(&cluster, &SEEN).await;
    let before = experts(&cluster, "show").await;
    let after = experts(&cluster, "rebalance --wait").await;
    println!("{}", after["reason"]);
    read(&cluster, &UNSEEN).await;
    let (seen, all): (Vec<Vec<f64>>, Vec<Vec<f64>>) =
        (column(&before, "tokens"), column(&experts(&cluster, "show").await, "tokens"));
    let since = |(all, seen): (&Vec<f64>, &Vec<f64>)| all.iter().zip(seen).map(|(all, seen)| all - seen).collect();
    let unseen: Vec<_> = all.iter().zip(&seen).map(since).collect();

    let (old, new) = (peaks(&before, &unseen), peaks(&after, &unseen));
    (0..LAYERS).for_each(|layer| println!("| {layer} | {:.2} | {:.2} |", old[layer], new[layer]));
    let [old, new] = [old, new].map(|peaks| peaks.iter().sum::<f64>() / LAYERS as f64);
    println!("| mean | {old:.3} | {new:.3} |");
    assert!(new <= 1.15 && new < old);
    assert!(growth.iter().all(|measured| (estimate / measured - 1.0).abs() <= 0.05));
}
