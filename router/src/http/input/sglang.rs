//! From SGLang's `/generate` to a completion.

use std::time::Instant;

use serde_json::{Value, json};

use super::{
    Fields, Seed, embedded_prompts, model, options,
    unsupported::{refuse_switches, refuse_unsupported},
};
use crate::{
    error::{ApiError, ApiResult},
    http::output::Native,
    request::{Input, Options, Prompt, Request},
};

const DEFAULT_NEW_TOKENS: u32 = 128;
const UNSUPPORTED: [&str; 7] = [
    "audio_data",
    "bootstrap_host",
    "custom_params",
    "return_entropy",
    "return_routed_experts",
    "session_params",
    "token_ids_logprob",
];

pub fn generate(fields: &mut Fields) -> ApiResult<(Request, Native)> {
    let mut sampling = sampling_params(fields)?;
    // Here it says which kind each of `image_data` is.
    fields.optional::<Value>("modalities")?;
    for fields in [&*fields, &sampling] {
        refuse_switches(fields, &UNSUPPORTED)?;
        refuse_unsupported(fields)?;
    }
    let (is_batch, prompts) = match ["text", "input_ids", "input_embeds"].map(|name| fields.peek(name)) {
        [Some(text), None, None] => (text.is_array(), fields.required("text")?),
        [None, Some(ids), None] => (ids[0].is_array(), fields.required("input_ids")?),
        [None, None, Some(rows)] => (rows[0][0].is_array(), embedded_prompts(fields)?),
        _ => return Err(ApiError::field("text", "or `input_ids` or `input_embeds` must be given, and only one")),
    };
    let input = input(prompts, fields)?;

    let wants_logprobs = fields.or_default("return_logprob")?;
    let logprobs = Some(fields.or_default("top_logprobs_num")?).filter(|_| wants_logprobs);
    let scored_from = fields.optional::<i64>("logprob_start_len")?.and_then(|start| usize::try_from(start).ok());
    let shared = options(&mut sampling, logprobs)?;
    let max_tokens = sampling.optional("max_new_tokens")?.or(shared.max_tokens);
    let options = Options {
        max_tokens,
        default_max_tokens: Some(DEFAULT_NEW_TOKENS),
        min_tokens: sampling.optional("min_new_tokens")?.or(shared.min_tokens),
        seed: sampling.optional("sampling_seed")?.map(|Seed(seed)| seed).or(shared.seed),
        prompt_logprobs: logprobs.filter(|_| scored_from.is_some()),
        cache_salt: fields.or_default::<String>("cache_salt")? + &fields.or_default::<String>("extra_key")?,
        priority: fields.or_default("priority")?,
        deadline_ms: fields.optional("deadline_ms")?,
        ..shared
    };
    let shape = Native {
        is_streamed: fields.or_default("stream")?,
        is_batch,
        ids: fields.or_default("rid")?,
        scored_from,
        spells_tokens: fields.or_default("return_text_in_logprobs")?,
        arrival: Instant::now(),
        answers: Vec::new(),
    };
    Ok((Request { model: model(fields)?, input, options }, shape))
}

/// A list has one for each prompt.
fn sampling_params(fields: &mut Fields) -> ApiResult<Fields> {
    const NAME: &str = "sampling_params";
    match fields.peek(NAME).and_then(Value::as_array).map(Vec::as_slice) {
        None => fields.nested(NAME),
        Some([first @ Value::Object(shared), rest @ ..]) if rest.iter().all(|other| other == first) => {
            Ok(Fields::within(NAME, shared.clone()))
        }
        Some(_) => Err(ApiError::field(NAME, "must be the same object for every prompt. Send the others apart")),
    }
}

fn input(prompts: Vec<Prompt>, fields: &mut Fields) -> ApiResult<Input> {
    let mut given = Vec::new();
    for (field, kind) in [("image_data", "image_url"), ("video_data", "video_url")] {
        let parts: Vec<_> = sources(fields.optional(field)?).into_iter().map(|source| part(kind, source)).collect();
        given.extend((!parts.is_empty()).then_some((field, parts)));
    }
    match (given.pop(), <[Prompt; 1]>::try_from(prompts)) {
        (None, Ok(only)) => Ok(Input::Prompts { prompts: only.into(), echo: false }),
        (None, Err(prompts)) => Ok(Input::Prompts { prompts, echo: false }),
        (Some((field, parts)), Ok([Prompt::Text(text)])) if given.is_empty() => {
            Ok(Input::Illustrated { text, parts, field })
        }
        (Some((field, _)), _) => {
            Err(ApiError::field(field, "needs a single `text`, and either pictures or videos. Use a chat for more"))
        }
    }
}

/// One, a list, or a list of one list for the only prompt.
fn sources(given: Option<Value>) -> Vec<Value> {
    match given {
        None | Some(Value::Null) => Vec::new(),
        Some(Value::Array(items)) => items.into_iter().flat_map(|item| sources(Some(item))).collect(),
        Some(only) => vec![only],
    }
}

/// SGLang also takes base64 with nothing before it.
fn part(kind: &str, source: Value) -> Value {
    let media = kind.trim_end_matches("_url");
    let address = match source {
        Value::String(text) if !text.contains([':', '.']) => json!({"url": format!("data:{media}/*;base64,{text}")}),
        Value::String(url) => json!({"url": url}),
        other => other,
    };
    json!({"type": kind, kind: address})
}
