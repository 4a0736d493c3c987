//! `/v1/embeddings`, and prompts that are given as embeddings.

use std::fs;

use base64::{Engine, prelude::BASE64_STANDARD};
use flotilla_proto::v1;
use flotilla_tests::{COMPLETIONS, Case, Checkpoint, Choice, MODEL, Reference, Server, merged};
use safetensors::Dtype;
use serde_json::{Value, json};

const EMBEDDINGS: &str = "/v1/embeddings";
const TOLERANCE: f64 = 1e-4;

for_fixtures!([] one_worker: check_fixture(""); qwen2 "qwen2" olmo "olmo" granitemoe "granitemoe" qwen3_5_text "qwen3_5_text");
for_fixtures!([] tp2: check_fixture("--tp 2"); llama "llama" deepseek_v3 "deepseek_v3");
for_fixtures!([] pp2: check_fixture("--pp 2 --max-num-batched-tokens 4"); llama "llama" minicpm3 "minicpm3");
for_fixtures!([] dp_attention: check_fixture("--ep 2 --dp-attention"); qwen2_moe "qwen2_moe");
for_each_fixture!(#[ignore = "with the next two, it starts 75 servers"] llama_like: check_layouts());
for_fixtures!([#[ignore = "see above"]] dense: check_layouts();
    minicpm3 "minicpm3" minicpm3_published "minicpm3.published" olmo "olmo" olmo2 "olmo2" qwen3_5_text "qwen3_5_text");
for_each_expert_fixture!(#[ignore = "see above"] experts: check_layouts());

pub fn recorded(fixture: &str) -> (Case, Vec<f64>) {
    let case = Reference::of(fixture).cases.into_iter().find(|case| case.embedding.is_some()).unwrap();
    (case.clone(), case.embedding.unwrap())
}

pub async fn embed(server: &Server, request: Value) -> Vec<Vec<f64>> {
    let mut reply = server.post(EMBEDDINGS, request).await.ok();
    let entries = reply["data"].as_array_mut().unwrap().iter_mut().enumerate();
    let vectors = entries.map(|(index, entry)| {
        assert_eq!((&entry["index"], &entry["object"]), (&json!(index), &json!("embedding")));
        serde_json::from_value(entry["embedding"].take()).unwrap()
    });
    vectors.collect()
}

pub fn distance(found: &[f64], expected: &[f64]) -> f64 {
    assert_eq!(found.len(), expected.len());
    found.iter().zip(expected).map(|(found, expected)| (found - expected).abs()).fold(0.0, f64::max)
}

#[track_caller]
fn assert_close(found: &[f64], expected: &[f64]) {
    let distance = distance(found, expected);
    assert!(distance < TOLERANCE, "the vectors differ by {distance}");
}

fn normalised(vector: &[f64]) -> Vec<f64> {
    let length = vector.iter().map(|value| value * value).sum::<f64>().sqrt();
    vector.iter().map(|value| value / length).collect()
}

async fn check_fixture(fixture: &str, flags: &str) {
    let (server, (case, expected)) = (Server::of(fixture, flags).await, recorded(fixture));
    let vectors = embed(&server, json!({"input": [[9], case.prompt_ids, vec![7; 40], case.prompt_ids]})).await;
    println!("{fixture} {flags}: off by {:e}", distance(&vectors[1], &expected));
    assert_close(&vectors[1], &expected);
    assert_close(&vectors[3], &expected);
}

async fn check_layouts(fixture: &str) {
    for flags in ["", "--tp 2", "--pp 2"] {
        check_fixture(fixture, flags).await;
    }
}

#[tokio::test]
async fn every_option_over_http_and_grpc() {
    let (server, (case, expected)) = (Server::of("llama", "--max-model-len 64").await, recorded("llama"));
    let ask = |options| merged(json!({"input": case.prompt_ids}), options);
    let reply = server.post(EMBEDDINGS, ask(json!({"encoding_format": "base64", "user": "me"}))).await.ok();
    let tokens = case.prompt_ids.len();
    assert_eq!(reply["usage"], json!({"prompt_tokens": tokens, "total_tokens": tokens}));
    assert_eq!((&reply["object"], &reply["model"]), (&json!("list"), &json!(MODEL)));
    let bytes = BASE64_STANDARD.decode(reply["data"][0]["embedding"].as_str().unwrap()).unwrap();
    let decoded: Vec<_> = bytes.as_chunks().0.iter().map(|&bytes| f64::from(f32::from_le_bytes(bytes))).collect();
    assert_close(&decoded, &expected);
    assert_close(&embed(&server, ask(json!({"dimensions": 8}))).await[0], &normalised(&expected[..8]));

    let text = "Some words. ".repeat(50);
    let (ids, chat) = (server.tokenize(json!({"prompt": text})).await, json!([{"role": "user", "content": "Hi"}]));
    let turn = server.tokenize(json!({"messages": chat, "add_generation_prompt": false})).await;
    let of_ids = embed(&server, json!({"input": [&ids[..64], turn]})).await;
    assert_close(&embed(&server, json!({"input": [text], "truncate_prompt_tokens": -1})).await[0], &of_ids[0]);
    assert_close(&embed(&server, json!({"messages": chat})).await[0], &of_ids[1]);

    for (options, cause) in [
        (json!({"input": text}), "maximum context length is 64"),
        (json!({"input": []}), "`input`"),
        (json!({"input": null}), "`input`"),
        (json!({"dimensions": expected.len() + 1}), "dimensions"),
        (json!({"encoding_format": "int8"}), "int8"),
    ] {
        server.post(EMBEDDINGS, ask(options)).await.assert_error(400, &[cause]);
    }

    let inputs = vec![v1::Prompt { kind: Some(v1::prompt::Kind::TokenIds(v1::TokenIds { ids: case.prompt_ids })) }];
    let request = v1::EmbedRequest { inputs, dimensions: Some(8), ..Default::default() };
    let reply = crate::grpc::connect(&server).await.embed(request).await.unwrap().into_inner();
    let values: Vec<_> = reply.embeddings[0].values.iter().copied().map(f64::from).collect();
    assert_close(&values, &normalised(&expected[..8]));
    assert_eq!(reply.usage.unwrap().prompt_tokens as usize, tokens);
}

/// `llama` as sentence-transformers saves it: with no head, and no `model.` before its tensors' names.
fn sentence_transformer(pooling: Value, modules: &[&str]) -> Checkpoint {
    let checkpoint = Checkpoint::of("llama");
    checkpoint.edit_tensors(|tensors| {
        let bare = |(name, tensor): (String, _)| Some((name.strip_prefix("model.")?.to_owned(), tensor));
        *tensors = std::mem::take(tensors).into_iter().filter_map(bare).collect();
    });
    let module = |class| json!({"path": format!("1_{class}"), "type": format!("sentence_transformers.models.{class}")});
    checkpoint.write("modules.json", modules.iter().map(module).collect::<Value>().to_string());
    fs::create_dir(checkpoint.file("1_Pooling")).unwrap();
    checkpoint.write("1_Pooling/config.json", pooling.to_string());
    checkpoint
}

#[tokio::test]
async fn a_sentence_transformers_config_decides_the_pooling() {
    let last = json!({"pooling_mode_mean_tokens": false, "pooling_mode_lasttoken": true});
    let server = Server::start(&sentence_transformer(last, &["Transformer", "Pooling"]), "").await;
    let (case, expected) = recorded("llama");
    assert_close(&normalised(&embed(&server, json!({"input": case.prompt_ids})).await[0]), &expected);
    server.post(COMPLETIONS, json!({"prompt": "Hi"})).await.assert_error(400, &["/v1/embeddings"]);

    // Attention is causal, so each token's state is the last state of a prefix.
    let ids: Vec<u32> = (10..50).collect();
    let states = embed(&server, json!({"input": (1..=ids.len()).map(|end| &ids[..end]).collect::<Vec<_>>()})).await;
    let mean_of = |column| states.iter().map(|state| state[column]).sum::<f64>() / states.len() as f64;
    let mean: Vec<_> = (0..expected.len()).map(mean_of).collect();
    for (pooling, modules, flags, expected) in [
        (json!({"pooling_mode_mean_tokens": true}), &["Pooling"][..], "--pp 2", mean),
        (json!({"pooling_mode": "cls"}), &["Pooling", "Normalize"], "", normalised(&states[0])),
    ] {
        let flags = format!("--max-num-batched-tokens 13 {flags}");
        let server = Server::start(&sentence_transformer(pooling, modules), &flags).await;
        // The second time, its pages are in the prefix cache.
        for _ in 0..2 {
            embed(&server, json!({"input": [ids, ids]})).await.iter().for_each(|found| assert_close(found, &expected));
        }
    }

    let dense = Server::start(&sentence_transformer(json!({}), &["Transformer", "Dense"]), "").await;
    dense.post(EMBEDDINGS, json!({"input": "Hi"})).await.assert_error(400, &["modules.json", "Dense"]);
}

/// The rows of the checkpoint's embedding for these tokens.
fn looked_up(checkpoint: &Checkpoint, ids: &[u32]) -> Vec<Vec<f32>> {
    let mut rows = Vec::new();
    checkpoint.edit_tensors(|tensors| {
        let table = tensors["model.embed_tokens.weight"].converted(Dtype::F32);
        rows = table.pieces(&table.shape[1..]);
    });
    let row = |&id: &u32| rows[id as usize].bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    ids.iter().map(row).collect()
}

#[tokio::test]
async fn a_prompt_of_embeddings_gives_the_answer_of_its_tokens() {
    for (fixture, flags) in
        [("llama", "--tp 2 --pp 2 --max-num-batched-tokens 16"), ("granitemoe", ""), ("minicpm3", "")]
    {
        let checkpoint = Checkpoint::of(fixture);
        let scale = checkpoint.json("config.json")["scale_emb"].as_f64().unwrap_or(1.0) as f32;
        let cases = Reference::of(fixture).cases;
        let mut prompts: Vec<_> = cases.iter().map(|case| looked_up(&checkpoint, &case.prompt_ids)).collect();
        prompts.iter_mut().flatten().flatten().for_each(|value| *value *= scale);
        let server = Server::start(&checkpoint, flags).await;
        // Their fillers are the same tokens, so only their content keeps them apart in the prefix cache.
        for (case, rows) in cases.iter().zip(&prompts).cycle().take(cases.len() + 1) {
            let choice = server.choice(case.completion(json!({"prompt": "", "input_embeds": rows}))).await;
            case.check(&Choice { prompt_ids: case.prompt_ids.clone(), ..choice }, fixture);
        }
    }
}

#[tokio::test]
async fn a_prompt_of_embeddings_comes_in_each_form_and_survives_a_resume() {
    let (checkpoint, (case, _)) = (Checkpoint::of("llama"), recorded("llama"));
    let (rows, saved) =
        (looked_up(&checkpoint, &case.prompt_ids), include_bytes!("../fixtures/tensors/llama_prompt.pt"));
    let (server, saved) = (Server::start(&checkpoint, "").await, BASE64_STANDARD.encode(saved));
    for choice in server.choices(case.completion(json!({"prompt_embeds": [saved, saved]}))).await {
        assert_eq!(choice.ids, case.greedy_ids());
    }
    let greedy = json!({"temperature": 0, "max_new_tokens": case.greedy.len()});
    let native = server.post("/generate", json!({"input_embeds": rows, "sampling_params": greedy})).await.ok();
    assert_eq!(native["output_ids"], json!(case.greedy_ids()));

    let embeddings = v1::PromptEmbeddings { width: rows[0].len() as u32, values: rows.concat() };
    let prompts = vec![v1::Prompt { kind: Some(v1::prompt::Kind::Embeddings(embeddings)) }];
    let options = Some(v1::GenerationOptions { temperature: Some(0.0), return_token_ids: true, ..Default::default() });
    let reply = crate::grpc::connect(&server)
        .await
        .complete(v1::CompleteRequest { prompts, options, ..Default::default() })
        .await;
    assert_eq!(reply.unwrap().into_inner().choices[0].token_ids, case.greedy_ids()[..16]);

    for (request, cause) in [
        (json!({"prompt_embeds": "AAAA"}), "torch.save"),
        (json!({"prompt_embeds": saved, "echo": true}), "echo"),
        (json!({"input_embeds": [[1, 2]]}), "[1, 2]"),
        (json!({"input_embeds": [rows[0], [1]]}), "equally long"),
        (json!({"input_embeds": [vec![1e39; rows[0].len()]]}), "finite"),
    ] {
        server.post(COMPLETIONS, request).await.assert_error(400, &[cause]);
    }

    let long = json!({"max_tokens": 400, "temperature": 0, "ignore_eos": true, "return_token_ids": true});
    let undisturbed = server.choice(merged(long.clone(), json!({"prompt": case.prompt_ids}))).await;
    let stream = server.stream(merged(long, json!({"prompt_embeds": saved}))).await;
    server.workers[0].signal(libc::SIGKILL);
    assert_eq!(Choice::all_in(&stream.rest().await)[0].ids[..100], undisturbed.ids[..100]);
    assert_eq!(server.resumes().await, 1);
}
