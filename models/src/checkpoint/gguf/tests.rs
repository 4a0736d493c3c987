use std::path::PathBuf;

use super::*;
use crate::Files;

fn fixture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/checkpoints/gguf_qwen2/model.gguf")
}

#[test]
fn any_part_of_a_split_file_names_them_all() {
    assert_eq!(parts("Q8/a-b-00002-of-00002.gguf"), ["Q8/a-b-00001-of-00002.gguf", "Q8/a-b-00002-of-00002.gguf"]);
    for whole in ["best-of-3.gguf", "a-00001-of-00000.gguf", "a-x-of-00002.gguf"] {
        assert_eq!(parts(whole), [whole]);
    }
}

#[test]
fn a_template_the_end_tokens_and_the_vocabulary_come_from_the_file() {
    let checkpoint = Checkpoint::open(fixture().to_str().unwrap(), "").unwrap();
    let config = checkpoint.tokenizer_config().unwrap();
    assert!(config.chat_template(false).unwrap().contains("<|im_start|>"));
    assert_eq!((config.special_tokens["eos_token"].as_str(), config.add_bos_token), ("<|im_end|>", Some(false)));
    assert_eq!(checkpoint.eos_token_ids(|token| (token == "<|endoftext|>").then_some(512)).unwrap(), [512, 514]);
    let Some(crate::TokenizerFormat::Json(json)) = checkpoint.tokenizer_file().unwrap().map(|file| file.content) else {
        panic!("it is a byte-level tokenizer");
    };
    assert!(json.contains("<|im_end|>") && !json.contains("[PAD"), "rows that only fill the head have no token");
}

/// The vocabulary's strings are most of the header, and are left alone.
#[test]
fn no_damage_to_a_header_causes_a_panic() {
    let (whole, folder) = (std::fs::read(fixture()).unwrap(), tempfile::tempdir().unwrap());
    let (length, path) =
        (Header::read(&whole[..], Lists::Skipped).unwrap().length as usize, folder.path().join("a.gguf"));
    let mut refused = 0;
    for place in (0..700).chain(length - 300..length) {
        let mut bytes = whole[..length].to_vec();
        bytes[place] = if bytes[place] == 0 { 0xFF } else { 0 };
        std::fs::write(&path, bytes).unwrap();
        let checkpoint = Checkpoint::open(path.to_str().unwrap(), "").unwrap();
        refused += usize::from(checkpoint.checked(Files::Metadata).is_err());
    }
    assert!(refused > 300, "{refused}");
}
