//! SGLang's `/generate`.

use super::*;

const GENERATE: &str = "/generate";

#[tokio::test]
async fn an_answer_has_sglangs_shape_and_a_stream_repeats_its_start() {
    let stage = Stage::new().await;
    let sampling = json!({"max_new_tokens": 9, "sampling_seed": 5, "stop": "c", "no_stop_trim": true,
        "forced_token_ids": ids("abc")});
    let body = json!({"input_ids": ids("ABC"), "sampling_params": sampling, "rid": "mine", "return_logprob": true,
        "logprob_start_len": 1, "top_logprobs_num": 1});
    let mut whole = stage.post(GENERATE, body.clone()).await;
    assert_eq!(stage.coordinator.calls()[0].sampling.as_ref().unwrap().seed, 5);
    assert!(whole["meta_info"]["e2e_latency"].take().is_f64());
    let top = json!([[-0.25, 0xE0, null]]);
    let meta_info = json!({
        "id": "mine",
        "finish_reason": {"type": "stop", "matched": "c"},
        "prompt_tokens": 3,
        "completion_tokens": 3,
        "cached_tokens": scripted::CACHED_TOKENS,
        "e2e_latency": null,
        "input_token_logprobs": [[null, 66, null], [-67.0, 67, null]],
        "output_token_logprobs": [[-97.0, 97, null], [-98.0, 98, null], [-99.0, 99, null]],
        "input_top_logprobs": [null, top],
        "output_top_logprobs": [top, top, top],
    });
    assert_eq!(whole, json!({"text": "abc", "output_ids": ids("abc"), "meta_info": meta_info}));

    let mut chunks = stage.stream(GENERATE, body).await;
    assert_eq!(chunks.iter().map(|chunk| &chunk["text"]).collect::<Vec<_>>(), ["a", "ab", "abc"]);
    assert_eq!(chunks[0]["meta_info"]["finish_reason"], Value::Null);
    chunks[2]["meta_info"]["e2e_latency"].take();
    assert_eq!(chunks[2], whole);
}

#[tokio::test]
async fn several_prompts_or_answers_come_as_a_list() {
    let stage = Stage::thinker().await;
    let answers = stage.post(GENERATE, json!({"text": ["a"]})).await;
    assert_eq!(answers[0]["meta_info"]["finish_reason"], json!({"type": "length", "length": 128}));
    let sampling = json!({"n": 2, "max_new_tokens": 1});
    let body = json!({"text": ["a", "bb"], "sampling_params": [sampling, sampling]});
    let answers = stage.post(GENERATE, body.clone()).await;
    let counts = answers.as_array().unwrap().iter().map(|answer| &answer["meta_info"]["prompt_tokens"]);
    assert_eq!(counts.collect::<Vec<_>>(), [2, 2, 3, 3]);
    let mut indices: Vec<_> =
        stage.stream(GENERATE, body).await.iter().map(|chunk| chunk["index"].as_u64().unwrap()).collect();
    indices.sort_unstable();
    assert_eq!(indices, [0, 1, 2, 3]);
}

#[tokio::test]
async fn what_cannot_be_honoured_is_refused_under_sglangs_name() {
    let stage = Stage::new().await;
    for (fields, param) in [
        (json!({"input_ids": [1]}), "text"),
        (json!({"text": "a".repeat(100)}), "text"),
        (json!({"token_ids_logprob": [1]}), "token_ids_logprob"),
        (json!({"lora_path": ["a", "b"]}), "lora_path"),
        (json!({"sampling_params": {"stop_regex": "a"}}), "sampling_params.stop_regex"),
        (json!({"sampling_params": {"max_new_tokens": -1}}), "max_new_tokens"),
        (json!({"sampling_params": {"regex": "("}}), "sampling_params.regex"),
        (json!({"sampling_params": [{"n": 1}, {"n": 2}]}), "sampling_params"),
    ] {
        let body = merged(json!({"text": "a"}), fields).to_string();
        assert_eq!(error_of(stage.send(GENERATE, body).await, 400).await["param"], param);
    }
}
