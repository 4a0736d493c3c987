//! The answers of SGLang's `/generate`. Each event of a stream repeats all that came before.

use std::{borrow::Cow, time::Instant};

use axum::response::Response;
use serde::Serialize;
use serde_json::{Value, json};

use super::{Batch, Shape, json};
use crate::generation::{Delta, Finish, Generation, ScoredToken};

pub struct Native {
    pub is_streamed: bool,
    /// The prompts came as a list, even if of one.
    pub is_batch: bool,
    /// The client's own ids: one for all, or one for each prompt.
    pub ids: Vec<String>,
    /// Where the prompt's logprobs start. Without it, at its last token.
    pub scored_from: Option<usize>,
    pub spells_tokens: bool,
    pub arrival: Instant,
    /// Of a stream, each choice so far.
    pub answers: Vec<Delta>,
}

/// A logprob, a token's id, and its text if that was asked for.
type Score<'a> = (Option<f32>, u32, Option<Cow<'a, str>>);

#[derive(Serialize)]
struct Answer<'a> {
    text: &'a str,
    output_ids: &'a [u32],
    meta_info: MetaInfo<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<u32>,
}

#[derive(Serialize)]
struct MetaInfo<'a> {
    id: String,
    finish_reason: Option<Value>,
    prompt_tokens: usize,
    completion_tokens: usize,
    cached_tokens: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    e2e_latency: Option<f64>,
    #[serde(flatten)]
    scores: Option<Scores<'a>>,
    #[serde(flatten)]
    alternatives: Option<Alternatives<'a>>,
}

#[derive(Serialize)]
struct Scores<'a> {
    input_token_logprobs: Vec<Score<'a>>,
    output_token_logprobs: Vec<Score<'a>>,
}

#[derive(Serialize)]
struct Alternatives<'a> {
    input_top_logprobs: Vec<Option<Vec<Score<'a>>>>,
    output_top_logprobs: Vec<Option<Vec<Score<'a>>>>,
}

impl Native {
    fn is_list(&self, generation: &Generation) -> bool {
        self.is_batch || generation.request.n > 1
    }

    fn id(&self, generation: &Generation, index: u32) -> String {
        let request = &generation.request;
        let own = self.ids.get((index / request.n) as usize).filter(|_| self.ids.len() == request.prompts.len());
        match own {
            Some(id) if request.n == 1 => id.clone(),
            None if request.choices() == 1 => generation.identity.id.clone(),
            _ => format!("{}_{index}", own.or(self.ids.first()).unwrap_or(&generation.identity.id)),
        }
    }

    /// SGLang gives no logprob for the first token that it lists.
    fn prompt_scores(&self, prompt: &[u32], delta: &Delta) -> Vec<ScoredToken> {
        let start = self.scored_from.unwrap_or(prompt.len().saturating_sub(1));
        let later = delta.opening.iter().flat_map(|opening| opening.prompt_logprobs.iter().skip(start).skip(1));
        prompt.get(start).map(|&id| ScoredToken::new(id, 0, None, 0)).into_iter().chain(later.cloned()).collect()
    }

    fn answer<'a>(&self, generation: &'a Generation, delta: &'a Delta) -> Answer<'a> {
        let (request, prompt) = (&generation.request, &generation.request.prompt_of(delta.index).tokens);
        let score = |logprob, id| -> Score<'a> {
            (logprob, id, self.spells_tokens.then(|| String::from_utf8_lossy(request.model.token_bytes(id))))
        };
        let scores = |tokens: &[ScoredToken]| tokens.iter().map(|token| score(token.logprob, token.id)).collect();
        let alternatives = |tokens: &[ScoredToken]| {
            let of = |token: &ScoredToken| token.alternatives.iter().map(|&(id, top)| score(Some(top), id)).collect();
            tokens.iter().map(|token| token.logprob.map(|_| of(token))).collect()
        };
        let wanted = request.sampling.logprobs;
        let input = wanted.map(|_| self.prompt_scores(prompt, delta)).unwrap_or_default();
        let meta_info = MetaInfo {
            id: self.id(generation, delta.index),
            finish_reason: delta.finish.as_ref().map(|finish| match finish {
                Finish::Length => json!({"type": "length", "length": delta.tokens.len()}),
                Finish::StopString(text) => json!({"type": "stop", "matched": text}),
                _ => json!({"type": "stop", "matched": delta.tokens.last()}),
            }),
            prompt_tokens: prompt.len(),
            completion_tokens: delta.tokens.len(),
            cached_tokens: delta.opening.as_ref().map_or(0, |opening| opening.cached_tokens),
            e2e_latency: delta.finish.as_ref().map(|_| self.arrival.elapsed().as_secs_f64()),
            scores: wanted.map(|_| Scores {
                input_token_logprobs: scores(&input),
                output_token_logprobs: scores(&delta.logprobs),
            }),
            alternatives: wanted.filter(|&count| count > 0).map(|_| Alternatives {
                input_top_logprobs: alternatives(&input),
                output_top_logprobs: alternatives(&delta.logprobs),
            }),
        };
        let index = (self.is_streamed && self.is_list(generation)).then_some(delta.index);
        Answer { text: &delta.text, output_ids: &delta.tokens, meta_info, index }
    }
}

impl Shape for Native {
    const FIELD_NAMES: &[(&str, &str)] = &[
        ("prompt", "text"),
        ("max_tokens", "max_new_tokens"),
        ("min_tokens", "min_new_tokens"),
        ("logprobs", "top_logprobs_num"),
    ];

    fn is_streamed(&self) -> bool {
        self.is_streamed
    }

    fn whole(self, generation: &Generation, choices: Vec<Delta>) -> Response {
        let answers: Vec<_> = choices.iter().map(|delta| self.answer(generation, delta)).collect();
        if self.is_list(generation) { json(&answers) } else { json(&answers.first()) }
    }

    fn advance(&mut self, generation: &Generation, delta: Delta, batch: &mut Batch) {
        let index = delta.index;
        self.answers.resize_with(generation.request.choices(), Delta::default);
        self.answers[index as usize].index = index;
        self.answers[index as usize].append(delta);
        batch.data(&self.answer(generation, &self.answers[index as usize]));
    }

    fn end(&mut self, _: &Generation, batch: &mut Batch) {
        batch.done();
    }
}
