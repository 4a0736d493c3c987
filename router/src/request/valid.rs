//! A request that has passed every check. Nothing behind this point knows which protocol carried it.

use std::{sync::Arc, time::Duration};

use flotilla_proto::internal::{Adapter, MAX_TOP_LOGPROBS, Sampling};
use futures::future::try_join_all;

use super::{
    Embedding, Input, Options, Prompt, Request,
    embedding::keep_first,
    prompt::{PromptRules, prefixes},
    sampling::{at_most, check_with_grammar, count, sampling},
};
use crate::{
    Limits,
    balance::Prefixes,
    catalog::Model,
    error::{ApiError, ApiResult, ErrorKind},
    grammar::{self, Constraint},
    media::{Attached, Planned},
    reading::Reading,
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
    /// As it was when the request came, whatever becomes of its name.
    pub adapter: Option<Adapter>,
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
    /// In Lark; empty if the answer is free.
    pub grammar: String,
    pub reading: Reading,
    pub embedding: Option<Embedding>,
    pub priority: i64,
    pub deadline: Option<Duration>,
}

pub struct ValidPrompt {
    pub tokens: Vec<u32>,
    pub max_tokens: u32,
    pub seed: u64,
    pub echo: Option<Echo>,
    pub prefixes: Prefixes,
    /// Those before the generation prompt; 0 outside a chat.
    pub conversation_tokens: u32,
    /// In the order of their tokens.
    pub media: Vec<Attached>,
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
    /// Renders and tokenises, so it may take a while. With `planned` pictures, [`Self::identify_media`] must follow.
    pub fn new(
        request: Request,
        planned: &[Arc<Planned>],
        model: Arc<Model>,
        context: u32,
        limits: &Limits,
    ) -> ApiResult<Self> {
        let Request { input, mut options, .. } = request;
        let (field, is_chat) = (input.field(), matches!(input, Input::Chat(_)));
        let embedding = Embedding::new(&options, &model)?;
        let field = if embedding.is_some() && !is_chat { "input" } else { field };
        let deadline = count("deadline_ms", options.deadline_ms, 1..=u32::MAX, "")?;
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
        let max_tokens =
            max_tokens(&options, i64::from(is_chat && prompt_logprobs.is_none() && embedding.is_none()), context)?;
        let keep_last = keep_last(&options, context, max_tokens)?;

        let mut reading = match &input {
            Input::Chat(chat) if embedding.is_none() => Reading::new(chat, &model, options.constraint.is_some())?,
            _ => Reading::default(),
        };
        let (prompts, echo, default_max_tokens) = match input {
            Input::Chat(chat) => {
                let longest = model.defaults.max_new_tokens.unwrap_or(u32::MAX);
                let text = chat.render(&model)?;
                reading.follow(&text);
                (vec![Prompt::Text(text)], false, longest)
            }
            Input::Prompts { prompts, echo } => (prompts, echo, DEFAULT_COMPLETION_TOKENS),
            Input::Illustrated { text, .. } => (vec![Prompt::Text(text)], false, DEFAULT_COMPLETION_TOKENS),
        };
        check_choices(field, prompts.len(), n)?;
        if (echo || prompt_logprobs.is_some()) && prompts.iter().any(|prompt| matches!(prompt, Prompt::Embedded(_))) {
            let name = if echo { "echo" } else { "prompt_logprobs" };
            return Err(ApiError::field(name, "needs a prompt of tokens, and this one is given as embeddings"));
        }
        let constraint = options.constraint.take();
        constraint.iter().try_for_each(|constraint| constraint.check_depth(limits.max_json_depth))?;
        let grammar_field =
            reading.enforced_field().or(constraint.as_ref().map(|it| &*it.field)).unwrap_or_default().to_owned();
        let lark = reading.grammar(constraint.map(Constraint::lark).transpose()?, &model)?;
        if let Some(lark) = &lark {
            check_with_grammar(&options, &sampling, &grammar_field)?;
            grammar::check(lark, &grammar_field, &model)?;
        }
        let rules = PromptRules {
            model: &model,
            field,
            context,
            add_special_tokens: options.add_special_tokens.unwrap_or(!is_chat),
            echo,
            keep_last,
            cache_salt: &options.cache_salt,
            max_tokens,
            default_max_tokens: options.default_max_tokens.unwrap_or(default_max_tokens).max(sampling.min_tokens),
            seed: options.seed.filter(|&seed| seed != RANDOM_SEED).map(i64::cast_unsigned),
            is_chat,
            planned,
        };
        let shorten = |prompt| match keep_last.filter(|_| embedding.is_some()) {
            Some(_) if !planned.is_empty() => {
                Err(ApiError::field("truncate_prompt_tokens", "cannot cut an input with pictures"))
            }
            Some(kept) => keep_first(undisguised(prompt, &model), kept, rules.add_special_tokens, &model),
            None => Ok(prompt),
        };
        let prompts = prompts.into_iter().map(|prompt| rules.apply(shorten(prompt)?)).collect::<ApiResult<Vec<_>>>()?;
        let room = prompts.iter().map(|prompt| prompt.max_tokens).min().unwrap_or(0);
        count("min_tokens", options.min_tokens, 0..=room, " (the most that the answer may have)")?;

        let keeps_special_tokens = options.skip_special_tokens == Some(false);
        Ok(Self {
            prompts,
            n,
            sampling: Sampling {
                logprobs,
                prompt_logprobs: prompt_logprobs.max(logprobs.filter(|_| echo)),
                pooling: embedding.map(|embedding| embedding.pooling).unwrap_or_default().into(),
                ..sampling
            },
            cache_salt: options.cache_salt,
            stops,
            include_stop_text: options.include_stop_str_in_output,
            special_tokens: if keeps_special_tokens { SpecialTokens::Keep } else { SpecialTokens::Skip },
            prompt_logprobs,
            return_token_ids: options.return_token_ids,
            grammar: lark.unwrap_or_default(),
            reading,
            embedding,
            priority: options.priority,
            deadline: deadline.map(|milliseconds| Duration::from_millis(milliseconds.into())),
            model,
            adapter: None,
        })
    }

