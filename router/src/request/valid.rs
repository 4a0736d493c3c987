//! A request that has passed every check. Nothing behind this point knows which protocol carried it.

use std::sync::Arc;

use flotilla_proto::internal::{MAX_TOP_LOGPROBS, Sampling};

use super::{
    Input, Options, Prompt, Request,
    prompt::PromptRules,
    sampling::{at_most, count, sampling},
};
use crate::{
    Limits,
    balance::Prefixes,
    catalog::Model,
    error::{ApiError, ApiResult, ErrorKind},
    text::{SpecialTokens, StopStrings},
};

/// OpenAI's `max_tokens` for a completion.
const DEFAULT_COMPLETION_TOKENS: u32 = 16;
/// Prompts times `n`: more would never fit a replica's queue.
const MAX_CHOICES: usize = 4096;
const MAX_STOP_BYTES: usize = 16 << 10;
const MAX_SALT_BYTES: usize = 4 << 10;
/// Asks for a random seed, as in vLLM.
const RANDOM_SEED: i64 = -1;

pub struct ValidRequest {
    pub model: Arc<Model>,
    pub prompts: Vec<ValidPrompt>,
    pub n: u32,
    /// Each prompt has its own seed.
    pub sampling: Sampling,
    pub cache_salt: String,
    pub stops: StopStrings,
    pub include_stop_text: bool,
    pub special_tokens: SpecialTokens,
    /// The alternatives that the client wants with the prompt's logprobs, apart from an echo.
    pub prompt_logprobs: Option<u32>,
    pub return_token_ids: bool,
}

pub struct ValidPrompt {
    pub tokens: Vec<u32>,
    pub max_tokens: u32,
    pub seed: u64,
    pub echo: Option<Echo>,
    pub prefixes: Prefixes,
}

pub struct Echo {
    pub text: String,
    pub characters: usize,
    /// Where each token starts, in characters.
    pub offsets: Vec<usize>,
}

impl Echo {
    pub(super) fn new(text: String, offsets: Vec<usize>) -> Self {
        let characters = text.chars().count();
        Self { text, characters, offsets: offsets.into_iter().map(|offset| offset.min(characters)).collect() }
    }
}

impl ValidRequest {
    /// Renders and tokenises, so it may take a while.
    pub fn new(request: Request, model: Arc<Model>, context: u32, limits: &Limits) -> ApiResult<Self> {
        let Request { input, mut options, .. } = request;
        let (field, is_chat) = (input.field(), matches!(input, Input::Chat(_)));
        let n = count("n", options.n, 1..=limits.max_n, " (--max-n)")?.unwrap_or(1);
        let most_alternatives = limits.max_logprobs.min(MAX_TOP_LOGPROBS as u32);
        let alternatives = |field, value| count(field, value, 0..=most_alternatives, " (--max-logprobs)");
        let logprobs = alternatives(if is_chat { "top_logprobs" } else { "logprobs" }, options.logprobs)?;
        let prompt_logprobs = alternatives("prompt_logprobs", options.prompt_logprobs)?;
        let sampling = sampling(&options, &model, context)?;
        let stops = stop_strings(std::mem::take(&mut options.stop), &model, limits)?;
        if options.cache_salt.len() > MAX_SALT_BYTES {
            return Err(ApiError::field("cache_salt", format!("may have at most {MAX_SALT_BYTES} bytes")));
        }
        let max_tokens = max_tokens(&options, i64::from(is_chat && prompt_logprobs.is_none()), context)?;
        let keep_last = keep_last(&options, context, max_tokens)?;

        let (prompts, echo, default_max_tokens) = match input {
            Input::Chat(chat) => {
                let longest = model.defaults.max_new_tokens.unwrap_or(u32::MAX);
                (vec![Prompt::Text(chat.render(&model)?)], false, longest)
            }
            Input::Prompts { prompts, echo } => (prompts, echo, DEFAULT_COMPLETION_TOKENS),
        };
        check_choices(prompts.len(), n)?;
        let rules = PromptRules {
            model: &model,
            field,
            context,
            add_special_tokens: options.add_special_tokens.unwrap_or(!is_chat),
            echo,
            keep_last,
            cache_salt: &options.cache_salt,
            max_tokens,
            default_max_tokens: default_max_tokens.max(sampling.min_tokens),
            seed: options.seed.filter(|&seed| seed != RANDOM_SEED).map(i64::cast_unsigned),
        };
        let prompts = prompts.into_iter().map(|prompt| rules.apply(prompt)).collect::<ApiResult<Vec<_>>>()?;
        let room = prompts.iter().map(|prompt| prompt.max_tokens).min().unwrap_or(0);
        count("min_tokens", options.min_tokens, 0..=room, " (the most that the answer may have)")?;

        let keeps_special_tokens = options.skip_special_tokens == Some(false);
        Ok(Self {
            prompts,
            n,
            sampling: Sampling {
                logprobs,
                prompt_logprobs: prompt_logprobs.max(logprobs.filter(|_| echo)),
                ..sampling
            },
            cache_salt: options.cache_salt,
            stops,
            include_stop_text: options.include_stop_str_in_output,
            special_tokens: if keeps_special_tokens { SpecialTokens::Keep } else { SpecialTokens::Skip },
            prompt_logprobs,
            return_token_ids: options.return_token_ids,
            model,
        })
    }

