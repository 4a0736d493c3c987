//! Qwen3.5, pictures, two stages, speculation, a JSON schema and a killed worker, all at once.

use flotilla_tests::{Checkpoint, Choice, Reference, Server};
use serde_json::{Value, json};

use super::{FIXED, Pair, assert_same, counts};

for_fixtures!([] drafter: check(); mtp "mtp" ngram "ngram");

/// The vision fixture, with the head of the text one.
fn illustrated_with_head() -> Checkpoint {
    let (checkpoint, mut head) = (Checkpoint::of("qwen3_5"), Vec::new());
    Checkpoint::of("qwen3_5_mtp")
        .edit_tensors(|all| head.extend(all.clone().into_iter().filter(|it| it.0.starts_with("mtp."))));
    checkpoint.edit_tensors(|tensors| tensors.extend(head));
    let mut config = checkpoint.json("config.json");
    config["text_config"]["mtp_num_hidden_layers"] = json!(1);
    checkpoint.set("config.json", config);
    checkpoint
}

async fn check(drafter: &'static str) {
    let pair = Pair { target: illustrated_with_head(), draft: Err(drafter) };
    let flags = format!("{FIXED} --pp 2");
    let (plain, server) = tokio::join!(Server::of("qwen3_5", ""), pair.serve(&flags));
    let items = json!({"enum": ["a ferry at the north pier", "a ferry at the south pier"]});
    let schema = json!({"type": "array", "minItems": 30, "maxItems": 30, "items": items});
    let request = Reference::of("qwen3_5").case("two_images").chat(json!({
        "response_format": {"type": "json_schema", "json_schema": {"name": "sights", "schema": schema}},
        "chat_template_kwargs": {"enable_thinking": false},
        "ignore_eos": false,
        "max_tokens": 2000,
        "temperature": 0.8,
        "seed": 3,
        "stream_options": {"include_usage": true},
    }));
    let expected = Choice::all_in(&plain.stream(request.clone()).await.rest().await).remove(0);
    assert_eq!(serde_json::from_str::<Vec<Value>>(&expected.text).unwrap().len(), 30, "{}", expected.text);

    let mut events = server.stream(request).await;
    let mut chunks = vec![events.next().await.unwrap(), events.next().await.unwrap(), events.next().await.unwrap()];
    server.workers[1].signal(libc::SIGKILL);
    chunks.extend(events.rest().await);
    assert_eq!(server.resumes().await, 1);
    assert_same(&Choice::all_in(&chunks)[0], &expected, drafter);
    // The head was made for another model, so it exercises rejection; lookup is often right.
    let [_, drafted, accepted] = counts(&server).await;
    assert!(drafted > accepted && (drafter == "mtp" || accepted > 50.0), "{accepted} of {drafted}");
}
