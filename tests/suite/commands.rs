//! `flotilla bench` and `flotilla chat` against a real server, and `flotilla plan`, which needs none.

use flotilla_tests::{Checkpoint, MODEL, Server, assert_names, flotilla, run};
use serde_json::{Value, json};

#[tokio::test]
async fn bench_times_a_workload_and_fails_on_one_that_is_refused() {
    let checkpoint = Checkpoint::of("llama");
    let workloads = json!({
        "small": {"temperature": 1, "requests": [[40, 10], [3, 30], [70, 20]]},
        "overlong": {"temperature": 0, "requests": [[5000, 1]]},
    });
    checkpoint.write("workloads.json", workloads.to_string());
    let server = Server::start(&checkpoint, "").await;
    let bench = async |flags: &str| {
        let mut command = flotilla(&format!("bench --url {} --runs 2 {flags} --workloads", server.url));
        run(command.arg(checkpoint.file("workloads.json")), "").await
    };

    let report: Value = serde_json::from_str(&bench("--workload small --json").await.success()).unwrap();
    assert_eq!(report["model"], MODEL);
    let summary = &report["workloads"][0];
    let counts = ["requests", "prompt_tokens", "output_tokens", "cached_tokens"].map(|field| &summary[field]);
    assert_eq!(json!(counts), json!([3, 113, 60, 0]));
    assert!(summary["output_tokens_per_second"].as_f64().unwrap() > 0.0);
    let first_token = summary["first_token_ms"]["p50"].as_f64().unwrap();
    assert!(0.0 < first_token && first_token <= summary["first_token_ms"]["p99"].as_f64().unwrap(), "{summary}");

    assert_names(&bench("--workload small").await.success(), &["small", "tok/s"]);
    assert_names(&bench("--workload overlong").await.failure(), &["overlong", "4096"]);
}

#[tokio::test]
async fn chat_holds_a_conversation() {
    let server = Server::of("qwen2", "").await;
    let mut messages = vec![json!({"role": "system", "content": "Brief."})];
    let mut transcript = String::new();
    for question in ["When does the ferry leave?", "今天?"] {
        messages.push(json!({"role": "user", "content": question}));
        let answer = server.choice(json!({"messages": messages, "temperature": 0, "max_tokens": 12})).await.text;
        transcript += &format!("{answer}\n");
        messages.push(json!({"role": "assistant", "content": answer}));
    }

    let mut chat = flotilla(&format!("chat --url {} --system Brief. --temperature 0 --max-tokens 12", server.url));
    assert_eq!(run(&mut chat, "When does the ferry leave?\n今天?\n").await.success(), transcript);
    assert_names(&run(chat.args(["--model", "other"]), "Hi\n").await.failure(), &["other"]);
}

#[tokio::test]
async fn plan_lays_a_model_out_or_says_what_is_missing() {
    let shape = concat!(env!("CARGO_MANIFEST_DIR"), "/../bench/shapes/llama-3.1-8b");
    let plan = async |flags: &str| run(flotilla(&format!("plan {flags}")).arg(shape), "").await;
    let layouts = async |flags: &str| {
        let report: Value = serde_json::from_str(&plan(&format!("--json {flags}")).await.success()).unwrap();
        let layout = |replica: &Value| [&replica["tp"], &replica["pp"]].map(|size| size.as_u64().unwrap());
        report["replicas"].as_array().unwrap().iter().map(layout).collect::<Vec<_>>()
    };

    assert_eq!(layouts("--workers 2x8x80GiB").await, [[1, 1]; 16]);
    assert_eq!(layouts("--workers 1x2x16GiB").await, [[2, 1]]);
    assert_eq!(layouts("--workers 2x1x16GiB").await, [[1, 2]]);
    assert_eq!(layouts("--workers 2x8x80GiB --tp 4 --pp 2 --dp 1").await, [[4, 2]]);
    assert_names(&plan("--workers 1x2x16GiB").await.success(), &["tp=2", "layers 0-31", "host1-1"]);
    assert_names(&plan("--workers 12GiB").await.failure(), &["does not fit", "GiB is missing"]);
    assert_names(&plan("--workers 8x80GiB --pp 33").await.failure(), &["33", "32 layers"]);
}
