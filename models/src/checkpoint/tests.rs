use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;

pub(super) const LLAMA: &str = r#"{"model_type": "llama", "vocab_size": 100}"#;
pub(super) const TWO_SHARDS: &str = r#"{"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}"#;

pub(super) fn safetensors(data_bytes: usize) -> Vec<u8> {
    let header = json!({
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "U8", "shape": [data_bytes], "data_offsets": [0, data_bytes]},
    });
    let header = header.to_string().into_bytes();
    let length = (header.len() as u64).to_le_bytes();
    length.into_iter().chain(header).chain((0..data_bytes).map(|index| (index % 251) as u8)).collect()
}

/// A folder with a config and these files.
fn folder<T: AsRef<[u8]>>(files: &[(&str, T)]) -> (TempDir, Checkpoint) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(CONFIG), LLAMA).unwrap();
    for (name, content) in files {
        std::fs::write(folder.path().join(name), content).unwrap();
    }
    let checkpoint = Checkpoint::open(folder.path().to_str().unwrap(), "").unwrap();
    (folder, checkpoint)
}

fn tokenizer_config(files: &[(&str, &str)]) -> TokenizerConfig {
    folder(files).1.tokenizer_config().unwrap()
}

#[track_caller]
pub(super) fn assert_names<T>(result: Result<T>, parts: &[&str]) {
    let error = result.err().expect("an error").to_string();
    assert!(parts.iter().all(|part| error.contains(part)), "{error}");
}

#[tokio::test]
async fn a_folder_is_checked_when_it_is_fetched() {
    let (folder, checkpoint) = folder::<&str>(&[]);
    let name = checkpoint.name();
    assert_eq!(Checkpoint::fetch(name, None, Files::Metadata).await.unwrap(), checkpoint);
    assert_names(Checkpoint::fetch(name, None, Files::WithWeights).await, &["model.safetensors", "dummy"]);
    assert_names(Checkpoint::fetch(name, Some("v2"), Files::Metadata).await, &["v2", "--revision"]);
    assert_names(Checkpoint::fetch(&format!("{name}/config.json"), None, Files::Metadata).await, &["is a file"]);
    assert_names(Checkpoint::fetch(&format!("{name}/absent"), None, Files::Metadata).await, &["no such folder"]);
    std::fs::remove_file(folder.path().join(CONFIG)).unwrap();
    assert_names(Checkpoint::fetch(name, None, Files::Metadata).await, &["config.json: is missing"]);
}

#[test]
fn the_index_lists_the_weight_files() {
    let shard = safetensors(64);
    let (_folder, checkpoint) = folder(&[
        (weights::INDEX, TWO_SHARDS.as_bytes()),
        ("one.safetensors", &shard),
        ("two.safetensors", &shard),
        ("consolidated.safetensors", &shard),
    ]);
    let expected = ["one.safetensors", "two.safetensors"].map(|name| checkpoint.folder().join(name));
    assert_eq!(checkpoint.weight_files().unwrap(), expected);
}