    pub fn with_adapter(mut self, adapter: Option<Adapter>) -> Self {
        self.adapter = adapter;
        // Pictures are not known yet.
        if self.adapter.is_some() && self.prompts.iter().all(|prompt| prompt.media.is_empty()) {
            self.mark_prefixes();
        }
        self
    }

    /// Prompts share cached pages only under one adapter.
    fn mark_prefixes(&mut self) {
        let salt = self.adapter.as_ref().map_or("", |adapter| &adapter.digest).to_owned() + &self.cache_salt;
        for prompt in &mut self.prompts {
            prompt.prefixes = prefixes(&self.model, &prompt.tokens, &salt, &prompt.media);
        }
    }

    /// Decodes the pictures, since the caches know them by their pixels.
    pub async fn identify_media(&mut self) -> ApiResult<()> {
        for prompt in &mut self.prompts {
            try_join_all(prompt.media.iter_mut().map(Attached::identify)).await?;
        }
        self.mark_prefixes();
        Ok(())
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
        let files: usize = self.prompts.iter().flat_map(|prompt| &prompt.media).map(Attached::bytes).sum();
        files + tokens * size_of::<u32>() + self.grammar.len() * self.choices()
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

/// For a chat's text that is tokenised apart from the picture markup.
fn undisguised(prompt: Prompt, model: &Model) -> Prompt {
    match (prompt, &model.sight) {
        (Prompt::Text(text), Ok(sight)) => Prompt::Text(sight.markup.undisguise(text)),
        (prompt, _) => prompt,
    }
}

fn check_choices(field: &str, prompts: usize, n: u32) -> ApiResult<()> {
    match prompts * n as usize {
        0 => Err(ApiError::field(field, "must not be empty")),
        choices if choices > MAX_CHOICES.max(n as usize) => Err(ApiError::field(
            field,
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
