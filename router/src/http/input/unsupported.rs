//! Fields of OpenAI, vLLM and SGLang that would change the answer and that Flotilla cannot honour. Each is refused
//! unless its value asks for nothing, as when a client library sends all its defaults.

use serde_json::Value;

use super::Fields;
use crate::error::{ApiError, ApiResult};

/// These ask for nothing when false, zero or empty.
const SWITCHES: &[&str] = &[
    "allowed_token_ids",
    "audio",
    "bad_words",
    "chat_template",
    "custom_logit_processor",
    "documents",
    "functions",
    "kv_transfer_params",
    "logits_processors",
    "logprob_token_ids",
    "prediction",
    "return_hidden_states",
    "stop_regex",
    "store",
    "structural_tag",
    "suffix",
    "use_beam_search",
    "vllm_xargs",
];

/// These are honoured, but they too ask for nothing when false, zero or empty, whatever their type.
const OPTIONAL_FEATURES: &[&str] = &[
    "ebnf",
    "guided_choice",
    "guided_grammar",
    "guided_regex",
    "json_schema",
    "mm_processor_kwargs",
    "no_stop_trim",
    "priority",
    "prompt_embeds",
    "regex",
    "response_format",
    "structured_outputs",
];

type IsNeutral = fn(&Value) -> bool;

const OTHERS: &[(&str, IsNeutral)] = &[
    ("function_call", |value| value == "none" || value == "auto"),
    ("length_penalty", |value| value.as_f64() == Some(1.0)),
    ("modalities", |value| value.as_array().is_some_and(|kinds| kinds.iter().all(|kind| kind == "text"))),
    ("verbosity", |value| value == "medium"),
    ("web_search_options", |_| false),
];

pub fn is_off(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(on) => !on,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(Value::is_null),
    }
}

/// Some languages cannot tell an empty object from an empty array, or from false.
pub fn forget_unused_features(fields: &mut Fields) {
    OPTIONAL_FEATURES.iter().for_each(|name| fields.forget_if(name, is_off));
}

pub fn refuse_unsupported(fields: &Fields) -> ApiResult<()> {
    refuse_switches(fields, SWITCHES)?;
    for (name, is_neutral) in OTHERS {
        if fields.peek(name).is_some_and(|value| !is_neutral(value)) {
            return Err(unsupported(&fields.path(name)));
        }
    }
    let number = |name| fields.peek(name).map(Value::as_f64);
    if number("best_of").is_some_and(|best_of| best_of != Some(1.0) && Some(best_of) != number("n")) {
        return Err(ApiError::field("best_of", "is not supported, unless it is 1 or equals `n`"));
    }
    Ok(())
}

pub fn refuse_switches(fields: &Fields, names: &[&str]) -> ApiResult<()> {
    let set = names.iter().find(|name| fields.peek(name).is_some_and(|value| !is_off(value)));
    set.map_or(Ok(()), |name| Err(unsupported(&fields.path(name))))
}

pub fn unsupported(name: &str) -> ApiError {
    ApiError::field(name, "is not supported with this value. Leave it out")
}
