//! The recorded answers on a GPU, in 16 bits. `scripts/test-gpu` runs these.
//!
//! The recorded tokens are forced through the decode path, and the logprobs of the recorded top five are compared.

use std::env;
use std::time::{Duration, Instant};

use flotilla_tests::{Api, Choice, GRANITE, Reference, SMOLLM2, Server};
use futures::future::join_all;
use serde_json::json;

use crate::{adapters, embeddings, structured};

for_each_fixture!(#[ignore = "needs a GPU"] one_worker: check_layout(1, ""));
for_each_fixture!(#[ignore = "needs a GPU"] float16: check_layout(1, "--dtype float16"));
for_each_fixture!(#[ignore = "needs a GPU"] chunked_and_cached: check_chunked_and_cached());
for_each_fixture!(#[ignore = "needs a GPU"] pp2: check_layout(2, "--pp 2"));
for_each_fixture!(#[ignore = "needs a GPU"] tp2: check_layout(2, "--tp 2"));

for_each_dense_fixture!(#[ignore = "needs a GPU"] dense_one_worker: check_layout(1, ""));
for_each_expert_fixture!(#[ignore = "needs a GPU"] experts_one_worker: check_layout(1, ""));
for_fixtures!([#[ignore = "needs a GPU"]] own_caches: check_chunked_and_cached();
    deepseek_v3 "deepseek_v3" llama4_text "llama4_text" phi3small "phi3small");
for_fixtures!([#[ignore = "needs a GPU"]] experts_float16: check_layout(1, "--dtype float16"); deepseek_v3 "deepseek_v3");
for_fixtures!([#[ignore = "needs a GPU"]] split_tp2: check_layout(2, "--tp 2"); deepseek_v3 "deepseek_v3" olmo2 "olmo2" qwen2_moe "qwen2_moe");
for_fixtures!([#[ignore = "needs a GPU"]] split_ep2: check_layout(2, "--ep 2"); deepseek_v3 "deepseek_v3" qwen2_moe "qwen2_moe");
for_fixtures!([#[ignore = "needs a GPU"]] split_dp_attention: check_layout(2, "--ep 2 --dp-attention"); deepseek_v3 "deepseek_v3" qwen2_moe "qwen2_moe");
for_fixtures!([#[ignore = "needs a GPU"]] split_dp_attention_tp2: check_layout(4, "--ep 4 --tp 2 --dp-attention"); deepseek_v3 "deepseek_v3");
for_fixtures!([#[ignore = "needs a GPU"]] hybrid_in_chunks: check_layout(1, "--max-num-batched-tokens 16"); qwen3_5_text "qwen3_5_text");
for_fixtures!([#[ignore = "needs a GPU"]] hybrid_float16: check_layout(1, "--dtype float16"); qwen3_5_text "qwen3_5_text");
for_fixtures!([#[ignore = "needs a GPU"]] hybrid_pp2: check_layout(2, "--pp 2"); qwen3_5_text "qwen3_5_text");
for_fixtures!([#[ignore = "needs a GPU"]] hybrid_tp4: check_layout(4, "--tp 4"); qwen3_5_text "qwen3_5_text");
for_fixtures!([#[ignore = "needs a GPU"]] hybrid_ep2: check_layout(2, "--ep 2"); qwen3_5_moe_text "qwen3_5_moe_text");
for_fixtures!([#[ignore = "needs a GPU"]] split_ep2_pp2: check_layout(4, "--ep 2 --pp 2"); qwen3_moe "qwen3_moe");

for_each_vision_fixture!(#[ignore = "needs a GPU"] vision_one_worker: check_layout(1, ""));
for_each_vision_twin!(#[ignore = "needs a GPU"] vision_twins: check_layout(1, ""));
for_each_vision_fixture!(#[ignore = "needs a GPU"] vision_tp2: check_layout(2, "--tp 2"));
for_fixtures!([#[ignore = "needs a GPU"]] vision_in_chunks: check_layout(1, "--max-num-batched-tokens 16"); qwen3_vl "qwen3_vl" mllama "mllama");
for_fixtures!([#[ignore = "needs a GPU"]] vision_float16: check_layout(1, "--dtype float16"); qwen2_5_vl "qwen2_5_vl" mllama "mllama");
for_fixtures!([#[ignore = "needs a GPU"]] vision_pp2: check_layout(2, "--pp 2"); qwen3_vl "qwen3_vl" mllama "mllama");
for_fixtures!([#[ignore = "needs a GPU"]] vision_tp4: check_layout(4, "--tp 4"); dots_ocr "dots_ocr");
for_fixtures!([#[ignore = "needs a GPU"]] vision_whole_tower: check_layout(2, "--tp 2 --tower whole"); qwen3_vl "qwen3_vl");
for_fixtures!([#[ignore = "needs a GPU"]] vision_encoders: check_layout(2, "--encoders 1"); qwen3_vl "qwen3_vl" mllama "mllama");
for_fixtures!([#[ignore = "needs a GPU"]] vision_ep2: check_layout(2, "--ep 2"); llama4 "llama4");

for_each_quantised_fixture!(#[ignore = "needs a GPU"] quantised_one_worker: check_quantised(1, ""));
for_each_quantised_fixture!(#[ignore = "needs a GPU"] quantised_tp2: check_quantised(2, "--tp 2"));
for_each_quantised_fixture!(#[ignore = "needs a GPU"] quantised_pp2: check_quantised(2, "--pp 2"));
for_fixtures!([#[ignore = "needs a GPU"]] quantised_ep2: check_quantised(2, "--ep 2"); fp8_block "fp8_block" nvfp4 "nvfp4");
for_fixtures!([#[ignore = "needs a GPU"]] quantised_float16: check_quantised(1, "--dtype float16"); awq "awq" gptq "gptq" fp8_block "fp8_block");

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a GPU"]
async fn ocr_job() {
    crate::vision::memory::check_job(&flags(1, "").replace("--max-model-len 2048", "")).await;
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn fp8_cache() {
    crate::quantisation::cache::check_scales(&flags(1, "")).await;
    crate::quantisation::cache::check_latents(&flags(1, "")).await;
}

for_each_draft!(#[ignore = "needs a GPU"] drafts_one_worker: check_draft(1, ""));
for_each_draft!(#[ignore = "needs a GPU"] drafts_tp2: check_draft(2, "--tp 2"));
for_each_draft!(#[ignore = "needs a GPU"] drafts_pp2: check_draft(2, "--pp 2"));
for_fixtures!([#[ignore = "needs a GPU"]] drafts_eager: check_draft(1, "--enforce-eager"); qwen3_5_mtp "qwen3_5_mtp");
for_fixtures!([#[ignore = "needs a GPU"]] drafts_rejected: check_layout(1, "--speculative mtp --draft-length fixed"); deepseek_v3 "deepseek_v3.published" qwen3_5_moe "qwen3_5_moe.published");
for_fixtures!([#[ignore = "needs a GPU"]] drafts_dp_attention: check_layout(2, "--speculative mtp --ep 2 --dp-attention"); deepseek_v3 "deepseek_v3.published");
for_fixtures!([#[ignore = "needs a GPU"]] drafts_looked_up: check_layout(1, "--speculative ngram --prompt-lookup-min 1 --draft-length fixed"); qwen3_5 "qwen3_5" mllama "mllama" mistral "mistral");

for_fixtures!([#[ignore = "needs a GPU"]] adapters_one_worker: check_adapter(1, ""); llama "llama");
for_fixtures!([#[ignore = "needs a GPU"]] adapters_tp2: check_adapter(2, "--tp 2"); llama "llama");
for_fixtures!([#[ignore = "needs a GPU"]] adapters_pp2: check_adapter(2, "--pp 2"); llama "llama");
for_fixtures!([#[ignore = "needs a GPU"]] adapters_in_turns: check_adapter(1, "--max-loras 1 --dtype float16"); llama "llama");
for_fixtures!([#[ignore = "needs a GPU"]] adapters_drafted: check_adapter(1, "--speculative ngram --prompt-lookup-min 1 --draft-length fixed"); llama "llama");

/// Flags that put `ranks` workers on one device, small enough to share it with other tests.
///
/// `FLOTILLA_TEST_DEVICE` names another card, or `cpu` to try out the tests themselves.
fn flags(ranks: usize, more: &str) -> String {
    let device = env::var("FLOTILLA_TEST_DEVICE").unwrap_or_else(|_| "cuda:0".into());
    let (device, more) = match device.strip_prefix("cuda:") {
        Some(ordinal) => (format!("cuda:{}", vec![ordinal; ranks].join(",")), more.to_owned()),
        None => (device, more.replace("--dtype float16", "")),
    };
    let share = 4 * ranks.max(2);
    format!("--device {device} --max-num-seqs 8 --max-model-len 2048 --gpu-memory-utilization 0.{share:02} {more}")
}

async fn check_layout(fixture: &str, ranks: usize, more: &str) {
    let server = Server::of(fixture, &flags(ranks, more)).await;
    assert_eq!(server.workers.len(), ranks);
    check_bf16_rule(&server, &Reference::of(fixture), more).await;
}

/// A draft token is accepted where it equals the forced one.
async fn check_draft(draft: &str, ranks: usize, more: &str) {
    let (pair, reference, record) = crate::speculation::recorded::fixture(draft);
    let server = pair.serve(&flags(ranks, &format!("{} {more}", crate::speculation::FIXED))).await;
    check_bf16_rule(&server, &reference, more).await;
    let [drafts, _, accepted] = crate::speculation::counts(&server).await;
    let (mean, recorded) = (accepted / drafts, record["mean_accepted"].as_f64().unwrap());
    println!("{draft} {more}: {mean:.2} accepted on average, where {recorded:.2} were recorded");
    assert!(mean > recorded - 0.3);
    structured::assert_every_field_constrains(&server).await;
}

/// In batches with the base model and with another adapter, and then by itself from the prefix cache.
async fn check_adapter(fixture: &str, ranks: usize, more: &str) {
    let (base, tuned, idle) = (flotilla_tests::Checkpoint::of(fixture), adapters::tuned(), adapters::idle());
    let mut command = adapters::serve_with(&base, &[("idle", &idle), ("tuned", &tuned)], &flags(ranks, more));
    let server = Server::launch(command.args(["--max-num-seqs", "32"])).await;
    let check = async |model: &str, fixture: &str| {
        check_bf16_rule(&server.for_model(model), &Reference::of(fixture), &format!("{model} {more}")).await;
    };
    tokio::join!(check("idle", fixture), check(flotilla_tests::MODEL, fixture), check("tuned", adapters::TUNED));
    check("tuned", adapters::TUNED).await;
}

async fn check_quantised(fixture: &str, ranks: usize, more: &str) {
    check_layout(fixture, ranks, &crate::quantisation::with_rounding(fixture, more)).await;
}

async fn check_chunked_and_cached(fixture: &str) {
    let reference = Reference::of(fixture);
    let server = Server::of(fixture, &flags(1, "--max-num-batched-tokens 16")).await;
    check_bf16_rule(&server, &reference, "in 16-token chunks").await;
    let choices = check_bf16_rule(&server, &reference, "from the prefix cache").await;
    for (case, choice) in reference.cases.iter().zip(&choices) {
        assert_eq!(choice.cached_tokens(), (case.prompt_ids.len() - 1) / 16 * 16, "{}", case.name);
    }
}

/// Twice the median error of `transformers` in bfloat16, 85% of the greedy choices and, without experts, three times
/// its maximum at the 99th percentile. Rounding makes a router choose another expert now and then.
async fn check_bf16_rule(server: &Api, reference: &Reference, how: &str) -> Vec<Choice> {
    let choices = join_all(reference.cases.iter().map(|case| {
        server.choice(match case.media {
            Some(_) => case.chat(json!({"forced_token_ids": case.greedy_ids(), "top_logprobs": 20})),
            None => case.completion(json!({"forced_token_ids": case.greedy_ids(), "logprobs": 20})),
        })
    }))
    .await;

    let (mut errors, mut agreed, mut steps) = (Vec::new(), 0, 0);
    for (case, choice) in reference.cases.iter().zip(&choices) {
        assert_eq!(choice.ids, case.greedy_ids(), "{}", case.name);
        assert_eq!(choice.logprobs.len(), case.greedy.len(), "{}", case.name);
        for (step, found) in case.greedy.iter().zip(&choice.logprobs) {
            steps += 1;
            agreed += u32::from(found.top_ids().next() == Some(step.id));
            let error = |(&id, recorded): (&u32, &f64)| found.of(id).map_or(f64::INFINITY, |it| (it - recorded).abs());
            errors.extend(step.top_ids.iter().zip(&step.top_logprobs).map(error));
        }
    }
    errors.sort_by(f64::total_cmp);
    let quantile = |share: f64| errors[((errors.len() - 1) as f64 * share).ceil() as usize];
    let (median, p99, agreement) = (quantile(0.5), quantile(0.99), f64::from(agreed) / f64::from(steps));

    let figures = reference.bf16_figures();
    let (median_limit, p99_limit) =
        (2.0 * figures.median, if reference.has_experts() { f64::INFINITY } else { 3.0 * figures.max });
    let report = format!(
        "{} {how}: median error {median:.4} (limit {median_limit:.4}), 99th percentile {p99:.4} (limit {p99_limit:.4}), \
         greedy agreement {agreement:.3} (at least 0.85)",
        reference.name
    );
    println!("{report}");
    assert!(median <= median_limit && p99 <= p99_limit && agreement >= 0.85, "{report}");
    choices
}

#[tokio::test]
#[ignore = "needs a GPU, and the Hub or its cache"]
async fn smollm2() {
    check_real_model(SMOLLM2).await;
}

#[tokio::test]
#[ignore = "needs a GPU, and the Hub or its cache"]
async fn granite() {
    check_real_model(GRANITE).await;
}

async fn check_real_model(name: &str) {
    let reference = Reference::of(name);
    let server = Server::launch(&mut reference.serve_from_hub(&flags(1, ""))).await;
    check_bf16_rule(&server, &reference, "").await;
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn grammars_and_embeddings() {
    let (case, expected) = embeddings::recorded("llama");
    for (ranks, layout) in [(1, ""), (1, "--max-num-batched-tokens 4"), (2, "--tp 2"), (2, "--pp 2")] {
        let (server, reference) = (Server::of("llama", &flags(ranks, layout)).await, Reference::of("llama"));
        let embedded = embeddings::embed(&server, json!({"input": [[9], case.prompt_ids]}));
        let (vectors, ..) = tokio::join!(
            embedded,
            structured::assert_every_field_constrains(&server),
            check_bf16_rule(&server, &reference, layout)
        );
        let cosine: f64 = vectors[1].iter().zip(&expected).map(|(found, expected)| found * expected).sum();
        println!("{layout}: the embedding's cosine with the recorded one is {cosine:.5}");
        assert!(cosine > 0.999);
    }
}

/// Kills each rank in turn in the middle of a stream, with CUDA graphs on.
async fn check_killed_ranks(layout: &str, tokens: usize) {
    let mut server = Server::of("llama", &flags(2, layout)).await;
    for (round, victim) in server.workers.clone().into_iter().enumerate() {
        let survivor = server.process.children().into_iter().find(|&worker| worker != victim).unwrap();
        let request = json!({"prompt": [1, 2, 3], "max_tokens": tokens, "ignore_eos": true, "return_token_ids": true});
        let mut events = server.stream(request).await;
        let mut chunks = vec![events.next().await.unwrap(), events.next().await.unwrap()];

        victim.signal(libc::SIGKILL);
        let (mut last_chunk, mut pause) = (Instant::now(), Duration::ZERO);
        while let Some(chunk) = events.next().await {
            pause = pause.max(std::mem::replace(&mut last_chunk, Instant::now()).elapsed());
            chunks.push(chunk);
        }
        println!("{layout}: the pause after SIGKILL of worker {round} was {pause:.2?}");

        assert_eq!(Choice::all_in(&chunks)[0].ids.len(), tokens);
        assert_eq!(server.resumes().await, round + 1);
        assert!(survivor.is_alive() && !victim.is_alive());
        assert_eq!(server.shard_loads(), 2 + round + 1, "the survivor loaded its shard again");
    }
    check_bf16_rule(&server, &Reference::of("llama"), &format!("{layout} after two kills")).await;

    server.workers = server.process.children();
    server.process.signal(libc::SIGTERM);
    assert!(server.ended().await.success());
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_stream_outlives_a_killed_tensor_rank() {
    // Ranks that share a card take turns at every collective, so these steps are slow.
    check_killed_ranks("--tp 2", 64).await;
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_stream_outlives_a_killed_stage() {
    check_killed_ranks("--pp 2", 400).await;
}
