//! The figures at `/metrics` are right, and the dashboards, the alerts and the manual name those that exist.

use std::collections::BTreeSet;
use std::time::Instant;

use flotilla_tests::{Checkpoint, Cluster, MODEL, Monitor, Server, assert_names, eventually, run, under_load_of};
use futures::future::join_all;
use serde_json::json;
use tokio::process::Command;

const MANUAL: &str = include_str!("../../../docs/observability.md");
const ALERTS: &str = include_str!("../../../helm/flotilla/files/alerts.yaml");
const ALERT_TESTS: &str = include_str!("../../../deploy/monitoring/alerts_test.yaml");
const EXPERTS: &str = "qwen3_moe";

async fn cluster_with_every_metric() -> Cluster {
    let mut cluster = Cluster::new().await;
    cluster.add_router("").await;
    cluster.add_coordinator("").await;
    cluster.add_workers(2, "").await;
    cluster.add_model(MODEL, &Checkpoint::of(EXPERTS), "--ep 2 --dp 1").await;
    cluster.await_ready().await;
    cluster
}

fn metrics_named_in(text: &str) -> BTreeSet<&str> {
    let words = text.split(|character: char| !character.is_ascii_alphanumeric() && !"_:".contains(character));
    let names = words.filter(|word| word.starts_with("flotilla_") || word.starts_with("vllm:") && word.len() > 5);
    names.map(|name| ["_bucket", "_count", "_sum"].iter().fold(name, |name, end| name.trim_end_matches(end))).collect()
}

