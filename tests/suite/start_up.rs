//! What cannot be served is refused at start-up, with its cause.

use axum::http::StatusCode;
use flotilla_tests::{Checkpoint, Server, assert_names, flotilla, serve};
use serde_json::json;
use tokio::net::TcpListener;

const WEIGHTS: &str = "model.safetensors";

async fn assert_refused(flags: &str, damage: impl FnOnce(&Checkpoint), causes: &[&str]) {
    let checkpoint = Checkpoint::of("llama");
    damage(&checkpoint);
    assert_names(&Server::refusal(&mut serve(checkpoint.path(), flags)).await, causes);
}

#[tokio::test]
async fn damaged_weights_are_named_with_the_cure() {
    let truncate = |checkpoint: &Checkpoint| {
        let shard = &checkpoint.shard(3)[1];
        let bytes = checkpoint.read(shard);
        checkpoint.write(shard, &bytes[..bytes.len() - 100]);
    };
    assert_refused("", truncate, &["model-00002-of-00003.safetensors", "download"]).await;
    assert_refused("", |it| it.remove(&it.shard(3)[2]), &["model-00003-of-00003.safetensors"]).await;

    let pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 1234\n", "0".repeat(64));
    assert_refused("", |it| it.write(WEIGHTS, pointer), &[WEIGHTS, "git lfs pull"]).await;
    assert_refused("", |it| it.write(WEIGHTS, ""), &[WEIGHTS]).await;
    assert_refused("", |it| it.write(WEIGHTS, [0xFF; 64]), &[WEIGHTS]).await;
    assert_refused("", |it| it.remove(WEIGHTS), &["safetensors"]).await;
}

#[tokio::test]
async fn a_missing_unknown_or_misshapen_tensor_is_named() {
    let (used, unknown) = ("model.layers.3.mlp.up_proj.weight", "model.layers.3.mlp.mystery.weight");
    for flags in ["", "--tp 2 --pp 2"] {
        assert_refused(flags, |it| it.edit_tensors(|tensors| drop(tensors.remove(used))), &[used]).await;
        let add =
            |it: &Checkpoint| it.edit_tensors(|tensors| drop(tensors.insert(unknown.into(), tensors[used].clone())));
        assert_refused(flags, add, &[unknown]).await;
        let reshape = |it: &Checkpoint| it.edit_tensors(|tensors| tensors.get_mut(used).unwrap().shape = vec![64, 256]);
        assert_refused(flags, reshape, &[used, "256"]).await;
    }
}

#[tokio::test]
async fn a_config_that_cannot_be_honoured_is_refused() {
    for (changes, cause) in [
        (json!({"rope_parameters": {"rope_type": "spiral", "rope_theta": 10000}}), "spiral"),
        (json!({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}), "gpt2"),
        (json!({"hidden_act": "gelu"}), "gelu"),
        (json!({"num_attention_heads": 0}), "num_attention_heads"),
        (json!({"num_key_value_heads": 3}), "num_key_value_heads"),
        (json!({"hidden_size": "wide"}), "hidden_size"),
        (json!({"quantization_config": {"quant_method": "bitsandbytes"}}), "quant"),
    ] {
        assert_refused("", |it| it.set("config.json", changes), &[cause]).await;
    }
    for file in ["config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"] {
        assert_refused("", |it| it.write(file, "{\"cut\": "), &[file]).await;
    }
    assert_refused("", |it| it.remove("config.json"), &["config.json"]).await;
}

#[tokio::test]
async fn flags_that_cannot_be_honoured_are_refused() {
    for (flags, causes) in [
        ("--tp 5", &["5", "4"][..]),
        ("--pp 5", &["5", "4"]),
        ("--tp 0", &["--tp"]),
        ("--max-model-len 5000", &["5000", "4096"]),
        ("--max-num-seqs 0", &["--max-num-seqs"]),
        ("--gpu-memory-utilization 1.5", &["1.5"]),
        ("--dtype int4", &["int4"]),
        ("--device tpu", &["tpu"]),
        ("--device cuda:99", &["cuda"]),
    ] {
        assert_refused(flags, |_| {}, causes).await;
    }
}

#[tokio::test]
async fn a_port_in_use_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    for flag in ["--port", "--grpc-port"] {
        assert_refused(&format!("{flag} {port}"), |_| {}, &[&port]).await;
    }
}

#[tokio::test]
async fn a_missing_folder_is_named() {
    let parent = tempfile::tempdir().unwrap();
    assert_names(&Server::refusal(&mut serve(parent.path().join("absent"), "")).await, &["absent"]);
}

#[tokio::test]
async fn a_repository_that_the_hub_withholds_is_explained() {
    for (status, code, offline, causes) in [
        (StatusCode::UNAUTHORIZED, "GatedRepo", "0", &["someone/model", "gated", "HF_TOKEN"][..]),
        (StatusCode::NOT_FOUND, "RepoNotFound", "0", &["someone/model"]),
        (StatusCode::INTERNAL_SERVER_ERROR, "", "1", &["someone/model", "HF_HUB_OFFLINE"]),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let hub = axum::Router::new().fallback(async move || (status, [("x-error-code", code)], "{}"));
        tokio::spawn(axum::serve(listener, hub).into_future());

        let home = tempfile::tempdir().unwrap();
        let mut command = serve("someone/model", "");
        command.env("HF_ENDPOINT", endpoint).env("HF_HUB_OFFLINE", offline).env("HF_HOME", home.path());
        command.env_remove("HF_HUB_CACHE").env_remove("HF_TOKEN").env_remove("HF_TOKEN_PATH");
        assert_names(&Server::refusal(&mut command).await, causes);
    }
}

#[tokio::test]
async fn options_may_come_from_variables_and_other_engines_spellings() {
    let checkpoint = Checkpoint::of("llama");
    let mut command = flotilla("serve --tensor-parallel-size 2 --context-length 300");
    command.arg(checkpoint.path()).envs([
        ("FLOTILLA_PORT", "0"),
        ("FLOTILLA_GRPC_PORT", "0"),
        ("FLOTILLA_DEVICE", "cpu"),
        ("FLOTILLA_PP", "2"),
        ("FLOTILLA_SERVED_MODEL_NAME", "a \"quoted\" name"),
    ]);
    let server = Server::launch(&mut command).await;
    assert_eq!(server.workers.len(), 4);
    let model = &server.get("/v1/models").await.ok()["data"][0];
    assert_eq!((&model["id"], &model["max_model_len"]), (&json!("a \"quoted\" name"), &json!(300)));

    server.choice(json!({"model": model["id"], "prompt": "Hi"})).await;
    assert!(!server.get("/metrics").await.text.contains("a \"quoted\""), "a label is not escaped");
}
