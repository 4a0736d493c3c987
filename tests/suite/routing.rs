//! Benchmarks of routing, each with its bound. Run them with `--nocapture` for the figures.

use std::time::{Duration, Instant};

use flotilla_tests::{COMPLETIONS, Checkpoint, Cluster, InstantWorker, MODEL, Process, allow_open_files, in_time};
use futures::future::join_all;
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

const REPLICAS: usize = 4;
const PREFIXES: usize = 16;
const PREFIX_TOKENS: usize = 1024;
const CONCURRENCY: usize = 16;
const MOST_STREAMS: usize = 5000;

/// Token ids that depend only on `seed`.
fn text(seed: &str, tokens: usize) -> Vec<u8> {
    (0..).flat_map(|block| Sha256::digest(format!("{seed} {block}"))).take(tokens).collect()
}

/// The prompt and output tokens that each replica has taken on.
async fn work_by_replica(cluster: &Cluster) -> Vec<f64> {
    let metrics = cluster.node("coordinator-1").get("/metrics").await.text;
    let mut work = std::collections::BTreeMap::new();
    for name in ["flotilla_computed_tokens_total", "flotilla_cached_tokens_total"] {
        for (labels, value) in metrics.lines().filter_map(|line| line.strip_prefix(name)?.rsplit_once(' ')) {
            *work.entry(labels).or_default() += value.parse::<f64>().unwrap();
        }
    }
    assert_eq!(work.len(), REPLICAS, "{metrics}");
    work.into_values().collect()
}

/// Sends each prefix, with a question of its own, to each of `routers` in turn. Returns the share of the reusable
/// tokens that came from a cache, and each replica's multiple of its share of the work.
async fn ask(cluster: &Cluster, routers: &[String], prefixes: &[String]) -> (f64, Vec<f64>) {
    let before = work_by_replica(cluster).await;
    let answers = stream::iter(prefixes.iter().enumerate()).map(async |(index, prefix)| {
        let prompt = [text(prefix, PREFIX_TOKENS), text(&format!("question {index}"), 24)].concat();
        let body = json!({"prompt": prompt, "max_tokens": 8, "ignore_eos": true});
        let answer = cluster.node(&routers[index % routers.len()]).post(COMPLETIONS, body).await.ok();
        answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_f64().unwrap()
    });
    let cached: f64 = answers.buffer_unordered(CONCURRENCY).collect::<Vec<_>>().await.iter().sum();
    let repeats = prefixes.len() - prefixes.iter().collect::<std::collections::HashSet<_>>().len();
    let work: Vec<f64> = work_by_replica(cluster).await.iter().zip(before).map(|(now, before)| now - before).collect();
    let share = work.iter().sum::<f64>() / REPLICAS as f64;
    (cached / (repeats * PREFIX_TOKENS) as f64, work.iter().map(|work| work / share).collect())
}

#[tokio::test]
async fn shared_prefixes_hit_the_cache_and_a_hot_one_spreads() {
    let mut cluster = Cluster::alone().await;
    // A pool holds 11 of the 16 prefixes, so sending them anywhere at random would hit about two times in three.
    cluster.populate(REPLICAS, &format!("--dp {REPLICAS} --max-model-len 2048 --num-gpu-blocks-override 768")).await;
    let routers = ["router-1".to_owned(), cluster.add_router("").await];
    cluster.await_replicas(REPLICAS).await;
    flotilla_tests::eventually("both routers are ready", async || cluster.node(&routers[1]).is_ready().await).await;

    for routers in [&routers[..1], &routers] {
        let round = routers.len();
        let order = text(&format!("order {round}"), 40 * PREFIXES);
        let prefixes: Vec<_> = order.iter().map(|&byte| format!("{round} {}", usize::from(byte) % PREFIXES)).collect();
        let (hits, shares) = ask(&cluster, routers, &prefixes).await;
        println!("{PREFIXES} prefixes, {round} router(s): {:.1}% hits, shares {shares:.2?}", 100.0 * hits);
        assert!(hits >= 0.9 && shares.iter().all(|&share| share <= 1.5), "{hits} hits, shares {shares:?}");
    }

    let (hits, shares) = ask(&cluster, &routers, &vec!["hot".to_owned(); 200]).await;
    println!("one hot prefix: {:.1}% hits, shares {shares:.2?}", 100.0 * hits);
    assert!(hits >= 0.9 && shares.iter().all(|share| (0.5..=1.5).contains(share)), "{hits} hits, shares {shares:?}");
}

/// What the router and the coordinator used together.
struct Cost {
    cpu_seconds: f64,
    /// Above what they held before the streams.
    peak_bytes: f64,
}

