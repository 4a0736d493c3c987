//! The prefix cache of a hybrid model, which can go on only from a saved state.

use flotilla_tests::{Checkpoint, Choice, Server, TOLERANCE, Wave, merged};
use futures::future::join_all;
use serde_json::{Value, json};

const FIXTURE: &str = "qwen3_5_text";

fn greedy(input: Value) -> Value {
    merged(json!({"temperature": 0, "max_tokens": 6, "ignore_eos": true, "return_token_ids": true}), input)
}

fn tokens(family: usize, length: usize) -> Vec<usize> {
    (0..length).map(|position| (37 * family + 11 * position * position + 3) % 500).collect()
}

fn after_shared(family: usize) -> Value {
    greedy(json!({"prompt": ([tokens(0, 70), tokens(family, 30)].concat()), "logprobs": 0}))
}

/// A salt of its own keeps a request from everything in the cache.
async fn assert_as_cold(server: &Server, request: &Value, found: &Choice) {
    let cold = server.choice(merged(request.clone(), json!({"cache_salt": rand::random::<u64>().to_string()}))).await;
    assert_eq!((cold.cached_tokens(), &cold.ids, cold.logprobs.len()), (0, &found.ids, found.ids.len()));
    for (cold, found) in cold.logprobs.iter().zip(&found.logprobs) {
        assert!((cold.logprob - found.logprob).abs() <= TOLERANCE, "{found:?} for {cold:?}");
    }
}

#[tokio::test]
async fn each_of_ten_turns_takes_the_one_before_from_the_cache() {
    // As in Qwen3.5's own template, the generation prompt has something that later turns leave out.
    let checkpoint = Checkpoint::of(FIXTURE);
    let turn = "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n";
    let opening = "{% if add_generation_prompt %}<|im_start|>assistant\nHm.{% endif %}";
    checkpoint.write("chat_template.jinja", ["{% for message in messages %}", turn, "{% endfor %}", opening].concat());
    let server = Server::start(&checkpoint, "--pp 2").await;

    let rules = "You answer questions about the harbour's ferries, briefly and without guessing. ".repeat(7);
    let (mut messages, mut previous) = (vec![json!({"role": "system", "content": rules})], 0);
    for number in 1..=10 {
        messages.push(json!({"role": "user", "content": format!("And ferry {number}?")}));
        let request = greedy(json!({"messages": messages, "logprobs": true}));
        let choice = server.choice(request.clone()).await;
        assert!(10 * choice.cached_tokens() >= 9 * previous, "turn {number}: {} of {previous}", choice.cached_tokens());
        println!("turn {number}: {} of the previous {previous} tokens", choice.cached_tokens());
        assert_as_cold(&server, &request, &choice).await;
        messages.push(json!({"role": "assistant", "content": choice.text}));
        previous = choice.prompt_ids.len();
    }
}

#[tokio::test]
async fn a_prefix_is_reused_only_up_to_a_saved_state() {
    for layout in ["", "--tp 2", "--pp 4"] {
        let server = Server::of(FIXTURE, &format!("--max-num-seqs 1 {layout}")).await;
        let unrelated = greedy(json!({"prompt": tokens(9, 50), "logprobs": 0}));
        let requests = [after_shared(1), after_shared(2), unrelated, after_shared(3), after_shared(1)];
        for (request, cached_tokens) in requests.iter().zip([0, 0, 0, 64, 64]) {
            let choice = server.choice(request.clone()).await;
            assert_eq!(choice.cached_tokens(), cached_tokens, "{layout}");
            assert_as_cold(&server, request, &choice).await;
        }
    }
}

#[tokio::test]
async fn saved_states_keep_to_their_budget() {
    for (budget, cached_tokens, saved) in [("0", 0, 0.0), ("1MiB", 64, 1.0)] {
        let server = Server::of(FIXTURE, &format!("--state-cache-memory {budget}")).await;
        server.choice(after_shared(1)).await;
        server.choice(after_shared(2)).await;
        assert_eq!(server.choice(after_shared(3)).await.cached_tokens(), cached_tokens);
        assert_eq!(server.metric("flotilla_saved_states").await, saved);
    }
}

#[tokio::test]
async fn choices_share_their_prompt_and_survive_preemption() {
    let server = Server::of(FIXTURE, "--kv-pages 16").await;
    let request = merged(after_shared(1), json!({"max_tokens": 80, "forced_token_ids": tokens(5, 80)}));
    let ask = async |_| server.choices(merged(request.clone(), json!({"n": 4}))).await;
    let choices = server.with_preemption("four choices", ask).await;
    assert!(server.metric("flotilla_cached_tokens_total").await >= 3.0 * 96.0);
    join_all(choices.iter().map(|choice| assert_as_cold(&server, &request, choice))).await;
}

#[tokio::test]
async fn streams_outlive_a_stage_and_its_states() {
    let server = Server::of(FIXTURE, "--pp 2").await;
    let wave = Wave::start_of(FIXTURE, &server).await;
    server.workers[0].signal(libc::SIGKILL);
    wave.finish_resumed().await;
}
