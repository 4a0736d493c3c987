use std::path::Path;
use std::time::Duration;

use tempfile::TempDir;

use super::mock::{COMMIT, Hub, Mishap};
use super::*;
use crate::checkpoint::tests::{LLAMA, TWO_SHARDS, assert_names, safetensors};

const MODEL: &str = "acme/tiny";

struct Machine {
    home: TempDir,
    hub: Hub,
    settings: Settings,
}

impl Machine {
    async fn new(files: &[(&str, &[u8])]) -> Self {
        let hub = Hub::start(&[&[(CONFIG, LLAMA.as_bytes())], files].concat()).await;
        let home = tempfile::tempdir().unwrap();
        let mut settings = variables(&[("HF_HOME", home.path().to_str().unwrap()), ("HF_ENDPOINT", &hub.endpoint)]);
        (settings.retry_delay, settings.show_progress, settings.use_xet) = (Duration::from_millis(1), false, false);
        Self { home, hub, settings }
    }

    async fn with_weights() -> Self {
        Self::new(&[("model.safetensors", &safetensors(4000))]).await
    }

    async fn fetch(&self) -> Result<Checkpoint> {
        fetch(&self.settings, MODEL, "main", Files::WithWeights, &Progress::default()).await
    }

    async fn assert_fetches_the_weights(&self) {
        let files = self.fetch().await.unwrap().weight_files().unwrap();
        assert_eq!(std::fs::read(&files[0]).unwrap(), safetensors(4000));
    }

    /// The files sent since the last call.
    fn downloads(&self) -> Vec<String> {
        let mut names: Vec<_> = self.hub.repository().downloads.drain(..).map(|(name, _)| name).collect();
        names.sort();
        names
    }
}

fn variables(pairs: &[(&str, &str)]) -> Settings {
    Settings::from_variables(|name| pairs.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string()))
}

#[tokio::test]
async fn only_the_needed_files_are_downloaded_and_only_once() {
    let machine = Machine::new(&[
        ("tokenizer.json", b"{}"),
        ("tokenizer.model", b"unused"),
        ("additional_chat_templates/tool_use.jinja", b"tools"),
        (weights::INDEX, TWO_SHARDS.as_bytes()),
        ("one.safetensors", &safetensors(10)),
        ("two.safetensors", &safetensors(20)),
        ("consolidated.safetensors", &safetensors(30)),
    ])
    .await;
    fetch(&machine.settings, MODEL, "main", Files::Config, &Progress::default()).await.unwrap();
    assert_eq!(machine.downloads(), [CONFIG]);
    let checkpoint = fetch(&machine.settings, MODEL, "main", Files::Metadata, &Progress::default()).await.unwrap();
    assert_eq!(machine.downloads(), ["additional_chat_templates/tool_use.jinja", "tokenizer.json"]);
    assert_eq!(checkpoint.tokenizer_config().unwrap().chat_template(true), Some("tools"));

    let (first, second) = tokio::join!(machine.fetch(), machine.fetch());
    assert_eq!((&first.unwrap(), &second.unwrap()), (&checkpoint, &checkpoint));
    assert_eq!(machine.downloads(), [weights::INDEX, "one.safetensors", "two.safetensors"]);

    let root = machine.home.path().join("hub/models--acme--tiny");
    assert_eq!(checkpoint.folder(), root.join("snapshots").join(COMMIT));
    assert_eq!(std::fs::read_to_string(root.join("refs/main")).unwrap(), COMMIT);
    assert!(checkpoint.folder().join(CONFIG).read_link().unwrap().starts_with("../../blobs"));
    assert_eq!(cached(&machine.settings, checkpoint.name(), checkpoint.commit()).unwrap(), checkpoint);
}

