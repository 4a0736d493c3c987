//! The recorded answers, in float32, under every layout and every way of scheduling them.

use flotilla_tests::{Case, GRANITE, Reference, SMOLLM2, Server, merged};
use futures::future::join_all;
use serde_json::json;

const PAGE_TOKENS: usize = 16;
const FORCED_TOKENS: usize = 2 * PAGE_TOKENS;

for_each_fixture!(one_worker: check_layout("", 1));
for_each_fixture!(pp3: check_layout("--pp 3", 3));
for_each_fixture!(tp2: check_layout("--tp 2", 2));
for_each_fixture!(tp3: check_layout("--tp 3", 3));
for_each_fixture!(tp4: check_layout("--tp 4", 4));
for_each_fixture!(tp2_pp2: check_layout("--tp 2 --pp 2", 4));

for_each_dense_fixture!(dense_one_worker: check_answers("", 1));
for_each_dense_fixture!(dense_pp2: check_answers("--pp 2", 2));
for_each_dense_fixture!(dense_tp2: check_answers("--tp 2", 2));
for_each_expert_fixture!(experts_one_worker: check_answers("", 1));
for_each_expert_fixture!(experts_pp2: check_answers("--pp 2", 2));
for_each_expert_fixture!(experts_tp2: check_answers("--tp 2", 2));
for_each_expert_fixture!(ep2: check_answers("--ep 2", 2));
for_each_expert_fixture!(ep3: check_answers("--ep 3", 3));
for_each_expert_fixture!(ep2_pp2: check_answers("--ep 2 --pp 2", 4));
for_each_expert_fixture!(dp_attention: check_answers("--ep 2 --dp-attention", 2));

// One fixture for each kind of attention and of shared expert.
for_fixtures!([] dp_attention_tp2: check_answers("--ep 4 --tp 2 --dp-attention", 4);
    deepseek_v3 "deepseek_v3" llama4_text "llama4_text" olmoe "olmoe" qwen2_moe "qwen2_moe");
for_fixtures!([] dp_attention_ep3_pp2: check_answers("--ep 3 --pp 2 --dp-attention", 6); granitemoe "granitemoe");
for_fixtures!([] tp4_ep2: check_answers("--tp 4 --ep 2", 4); llama4_text "llama4_text" qwen2_moe "qwen2_moe");
// Ranks outnumber the KV heads, under norms across heads and under a pattern for each head.
for_fixtures!([] shared_heads_tp3: check_answers("--tp 3", 3); olmo2 "olmo2" phi3small "phi3small");
for_fixtures!([] shared_heads_tp4: check_answers("--tp 4", 4); olmo2 "olmo2" olmoe "olmoe");
// The delta nets' four key heads split unevenly and evenly. Three of four stages have no pages, and one has no states.
for_fixtures!([] hybrid_tp3: check_answers("--tp 3", 3); qwen3_5_text "qwen3_5_text");
for_fixtures!([] hybrid_tp4: check_answers("--tp 4", 4); qwen3_5_text "qwen3_5_text" qwen3_5_moe_text "qwen3_5_moe_text");
for_fixtures!([] hybrid_pp4: check_answers("--pp 4", 4); qwen3_5_text "qwen3_5_text" qwen3_5_moe_text "qwen3_5_moe_text");
for_fixtures!([] hybrid_in_small_chunks: check_small_pool(""); qwen3_5_text "qwen3_5_text" qwen3_5_moe_text "qwen3_5_moe_text");
// These read their caches in ways of their own.
for_fixtures!([] every_schedule: check_layout("", 1);
    deepseek_v3 "deepseek_v3" llama4_text "llama4_text" phi3small "phi3small");

/// The longer prompts take several chunks. The case that runs alone leaves all attention groups but one idle.
async fn check_answers(fixture: &str, layout: &str, workers: usize) {
    let cases = Reference::of(fixture).cases;
    let server = Server::of(fixture, &format!("{layout} --max-num-batched-tokens 88 --max-num-seqs 16")).await;
    assert_eq!(server.workers.len(), workers);
    alone(&server, &cases[1..2]).await;
    in_a_crowd(&server, &cases, "in a crowd").await;
    server.await_idle().await;
}

