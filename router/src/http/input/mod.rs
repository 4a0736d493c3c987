//! From a JSON body to a request. Fields that nobody defines are ignored, as vLLM does.

mod body;
mod constraint;
mod embedded;
mod fields;
mod responses;
mod sglang;
mod tools;
mod unsupported;

pub use body::{parse, read_body};
pub use constraint::{constraint, response_format};
pub use fields::Fields;
pub use responses::responses;
use serde_json::{Map, Value};
pub use sglang::generate;

use self::{
    embedded::embedded_prompts,
    fields::{FromJson, array_of},
    unsupported::{forget_unused_features, refuse_switches, refuse_unsupported, unsupported},
};
use super::output::{Delivery, Endpoint, Presentation, StreamedUsage, TokenNames};
use crate::{
    error::{ApiError, ApiResult},
    media::MediaInput,
    reading::ToolChoice,
    request::{Chat, Input, Options, Prompt, Request, TokenizeInput, TokenizeRequest},
};

pub fn chat(fields: &mut Fields) -> ApiResult<Request> {
    forget_unused_features(fields);
    refuse_unsupported(fields)?;
    if fields.or_default("echo")? {
        return Err(unsupported("echo"));
    }
    refuse_switches(fields, &["prompt_embeds", "input_embeds"])?;
    let logprobs = match (fields.or_default("logprobs")?, fields.or_default("top_logprobs")?) {
        (true, alternatives) => Some(alternatives),
        (false, 0) => None,
        (false, _) => return Err(ApiError::field("top_logprobs", "needs `logprobs` to be true")),
    };
    let messages = fields.required("messages")?;
    let input = Input::Chat(Box::new(conversation(fields, messages)?));
    Ok(Request { model: model(fields)?, input, options: options(fields, logprobs)? })
}

pub fn completion(fields: &mut Fields) -> ApiResult<Request> {
    forget_unused_features(fields);
    refuse_unsupported(fields)?;
    if !matches!(tools::wishes(fields)?.tool_choice, Some(ToolChoice::None)) {
        refuse_switches(fields, &["tools"])?;
    }
    if fields.or_default::<i64>("top_logprobs")? != 0 {
        return Err(ApiError::field("top_logprobs", "belongs to chat requests. Here, give the number as `logprobs`"));
    }
    let is_declined = fields.peek("logprobs").is_some_and(|logprobs| logprobs == false);
    let logprobs = if is_declined { None } else { fields.optional("logprobs")? };
    let mut prompts = embedded_prompts(fields)?;
    // OpenAI's client insists on a prompt, so those who send embeddings give an empty one.
    if prompts.is_empty() || fields.peek("prompt").is_some_and(|prompt| prompt != "") {
        prompts.extend(fields.required::<Vec<_>>("prompt")?);
    }
    let input = Input::Prompts { prompts, echo: fields.or_default("echo")? };
    Ok(Request { model: model(fields)?, input, options: options(fields, logprobs)? })
}

pub fn tokenize(fields: &mut Fields) -> ApiResult<TokenizeRequest> {
    if !fields.or_default::<String>("chat_template")?.is_empty() {
        return Err(unsupported("chat_template"));
    }
    if !fields.or_default::<Vec<Value>>("documents")?.is_empty() {
        return Err(unsupported("documents"));
    }
    let messages = fields.or_default("messages")?;
    Ok(TokenizeRequest {
        model: model(fields)?,
        input: TokenizeInput::either(fields.optional("prompt")?, conversation(fields, messages)?)?,
        add_special_tokens: fields.optional("add_special_tokens")?,
        return_token_strs: fields.or_default("return_token_strs")?,
    })
}

pub fn model(fields: &mut Fields) -> ApiResult<Option<String>> {
    let model = fields.optional::<String>("model")?.filter(|name| !name.is_empty());
    // SGLang's field, which holds an adapter's name.
    match fields.peek("lora_path").is_none_or(unsupported::is_off) {
        true => fields.optional::<Value>("lora_path").map(|_| model),
        false => fields.optional("lora_path"),
    }
}

pub fn presentation(fields: &mut Fields, endpoint: Endpoint) -> ApiResult<Presentation> {
    let mut stream_options = fields.nested("stream_options")?;
    let usage =
        match (stream_options.or_default("include_usage")?, stream_options.or_default("continuous_usage_stats")?) {
            (false, _) => StreamedUsage::Never,
            (true, false) => StreamedUsage::AtEnd,
            (true, true) => StreamedUsage::Always,
        };
    Ok(Presentation {
        endpoint,
        delivery: if fields.or_default("stream")? { Delivery::Streamed(usage) } else { Delivery::Whole },
        token_names: if fields.or_default("return_tokens_as_token_ids")? { TokenNames::Ids } else { TokenNames::Text },
    })
}

