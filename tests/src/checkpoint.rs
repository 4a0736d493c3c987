//! A fixture laid out as an ordinary checkpoint, in a folder that a test may change.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::reference::{fixtures, read_json};
use crate::{Tensor, merged, weights};

const WEIGHTS: &str = "model.safetensors";

/// Clones share the folder, which goes with the last of them.
#[derive(Clone)]
pub struct Checkpoint {
    folder: Arc<TempDir>,
}

impl Checkpoint {
    pub fn of(fixture: &str) -> Self {
        let source = fixtures().join("checkpoints").join(fixture);
        // Users' folders have such names, and the path travels to every worker.
        let checkpoint = Self { folder: Arc::new(TempDir::with_prefix("flotilla modèle ").unwrap()) };
        for entry in fs::read_dir(&source).unwrap_or_else(|error| panic!("{}: {error}", source.display())) {
            let name = entry.unwrap().file_name().into_string().unwrap();
            if ![weights::RECIPE, weights::STORED, "expected.json", "images"].contains(&name.as_str()) {
                checkpoint.write(&name, fs::read(source.join(&name)).unwrap());
            }
        }
        // A GGUF file is stored as it is.
        if source.join(weights::RECIPE).exists() {
            weights::materialise(&source, checkpoint.path());
        }
        checkpoint
    }

    /// `llama` with room for requests that outlast any test. Its answers are unchanged.
    pub fn with_long_context() -> Self {
        let checkpoint = Self::of("llama");
        checkpoint.set("config.json", json!({"max_position_embeddings": 131_072}));
        checkpoint
    }

    /// Replaces the tokenizer and the template by one of `fixtures/tokenizers`, and returns its recorded cases.
    pub fn use_tokenizer(&self, name: &str) -> Vec<Value> {
        for file in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
            self.remove(file);
        }
        for entry in fs::read_dir(fixtures().join("tokenizers").join(name)).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), self.path().join(entry.file_name())).unwrap();
        }
        read_json(&self.file("expected.json"))
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.file(name)).unwrap()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.file(name), contents).unwrap();
    }

    pub fn remove(&self, name: &str) {
        fs::remove_file(self.file(name)).unwrap();
    }

    pub fn json(&self, name: &str) -> Value {
        read_json(&self.file(name))
    }

    /// Sets top-level fields of a JSON file.
    pub fn set(&self, name: &str, changes: Value) {
        self.write(name, merged(self.json(name), changes).to_string());
    }

    /// Removes a top-level field of a JSON file, and returns it.
    pub fn take(&self, name: &str, field: &str) -> Value {
        let mut json = self.json(name);
        let value = json.as_object_mut().unwrap().remove(field).unwrap();
        self.write(name, json.to_string());
        value
    }

    /// The id of a piece of the vocabulary, spelled as in `tokenizer.json`.
    pub fn token(&self, piece: &str) -> u32 {
        self.json("tokenizer.json")["model"]["vocab"][piece].as_u64().unwrap_or_else(|| panic!("no {piece:?}")) as u32
    }

    pub fn edit_tensors(&self, edit: impl FnOnce(&mut BTreeMap<String, Tensor>)) {
        self.edit_tensors_of(WEIGHTS, edit);
    }

    pub fn edit_tensors_of(&self, file: &str, edit: impl FnOnce(&mut BTreeMap<String, Tensor>)) {
        let mut tensors = weights::read(&self.file(file));
        edit(&mut tensors);
        weights::write(&self.file(file), &tensors);
    }

    /// Deals the tensors out to `count` files with an index, so that every layer spans files. Returns their names.
    pub fn shard(&self, count: usize) -> Vec<String> {
        let names: Vec<String> =
            (1..=count).map(|shard| format!("model-{shard:05}-of-{count:05}.safetensors")).collect();
        let (mut shards, mut weight_map) = (vec![BTreeMap::new(); count], BTreeMap::new());
        for (index, (name, tensor)) in weights::read(&self.file(WEIGHTS)).into_iter().enumerate() {
            weight_map.insert(name.clone(), &names[index % count]);
            shards[index % count].insert(name, tensor);
        }
        for (name, tensors) in names.iter().zip(&shards) {
            weights::write(&self.file(name), tensors);
        }
        self.write("model.safetensors.index.json", json!({"metadata": {}, "weight_map": weight_map}).to_string());
        self.remove(WEIGHTS);
        names
    }
}