#[tokio::test]
async fn every_token_step_and_second_is_counted_once() {
    let started = Instant::now();
    let server = Server::start(&Checkpoint::with_long_context(), "--tp 2 --pp 2").await;
    for _ in 0..2 {
        server.choice(json!({"prompt": vec![7; 40], "max_tokens": 10, "ignore_eos": true})).await;
    }
    for (name, value) in [
        ("flotilla_router_prompt_tokens_total", 80.0),
        ("flotilla_router_cached_tokens_total", 32.0),
        ("flotilla_router_completion_tokens_total", 20.0),
        ("flotilla_router_first_token_seconds_count", 2.0),
        ("flotilla_router_inter_token_seconds_count", 18.0),
        ("flotilla_router_request_seconds_count", 2.0),
        ("flotilla_queue_seconds_count", 2.0),
        ("flotilla_steps_total", 20.0),
        ("flotilla_stage_step_seconds_count", 4.0 * 20.0),
        ("flotilla_router_replicas", 1.0),
        ("flotilla_leader", 1.0),
    ] {
        server.await_metric(name, value).await;
    }
    assert_eq!(server.sum("flotilla_workers", r#"state="assigned""#).await, Some(4.0));
    assert_eq!(server.sum("flotilla_model_replicas", r#"state="serving""#).await, Some(1.0));

    let seconds = async |name: &str, label: &str| server.sum(&format!("flotilla_{name}"), label).await.unwrap();
    let (queue, first) = (seconds("queue_seconds_sum", "").await, seconds("router_first_token_seconds_sum", "").await);
    let (gaps, total) =
        (seconds("router_inter_token_seconds_sum", "").await, seconds("router_request_seconds_sum", "").await);
    assert!(0.0 < queue && queue < first && first < total && gaps < total, "{queue} {first} {gaps} {total}");
    for rank in [r#"stage="0",rank="1""#, r#"stage="1",rank="0""#] {
        eventually("the rank has idled", async || seconds("stage_idle_seconds_total", rank).await > 1.0).await;
        let (busy, idle) =
            (seconds("stage_step_seconds_sum", rank).await, seconds("stage_idle_seconds_total", rank).await);
        let collective = seconds("stage_collective_seconds_total", rank).await;
        assert!(0.0 < collective && collective < busy, "{collective} {busy}");
        assert!(busy + idle < started.elapsed().as_secs_f64(), "{busy} {idle}");
    }

    // A short answer may reach a busy router all at once, with no time between its tokens. An endless one cannot.
    let _stream = server.endless_stream().await;
    eventually("gaps take time", async || seconds("router_inter_token_seconds_sum", "").await > gaps).await;
}

#[tokio::test]
async fn vllms_gauges_add_up_over_routers() {
    let mut cluster = Cluster::of(1, "--max-num-seqs 2").await;
    let second = cluster.add_router("").await;
    let routers = [cluster.api(), cluster.node(&second).api()];
    join_all(routers.iter().map(|router| router.await_ready())).await;
    let label = format!("model_name=\"{MODEL}\"");
    let await_sums = async |running: f64, waiting: f64| {
        let is = async |name: &str, expected: f64| {
            let shares = join_all(routers.iter().map(|router| router.sum(name, &label))).await;
            (shares.into_iter().flatten().sum::<f64>() - expected).abs() < 1e-9
        };
        let holds =
            async || is("vllm:num_requests_running", running).await && is("vllm:num_requests_waiting", waiting).await;
        eventually(&format!("{running} run and {waiting} wait"), holds).await;
    };

    let endless = json!({"prompt": [1], "max_tokens": 120_000, "ignore_eos": true});
    let send = |index: usize| tokio::spawn(routers[index % 2].request_with("/v1/completions", endless.clone()).send());
    let requests: Vec<_> = (0..5).map(send).collect();
    await_sums(2.0, 3.0).await;
    let usage = routers[1].metric("vllm:kv_cache_usage_perc").await;
    assert!(0.0 < usage && usage < 1.0, "{usage}");
    assert_eq!(cluster.node("coordinator-1").sum("vllm:num_requests_waiting", "").await, None);

    // With no replica at all, an autoscaler must still see the demand.
    cluster.node("worker-1").process.signal(libc::SIGKILL);
    await_sums(0.0, 5.0).await;
    requests.iter().for_each(|request| request.abort());
    await_sums(0.0, 0.0).await;
}

#[tokio::test]
async fn the_manual_lists_every_metric_and_alert_and_no_other() {
    let cluster = cluster_with_every_metric().await;
    let coordinator = cluster.node("coordinator-1");
    cluster.choice(json!({"prompt": [1], "max_tokens": 2})).await;
    eventually("the workers have reported", async || {
        let text = coordinator.get("/metrics").await.text;
        ["flotilla_stage_collective_seconds_total{", "flotilla_expert_imbalance{"]
            .iter()
            .all(|name| text.contains(name))
    })
    .await;
    let scraped = cluster.get("/metrics").await.text + &coordinator.get("/metrics").await.text;
    let illustrated = flotilla_tests::Server::of("qwen2_vl", "").await;
    illustrated
        .post(flotilla_tests::CHAT, flotilla_tests::Reference::of("qwen2_vl").case("image_exact").chat(json!({})))
        .await;
    illustrated.await_metric("flotilla_tower_seconds_count", 1.0).await;
    let scraped = scraped + &illustrated.get("/metrics").await.text;
    let served = metrics_named_in(&scraped);
    assert_eq!(metrics_named_in(MANUAL), served);
    assert_eq!(metrics_named_in(ALERTS).difference(&served).next(), None);
    for alert in ALERTS.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert_names(MANUAL, &[&format!("| `{alert}` |")]);
        assert_names(ALERT_TESTS, &[&format!("- alertname: {alert}\n")]);
    }
}

#[tokio::test]
#[ignore = "needs Prometheus: scripts/test-monitoring runs it"]
async fn prometheus_has_data_for_every_panel() {
    let cluster = cluster_with_every_metric().await;
    let nodes = ["router-1", "coordinator-1", "worker-1", "worker-2"].map(|name| &**cluster.node(name));
    for node in nodes {
        let lint = run(Command::new("promtool").args(["check", "metrics"]), &node.get("/metrics").await.text).await;
        // vLLM chose the colons.
        assert!(lint.stderr.lines().all(|line| line.starts_with("vllm:") && line.contains("':'")), "{}", lint.stderr);
    }
    let prometheus = Monitor::prometheus(nodes).await;
    let check = async |wait: &str| {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/monitoring/check_panels.py");
        run(Command::new("python3").args([script, &prometheus.api.url, "--wait", wait]).env("NO_PROXY", "*"), "").await
    };
    assert_names(&check("0").await.failure(), &["Time to first token (A) has no data"]);
    let (checked, _) = under_load_of(EXPERTS, cluster.api(), check("120")).await;
    assert_names(&checked.success(), &["queries have data"]);
}
