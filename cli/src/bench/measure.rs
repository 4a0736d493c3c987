//! Sends a workload once, and notes when each token arrives.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rand::Rng;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::workload::{Lengths, Workload};
use crate::client::{Client, error_message};

pub struct Run {
    /// From sending the first request to the end of the last answer.
    pub wall: Duration,
    pub answers: Vec<Answer>,
}

pub struct Answer {
    /// Of each event with tokens, since the run began. Never empty.
    pub arrivals: Vec<Duration>,
    pub output_tokens: usize,
    pub cached_tokens: usize,
}

#[derive(Deserialize)]
struct Event {
    choices: Option<Vec<IgnoredAny>>,
    usage: Option<Usage>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    #[serde(default)]
    prompt_tokens_details: Value,
}

/// One run's requests, with their bodies.
pub struct Prepared(Vec<(Lengths, Vec<u8>)>);

pub fn prepare(client: &Client, workload: &Workload, vocabulary: u32) -> Prepared {
    let mut models = workload.spread.iter().cycle();
    let request = |&lengths| (lengths, body(models.next().unwrap_or(&client.model), lengths, workload, vocabulary));
    Prepared(workload.requests.iter().map(request).collect())
}

/// Fails if any request does, or is answered with another number of tokens than it asked for.
pub async fn run(client: &Client, Prepared(prepared): Prepared) -> Result<Run> {
    let start = Instant::now();
    let mut requests = JoinSet::new();
    for (lengths, body) in prepared {
        let client = client.clone();
        requests.spawn(async move {
            let context = || format!("a request of {} tokens in and {} out", lengths.prompt, lengths.output);
            request(&client, body, lengths, start).await.with_context(context)
        });
    }
    let mut answers = Vec::with_capacity(requests.len());
    while let Some(answer) = requests.join_next().await {
        answers.push(answer??);
    }
    Ok(Run { wall: start.elapsed(), answers })
}

/// Fresh ids each time keep the prefix cache out of the figures.
fn body(model: &str, lengths: Lengths, workload: &Workload, vocabulary: u32) -> Vec<u8> {
    let mut random = rand::rng();
    let prompt: Vec<u32> = (0..lengths.prompt).map(|_| random.random_range(0..vocabulary)).collect();
    let mut body = json!({
        "model": model,
        "prompt": prompt,
        "max_tokens": lengths.output,
        "ignore_eos": true,
        "temperature": workload.temperature,
        // Spelled out, or the checkpoint's own defaults would change the work.
        "top_p": 1.0,
        "top_k": -1,
        "repetition_penalty": 1.0,
        "stream": true,
        "stream_options": {"include_usage": true},
    });
    workload.extra_body.iter().for_each(|(field, value)| body[field] = value.clone());
    body.to_string().into_bytes()
}

async fn request(client: &Client, body: Vec<u8>, asked: Lengths, start: Instant) -> Result<Answer> {
    let mut events = client.stream("completions", body).await?;
    let mut arrivals = Vec::with_capacity(asked.output + 1);
    let mut usage = None;
    while let Some(event) = events.next().await? {
        let arrival = start.elapsed();
        let event: Event = serde_json::from_slice(event).context("the server sent an event that is no completion")?;
        if let Some(error) = event.error {
            bail!("the server failed mid-answer: {}", error_message(&error));
        }
        if event.choices.is_some_and(|choices| !choices.is_empty()) {
            arrivals.push(arrival);
        }
        usage = event.usage.or(usage);
    }
    ensure!(!arrivals.is_empty(), "the server streamed no tokens");
    let usage = usage.context("the stream ended without usage; the server must honour stream_options.include_usage")?;
    ensure!(
        (usage.prompt_tokens, usage.completion_tokens) == (asked.prompt, asked.output),
        "the server counted {} tokens in and {} out; it must take token ids as they are, honour ignore_eos, and have \
         room for the whole sequence",
        usage.prompt_tokens,
        usage.completion_tokens
    );
    // Some servers send the finish reason in an event of its own.
    arrivals.truncate(asked.output);
    let cached_tokens = usage.prompt_tokens_details["cached_tokens"].as_u64().unwrap_or(0) as usize;
    Ok(Answer { arrivals, output_tokens: asked.output, cached_tokens })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::mock;

    fn workload() -> Workload {
        let requests = vec![Lengths { prompt: 20, output: 3 }, Lengths { prompt: 20, output: 5 }];
        let extra_body = [("top_k".to_owned(), json!(50))].into_iter().collect();
        Workload {
            name: "test".to_owned(),
            temperature: 1.0,
            requests,
            extra_body,
            spread: vec!["a".into(), "b".into()],
        }
    }

    fn answer(request: &Value, most_tokens: usize) -> Vec<Value> {
        let tokens = most_tokens.min(request["max_tokens"].as_u64().unwrap() as usize);
        let usage = json!({"prompt_tokens": request["prompt"].as_array().unwrap().len(), "completion_tokens": tokens});
        let mut events = vec![json!({"choices": [{"text": ""}], "usage": null}); tokens];
        events.push(json!({"choices": [{"text": "", "finish_reason": "length"}]}));
        events.push(json!({"choices": [], "usage": usage}));
        events
    }

    #[tokio::test]
    async fn each_token_is_timed_and_no_prompt_repeats() {
        let (client, requests) = mock::serve(|request| answer(request, usize::MAX)).await;
        for _ in 0..2 {
            let run = run(&client, prepare(&client, &workload(), 100)).await.unwrap();
            let mut counts: Vec<_> = run.answers.iter().map(|answer| answer.arrivals.len()).collect();
            counts.sort();
            assert_eq!(counts, [3, 5]);
        }
        let requests = requests.lock().unwrap();
        assert!(requests.iter().all(|request| request["ignore_eos"] == true && request["temperature"] == 1.0));
        assert!(requests.iter().all(|request| request["top_k"] == 50));
        assert!(requests.iter().all(|it| it["model"] == if it["max_tokens"] == 3 { "a" } else { "b" }));
        let prompt = |request: &Value| serde_json::from_value::<Vec<u32>>(request["prompt"].clone()).unwrap();
        let prompts: std::collections::HashSet<_> = requests.iter().map(prompt).collect();
        assert_eq!(prompts.len(), 4);
        assert!(prompts.iter().flatten().all(|&id| id < 100));
    }

    #[tokio::test]
    async fn one_bad_answer_fails_the_run() {
        type Server = fn(&Value) -> Vec<Value>;
        let servers: [(Server, &str); 3] = [
            (|request| answer(request, 4), "counted 20 tokens in and 4 out"),
            (|_| vec![json!({"choices": [{"text": "a"}]})], "without usage"),
            (|_| vec![json!({"error": {"message": "a worker died"}})], "a worker died"),
        ];
        for (server, cause) in servers {
            let (client, _) = mock::serve(server).await;
            let error = run(&client, prepare(&client, &workload(), 100)).await.err().unwrap();
            assert!(format!("{error:#}").contains(cause), "{error:#}");
        }
    }
}
