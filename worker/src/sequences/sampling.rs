//! A sequence's sampling options, checked and in the back end's terms.

use std::collections::BTreeMap;

use flotilla_kernels::{Choice, Filters, Penalties, noise};
use flotilla_proto::internal::{MAX_LOGIT_BIASES, MAX_STOP_TOKENS, MAX_TOP_LOGPROBS, Pooling, Sampling};

use super::check_tokens;
use crate::error::{Result, require};

const NO_PENALTIES: Penalties = Penalties { repetition: 1.0, presence: 0.0, frequency: 0.0 };

pub struct Sampler {
    pub logprobs: Option<usize>,
    pub prompt_logprobs: Option<usize>,
    pub penalties: Option<Penalties>,
    pub pooling: Pooling,
    temperature: f32,
    filters: Filters,
    vocabulary_size: usize,
    biases: Vec<(u32, f32)>,
    min_tokens: usize,
    stop_tokens: Vec<u32>,
    forced_tokens: Vec<u32>,
    seed: u64,
    choice: u32,
}

impl Sampler {
    pub fn new(mut sampling: Sampling, choice: u32, vocabulary: usize) -> Result<Self> {
        let Sampling { temperature, top_p, min_p, repetition_penalty: repetition, .. } = sampling;
        let penalties =
            Penalties { repetition, presence: sampling.presence_penalty, frequency: sampling.frequency_penalty };
        for (name, value, range) in [
            ("temperature", temperature, 0.0..=f32::MAX),
            ("top_p", top_p, 0.0..=1.0),
            ("min_p", min_p, 0.0..=1.0),
            ("repetition_penalty", repetition, 0f32.next_up()..=f32::MAX),
            ("presence_penalty", penalties.presence, f32::MIN..=f32::MAX),
            ("frequency_penalty", penalties.frequency, f32::MIN..=f32::MAX),
        ] {
            require!(range.contains(&value), "{name} is {value}");
        }
        let [logprobs, prompt_logprobs] =
            [sampling.logprobs, sampling.prompt_logprobs].map(|top| top.map(|top| top as usize));
        for (name, count, most) in [
            ("logit biases", sampling.logit_bias.len(), MAX_LOGIT_BIASES),
            ("stop tokens", sampling.stop_tokens.len(), MAX_STOP_TOKENS),
            ("top logprobs", logprobs.max(prompt_logprobs).unwrap_or(0), MAX_TOP_LOGPROBS),
        ] {
            require!(count <= most, "{count} {name} are more than {most}");
        }
        require!(sampling.vocabulary_size > 0, "vocabulary_size is 0");
        let biases: BTreeMap<u32, f32> = sampling.logit_bias.iter().map(|entry| (entry.token, entry.bias)).collect();
        check_tokens(biases.keys().chain(&sampling.forced_tokens), vocabulary)?;
        // A checkpoint may name an end token that its head lacks.
        sampling.stop_tokens.retain(|&token| (token as usize) < vocabulary);

        let vocabulary_size = vocabulary.min(sampling.vocabulary_size as usize);
        let top_k = Some(sampling.top_k as usize).filter(|&top_k| top_k < vocabulary_size).unwrap_or(0);
        Ok(Self {
            logprobs,
            prompt_logprobs,
            penalties: Some(penalties).filter(|&penalties| penalties != NO_PENALTIES),
            pooling: sampling.pooling(),
            temperature,
            filters: if temperature == 0.0 { Filters::NONE } else { Filters { min_p, top_k, top_p } },
            vocabulary_size,
            biases: biases.into_iter().collect(),
            min_tokens: sampling.min_tokens as usize,
            stop_tokens: sampling.stop_tokens,
            forced_tokens: sampling.forced_tokens,
            seed: sampling.seed,
            choice,
        })
    }

    /// The tokens that it chooses among, its temperature, and the key of its noise at `position`.
    pub fn noise(&self, position: usize) -> (usize, f32, u64) {
        (self.vocabulary_size, self.temperature, noise::key(self.seed, self.choice, position as u32))
    }

    /// How to choose the token at `position`, which follows `generated` generated ones.
    pub fn choice(&self, position: usize, generated: usize) -> Choice<'_> {
        match self.forced_tokens.get(generated) {
            Some(&token) => Choice::Forced(token),
            None => Choice::Sample {
                vocabulary_size: self.vocabulary_size,
                biases: &self.biases,
                banned: if generated < self.min_tokens { &self.stop_tokens } else { &[] },
                penalties: self.penalties,
                temperature: self.temperature,
                filters: self.filters,
                noise_key: noise::key(self.seed, self.choice, position as u32),
            },
        }
    }
}