pub fn conversation(fields: &mut Fields, messages: Vec<Value>) -> ApiResult<Chat> {
    Ok(Chat {
        messages,
        tools: fields.optional::<Vec<Value>>("tools")?.filter(|tools| !tools.is_empty()).map(Value::Array),
        wishes: tools::wishes(fields)?,
        variables: fields.or_default("chat_template_kwargs")?,
        reasoning_effort: fields.optional("reasoning_effort")?,
        add_generation_prompt: fields.optional("add_generation_prompt")?,
        continue_final_message: fields.or_default("continue_final_message")?,
        media: media(fields)?,
    })
}

fn media(fields: &mut Fields) -> ApiResult<MediaInput> {
    let mut kwargs: Map<String, Value> = fields.or_default("mm_processor_kwargs")?;
    for name in ["min_pixels", "max_pixels"] {
        kwargs.extend(fields.optional::<i64>(name)?.map(|pixels| (name.to_owned(), pixels.into())));
    }
    Ok(MediaInput { uploads: Vec::new(), kwargs })
}

fn options(fields: &mut Fields, logprobs: Option<i64>) -> ApiResult<Options> {
    Ok(Options {
        max_tokens: fields.optional("max_completion_tokens")?.or(fields.optional("max_tokens")?),
        min_tokens: fields.optional("min_tokens")?,
        n: fields.optional("n")?,
        seed: fields.optional("seed")?.map(|Seed(seed)| seed),
        temperature: fields.optional("temperature")?,
        top_p: fields.optional("top_p")?,
        top_k: fields.optional("top_k")?,
        min_p: fields.optional("min_p")?,
        repetition_penalty: fields.optional("repetition_penalty")?,
        presence_penalty: fields.optional("presence_penalty")?,
        frequency_penalty: fields.optional("frequency_penalty")?,
        logit_bias: fields.or_default("logit_bias")?,
        stop: fields.or_default("stop")?,
        stop_token_ids: fields.or_default("stop_token_ids")?,
        ignore_eos: fields.or_default("ignore_eos")?,
        include_stop_str_in_output: fields.or_default("include_stop_str_in_output")?
            || fields.or_default("no_stop_trim")?,
        logprobs,
        prompt_logprobs: fields.optional("prompt_logprobs")?,
        add_special_tokens: fields.optional("add_special_tokens")?,
        skip_special_tokens: fields.optional("skip_special_tokens")?,
        truncate_prompt_tokens: fields.optional("truncate_prompt_tokens")?,
        cache_salt: fields.or_default("cache_salt")?,
        forced_token_ids: fields.or_default("forced_token_ids")?,
        return_token_ids: fields.or_default("return_token_ids")?,
        constraint: constraint(fields)?,
        embedding: None,
        priority: fields.or_default("priority")?,
        deadline_ms: fields.optional("deadline_ms")?,
        default_max_tokens: None,
        id_prefix: None,
    })
}

/// Signed or not.
struct Seed(i64);

impl FromJson for Seed {
    const EXPECTED: &'static str = i64::EXPECTED;

    fn from_json(value: Value) -> Result<Self, Value> {
        value.as_u64().map_or_else(|| i64::from_json(value), |seed| Ok(seed.cast_signed())).map(Self)
    }
}

impl FromJson for Vec<String> {
    const EXPECTED: &'static str = "a string or an array of strings";

    fn from_json(value: Value) -> Result<Self, Value> {
        if let Value::String(only) = value { Ok(vec![only]) } else { array_of(value) }
    }
}

impl FromJson for Vec<(i64, f64)> {
    const EXPECTED: &'static str = "an object from token ids to numbers";

    fn from_json(value: Value) -> Result<Self, Value> {
        let entry = |(token, bias): (String, Value)| Ok((token.parse().or(Err(token))?, f64::from_json(bias)?));
        Map::from_json(value)?.into_iter().map(entry).collect()
    }
}

impl FromJson for Prompt {
    const EXPECTED: &'static str = "a string or an array of token ids";

    fn from_json(value: Value) -> Result<Self, Value> {
        if let Value::String(text) = value { Ok(Self::Text(text)) } else { array_of(value).map(Self::Tokens) }
    }
}

impl FromJson for Vec<Prompt> {
    const EXPECTED: &'static str = "a string, an array of token ids, or an array of either";

    fn from_json(value: Value) -> Result<Self, Value> {
        if value[0].is_string() || value[0].is_array() { array_of(value) } else { Ok(vec![Prompt::from_json(value)?]) }
    }
}
