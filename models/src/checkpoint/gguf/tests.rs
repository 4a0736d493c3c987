use std::path::PathBuf;

use super::*;
use crate::checkpoint::tests::assert_names;
use crate::{Files, Pooling};

pub fn fixture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/checkpoints/gguf_qwen2/model.gguf")
}

/// The fixture in a folder, with these settings first, each as its type's number and its bytes. Its own is `hidden`.
fn with_settings(settings: &[(&str, u32, &[u8])], hidden: Option<&str>) -> (tempfile::TempDir, Checkpoint) {
    const COUNT: std::ops::Range<usize> = 16..24;
    let (mut bytes, folder) = (std::fs::read(fixture()).unwrap(), tempfile::tempdir().unwrap());
    if let Some(key) = hidden {
        let start = bytes.windows(key.len()).position(|window| window == key.as_bytes()).unwrap();
        bytes[start] = b'_';
    }
    let count = u64::from_le_bytes(bytes[COUNT].try_into().unwrap()) + settings.len() as u64;
    let added = settings.iter().flat_map(|(key, kind, value)| [&text(key), &kind.to_le_bytes()[..], value].concat());
    bytes.splice(COUNT, count.to_le_bytes().into_iter().chain(added));
    std::fs::write(folder.path().join("model.gguf"), bytes).unwrap();
    let checkpoint = Checkpoint::open(folder.path().to_str().unwrap(), "").unwrap();
    (folder, checkpoint)
}

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

#[test]
fn the_file_says_how_it_pools_and_how_yarn_ramps() {
    let pooling = |key, kind, value: u8| with_settings(&[(key, kind, &[value])], None).1.pooler().map(|it| it.pooling);
    let poolings = [1, 2, 3].map(|number| pooling("qwen2.pooling_type", 0, number).unwrap());
    assert_eq!(poolings, [Pooling::Mean, Pooling::First, Pooling::Last]);
    assert_names(pooling("qwen2.pooling_type", 0, 4), &["pooling_type", "is 4"]);
    assert_names(pooling("qwen2.attention.causal", 7, 0), &["only causal attention"]);

    let (_folder, checkpoint) = with_settings(
        &[
            ("qwen2.rope.scaling.type", 8, &text("yarn")),
            ("qwen2.rope.scaling.factor", 6, &4_f32.to_le_bytes()),
            ("qwen2.rope.scaling.yarn_beta_fast", 6, &16_f32.to_le_bytes()),
        ],
        None,
    );
    let rope = format!("{:?}", checkpoint.architecture().unwrap().rope);
    assert!(rope.contains("beta_fast: 16.0, beta_slow: 1.0"), "{rope}");
}

#[test]
fn an_old_qwen_file_names_no_way_of_splitting_words() {
    let json = |hidden| match with_settings(&[], hidden).1.tokenizer_file().unwrap().unwrap().content {
        crate::TokenizerFormat::Json(json) => json,
        _ => panic!("it is a byte-level tokenizer"),
    };
    assert_eq!(json(Some("tokenizer.ggml.pre")), json(None));
}

#[test]
fn a_renamed_part_is_no_whole_model() {
    assert_names(
        with_settings(&[("split.count", 2, &[3, 0])], None).1.architecture(),
        &["split.count", "all the parts"],
    );
    // Merging the parts leaves this.
    assert!(with_settings(&[("split.count", 2, &[0, 0])], None).1.architecture().is_ok());
}

#[test]
fn a_folders_config_counts_only_beside_safetensors() {
    let (folder, _) = with_settings(&[], None);
    let with = |name: &str| {
        std::fs::write(folder.path().join(name), "").unwrap();
        Checkpoint::open(folder.path().to_str().unwrap(), "").unwrap().gguf_file
    };
    for neighbour in ["config.json", "mmproj-F16.gguf", "imatrix.gguf"] {
        assert_eq!(with(neighbour).as_deref(), Some("model.gguf"));
    }
    assert_eq!(with("model.safetensors"), None);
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
