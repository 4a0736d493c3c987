//! Sampling options, checked against the logprobs that the same answers report.

use std::collections::BTreeSet;

use flotilla_tests::{Case, Choice, Reference, Server, merged};
use futures::future::join_all;
use serde_json::{Value, json};

fn case() -> Case {
    Reference::of("llama").case("tokens_7")
}

fn ids(choices: Vec<Choice>) -> Vec<Vec<u32>> {
    choices.into_iter().map(|choice| choice.ids).collect()
}

#[tokio::test]
async fn a_seed_fixes_the_answer_whatever_the_layout_and_neighbours() {
    let options = json!({"temperature": 1.1, "top_k": 50, "frequency_penalty": 0.5, "seed": 7, "n": 8});
    let request = case().completion(options);
    let server = Server::of("llama", "").await;
    let answers = ids(server.choices(request.clone()).await);
    assert_eq!(answers.iter().collect::<BTreeSet<_>>().len(), 8, "the choices are not independent");

    let changed = async |changes| ids(server.choices(merged(request.clone(), changes)).await);
    assert_eq!(changed(json!({"n": 1, "stream": true})).await, answers[..1]);
    assert_ne!(changed(json!({"seed": 8})).await, answers);
    assert_ne!(changed(json!({"seed": null})).await, changed(json!({"seed": null})).await);

    for flags in ["--tp 3", "--tp 2 --pp 2", "--pp 2 --kv-pages 16 --max-num-batched-tokens 16 --max-num-seqs 16"] {
        let server = Server::of("llama", flags).await;
        let (choices, ()) = tokio::join!(server.choices(request.clone()), server.assert_answers_of("llama"));
        assert_eq!(ids(choices), answers, "{flags}");
    }
}

/// Draws the first token 512 times, and compares the counts with the recorded top five, cut to `kept` and reweighted.
async fn assert_distribution(server: &Server, options: Value, temperature: f64, kept: usize) {
    let case = case();
    let request =
        merged(case.completion(options.clone()), json!({"temperature": temperature, "max_tokens": 1, "n": 128}));
    let batches = join_all((0..4).map(|seed| server.choices(merged(request.clone(), json!({"seed": seed}))))).await;
    let draws: Vec<u32> = batches.into_iter().flat_map(ids).flatten().collect();

    let step = &case.greedy[0];
    assert!(draws.iter().all(|draw| step.top_ids[..kept].contains(draw)), "{options}: {draws:?}");
    let weights: Vec<f64> = step.top_logprobs[..kept].iter().map(|logprob| (logprob / temperature).exp()).collect();
    for (id, weight) in step.top_ids.iter().zip(&weights) {
        let chance = weight / weights.iter().sum::<f64>();
        let (count, mean) = (draws.iter().filter(|&draw| draw == id).count() as f64, 512.0 * chance);
        assert!((count - mean).abs() <= 4.0 * (mean * (1.0 - chance)).sqrt(), "{options}: {count}, not about {mean}");
    }
}

#[tokio::test]
async fn samples_follow_the_models_distribution_within_each_filter() {
    let server = Server::of("llama", "").await;
    let chances: Vec<f64> = case().greedy[0].top_logprobs.iter().map(|logprob| logprob.exp()).collect();
    assert_distribution(&server, json!({"top_k": 5}), 1.0, 5).await;
    assert_distribution(&server, json!({"top_k": 4}), 0.3, 4).await;
    assert_distribution(&server, json!({"top_p": chances[0] + chances[1] + chances[2] / 2.0}), 1.0, 3).await;
    assert_distribution(&server, json!({"min_p": (chances[1] + chances[2]) / 2.0 / chances[0]}), 1.0, 2).await;
}

#[tokio::test]
async fn extreme_options_give_valid_samples() {
    let (server, case) = (Server::of("llama", "").await, case());
    for options in [
        json!({"temperature": 1e-4}),
        json!({"temperature": 1e-40}),
        json!({"temperature": 1, "top_p": 1e-4}),
        json!({"temperature": 2, "top_k": 1}),
        json!({"temperature": 1, "min_p": 1}),
    ] {
        case.check(&server.choice(case.completion(options.clone())).await, &options.to_string());
    }
    let sampled =
        async |top_k| server.choice(case.completion(json!({"temperature": 1, "seed": -3, "top_k": top_k}))).await;
    assert_eq!(sampled(1_000_000).await.ids, sampled(-1).await.ids);
}

#[tokio::test]
async fn presence_and_frequency_penalties_count_generated_tokens() {
    let (server, case) = (Server::of("llama", "--pp 2").await, case());
    let request = case.completion(json!({"max_tokens": 150, "logprobs": 20}));
    let plain = server.choice(request.clone()).await;
    for (presence, frequency) in [(0.7, 0.0), (0.0, 0.4), (-0.5, 0.3)] {
        let penalties = json!({"presence_penalty": presence, "frequency_penalty": frequency});
        let choice = server.choice(merged(request.clone(), penalties)).await;
        assert_ne!(choice.ids, plain.ids);
        for (position, logprobs) in choice.logprobs.iter().enumerate() {
            let score = |id: u32, logprob: f64| {
                let count = choice.ids[..position].iter().filter(|&&earlier| earlier == id).count() as f64;
                logprob - frequency * count - presence * count.min(1.0)
            };
            let chosen = score(choice.ids[position], logprobs.logprob);
            for id in logprobs.top_ids().filter(|&id| id <= 516) {
                assert!(score(id, logprobs.of(id).unwrap()) <= chosen + 1e-4, "token {position}: {id} was better");
            }
        }
    }
}

#[tokio::test]
async fn the_repetition_penalty_counts_the_prompt_too() {
    let (server, case) = (Server::of("llama", "").await, Reference::of("llama").case("tokens_200"));
    assert!(case.greedy_ids().iter().any(|id| case.prompt_ids.contains(id)));
    // The second round reads its prompt from the prefix cache.
    for _ in 0..2 {
        let choice = server.choice(case.completion(json!({"repetition_penalty": 1000}))).await;
        let mut seen: BTreeSet<u32> = case.prompt_ids.iter().copied().collect();
        assert!(choice.ids.iter().all(|&id| seen.insert(id)), "{:?}", choice.ids);
    }
}

#[tokio::test]
async fn a_bias_moves_the_choice_but_not_the_logprobs() {
    let (server, case) = (Server::of("llama", "--tp 2").await, case());
    let step = &case.greedy[0];
    let [best, second] = [step.top_ids[0], step.top_ids[1]];
    for (token, bias, rank) in [(best, -100.0, 1), (second, step.margin + 0.01, 1), (second, step.margin - 0.01, 0)] {
        let choice = server.choice(case.completion(json!({"logit_bias": {token.to_string(): bias}}))).await;
        assert_eq!(choice.ids[0], step.top_ids[rank]);
        assert!((choice.logprobs[0].logprob - step.top_logprobs[rank]).abs() < flotilla_tests::TOLERANCE);
    }
}

#[tokio::test]
async fn min_tokens_holds_off_the_end() {
    let (server, case) = (Server::of("llama", "").await, case());
    for (end, options) in [(516, json!({})), (40, json!({"stop_token_ids": [40]}))] {
        for min_tokens in [0, 5] {
            let eager = json!({"logit_bias": {end.to_string(): 100}, "ignore_eos": false, "min_tokens": min_tokens});
            let choice = server.choice(case.completion(merged(eager, options.clone()))).await;
            assert_eq!(choice.ids, [&case.greedy_ids()[..min_tokens], &[end]].concat());
            assert_eq!(choice.finish_reason, "stop");
        }
    }
}
