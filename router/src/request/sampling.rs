//! Checks the options that choose tokens, and fills in their defaults.

use std::{collections::BTreeMap, ops::RangeInclusive};

use flotilla_proto::internal::{MAX_LOGIT_BIASES, MAX_STOP_TOKENS, Sampling, TokenBias};

use super::Options;
use crate::{
    catalog::Model,
    error::{ApiError, ApiResult},
};

/// Dividing logits by less could overflow, and would choose the best token anyway.
const LEAST_TEMPERATURE: f32 = 1e-5;
/// Beyond these, scaled logits stop being finite or distinct in float32.
const TEMPERATURES: RangeInclusive<f64> = 0.0..=1e6;
const REPETITION_PENALTIES: RangeInclusive<f64> = 1e-6..=1e6;

/// The seed and the logprobs are left for the caller.
pub fn sampling(options: &Options, model: &Model, context: u32) -> ApiResult<Sampling> {
    let defaults = &model.defaults;
    let temperature = number("temperature", options.temperature, TEMPERATURES)?.or(defaults.temperature).unwrap_or(1.0);
    if let Some(top_p) = options.top_p.filter(|&top_p| top_p <= 0.0) {
        return Err(ApiError::field("top_p", format!("must be above 0 and at most 1, but is {top_p}")));
    }
    let top_p = number("top_p", options.top_p, 0.0..=1.0)?.or(defaults.top_p).unwrap_or(1.0);
    let repetition_penalty = number("repetition_penalty", options.repetition_penalty, REPETITION_PENALTIES)?;
    let top_k = match options.top_k.or(defaults.top_k.map(i64::from)).unwrap_or(0) {
        top_k @ ..-1 => return Err(ApiError::field("top_k", format!("must be -1 or more, but is {top_k}"))),
        top_k => u32::try_from(top_k).ok().filter(|&top_k| top_k < model.sampled_vocabulary()).unwrap_or(0),
    };
    at_most("forced_token_ids", options.forced_token_ids.len(), context as usize)?;
    Ok(Sampling {
        temperature: if temperature < LEAST_TEMPERATURE { 0.0 } else { temperature },
        top_k,
        top_p: top_p.max(f32::MIN_POSITIVE),
        min_p: number("min_p", options.min_p, 0.0..=1.0)?.or(defaults.min_p).unwrap_or(0.0),
        repetition_penalty: repetition_penalty.or(defaults.repetition_penalty).unwrap_or(1.0),
        presence_penalty: number("presence_penalty", options.presence_penalty, -2.0..=2.0)?.unwrap_or(0.0),
        frequency_penalty: number("frequency_penalty", options.frequency_penalty, -2.0..=2.0)?.unwrap_or(0.0),
        logit_bias: logit_bias(options, model)?,
        min_tokens: count("min_tokens", options.min_tokens, 0..=context, "")?.unwrap_or(0),
        stop_tokens: stop_tokens(options, model)?,
        vocabulary_size: model.sampled_vocabulary(),
        forced_tokens: model.check_tokens("forced_token_ids", &options.forced_token_ids)?,
        ..Sampling::default()
    })
}

/// The answer's last token is then the grammar's to choose.
pub fn check_with_grammar(options: &Options, sampling: &Sampling, field: &str) -> ApiResult<()> {
    let conflicts = [
        ("ignore_eos", options.ignore_eos),
        ("min_tokens", sampling.min_tokens > 0),
        ("forced_token_ids", !sampling.forced_tokens.is_empty()),
    ];
    if let Some((name, _)) = conflicts.into_iter().find(|&(_, is_set)| is_set) {
        return Err(ApiError::field(name, format!("cannot be used together with `{field}`. Leave one out")));
    }
    if sampling.stop_tokens.iter().all(|&token| token >= sampling.vocabulary_size) {
        return Err(ApiError::field(
            field,
            "needs an end token, and this checkpoint names none. Give `stop_token_ids`",
        ));
    }
    Ok(())
}

fn logit_bias(options: &Options, model: &Model) -> ApiResult<Vec<TokenBias>> {
    at_most("logit_bias", options.logit_bias.len(), MAX_LOGIT_BIASES)?;
    let mut biases = BTreeMap::new();
    for &(token, bias) in &options.logit_bias {
        biases.insert(model.check_token("logit_bias", token)?, within("logit_bias", bias, -100.0..=100.0)?);
    }
    Ok(biases.into_iter().map(|(token, bias)| TokenBias { token, bias }).collect())
}

fn stop_tokens(options: &Options, model: &Model) -> ApiResult<Vec<u32>> {
    let own = if options.ignore_eos { &[][..] } else { &model.eos_tokens };
    let mut tokens = model.check_tokens("stop_token_ids", &options.stop_token_ids)?;
    tokens.retain(|token| !own.contains(token));
    tokens.sort_unstable();
    tokens.dedup();
    at_most("stop_token_ids", tokens.len(), MAX_STOP_TOKENS.saturating_sub(own.len()))?;
    tokens.extend(own);
    Ok(tokens)
}

fn number(field: &str, value: Option<f64>, range: RangeInclusive<f64>) -> ApiResult<Option<f32>> {
    value.map(|value| within(field, value, range)).transpose()
}

fn within(field: &str, value: f64, range: RangeInclusive<f64>) -> ApiResult<f32> {
    if range.contains(&value) {
        return Ok(value as f32);
    }
    Err(ApiError::field(field, format!("must be from {} to {}, but is {value:?}", range.start(), range.end())))
}

/// `origin` says where the upper bound comes from, as in ` (--max-n)`.
pub fn count(field: &str, value: Option<i64>, range: RangeInclusive<u32>, origin: &str) -> ApiResult<Option<u32>> {
    let check = |value: i64| {
        u32::try_from(value).ok().filter(|value| range.contains(value)).ok_or_else(|| {
            ApiError::field(field, format!("must be from {} to {}{origin}, but is {value}", range.start(), range.end()))
        })
    };
    value.map(check).transpose()
}

pub fn at_most(field: &str, entries: usize, limit: usize) -> ApiResult<()> {
    if entries > limit {
        return Err(ApiError::field(field, format!("may have at most {limit} entries, but has {entries}")));
    }
    Ok(())
}
