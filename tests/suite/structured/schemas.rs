//! Sampled answers to twenty schemas, judged by Python's `jsonschema`.

use flotilla_tests::{Choice, Reference, SMOLLM2, Server, merged, run};
use futures::future::join_all;
use serde_json::{Map, Value, json};
use tokio::process::Command;

fn schemas() -> Map<String, Value> {
    serde_json::from_str(include_str!("schemas.json")).unwrap()
}

fn requests(options: &Value) -> impl Iterator<Item = Value> {
    schemas().into_iter().zip(1..).map(|((subject, schema), seed)| {
        let request = json!({
            "messages": [{"role": "user", "content": format!("Give {subject} as JSON.")}],
            "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
            "temperature": 1, "seed": seed, "return_token_ids": true,
        });
        merged(request, options.clone())
    })
}

/// With a victim, that worker is killed once every stream has opened, which it does with its first token.
async fn answers(server: &Server, options: &Value, victim: Option<usize>) -> Vec<Vec<Choice>> {
    let resumes = server.resumes().await;
    let streams = join_all(requests(options).map(|request| server.stream(request))).await;
    if let Some(victim) = victim {
        server.workers[victim].signal(libc::SIGKILL);
    }
    let answers = join_all(streams.into_iter().map(async |stream| Choice::all_in(&stream.rest().await))).await;
    let resumed = server.resumes().await - resumes;
    assert_eq!(resumed > 0, victim.is_some(), "{resumed} answers were resumed");

    let pairs = schemas().into_iter().zip(&answers).flat_map(|((_, schema), choices)| {
        choices.iter().filter(|choice| choice.finish_reason != "length").map(move |choice| json!([schema, choice.text]))
    });
    let (pairs, count) = (pairs.collect::<Vec<_>>(), answers.iter().flatten().count());
    println!("of {count} answers, {} ended by themselves and {resumed} were resumed", pairs.len());
    assert!(pairs.len() * 4 >= count * 3, "only {} of {count} answers ended by themselves", pairs.len());
    run(Command::new("python3").args(["-c", include_str!("validate.py")]), &json!(pairs).to_string()).await.success();
    answers
}

#[tokio::test]
async fn random_weights_keep_to_them_and_answer_alike_under_every_layout_and_after_a_kill() {
    let options = json!({"n": 2, "max_tokens": 150});
    let mut expected = None;
    for (flags, victim) in [("", None), ("--kv-pages 48", Some(0)), ("--tp 2 --pp 2", Some(3))] {
        let found = answers(&Server::of("llama", flags).await, &options, victim).await;
        let found: Vec<_> = found.into_iter().flatten().map(|choice| choice.ids).collect();
        // Rounding may settle a near-tie otherwise.
        let equal = found.iter().zip(expected.get_or_insert(found.clone())).filter(|(one, other)| one == other).count();
        assert!(equal + 1 >= found.len(), "{flags}: only {equal} of {} answers are the same", found.len());
    }
    answers(&Server::of("qwen2_moe", "--ep 2 --dp-attention").await, &json!({"max_tokens": 150}), None).await;
}

async fn check_smollm2(flags: &str, victim: Option<usize>) {
    let server = Server::launch(&mut Reference::of(SMOLLM2).serve_from_hub(flags)).await;
    let answers = answers(&server, &json!({"n": 10, "max_tokens": 64}), victim).await;
    assert_eq!(answers.iter().flatten().count(), 200);
}

#[tokio::test]
#[ignore = "it computes for a minute or more"]
async fn smollm2_keeps_to_them() {
    check_smollm2("--threads 2", None).await;
}

#[tokio::test]
#[ignore = "it computes for a minute or more"]
async fn smollm2_keeps_to_them_at_pp2_with_a_worker_killed() {
    check_smollm2("--pp 2", Some(1)).await;
}