/// Has `streams` streams open at once on a new cluster, and then lets each generate `tokens` tokens.
async fn stream_through(streams: usize, tokens: usize, step_time: Duration) -> Cost {
    allow_open_files(2 * MOST_STREAMS as u64);
    let (mut cluster, checkpoint) = (Cluster::alone().await, Checkpoint::with_long_context());
    let letters = ["a", "b", "c"].map(|piece| checkpoint.token(piece));
    let worker = InstantWorker::start(cluster.host.address, letters.into(), step_time);
    let roles = [cluster.add_router("").await, cluster.add_coordinator("").await];
    cluster.add_worker(&format!("--advertise {}", worker.address)).await;
    let options = format!("--max-model-len 2048 --max-num-seqs {MOST_STREAMS} --max-num-batched-tokens 8192");
    cluster.add_model(MODEL, &checkpoint, &options).await;
    cluster.await_replicas(1).await;

    let [router, coordinator] = roles.map(|name| cluster.node(&name));
    let both = |measure: fn(Process) -> f64| [router.process, coordinator.process].map(measure);
    let memory = || both(|process| process.resident_bytes() as f64).iter().sum::<f64>();
    let (cpu_before, memory_before, mut memory_peak) = (both(Process::cpu_seconds), memory(), 0.0_f64);
    worker.pause(true);
    let clients: Vec<_> = (0..streams)
        .map(|index| {
            let body = json!({"prompt": format!("Question {index}:"), "max_tokens": tokens, "ignore_eos": true,
                "stream": true, "stream_options": {"include_usage": true}});
            let request = router.request_with(COMPLETIONS, body);
            tokio::spawn(async move { chunks_in(&request.send().await.unwrap().text().await.unwrap(), tokens) })
        })
        .collect();
    router.await_metric("flotilla_router_requests_total", streams as f64).await;
    let started = Instant::now();
    worker.pause(false);
    let mut ended = std::pin::pin!(in_time("the streams to end", join_all(clients)));
    let chunks: usize = loop {
        memory_peak = memory_peak.max(memory());
        if let Ok(counts) = tokio::time::timeout(Duration::from_millis(50), &mut ended).await {
            break counts.into_iter().map(Result::unwrap).sum();
        }
    };

    let cpu_after = both(Process::cpu_seconds);
    let [in_router, in_coordinator] = [0, 1].map(|role| cpu_after[role] - cpu_before[role]);
    let cost = Cost { cpu_seconds: in_router + in_coordinator, peak_bytes: memory_peak - memory_before };
    println!(
        "{streams} streams of {tokens} tokens in {chunks} chunks: {:.1?}; CPU {in_router:.2} s in the router and \
         {in_coordinator:.2} s in the coordinator; {:.0} tokens a second a core; {:.0} MB more memory",
        started.elapsed(),
        (streams * tokens) as f64 / cost.cpu_seconds,
        cost.peak_bytes / 1e6,
    );
    assert_eq!(router.metric("flotilla_router_resumes_total").await, 0.0, "load was taken for a failure");
    cost
}

/// Checks that a stream has all its tokens, each a letter, and counts the chunks that carried them.
fn chunks_in(events: &str, tokens: usize) -> usize {
    let usage = events.rsplit("data: ").nth(1).and_then(|data| serde_json::from_str::<Value>(data).ok());
    assert_eq!(usage.expect(events)["usage"]["completion_tokens"], tokens, "{events}");
    let texts: Vec<_> = events.split(r#""text":""#).skip(1).map(|rest| rest.find('"').unwrap()).collect();
    assert_eq!(texts.iter().sum::<usize>(), tokens, "{events}");
    texts.len()
}

/// Returns the cost of the smaller run and of the larger, which has ten times the streams.
async fn assert_linear(tokens: usize) -> [Cost; 2] {
    let few = stream_through(MOST_STREAMS / 10, tokens, Duration::ZERO).await;
    let many = stream_through(MOST_STREAMS, tokens, Duration::ZERO).await;
    let (time, memory) = (many.cpu_seconds / few.cpu_seconds, many.peak_bytes / few.peak_bytes);
    assert!(time < 20.0 && memory < 15.0, "ten times the streams took {time} times the time and {memory} the memory");
    [few, many]
}

#[tokio::test(flavor = "multi_thread")]
async fn time_and_memory_grow_linearly_with_streams() {
    assert_linear(16).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an optimised binary"]
async fn a_core_streams_a_hundred_thousand_tokens_a_second() {
    const TOKENS: usize = 256;
    for (streams, cost) in [MOST_STREAMS / 10, MOST_STREAMS].into_iter().zip(assert_linear(TOKENS).await) {
        assert!((streams * TOKENS) as f64 / cost.cpu_seconds >= 100_000.0, "{streams} streams");
    }
}

/// Tokens that come faster than they can be sent share a chunk. At a device's pace each has its own, which costs more.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an optimised binary"]
async fn a_core_keeps_up_with_a_device_at_one_token_a_chunk() {
    let (streams, tokens, step_time) = (500, 256, Duration::from_millis(20));
    let cost = stream_through(streams, tokens, step_time).await;
    assert!(cost.cpu_seconds < tokens as f64 * step_time.as_secs_f64());
}