async fn check_layout(fixture: &str, layout: &str, workers: usize) {
    let cases = Reference::of(fixture).cases;

    let server = Server::of(fixture, layout).await;
    assert_eq!(server.workers.len(), workers);
    alone(&server, &cases).await;
    from_the_prefix_cache(&server, &cases).await;
    in_a_crowd(&server, &cases, "in a crowd").await;
    server.await_idle().await;
    drop(server);
    check_small_pool(fixture, layout).await;
}

async fn check_small_pool(fixture: &str, layout: &str) {
    let cases = Reference::of(fixture).cases;
    // The pool holds the longest case and little else.
    let longest = cases.iter().map(|case| case.prompt_ids.len() + case.greedy.len()).max().unwrap();
    let pages = longest.div_ceil(PAGE_TOKENS) + 2;
    let flags = format!("{layout} --max-num-batched-tokens 16 --max-num-seqs 16 --kv-pages {pages}");
    let server = Server::of(fixture, &flags).await;
    in_a_crowd(&server, &cases, "in 16-token chunks").await;
    for case in cases.iter().filter(|case| case.prompt_ids.len() > FORCED_TOKENS) {
        after_preemption(&server, case, pages).await;
    }
    server.await_idle().await;
}

async fn alone(server: &Server, cases: &[Case]) {
    for case in cases {
        let choice = server.choice(case.completion(json!({"cache_salt": case.name}))).await;
        assert_eq!(choice.cached_tokens(), 0, "{}", case.name);
        case.check(&choice, "alone");
    }
}

/// Follows [`alone`].
async fn from_the_prefix_cache(server: &Server, cases: &[Case]) {
    join_all(cases.iter().map(async |case| {
        let choice = server.choice(case.completion(json!({"cache_salt": case.name}))).await;
        // Whole pages, short of the last token, which is run for its logits.
        assert_eq!(choice.cached_tokens(), (case.prompt_ids.len() - 1) / PAGE_TOKENS * PAGE_TOKENS, "{}", case.name);
        case.check(&choice, "from the prefix cache");
    }))
    .await;
}

/// All cases at once, whole and streamed, with their prompts scored, beside a request that samples.
pub async fn in_a_crowd(server: &Server, cases: &[Case], how: &str) {
    let recorded = join_all(cases.iter().map(async |case| {
        let (scored, streamed) = (json!({"prompt_logprobs": 1}), json!({"stream": true, "cache_salt": how}));
        let requests = match case.messages {
            Some(_) => [case.chat(scored), case.chat(streamed)],
            None => [case.completion(scored), case.completion(streamed)],
        };
        let choices = join_all(requests.map(|request| server.choice(request))).await;
        choices.iter().for_each(|choice| case.check(choice, how));
        case.check_prompt_logprobs(&choices[0], how);
    }));
    let stranger = json!({"prompt": "The ferry", "n": 2, "max_tokens": 20, "top_p": 0.9, "repetition_penalty": 1.3});
    tokio::join!(recorded, server.choices(stranger));
}

/// The recorded answers are too short to outgrow what admission sets aside for them. So the end of the prompt is
/// forced through decoding too, while the sequences ahead in the same request grow until the pool runs out.
async fn after_preemption(server: &Server, case: &Case, pool_pages: usize) {
    let (prompt, forced) = case.prompt_ids.split_at(case.prompt_ids.len() - FORCED_TOKENS);
    // A rival is admitted on two pages, and grows to four.
    let rivals = ((pool_pages - prompt.len().div_ceil(PAGE_TOKENS)) / 2).min(pool_pages.div_ceil(4));
    let prompts: Vec<Vec<u32>> = (0..rivals as u32).map(|token| vec![token]).chain([prompt.into()]).collect();
    let request = |attempt| {
        case.completion(json!({
            "prompt": prompts,
            "forced_token_ids": forced,
            "max_tokens": FORCED_TOKENS + case.greedy.len(),
            "prompt_logprobs": 0,
            "cache_salt": format!("{} {attempt}", case.name),
        }))
    };

    let ask = async |attempt| server.choices(request(attempt)).await;
    let mut choice = server.with_preemption(&case.name, ask).await.pop().unwrap();
    assert_eq!(choice.text, server.detokenize(&choice.ids).await);

    // Count the forced tokens as prompt again.
    for (id, scored) in choice.ids.drain(..FORCED_TOKENS).zip(choice.logprobs.drain(..FORCED_TOKENS)) {
        choice.prompt_ids.push(id);
        choice.prompt_logprobs.push(json!({id.to_string(): {"logprob": scored.logprob}}));
    }
    choice.text = server.detokenize(&choice.ids).await;
    case.check(&choice, "after preemption");
    case.check_prompt_logprobs(&choice, "after preemption");
}

