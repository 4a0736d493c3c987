//! Checkpoints as they are published and saved: each form gives the same answers.

use flotilla_tests::{CHAT, COMPLETIONS, Checkpoint, Reference, Server, TOLERANCE, serve};
use safetensors::Dtype;
use serde_json::{Value, json};

const CONFIG: &str = "config.json";
const GENERATION: &str = "generation_config.json";

async fn assert_same_answers(checkpoint: &Checkpoint, fixture: &str, flags: &str) {
    Server::start(checkpoint, flags).await.assert_answers_of(fixture).await;
}

#[tokio::test]
async fn weights_may_be_float16_or_float32() {
    for (dtype, name) in [(Dtype::F16, "float16"), (Dtype::F32, "float32")] {
        let checkpoint = Checkpoint::of("qwen2");
        checkpoint.edit_tensors(|tensors| tensors.values_mut().for_each(|tensor| *tensor = tensor.converted(dtype)));
        checkpoint.set(CONFIG, json!({"dtype": name}));
        assert_same_answers(&checkpoint, "qwen2", "").await;
        assert_same_answers(&checkpoint, "qwen2", "--tp 3").await;
    }
}

#[tokio::test]
async fn weights_may_be_sharded_and_of_mixed_types() {
    let checkpoint = Checkpoint::of("qwen2");
    checkpoint.edit_tensors(|tensors| {
        for (tensor, dtype) in tensors.values_mut().zip([Dtype::F32, Dtype::BF16, Dtype::F16].into_iter().cycle()) {
            *tensor = tensor.converted(dtype);
        }
    });
    checkpoint.shard(4);
    assert_same_answers(&checkpoint, "qwen2", "--tp 2 --pp 2").await;
}

#[tokio::test]
async fn a_tied_head_works_across_stages_even_if_it_is_also_stored() {
    let checkpoint = Checkpoint::of("qwen2");
    checkpoint.edit_tensors(|tensors| {
        tensors.insert("lm_head.weight".into(), tensors["model.embed_tokens.weight"].clone());
    });
    assert_same_answers(&checkpoint, "qwen2", "--pp 4").await;
}

#[tokio::test]
async fn rope_and_dtype_may_be_spelled_in_any_dialect() {
    for type_keys in [&["type"][..], &["rope_type"], &["type", "rope_type"]] {
        let checkpoint = Checkpoint::of("llama");
        let Value::Object(mut scaling) = checkpoint.take(CONFIG, "rope_parameters") else { panic!() };
        let (kind, base) = (scaling.remove("rope_type").unwrap(), scaling.remove("rope_theta").unwrap());
        scaling.extend(type_keys.iter().map(|&key| (key.to_owned(), kind.clone())));
        checkpoint.set(CONFIG, json!({"rope_scaling": scaling, "rope_theta": base, "torch_dtype": "bfloat16"}));
        assert_same_answers(&checkpoint, "llama", "").await;
    }

    // This base is not the default, so an engine that missed it would show.
    let checkpoint = Checkpoint::of("qwen3");
    checkpoint.take(CONFIG, "rope_parameters");
    checkpoint.take(CONFIG, "dtype");
    checkpoint.set(CONFIG, json!({"rope_theta": 1_000_000, "rope_scaling": null}));
    assert_same_answers(&checkpoint, "qwen3", "").await;
}

#[tokio::test]
async fn linear_and_yarn_ropes_and_biases_give_their_recorded_answers() {
    for fixture in ["llama.b", "qwen2.b"] {
        for flags in ["", "--tp 3 --pp 2"] {
            Server::of(fixture, flags).await.assert_answers_of(fixture).await;
        }
    }
}

#[tokio::test]
async fn files_may_have_a_byte_order_mark_and_windows_line_ends() {
    let checkpoint = Checkpoint::of("llama");
    checkpoint.shard(2);
    let index = "model.safetensors.index.json";
    for file in [CONFIG, GENERATION, index, "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
        let text = String::from_utf8(checkpoint.read(file)).unwrap();
        checkpoint.write(file, format!("\u{feff}{}", text.replace('\n', "\r\n")));
    }
    let server = Server::start(&checkpoint, "").await;
    let case = Reference::of("llama").case("chat");
    case.check(&server.choice(case.chat(json!({}))).await, "from files saved on Windows");
}

#[tokio::test]
async fn a_relative_folder_is_served_under_the_name_given() {
    let checkpoint = Checkpoint::of("llama");
    let mut command = flotilla_tests::flotilla("serve . --port 0 --grpc-port 0 --device cpu");
    let server = Server::launch(command.current_dir(checkpoint.path())).await;
    assert_eq!(server.get("/v1/models").await.ok()["data"][0]["id"], ".");
    let case = Reference::of("llama").case("tokens_7");
    case.check(&server.choice(case.completion(json!({"model": "."}))).await, "from a relative folder");
}