    pub fn choices(&self) -> usize {
        self.prompts.len() * self.n as usize
    }

    pub fn prompt_of(&self, choice: u32) -> &ValidPrompt {
        &self.prompts[(choice / self.n) as usize]
    }

    /// Each prompt counts once.
    pub fn prompt_tokens(&self) -> usize {
        self.prompts.iter().map(|prompt| prompt.tokens.len()).sum()
    }

    /// What its sequences hold while they wait.
    pub fn waiting_bytes(&self) -> usize {
        let tokens = self.prompt_tokens() * self.n as usize + self.sampling.forced_tokens.len() * self.choices();
        tokens * size_of::<u32>()
    }
}

fn max_tokens(options: &Options, least: i64, context: u32) -> ApiResult<Option<u32>> {
    match options.max_tokens {
        Some(value) if value < least => {
            Err(ApiError::field("max_tokens", format!("must be {least} or more, but is {value}")))
        }
        Some(value) if value >= i64::from(context) => {
            let message = format!(
                "This model's maximum context length is {context} tokens, so a `max_tokens` of {value} leaves no room \
                 for the prompt. Lower it, or leave it out"
            );
            Err(ErrorKind::ContextExceeded.because(message).at("max_tokens"))
        }
        value => Ok(value.map(|value| value as u32)),
    }
}

fn keep_last(options: &Options, context: u32, max_tokens: Option<u32>) -> ApiResult<Option<usize>> {
    let kept = match options.truncate_prompt_tokens {
        Some(-1) => Some(context.saturating_sub(max_tokens.unwrap_or(1))),
        value => count("truncate_prompt_tokens", value, 1..=context, " (the context), or -1")?,
    };
    Ok(kept.map(|kept| kept as usize))
}

fn check_choices(prompts: usize, n: u32) -> ApiResult<()> {
    match prompts * n as usize {
        0 => Err(ApiError::field("prompt", "must not be empty")),
        choices if choices > MAX_CHOICES.max(n as usize) => Err(ApiError::field(
            "prompt",
            format!("and `n` ask for {choices} answers, and one request may ask for {MAX_CHOICES}. Split it"),
        )),
        _ => Ok(()),
    }
}

fn stop_strings(stops: Vec<String>, model: &Model, limits: &Limits) -> ApiResult<StopStrings> {
    at_most("stop", stops.len(), limits.max_stop_strings)?;
    if let Some(stop) = stops.iter().find(|stop| !(1..=MAX_STOP_BYTES).contains(&stop.len())) {
        let complaint = format!("strings must have from 1 to {MAX_STOP_BYTES} bytes, but one has {}", stop.len());
        return Err(ApiError::field("stop", complaint));
    }
    if !stops.is_empty() {
        model.tokenizer_for("stop")?;
    }
    Ok(StopStrings::new(stops))
}