#[test]
fn a_quantisers_files_are_found_under_the_names_that_it_gives_them() {
    let found = |names: &[&str], (file, settings): (&str, Value)| {
        let weights = names.iter().map(|&name| (name, safetensors(8)));
        let (_folder, checkpoint) = folder(&Vec::from_iter(weights.chain([(file, settings.to_string().into_bytes())])));
        let paths = checkpoint.weight_files().unwrap();
        paths.iter().map(|path| path.file_name().unwrap().to_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    let both = ["model.safetensors", "model_mtp.safetensors"];
    let index = |first: &str| (weights::INDEX, json!({"weight_map": {"a": first, "b": both[1]}}));
    assert_eq!(found(&both, index(both[0])), both);
    assert_eq!(found(&both[..1], index(both[0])), both[..1]);
    assert_eq!(found(&both, index("model-00001-of-00002.safetensors")), both[..1], "that index is stale");
    for (name, base) in [("gptq_model-4bit--1g.safetensors", None), ("mine.safetensors", Some("mine"))] {
        let settings = json!({"bits": 4, "group_size": -1, "model_file_base_name": base});
        assert_eq!(found(&[name], ("quantize_config.json", settings)), [name]);
    }
    let scheme =
        |text: &str| Some(folder(&[("quant_config.json", text)]).1.architecture().unwrap().quantisation?.scheme);
    assert_eq!([scheme(r#"{"w_bit": 4}"#), scheme(r#"{"of": "another tool"}"#)], [Some(crate::Scheme::Awq), None]);
}

#[test]
fn damaged_weights_are_named_with_a_cure() {
    let whole = safetensors(64);
    let weights = |files: &[(&str, &[u8])]| folder(files).1.weight_files();
    let single = |content: &[u8]| weights(&[("model.safetensors", content)]);
    assert!(single(&whole).is_ok());
    for length in [0, 5, 20, whole.len() - 1] {
        assert_names(single(&whole[..length]), &["model.safetensors", "truncated", "download it again"]);
    }
    assert_names(single(b"version https://git-lfs.github.com/spec/v1\n"), &["model.safetensors", "git lfs pull"]);
    assert_names(single(b"<!doctype html><p>Sign in"), &["not a safetensors file"]);
    assert_names(weights(&[("pytorch_model.bin", b"")]), &["pytorch_model.bin", "convert"]);
    let one_of_two = weights(&[(weights::INDEX, TWO_SHARDS.as_bytes()), ("one.safetensors", &whole)]);
    assert_names(one_of_two, &["two.safetensors", "missing"]);
    assert_names(weights(&[(weights::INDEX, br#"{"weight_map": {"a": "../x"}}"#)]), &["inside the checkpoint"]);
}

#[test]
fn eos_is_the_union_of_all_three_places() {
    let eos = |config: &str, generation: &str, tokenizer: &str| {
        let config = format!(r#"{{"model_type": "llama", "vocab_size": 100, "eos_token_id": {config}}}"#);
        let generation = format!(r#"{{"eos_token_id": {generation}}}"#);
        let tokenizer = format!(r#"{{"eos_token": {tokenizer}}}"#);
        let (_folder, checkpoint) =
            folder(&[(CONFIG, config), ("generation_config.json", generation), ("tokenizer_config.json", tokenizer)]);
        checkpoint.eos_token_ids(|token| (token == "</s>").then_some(5))
    };
    assert_eq!(eos("9", "[7, 9.0]", r#""</s>""#).unwrap(), [5, 7, 9]);
    assert_eq!(eos("null", "-1", r#"{"content": "</s>"}"#).unwrap(), [5]);
    assert_eq!(eos("[3, 100]", "null", "null").unwrap(), [3]);
    assert_names(eos("1", r#""two""#, "null"), &["generation_config.json", "eos_token_id"]);
}

#[test]
fn sampling_defaults_come_from_the_generation_config() {
    let defaults = |text: &str| folder(&[("generation_config.json", text)]).1.sampling_defaults();
    let given = r#"{"temperature": 0.5, "top_p": 0.75, "top_k": 20, "repetition_penalty": 1.5, "min_p": null}"#;
    let expected = SamplingDefaults {
        temperature: Some(0.5),
        top_p: Some(0.75),
        top_k: Some(20),
        repetition_penalty: Some(1.5),
        ..SamplingDefaults::default()
    };
    assert_eq!(defaults(given).unwrap(), expected);
    assert_eq!(defaults(r#"{"top_k": -1, "max_new_tokens": 0}"#).unwrap(), SamplingDefaults::default());
    assert_eq!(defaults(r#"{"do_sample": false, "temperature": 0.7}"#).unwrap().temperature, Some(0.0));
    assert_names(defaults(r#"{"top_p": 95}"#), &["generation_config.json", "`top_p` is 95"]);
    assert_eq!(folder(&[(CONFIG, r#"{"top_k": 3}"#)]).1.sampling_defaults().unwrap().top_k, Some(3));
}

#[test]
fn a_template_is_found_wherever_it_is_kept() {
    let inline = r#"{"chat_template": "a\nb"}"#;
    let listed = r#"{"chat_template": [
        {"name": "tool_use", "template": "tools"}, {"name": "default", "template": "a\nb"}]}"#;
    for files in [
        &[("chat_template.jinja", "\u{feff}a\r\nb"), ("tokenizer_config.json", r#"{"chat_template": "old"}"#)][..],
        &[("chat_template.json", inline)],
        &[("tokenizer_config.json", inline)],
        &[("tokenizer_config.json", listed)],
    ] {
        assert_eq!(tokenizer_config(files).chat_template(false), Some("a\nb"));
    }
    assert_eq!(tokenizer_config(&[("tokenizer_config.json", listed)]).chat_template(true), Some("tools"));
    assert_eq!(tokenizer_config(&[("tokenizer_config.json", inline)]).chat_template(true), Some("a\nb"));
    let no_default = r#"{"chat_template": [{"name": "rag", "template": "x"}]}"#;
    assert_eq!(tokenizer_config(&[("tokenizer_config.json", no_default)]).chat_template(false), None);
    assert_eq!(tokenizer_config(&[]), TokenizerConfig::default());
}

#[test]
fn special_tokens_merge_from_the_config_and_the_map() {
    let map = r#"{"eos_token": "<map>", "pad_token": {"content": "<pad>"}, "additional_special_tokens": ["<x>"]}"#;
    let read = |config| tokenizer_config(&[("tokenizer_config.json", config), ("special_tokens_map.json", map)]);
    let config = read(
        r#"{"eos_token": "<config>", "bos_token": null, "add_bos_token": false, "model_max_length": Infinity,
            "added_tokens_decoder": {"10": {"content": "<b>"}, "9": {"content": "<a>", "special": true}}}"#,
    );
    let tokens: Vec<_> = config.special_tokens.iter().map(|(name, token)| format!("{name}={token}")).collect();
    assert_eq!(tokens, ["eos_token=<config>", "pad_token=<pad>"]);
    assert_eq!(config.additional_special_tokens, ["<x>"]);
    assert_eq!(config.add_bos_token, Some(false));
    let added: Vec<_> = config.added_tokens.iter().map(|token| (token.id, token.special, token.normalized)).collect();
    assert_eq!(added, [(9, true, false), (10, false, true)]);
    assert_eq!(read(r#"{"eos_token": "<config>"}"#).special_tokens["eos_token"], "<map>");
}

#[test]
fn a_tokenizer_in_another_format_is_not_taken_for_none() {
    assert_eq!(folder::<&str>(&[]).1.tokenizer_file().unwrap(), None);
    let found = folder(&[("tokenizer.json", "{}"), ("tokenizer.model", ""), ("vocab.json", "")]).1.tokenizer_file();
    assert_eq!(found.unwrap().unwrap().content, TokenizerFormat::Json("{}".to_owned()));
    assert_names(folder(&[("vocab.json", "")]).1.tokenizer_file(), &["tokenizer.json", "save_pretrained"]);
}