#[tokio::test]
async fn generation_stops_at_every_end_token_that_any_file_names() {
    // The tokenizer's own is 516.
    for (in_config, in_generation, ends) in [
        (json!(300), json!([301, 302]), vec![300, 301, 302, 516]),
        (json!([300, 301]), json!(null), vec![300, 301, 516]),
        (json!(null), json!(302), vec![302, 516]),
    ] {
        let checkpoint = Checkpoint::of("llama");
        checkpoint.set(CONFIG, json!({"eos_token_id": in_config}));
        checkpoint.set(GENERATION, json!({"eos_token_id": in_generation}));
        let server = Server::start(&checkpoint, "").await;
        for token in [300, 301, 302, 516] {
            let request = json!({"prompt": "A", "max_tokens": 3, "forced_token_ids": [32, token, 33]});
            let choice = server.choice(request).await;
            let expected = if ends.contains(&token) { ("stop", 2) } else { ("length", 3) };
            assert_eq!(choice.finish_reason, expected.0, "{token} with {ends:?}");
            assert_eq!(choice.usage["completion_tokens"], expected.1);
        }
    }
}

#[tokio::test]
async fn the_checkpoints_sampling_defaults_apply_until_a_request_overrides_them() {
    let case = Reference::of("llama").case("tokens_7");
    for (defaults, overrides) in [
        (json!({"do_sample": true, "temperature": 1.5, "top_k": 1}), json!({"top_k": -1})),
        (json!({"do_sample": true, "temperature": 1.5, "top_p": 0.001}), json!({"top_p": 1})),
        (json!({"do_sample": true, "temperature": 0.00001}), json!({"temperature": 1.5})),
    ] {
        let checkpoint = Checkpoint::of("llama");
        checkpoint.set(GENERATION, defaults);
        let server = Server::start(&checkpoint, "").await;
        let request = case.completion(json!({"temperature": null, "seed": 1}));
        case.check(&server.choice(request.clone()).await, "with the checkpoint's defaults");
        assert_ne!(server.choice(flotilla_tests::merged(request, overrides)).await.ids, case.greedy_ids());
    }
}

#[tokio::test]
async fn rows_of_the_head_that_have_no_token_are_scored_but_never_sampled() {
    // The tokenizer ends at 516. Row 530 becomes a copy of the row that wins the first step.
    let case = Reference::of("llama").case("tokens_7");
    let winner = case.greedy[0].id;
    let checkpoint = Checkpoint::of("llama");
    checkpoint.edit_tensors(|tensors| {
        let head = tensors.get_mut("lm_head.weight").unwrap();
        let row = head.bytes.len() / head.shape[0];
        head.bytes.copy_within(winner as usize * row..(winner as usize + 1) * row, 530 * row);
    });
    for flags in ["", "--tp 3"] {
        let server = Server::start(&checkpoint, flags).await;
        let choices = server.choices(case.completion(json!({"max_tokens": 1, "n": 64, "temperature": 0.2}))).await;
        assert!(choices.iter().all(|choice| choice.ids[0] <= 516));
        let logprobs = &choices[0].logprobs[0];
        let (own, twin) = (logprobs.of(winner).unwrap(), logprobs.of(530).unwrap());
        let halved = case.greedy[0].logprob - case.greedy[0].logprob.exp().ln_1p();
        assert!((own - halved).abs() < TOLERANCE && (twin - halved).abs() < TOLERANCE, "{logprobs:?}");
    }
}

#[tokio::test]
async fn dummy_weights_need_only_a_config() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(CONFIG), Checkpoint::of("qwen3").read(CONFIG)).unwrap();
    let server = Server::launch(&mut serve(folder.path(), "--load-format dummy --tp 2 --pp 2")).await;

    let request = json!({"prompt": [5, 543, 7], "max_tokens": 32, "ignore_eos": true, "return_token_ids": true});
    let mut choice = server.choice(flotilla_tests::merged(request, json!({"logprobs": 1, "seed": 1}))).await;
    assert_eq!(choice.ids.len(), 32);
    assert!(choice.logprobs.iter().all(|token| token.logprob.is_finite() && token.logprob < 0.0));
    choice.ids.dedup();
    assert!(choice.ids.len() > 16, "{:?}", choice.ids);

    server.post(COMPLETIONS, json!({"prompt": "text"})).await.assert_error(400, &["tokenizer"]);
    server.post(CHAT, json!({"messages": [{"role": "user", "content": "Hi"}]})).await.assert_error(400, &[]);
}
