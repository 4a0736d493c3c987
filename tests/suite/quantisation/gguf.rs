//! GGUF as users come by it: a file among others, a name on the Hub, or a download that went wrong.

use flotilla_tests::{Checkpoint, Hub, REPOSITORY, Server, assert_names, fixture_file, flotilla, run, serve};
use serde_json::{Value, json};
use tokio::process::Command;

use super::assert_recorded;

const FILE: &str = "model.gguf";
const FIXTURE: &str = "gguf_qwen2";

/// Overwrites what lies `skipped` bytes after the first place where the file has this text.
fn patched(checkpoint: &Checkpoint, text: &str, skipped: usize, new: &[u8]) -> Vec<u8> {
    let mut bytes = checkpoint.read(FILE);
    let end = bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap() + text.len();
    bytes[end + skipped..][..new.len()].copy_from_slice(new);
    bytes
}

#[tokio::test]
async fn a_file_ignores_its_neighbours_and_may_be_a_link() {
    let checkpoint = Checkpoint::of(FIXTURE);
    std::fs::rename(checkpoint.file(FILE), checkpoint.file("blob")).unwrap();
    std::os::unix::fs::symlink("blob", checkpoint.file(FILE)).unwrap();
    checkpoint.write("other.gguf", "");
    assert_names(&Server::refusal(&mut serve(checkpoint.path(), "")).await, &[FILE, "other.gguf"]);

    for other in ["config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"] {
        checkpoint.write(other, "of another model");
    }
    assert_recorded(&Server::launch(&mut serve(checkpoint.file(FILE), "")).await, FIXTURE).await;
}

#[tokio::test]
async fn a_file_on_the_hub_is_planned_by_its_header_and_served_by_its_name_or_its_type() {
    const PUBLISHED: &str = "tiny-Q8_0.gguf";
    let (checkpoint, hub, cache) = (Checkpoint::of(FIXTURE), Hub::start().await, tempfile::tempdir().unwrap());
    std::fs::rename(checkpoint.file(FILE), checkpoint.file(PUBLISHED)).unwrap();
    let commit = hub.publish("main", &checkpoint);
    let at_hub = |mut command: Command| {
        command.env("HF_ENDPOINT", &hub.endpoint).env("HF_HUB_CACHE", cache.path()).env_remove("HF_HUB_OFFLINE");
        command
    };
    let by_name = format!("{REPOSITORY}/{PUBLISHED}");
    run(&mut at_hub(flotilla(&format!("plan {by_name} --workers 1x1x80GiB"))), "").await.success();
    assert!(!cache.path().join("models--acme--tiny/blobs").exists(), "planning downloaded the weights");

    assert_recorded(&Server::launch(&mut at_hub(serve(&by_name, "--pp 2"))).await, FIXTURE).await;
    let mut offline = at_hub(serve(format!("{REPOSITORY}:q8_0"), ""));
    assert_recorded(&Server::launch(offline.env("HF_HUB_OFFLINE", "1")).await, FIXTURE).await;
    assert_eq!(hub.downloads(&commit, PUBLISHED), 2, "once for the header, and once whole");

    assert_names(&Server::refusal(&mut at_hub(serve(format!("{REPOSITORY}:Q4_K_M"), ""))).await, &["tiny-Q4_K_M.gguf"]);
    assert_names(&Server::refusal(&mut at_hub(serve(REPOSITORY, ""))).await, &["acme/tiny/FILE.gguf"]);
}

#[tokio::test]
async fn each_kind_of_tokenizer_gives_the_ids_of_llama_cpp() {
    let cases: Vec<Value> = serde_json::from_slice(&fixture_file("tokenizers/gguf/expected.json")).unwrap();
    let checkpoint = Checkpoint::of(FIXTURE);
    for cases in cases.chunk_by(|one, other| one["file"] == other["file"]) {
        checkpoint.write(FILE, fixture_file(&format!("tokenizers/gguf/{}", cases[0]["file"].as_str().unwrap())));
        let server = Server::start(&checkpoint, "--load-format dummy").await;
        for case in cases {
            assert_eq!(json!(server.tokenize(json!({"prompt": case["text"]})).await), case["ids"], "{case}");
        }
    }
}

#[tokio::test]
async fn a_damaged_or_unsupported_file_is_named_with_the_cause() {
    let checkpoint = Checkpoint::of(FIXTURE);
    let whole = checkpoint.read(FILE);
    // A string follows its type and its length, and a matrix's type its number of axes and their sizes.
    let (to_text, to_type) = (4 + 8, 4 + 2 * 8);
    for (bytes, causes) in [
        (whole[..whole.len() - 100].to_vec(), ["truncated", "download"]),
        (whole[..1000].to_vec(), ["truncated", "header"]),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), ["pointer", "git lfs pull"]),
        (b"<html>".to_vec(), ["not a GGUF file", "download"]),
        (patched(&checkpoint, "general.architecture", to_text, b"gemma"), ["gemma", "qwen3moe"]),
        (patched(&checkpoint, "tokenizer.ggml.pre", to_text, b"bloom"), ["bloom", "llama-bpe"]),
        (patched(&checkpoint, "blk.0.attn_q.weight", to_type, &[23]), ["IQ4_XS", "blk.0.attn_q.weight"]),
        // Its bytes would also pass for Q4_0.
        (patched(&checkpoint, "blk.0.attn_q.weight", to_type, &[2]), ["does not start where", "download"]),
    ] {
        checkpoint.write(FILE, bytes);
        let complaint = Server::refusal(&mut serve(checkpoint.file(FILE), "")).await;
        assert_names(&complaint, &[FILE, causes[0], causes[1]]);
    }
}
