//! LoRA adapters: the recorded answers of `llama_lora`, beside the base model's.

mod merged;
mod operating;
mod refusals;

use flotilla_tests::{Api, COMPLETIONS, Checkpoint, MODEL, Reference, Server, serve};
use futures::future::join_all;
use serde_json::{Value, json};
use tokio::process::Command;

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
pub const TUNED: &str = "llama_lora";

pub fn named(name: &str, adapter: &Checkpoint) -> String {
    format!("{name}={}", adapter.path().display())
}

pub fn serve_with(base: &Checkpoint, adapters: &[(&str, &Checkpoint)], flags: &str) -> Command {
    let mut command = serve(base.path(), flags);
    command.args(adapters.iter().flat_map(|(name, adapter)| ["--lora".to_owned(), named(name, adapter)]));
    command
}

pub fn tuned() -> Checkpoint {
    Checkpoint::of(TUNED)
}

/// The fixture with these changes to its config.
fn variant(changes: Value) -> Checkpoint {
    let adapter = tuned();
    adapter.set(CONFIG, changes);
    adapter
}

/// It has other content than the fixture, and the base model's answers.
pub fn idle() -> Checkpoint {
    variant(json!({"lora_alpha": 0}))
}

/// Each model gives its fixture's answers, all at once.
async fn assert_answers(api: &Api, models: &[(&str, &str)]) {
    join_all(models.iter().map(async |(model, fixture)| api.for_model(model).assert_answers_of(fixture).await)).await;
}

async fn check_layout(layout: &str) {
    let (base, tuned, idle) = (Checkpoint::of("llama"), tuned(), idle());
    let flags = format!("{layout} --max-num-batched-tokens 88");
    let server = Server::launch(&mut serve_with(&base, &[("tuned", &tuned), ("idle", &idle)], &flags)).await;
    // The second time, each finds its own pages in the prefix cache, among the others' for the same prompts.
    for _ in 0..2 {
        assert_answers(&server, &[("tuned", TUNED), (MODEL, "llama"), ("idle", "llama")]).await;
    }
    let case = Reference::of(TUNED).cases.into_iter().max_by_key(|case| case.prompt_ids.len()).unwrap();
    let tuned = server.for_model("tuned");
    assert_eq!(tuned.choice(case.completion(json!({}))).await.cached_tokens(), (case.prompt_ids.len() - 1) / 16 * 16);
    case.check_prompt_logprobs(&tuned.choice(case.completion(json!({"prompt_logprobs": 1}))).await, layout);
    server.await_idle().await;
}

#[tokio::test]
async fn one_worker() {
    check_layout("").await;
}

#[tokio::test]
async fn tp2() {
    check_layout("--tp 2").await;
}

#[tokio::test]
async fn pp2() {
    check_layout("--pp 2").await;
}

#[tokio::test]
async fn with_speculation_over_uneven_ranks_and_stages() {
    check_layout("--tp 3 --pp 2 --speculative ngram --prompt-lookup-min 1 --draft-length fixed").await;
}

#[tokio::test]
async fn more_adapters_than_slots_take_turns_in_a_small_pool() {
    let (base, tuned, idle) = (Checkpoint::of("llama"), tuned(), idle());
    // Each of these settings cancels another.
    let restated = variant(json!({
        "r": 1, "rank_pattern": {"[a-z]+_proj": 8}, "use_rslora": true,
        "lora_alpha": 1, "alpha_pattern": {"proj": 0, "layers.[0-9].*": 32_f64.sqrt()},
    }));
    let adapters = [("tuned", &tuned), ("idle", &idle), ("restated", &restated)];
    let server = Server::launch(&mut serve_with(&base, &adapters, "--max-loras 1 --kv-pages 32")).await;
    assert_answers(&server, &[("tuned", TUNED), ("idle", "llama"), ("restated", TUNED), (MODEL, "llama")]).await;
    server.await_idle().await;
    assert_eq!(server.log().matches("read an adapter").count(), adapters.len());

    // A grammar that a request waits for too must not keep its slot from the next adapter.
    for (name, _) in adapters {
        let request = json!({"prompt": "Is it?", "structured_outputs": {"choice": ["yes"]}});
        assert_eq!(server.for_model(name).choice(request).await.text, "yes");
    }
    let case = &Reference::of(TUNED).cases[1];
    case.check(&server.choice(case.completion(json!({"lora_path": "tuned"}))).await, "as SGLang asks");

    let listed = server.get("/v1/models").await.ok();
    let listed: Vec<_> = listed["data"].as_array().unwrap().iter().map(|it| json!([it["id"], it["parent"]])).collect();
    assert_eq!(json!(listed), json!([[MODEL, null], ["tuned", MODEL], ["idle", MODEL], ["restated", MODEL]]));
    server.post(COMPLETIONS, json!({"model": "tune", "prompt": "Hi"})).await.assert_error(404, &["restated"]);
}