#[tokio::test]
async fn a_prompt_that_continues_an_answer_reuses_its_pages() {
    let mut case = Reference::of("mistral").case("tokens_70");
    let server = Server::of("mistral", "").await;
    server.choice(case.completion(json!({}))).await;

    let answered = case.greedy.drain(..20).map(|step| step.id);
    case.prompt_ids.extend(answered);
    let choice = server.choice(case.completion(json!({}))).await;
    assert_eq!((choice.cached_tokens(), &choice.ids), (80, &case.greedy_ids()));

    let salted = server.choice(case.completion(json!({"cache_salt": "another tenant"}))).await;
    assert_eq!((salted.cached_tokens(), &salted.ids), (0, &case.greedy_ids()));
}

#[tokio::test]
async fn the_prefix_cache_can_be_turned_off() {
    let case = Reference::of("llama").case("tokens_70");
    let server = Server::of("llama", "--no-enable-prefix-caching").await;
    for _ in 0..2 {
        let choice = server.choice(case.completion(json!({}))).await;
        assert_eq!(choice.cached_tokens(), 0);
        case.check(&choice, "with no prefix cache");
    }
}

#[tokio::test]
async fn two_replicas_answer_alike() {
    let server = Server::of("qwen3", "--dp 2 --tp 2").await;
    assert_eq!(server.workers.len(), 4);
    in_a_crowd(&server, &Reference::of("qwen3").cases, "on two replicas").await;
}

#[tokio::test]
async fn smollm2_from_the_hub_gives_its_recorded_answers() {
    check_real_model(SMOLLM2, "--threads 2", "<|im_end|>").await;
}

#[tokio::test]
#[ignore = "it downloads 2.7 GB, and computes for a minute or more"]
async fn granite_from_the_hub_gives_its_recorded_answers_at_ep2_pp2() {
    check_real_model(GRANITE, "--ep 2 --pp 2 --max-model-len 4096", "<|end_of_text|>").await;
}

async fn check_real_model(name: &str, flags: &str, end_token: &str) {
    let reference = Reference::of(name);
    let server = Server::launch(&mut reference.serve_from_hub(flags)).await;
    join_all(reference.cases.iter().map(async |case| {
        // A real model has near-ties, where either token is right. Past one, keep to the recorded path.
        let is_tied = |step: &flotilla_tests::Step| step.margin < 2.0 * flotilla_tests::TOLERANCE;
        let forced = case.greedy.iter().rposition(is_tied).map_or(0, |tie| tie + 1);
        let on_path = json!({"forced_token_ids": case.greedy_ids()[..forced]});

        let choice = server.choice(case.chat(merged(on_path.clone(), json!({"prompt_logprobs": 0})))).await;
        let case = reference.side_taken(case, &choice);
        case.check(&choice, "as a chat");
        case.check_prompt_logprobs(&choice, "as a chat");

        if let Some(end) = case.eos_index {
            let natural = merged(on_path, json!({"ignore_eos": false, "skip_special_tokens": true, "stream": true}));
            let choice = server.choice(case.chat(natural)).await;
            assert_eq!(choice.ids, case.greedy_ids()[..=end]);
            assert_eq!(choice.text, case.greedy_text.split(end_token).next().unwrap());
            assert_eq!(choice.finish_reason, "stop");
        }
    }))
    .await;
}
