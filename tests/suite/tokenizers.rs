//! Checkpoints without `tokenizer.json`, against what `tiktoken` and `sentencepiece` make of the same files.

use flotilla_tests::{CHAT, Checkpoint, Hub, REPOSITORY, Server, assert_names, serve};
use serde_json::{Value, json};

const CONFIG: &str = "tokenizer_config.json";
/// Of the tiktoken fixtures, and so the id of their first special token.
const RANKS: u32 = 336;

for_fixtures!([] recorded: check_recorded();
    qwen "qwen" phi3small "phi3small" bpe "bpe" unigram "unigram" unigram_normalised "unigram_normalised");

fn with_tokenizer(name: &str) -> (Checkpoint, Vec<Value>) {
    let checkpoint = Checkpoint::of("qwen");
    let cases = checkpoint.use_tokenizer(name);
    (checkpoint, cases)
}

async fn bare(server: &Server, text: &str) -> Vec<u32> {
    server.tokenize(json!({"prompt": text, "add_special_tokens": false})).await
}

async fn check_recorded(name: &str) {
    let (checkpoint, cases) = with_tokenizer(name);
    let server = Server::start(&checkpoint, "").await;
    assert!(cases.len() > 10);
    for case in cases {
        let ids = bare(&server, case["text"].as_str().unwrap()).await;
        assert_eq!(json!(ids), case["ids"], "{}", case["text"]);
        if let Some(decoded) = case["decoded"].as_str() {
            assert_eq!(server.detokenize(&ids).await, decoded);
        }
    }
}

#[tokio::test]
async fn the_first_qwen_chats_only_if_its_generation_config_says_chatml() {
    let (checkpoint, _) = with_tokenizer("qwen");
    let messages = json!([{"role": "user", "content": "Hi"}]);
    checkpoint.write("generation_config.json", json!({"chat_format": "raw"}).to_string());
    let base = Server::start(&checkpoint, "").await;
    base.post(CHAT, json!({"messages": messages})).await.assert_error(400, &["template"]);

    checkpoint.write("generation_config.json", json!({"chat_format": "chatml", "eos_token_id": RANKS}).to_string());
    let server = Server::start(&checkpoint, "").await;
    let request = json!({"messages": messages, "forced_token_ids": [72, RANKS + 2, 73], "max_tokens": 3, "return_token_ids": true});
    let choice = server.choice(request).await;
    assert_eq!((choice.text.as_str(), choice.finish_reason.as_str()), ("H", "stop"));
    assert_eq!(
        server.detokenize(&choice.prompt_ids).await,
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    );
}

#[tokio::test]
async fn the_tokenizer_config_decides_on_bos_and_on_the_space_after_an_added_token() {
    let (checkpoint, _) = with_tokenizer("bpe");
    let added = json!({"490": {"content": "<|turn|>", "special": true}});
    for (changes, expected) in [
        (json!({}), "<s> the<|turn|> end"),
        (json!({"legacy": false, "tokenizer_class": "LlamaTokenizer"}), "<s> the<|turn|>end"),
        (json!({"add_bos_token": false}), "the<|turn|> end"),
        (json!({"tokenizer_class": "Ernie4_5_Tokenizer"}), "the<|turn|> end"),
    ] {
        checkpoint.write(CONFIG, json!({"added_tokens_decoder": added}).to_string());
        checkpoint.set(CONFIG, changes);
        let server = Server::start(&checkpoint, "").await;
        let ids = server.tokenize(json!({"prompt": "the<|turn|>end"})).await;
        assert!(ids.contains(&490), "{ids:?}");
        assert_eq!(server.detokenize(&ids).await, expected);
    }
}

#[tokio::test]
async fn these_files_come_from_the_hub_too() {
    for name in ["phi3small", "unigram"] {
        let ((checkpoint, cases), hub, cache) =
            (with_tokenizer(name), Hub::start().await, tempfile::tempdir().unwrap());
        hub.publish("main", &checkpoint);
        let mut command = serve(REPOSITORY, "");
        let server = Server::launch(command.env("HF_ENDPOINT", &hub.endpoint).env("HF_HUB_CACHE", cache.path())).await;
        let case = cases.last().unwrap();
        assert_eq!(json!(bare(&server, case["text"].as_str().unwrap()).await), case["ids"]);
    }
}

#[tokio::test]
async fn a_damaged_file_is_named() {
    for (name, file, cause) in [("qwen", "qwen.tiktoken", "byte"), ("bpe", "tokenizer.model", "SentencePiece")] {
        let (checkpoint, _) = with_tokenizer(name);
        let whole = checkpoint.read(file);
        let lines = whole.split_inclusive(|&byte| byte == b'\n');
        checkpoint.write(file, lines.take(100).flatten().copied().collect::<Vec<_>>());
        assert_names(&Server::refusal(&mut serve(checkpoint.path(), "")).await, &[file, cause]);
    }
}
