//! One form for the answers of completions and chats, streamed or not.

use serde_json::Value;

/// How far a float32 logprob may be from the recorded one.
pub const TOLERANCE: f64 = 1e-3;

/// The object `base` with the fields of `changes` set.
pub fn merged(mut base: Value, changes: Value) -> Value {
    let Value::Object(changes) = changes else { panic!("not an object: {changes}") };
    base.as_object_mut().unwrap().extend(changes);
    base
}

/// What was reported with one token.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub logprob: f64,
    /// Tokens as the server spells them, best first.
    pub top: Vec<(String, f64)>,
}

impl Logprobs {
    fn new(logprob: f64, mut top: Vec<(String, f64)>) -> Self {
        top.sort_by(|a, b| b.1.total_cmp(&a.1));
        Self { logprob, top }
    }

    /// An alternative's logprob, for a request with `return_tokens_as_token_ids`.
    pub fn of(&self, token: u32) -> Option<f64> {
        self.top_ids().position(|id| id == token).map(|rank| self.top[rank].1)
    }

    pub fn top_ids(&self) -> impl Iterator<Item = u32> {
        self.top.iter().map(|(token, _)| token.strip_prefix("token_id:").unwrap().parse().unwrap())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Choice {
    pub text: String,
    /// Needs `return_token_ids`, as does `prompt_ids`.
    pub ids: Vec<u32>,
    pub prompt_ids: Vec<u32>,
    pub logprobs: Vec<Logprobs>,
    /// As sent: for each prompt token, null or a map from ids to their figures.
    pub prompt_logprobs: Vec<Value>,
    pub finish_reason: String,
    /// That of the whole response.
    pub usage: Value,
}

impl Choice {
    /// Joins the chunks of a stream, or reads one whole response. Choices come in the order of their index.
    pub fn all_in(chunks: &[Value]) -> Vec<Self> {
        let mut choices = Vec::new();
        for chunk in chunks {
            for part in items(&chunk["choices"]) {
                let index = part["index"].as_u64().unwrap() as usize;
                choices.resize_with(choices.len().max(index + 1), Self::default);
                choices[index].absorb(chunk, part);
            }
        }
        for choice in &mut choices {
            assert_ne!(choice.finish_reason, "", "a choice never finished: {chunks:?}");
            choice.usage = chunks.last().unwrap()["usage"].clone();
        }
        choices
    }

    fn absorb(&mut self, chunk: &Value, part: &Value) {
        assert_eq!(self.finish_reason, "", "a choice went on after it finished: {chunk}");
        let texts = [&part["text"], &part["message"]["content"], &part["delta"]["content"]];
        self.text.extend(texts.into_iter().filter_map(Value::as_str));
        self.ids.extend(ids(&part["token_ids"]));
        self.finish_reason = part["finish_reason"].as_str().unwrap_or_default().to_owned();
        // A chat reports its prompt once for all choices.
        for holder in [chunk, part] {
            self.prompt_ids.extend(ids(&holder["prompt_token_ids"]));
            self.prompt_logprobs.extend(items(&holder["prompt_logprobs"]).cloned());
        }

        let logprobs = &part["logprobs"];
        for entry in items(&logprobs["content"]) {
            let top = items(&entry["top_logprobs"])
                .map(|other| (other["token"].as_str().unwrap().to_owned(), other["logprob"].as_f64().unwrap()));
            self.logprobs.push(Logprobs::new(entry["logprob"].as_f64().unwrap(), top.collect()));
        }
        for (position, logprob) in items(&logprobs["token_logprobs"]).enumerate() {
            let top = logprobs["top_logprobs"][position].as_object().into_iter().flatten();
            let top = top.map(|(token, logprob)| (token.clone(), logprob.as_f64().unwrap()));
            // The first token of an echoed prompt has none.
            self.logprobs.push(Logprobs::new(logprob.as_f64().unwrap_or(f64::NAN), top.collect()));
        }
    }

    pub fn cached_tokens(&self) -> usize {
        self.usage["prompt_tokens_details"]["cached_tokens"].as_u64().expect("usage has cached_tokens") as usize
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn ids(list: &Value) -> impl Iterator<Item = u32> {
    items(list).map(|id| id.as_u64().unwrap() as u32)
}
