//! From tokens to text: split characters, spaces and stop strings. Forced tokens script each answer.

use flotilla_tests::{Checkpoint, Choice, Server, merged};
use serde_json::{Map, Value, json};

const WORDS: [&str; 8] = ["▁", "▁Hello", "▁world", "DE", "FG", "E", "X", "!"];

/// `llama` with a tokenizer in SentencePiece's manner, as Llama 2 and Mistral have. Token b is the byte b.
fn with_byte_fallback() -> Checkpoint {
    let pieces = (0..=255).map(|byte| format!("<0x{byte:02X}>")).chain(WORDS.map(String::from));
    let fillers = (256 + WORDS.len()..512).map(|id| format!("▁w{id}"));
    let vocab: Map<_, _> = pieces.chain(fillers).enumerate().map(|(id, piece)| (piece, json!(id))).collect();
    let checkpoint = Checkpoint::of("llama");
    checkpoint.set(
        "tokenizer.json",
        json!({
            "normalizer": null,
            "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
            "model": {"type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": []},
            "decoder": {"type": "Sequence", "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ]},
        }),
    );
    checkpoint
}

fn words(pieces: &[&str]) -> Vec<u32> {
    pieces.iter().map(|piece| 256 + WORDS.iter().position(|word| word == piece).unwrap() as u32).collect()
}

/// The answer that consists of `tokens`, which must be the same streamed and whole.
async fn scripted(server: &Server, tokens: &[u32], options: Value) -> Choice {
    let request = json!({
        "prompt": words(&["▁Hello"]),
        "forced_token_ids": tokens,
        "max_tokens": tokens.len(),
        "return_token_ids": true,
        "logprobs": 0,
    });
    let request = merged(request, options);
    let whole = server.choice(request.clone()).await;
    let streamed = merged(request, json!({"stream": true, "stream_options": {"include_usage": true}}));
    assert_eq!(server.choice(streamed).await, whole);
    assert_eq!(whole.usage["completion_tokens"], whole.ids.len());
    assert_eq!(whole.logprobs.len(), whole.ids.len());
    whole
}

#[tokio::test]
async fn characters_survive_being_split_over_tokens_and_cut_anywhere() {
    let server = Server::of("llama", "").await;
    let text = "a🦀é한b";
    let tokens = server.tokenize(json!({"prompt": text, "add_special_tokens": false})).await;
    assert!(tokens.len() > text.chars().count() + 3);
    assert_eq!(scripted(&server, &tokens, json!({})).await.text, text);
    for cut in 1..tokens.len() {
        // The second half starts with stray continuation bytes.
        for part in [&tokens[..cut], &tokens[cut..]] {
            assert_eq!(scripted(&server, part, json!({})).await.text, server.detokenize(part).await);
        }
    }
    assert_eq!(scripted(&server, &tokens[..3], json!({})).await.text, "a\u{FFFD}");
}

#[tokio::test]
async fn byte_fallback_tokens_join_into_characters() {
    let server = Server::start(&with_byte_fallback(), "").await;
    let crab: Vec<u32> = "🦀é".bytes().map(u32::from).collect();
    assert_eq!(scripted(&server, &crab, json!({})).await.text, "🦀é");
    for broken in [&crab[..2], &crab[1..], &[0xFF, 0xFE]] {
        let text = scripted(&server, &[broken, &words(&["▁world"])].concat(), json!({})).await.text;
        assert!(text.starts_with('\u{FFFD}') && text.ends_with(" world"), "{text:?}");
    }
}

#[tokio::test]
async fn a_completion_keeps_the_space_before_its_first_token() {
    let server = Server::start(&with_byte_fallback(), "").await;
    assert_eq!(scripted(&server, &words(&["▁world", "▁world"]), json!({})).await.text, " world world");
    assert_eq!(scripted(&server, &words(&["!", "▁", "▁world"]), json!({})).await.text, "!  world");

    let echoed = json!({"prompt": words(&["▁Hello"]), "forced_token_ids": words(&["▁world"]), "echo": true});
    assert_eq!(server.choice(merged(echoed, json!({"max_tokens": 1}))).await.text, "Hello world");
}

#[tokio::test]
async fn stop_strings_match_across_tokens() {
    let server = Server::start(&with_byte_fallback(), "").await;
    for (pieces, options, text, finish_reason, tokens) in [
        (&["DE", "FG", "!"][..], json!({"stop": "EF"}), "D", "stop", 2),
        (&["DE", "FG", "!"], json!({"stop": "EF", "include_stop_str_in_output": true}), "DEF", "stop", 2),
        (&["DE", "FG", "!"], json!({"stop": ["G", "EF"]}), "D", "stop", 2),
        (&["DE", "FG", "!"], json!({"stop": "DEFG!"}), "", "stop", 3),
        // Text that was held back comes out once the match fails, or the answer ends.
        (&["DE", "X", "FG"], json!({"stop": "EF"}), "DEXFG", "length", 3),
        (&["X", "DE"], json!({"stop": "EF"}), "XDE", "length", 2),
        (&["DE", "E", "E", "FG"], json!({"stop": "EEF"}), "DE", "stop", 4),
        // The prompt is "Hello", and is not searched.
        (&["X", "!"], json!({"stop": ["Hello", "oX"]}), "X!", "length", 2),
        (&["X", "!", "E", "X", "!"], json!({"stop": "X", "min_tokens": 3}), "X!E", "stop", 4),
    ] {
        let choice = scripted(&server, &words(pieces), options.clone()).await;
        assert_eq!(
            (&*choice.text, &*choice.finish_reason, choice.ids.len()),
            (text, finish_reason, tokens),
            "{options}"
        );
    }
}

#[tokio::test]
async fn stop_tokens_and_special_tokens_stay_out_of_the_text() {
    let server = Server::of("llama", "").await;
    let (a, b, header, end) = (32, 33, 514, 516);
    for (tokens, options, text, finish_reason) in [
        ([a, end, b], json!({}), "A", "stop"),
        ([a, end, b], json!({"ignore_eos": true}), "AB", "length"),
        ([a, header, b], json!({"skip_special_tokens": false}), "A<|start_header_id|>B", "length"),
        ([a, b, a], json!({"stop_token_ids": [b]}), "A", "stop"),
        ([a, b, a], json!({"stop_token_ids": [b], "ignore_eos": true}), "A", "stop"),
    ] {
        let choice = scripted(&server, &tokens, options.clone()).await;
        assert_eq!((&*choice.text, &*choice.finish_reason), (text, finish_reason), "{options}");
    }
}