#[tokio::test]
async fn a_quantisers_other_files_of_weights_are_downloaded() {
    const NAMED: &str = "gptq_model-4bit-128g.safetensors";
    let index = br#"{"weight_map": {"a": "model.safetensors", "b": "mtp.safetensors"}}"#;
    let weights = &safetensors(10)[..];
    for files in [
        &[(weights::INDEX, &index[..]), ("model.safetensors", weights), ("mtp.safetensors", weights)][..],
        &[("quantize_config.json", br#"{"bits": 4, "group_size": 128}"#), (NAMED, weights)],
    ] {
        let machine = Machine::new(files).await;
        let checkpoint = machine.fetch().await.unwrap();
        let expected: Vec<_> = files[1..].iter().map(|(name, _)| checkpoint.folder().join(name)).collect();
        assert_eq!(checkpoint.weight_files().unwrap(), expected);
    }
}

#[tokio::test]
async fn a_gguf_type_is_looked_up_among_the_repositorys_files() {
    const FILE: &str = "Q8_0/other-name.i1-Q8_0.gguf";
    let machine = Machine::new(&[(FILE, &std::fs::read(crate::checkpoint::gguf::tests::fixture()).unwrap())]).await;
    let get = async |model, files| fetch(&machine.settings, model, "main", files, &Progress::default()).await;
    for files in [Files::Metadata, Files::WithWeights] {
        let checkpoint = get("acme/tiny-GGUF:q8_0", files).await.unwrap();
        assert_eq!(checkpoint.gguf_file.as_deref(), Some(FILE));
        assert_eq!(cached(&machine.settings, checkpoint.name(), COMMIT).unwrap(), checkpoint);
    }
    assert_names(get("acme/tiny-GGUF:Q6_K", Files::Metadata).await, &["Q6_K", FILE]);
    assert_names(get("acme/tiny-GGUF", Files::WithWeights).await, &["acme/tiny-GGUF/FILE.gguf", FILE]);
}

#[tokio::test]
async fn the_cache_serves_when_the_hub_cannot() {
    let mut machine = Machine::with_weights().await;
    machine.settings.offline = true;
    assert_names(machine.fetch().await, &["not in the cache", "HF_HUB_OFFLINE"]);
    machine.settings.offline = false;
    machine.hub.repository().down = true;
    assert_names(machine.fetch().await, &["502", "HF_ENDPOINT"]);

    machine.hub.repository().down = false;
    machine.assert_fetches_the_weights().await;
    machine.hub.repository().down = true;
    machine.assert_fetches_the_weights().await;

    // A Hub that accepts connections and never answers.
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    machine.settings.endpoint = format!("http://{}", silent.local_addr().unwrap());
    machine.settings.metadata_timeout = Duration::from_millis(50);
    machine.assert_fetches_the_weights().await;
    machine.settings.offline = true;
    machine.assert_fetches_the_weights().await;
}

#[tokio::test]
async fn a_download_resumes_where_it_was_cut() {
    let mut machine = Machine::with_weights().await;
    machine.settings.download_timeout = Duration::from_secs(2);
    machine.hub.repository().mishaps = [Mishap::ErrorPage, Mishap::CutHalfway, Mishap::Stall].into();
    machine.assert_fetches_the_weights().await;
    let half = safetensors(4000).len() / 2;
    let offsets: Vec<_> = machine.hub.repository().downloads[1..].iter().map(|&(_, offset)| offset).collect();
    assert_eq!(offsets, [0, 0, half, half]);
}

#[tokio::test]
async fn wrong_bytes_never_enter_the_cache() {
    let machine = Machine::with_weights().await;
    machine.hub.repository().mishaps = (0..4).map(|_| Mishap::Corrupted).collect();
    assert_names(machine.fetch().await, &["model.safetensors", "SHA-256"]);
    machine.hub.repository().mishaps = [Mishap::CutHalfway, Mishap::RangeIgnored].into();
    machine.assert_fetches_the_weights().await;
}

#[tokio::test]
async fn a_truncated_file_in_the_cache_is_downloaded_again() {
    let machine = Machine::with_weights().await;
    let files = machine.fetch().await.unwrap().weight_files().unwrap();
    std::fs::write(&files[0], b"short").unwrap();
    machine.assert_fetches_the_weights().await;
}

#[tokio::test]
async fn http_takes_over_when_xet_fails() {
    let mut machine = Machine::with_weights().await;
    machine.settings.use_xet = true;
    machine.settings.token = Some("hf_test".to_owned());
    machine.assert_fetches_the_weights().await;
}

#[tokio::test]
async fn a_gated_repository_needs_its_token() {
    let mut machine = Machine::with_weights().await;
    machine.hub.repository().gate_token = Some("hf_secret");
    assert_names(machine.fetch().await, &["config.json", "gated", "accept its terms", "set HF_TOKEN"]);
    machine.settings.token = Some("hf_secret".to_owned());
    machine.assert_fetches_the_weights().await;
}

#[tokio::test]
async fn names_and_revisions_are_checked() {
    let machine = Machine::new(&[]).await;
    let get =
        async |model, revision| fetch(&machine.settings, model, revision, Files::Metadata, &Progress::default()).await;
    assert_eq!(get(MODEL, "refs/pr/1").await.unwrap().commit(), COMMIT);
    assert_eq!(get(MODEL, COMMIT).await.unwrap().commit(), COMMIT);
    assert_names(get(MODEL, "v9").await, &["no revision \"v9\""]);
    assert_names(get(MODEL, "../main").await, &["not the name of a branch"]);
    assert_names(get("acme/typo", "main").await, &["acme/typo", "no such folder", "check the name"]);
    assert!(["gpt2", "Qwen/Qwen2.5-0.5B"].into_iter().all(is_model_name));
    assert!(!["", "/a", "./a", "../a", "a/b/c", "a b", "a/"].into_iter().any(is_model_name));
}

#[tokio::test]
async fn unusable_repositories_are_refused_before_their_weights_download() {
    let weights = safetensors(10);
    for (files, expected) in [
        (&[(CONFIG, &br#"{"model_type": "gpt2"}"#[..]), ("model.safetensors", &weights)][..], "gpt2"),
        (&[("vocab.json", b"pieces"), ("model.safetensors", &weights)], "tokenizer.json"),
        (&[("pytorch_model.bin", b"pickle")], "convert them to safetensors"),
        (&[(weights::INDEX, TWO_SHARDS.as_bytes())], "which the Hub lacks"),
    ] {
        let machine = Machine::new(files).await;
        assert_names(machine.fetch().await, &[expected]);
        assert!(machine.downloads().iter().all(|name| !name.ends_with(".safetensors") && !name.ends_with(".bin")));
    }
}

#[test]
fn variables_are_read_as_python_reads_them() {
    let home = tempfile::tempdir().unwrap();
    std::fs::write(home.path().join("token"), "hf_file\r\n").unwrap();
    let with_home = |pairs: &[_]| variables(&[pairs, &[("HF_HOME", home.path().to_str().unwrap())]].concat());

    let settings = with_home(&[("HF_TOKEN", ""), ("HF_HUB_OFFLINE", "0"), ("HF_HUB_ETAG_TIMEOUT", "2.5")]);
    assert_eq!((settings.token.as_deref(), settings.offline), (Some("hf_file"), false));
    assert_eq!((settings.cache, settings.metadata_timeout), (home.path().join("hub"), Duration::from_millis(2500)));

    let settings = with_home(&[("HF_TOKEN", "hf_set"), ("HF_HUB_OFFLINE", "True"), ("HF_HUB_CACHE", "/models")]);
    assert_eq!((settings.token.as_deref(), settings.offline), (Some("hf_set"), true));
    assert_eq!(settings.cache, Path::new("/models"));
}

#[tokio::test]
async fn progress_follows_a_download_that_another_fetch_is_making() {
    let mut machine = Machine::with_weights().await;
    machine.settings.download_timeout = Duration::from_secs(1);
    machine.hub.repository().mishaps = [Mishap::CutHalfway, Mishap::Stall].into();
    let (config, weights) = (LLAMA.len() as u64, safetensors(4000).len() as u64);
    let progress = [Progress::default(), Progress::default()];
    let fetch = |index| fetch(&machine.settings, MODEL, "main", Files::WithWeights, &progress[index]);
    let both_halfway = async {
        while progress.iter().any(|progress| progress.bytes() != (config + weights / 2, config + weights)) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let (first, second, seen) =
        tokio::join!(fetch(0), fetch(1), tokio::time::timeout(Duration::from_secs(20), both_halfway));
    assert_eq!((first.unwrap(), seen), (second.unwrap(), Ok(())));
    assert_eq!(progress.map(|progress| progress.bytes()), [(config + weights, config + weights); 2]);
}
