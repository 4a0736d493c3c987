//! What `transformers` computes for the fixtures. `fixtures/README.md` has the schema.

use std::path::{Path, PathBuf};
use std::{env, fs};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::{Choice, TOLERANCE, merged, serve};

/// The real models with recorded answers.
pub const SMOLLM2: &str = "SmolLM2-135M-Instruct";
pub const GRANITE: &str = "granite-3.1-1b-a400m-instruct";

/// `FLOTILLA_FIXTURES` lets a test binary run away from where it was built.
pub(crate) fn fixtures() -> PathBuf {
    env::var_os("FLOTILLA_FIXTURES").map_or_else(|| Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures"), Into::into)
}

/// `path` is within the fixtures.
pub fn fixture_file(path: &str) -> Vec<u8> {
    fs::read(fixtures().join(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
}

/// The server goes by the bytes, whatever type is named.
pub fn data_url(file: &[u8]) -> String {
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(file))
}

/// Recorded messages name their pictures by paths within the fixture.
fn attach_pictures(value: &mut Value, fixture: &str) {
    match value {
        Value::String(path) if path.starts_with("images/") => {
            *path = data_url(&fixture_file(&format!("checkpoints/{fixture}/{path}")));
        }
        Value::Array(values) => values.iter_mut().for_each(|value| attach_pictures(value, fixture)),
        Value::Object(fields) => fields.values_mut().for_each(|value| attach_pictures(value, fixture)),
        _ => {}
    }
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> T {
    let bytes = fs::read(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    serde_json::from_slice(&bytes).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

#[derive(Deserialize)]
pub struct Reference {
    pub name: String,
    /// Where a real model's weights are, with `revision`.
    pub repository: Option<String>,
    pub revision: Option<String>,
    pub eos_ids: Vec<u32>,
    pub cases: Vec<Case>,
}

#[derive(Clone, Deserialize)]
pub struct Case {
    pub name: String,
    pub messages: Option<Value>,
    pub prompt_text: Option<String>,
    /// How its pictures were cut, if it has any.
    pub media: Option<Value>,
    pub prompt_ids: Vec<u32>,
    pub prompt_logprobs: Vec<Option<f64>>,
    pub greedy: Vec<Step>,
    pub greedy_text: String,
    pub eos_index: Option<usize>,
    /// The last token's final hidden state, of length 1. One case of most tiny fixtures has it.
    pub embedding: Option<Vec<f64>>,
}

#[derive(Clone, Deserialize)]
pub struct Step {
    pub id: u32,
    pub logprob: f64,
    pub margin: f64,
    pub top_ids: Vec<u32>,
    pub top_logprobs: Vec<f64>,
}

/// The logprob errors of `transformers` in bfloat16 against itself in float32.
#[derive(Deserialize)]
pub struct Bf16Figures {
    pub median: f64,
    pub max: f64,
}

impl Reference {
    /// The answers for a tiny fixture or a real model.
    pub fn of(name: &str) -> Self {
        let tiny = fixtures().join("checkpoints").join(name).join("expected.json");
        let mut reference: Self =
            read_json(&if tiny.exists() { tiny } else { fixtures().join(format!("real/{name}.json")) });
        assert!(!reference.cases.is_empty());
        for messages in reference.cases.iter_mut().filter_map(|case| case.messages.as_mut()) {
            attach_pictures(messages, name);
        }
        reference
    }

    pub fn case(&self, name: &str) -> Case {
        self.cases.iter().find(|case| case.name == name).unwrap_or_else(|| panic!("no case {name}")).clone()
    }

    /// The recorded case or, if its routing has a tie, whichever side of that is closer to this scored prompt.
    pub fn side_taken(&self, case: &Case, choice: &Choice) -> Case {
        let other = fixtures().join(format!("real/{}.{}.json", self.name, case.name));
        let distance = |side: &Case| {
            let rows = side.prompt_ids.iter().zip(&side.prompt_logprobs).zip(&choice.prompt_logprobs);
            let errors = rows
                .filter_map(|((id, recorded), found)| Some(found[id.to_string()]["logprob"].as_f64()? - (*recorded)?));
            errors.map(f64::abs).sum::<f64>()
        };
        let other = other.exists().then(|| read_json::<Case>(&other));
        other.filter(|other| distance(other) < distance(case)).unwrap_or_else(|| case.clone())
    }

    /// The command that serves a real model by its Hub name.
    pub fn serve_from_hub(&self, flags: &str) -> Command {
        serve(self.repository.as_ref().unwrap(), &format!("--revision {} {flags}", self.revision.as_ref().unwrap()))
    }

    fn self_check(&self) -> Value {
        read_json::<Value>(&fixtures().join("self_check.json"))[&self.name].take()
    }

    pub fn bf16_figures(&self) -> Bf16Figures {
        serde_json::from_value(self.self_check()["bfloat16"].take()).unwrap()
    }

    pub fn has_experts(&self) -> bool {
        ["routing_gaps", "has_experts"].iter().any(|key| self.self_check().get(key).is_some())
    }
}

impl Case {
    pub fn greedy_ids(&self) -> Vec<u32> {
        self.greedy.iter().map(|step| step.id).collect()
    }

    fn request(&self, input: Value, changes: Value) -> Value {
        let options = json!({
            "max_tokens": self.greedy.len(),
            "temperature": 0,
            "ignore_eos": true,
            "skip_special_tokens": false,
            "return_token_ids": true,
            "return_tokens_as_token_ids": true,
        });
        merged(merged(options, input), changes)
    }

    /// The completion request that reproduces this case, with `changes` applied.
    pub fn completion(&self, changes: Value) -> Value {
        self.request(json!({"prompt": self.prompt_ids, "logprobs": 5}), changes)
    }

    /// The same as a chat request.
    pub fn chat(&self, changes: Value) -> Value {
        let messages = self.messages.as_ref().expect("a chat case");
        self.request(json!({"messages": messages, "logprobs": true, "top_logprobs": 5}), changes)
    }

    /// Asserts the recorded tokens, text and logprobs. `how` says how the answer was made.
    #[track_caller]
    pub fn check(&self, choice: &Choice, how: &str) {
        let context = format!("{}, {how}", self.name);
        assert_eq!(choice.prompt_ids, self.prompt_ids, "{context}: the prompt");
        assert_eq!(choice.ids, self.greedy_ids(), "{context}");
        assert_eq!(choice.text, self.greedy_text, "{context}");
        assert_eq!(choice.finish_reason, "length", "{context}");
        assert_eq!(choice.logprobs.len(), self.greedy.len(), "{context}");
        for (position, (found, step)) in choice.logprobs.iter().zip(&self.greedy).enumerate() {
            let context = format!("{context}, token {position}: {found:?}");
            assert_close(found.logprob, step.logprob, &context);
            assert_eq!(found.top.len(), step.top_ids.len(), "{context}");
            let last = found.top.last().unwrap().1;
            for (&id, &logprob) in step.top_ids.iter().zip(&step.top_logprobs) {
                // A tie for the last place may go to a token that was not recorded.
                assert_close(found.of(id).unwrap_or(last), logprob, &context);
            }
        }
    }

    /// Asserts the recorded logprobs of the prompt, for a request with `prompt_logprobs`.
    #[track_caller]
    pub fn check_prompt_logprobs(&self, choice: &Choice, how: &str) {
        assert_eq!(choice.prompt_logprobs.len(), self.prompt_ids.len(), "{}, {how}", self.name);
        for (position, found) in choice.prompt_logprobs.iter().enumerate() {
            let context = format!("{}, {how}, prompt token {position}: {found}", self.name);
            let logprob = found[self.prompt_ids[position].to_string()]["logprob"].as_f64();
            match self.prompt_logprobs[position] {
                Some(recorded) => assert_close(logprob.unwrap_or(f64::NAN), recorded, &context),
                None => assert!(found.is_null(), "{context}"),
            }
        }
    }
}

#[track_caller]
fn assert_close(found: f64, recorded: f64, context: &str) {
    assert!((found - recorded).abs() <= TOLERANCE, "logprob {found}, recorded {recorded}; {context}");
}
