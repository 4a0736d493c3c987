//! From a gRPC message to a request.

use flotilla_proto::v1::{self, prompt};
use prost_types::value::Kind;
use serde_json::{Map, Value, json};

use super::tools;
use crate::{
    error::{ApiError, ApiResult},
    media::MediaInput,
    reading::Wishes,
    request::{Chat, Embedded, EmbeddingOptions, Input, Options, Prompt, Request, TokenizeInput, TokenizeRequest},
    tensor::Tensor,
};

/// Up to here, a double holds every integer.
const EXACT_INTEGERS: f64 = (1_u64 << 53) as f64;

pub fn chat(call: v1::ChatRequest) -> ApiResult<Request> {
    let wishes = Wishes {
        tool_choice: call.tool_choice.map(tools::choice).transpose()?,
        parallel_tool_calls: call.parallel_tool_calls,
        include_reasoning: call.include_reasoning,
        separate_reasoning: call.separate_reasoning,
        ..Wishes::default()
    };
    let tools = tools::definitions(call.tools)?;
    let input = Input::Chat(Box::new(Chat { tools, wishes, ..conversation(call.messages, call.template)? }));
    Ok(Request { model: model(call.model), input, options: options(call.options.unwrap_or_default())? })
}

pub fn completion(call: v1::CompleteRequest) -> ApiResult<Request> {
    let input = Input::Prompts { prompts: prompts(call.prompts, "prompts")?, echo: call.echo };
    Ok(Request { model: model(call.model), input, options: options(call.options.unwrap_or_default())? })
}

pub fn embedding(call: v1::EmbedRequest) -> ApiResult<Request> {
    let input = match (call.inputs.is_empty(), call.messages.is_empty()) {
        (_, true) => Input::Prompts { prompts: prompts(call.inputs, "inputs")?, echo: false },
        (true, false) => Input::Chat(Box::new(conversation(call.messages, call.template)?)),
        (false, false) => return Err(ApiError::field("messages", "cannot be used together with `inputs`")),
    };
    let options = Options {
        embedding: Some(EmbeddingOptions { dimensions: call.dimensions.map(i64::from), normalize: call.normalize }),
        add_special_tokens: call.add_special_tokens,
        truncate_prompt_tokens: call.truncate_prompt_tokens.map(i64::from),
        cache_salt: call.cache_salt,
        priority: call.priority,
        deadline_ms: call.deadline_ms.map(i64::from),
        ..Options::default()
    };
    Ok(Request::for_embeddings(model(call.model), input, options))
}

fn prompts(prompts: Vec<v1::Prompt>, field: &str) -> ApiResult<Vec<Prompt>> {
    let prompts = prompts.into_iter().enumerate().map(|(index, prompt)| match prompt.kind {
        Some(prompt::Kind::Text(text)) => Ok(Prompt::Text(text)),
        Some(prompt::Kind::TokenIds(tokens)) => Ok(Prompt::Tokens(widen(tokens.ids))),
        Some(prompt::Kind::Embeddings(v1::PromptEmbeddings { width, values })) => {
            let (count, width) = (values.len(), width as usize);
            let shape = if width > 0 && count % width == 0 { vec![count / width, width] } else { vec![count] };
            Ok(Prompt::Embedded(Embedded { field: "embeddings", tensor: Tensor::of_floats(shape, values) }))
        }
        None => Err(ApiError::field(format!("{field}[{index}]"), "must have `text`, `token_ids` or `embeddings`")),
    });
    prompts.collect()
}

pub fn tokenize(call: v1::TokenizeRequest) -> ApiResult<TokenizeRequest> {
    let chat = Chat { tools: tools::definitions(call.tools)?, ..conversation(call.messages, call.template)? };
    Ok(TokenizeRequest {
        model: model(call.model),
        input: TokenizeInput::either(call.prompt, chat)?,
        add_special_tokens: call.add_special_tokens,
        return_token_strs: call.return_token_strs,
    })
}

pub fn model(name: String) -> Option<String> {
    given(name)
}

pub fn widen(ids: Vec<u32>) -> Vec<i64> {
    ids.into_iter().map(i64::from).collect()
}

fn given(text: String) -> Option<String> {
    (!text.is_empty()).then_some(text)
}

fn options(options: v1::GenerationOptions) -> ApiResult<Options> {
    Ok(Options {
        max_tokens: options.max_tokens.map(i64::from),
        min_tokens: Some(options.min_tokens.into()),
        n: options.n.map(i64::from),
        seed: options.seed,
        temperature: options.temperature,
        top_p: options.top_p,
        top_k: options.top_k.map(i64::from),
        min_p: options.min_p,
        repetition_penalty: options.repetition_penalty,
        presence_penalty: options.presence_penalty,
        frequency_penalty: options.frequency_penalty,
        logit_bias: options.logit_bias.into_iter().map(|(token, bias)| (token.into(), bias)).collect(),
        stop: options.stop,
        stop_token_ids: widen(options.stop_token_ids),
        ignore_eos: options.ignore_eos,
        include_stop_str_in_output: options.include_stop_str_in_output,
        logprobs: options.logprobs.map(i64::from),
        prompt_logprobs: options.prompt_logprobs.map(i64::from),
        add_special_tokens: options.add_special_tokens,
        skip_special_tokens: options.skip_special_tokens,
        truncate_prompt_tokens: options.truncate_prompt_tokens.map(i64::from),
        cache_salt: options.cache_salt,
        forced_token_ids: widen(options.forced_token_ids),
        return_token_ids: options.return_token_ids,
        constraint: super::constraint::constraint(options.structured_output.unwrap_or_default())?,
        embedding: None,
        priority: options.priority,
        deadline_ms: options.deadline_ms.map(i64::from),
        default_max_tokens: None,
        id_prefix: None,
    })
}

fn conversation(messages: Vec<v1::Message>, template: Option<v1::TemplateOptions>) -> ApiResult<Chat> {
    let (template, mut uploads) = (template.unwrap_or_default(), Vec::new());
    Ok(Chat {
        messages: messages.into_iter().enumerate().map(|turn| message(turn, &mut uploads)).collect::<ApiResult<_>>()?,
        tools: None,
        wishes: Wishes::default(),
        reasoning_effort: template.reasoning_effort,
        variables: template.chat_template_kwargs.map(object).unwrap_or_default(),
        add_generation_prompt: template.add_generation_prompt,
        continue_final_message: template.continue_final_message,
        media: MediaInput { uploads, kwargs: template.mm_processor_kwargs.map(object).unwrap_or_default() },
    })
}

/// Templates are written against OpenAI's JSON.
fn message((index, message): (usize, v1::Message), uploads: &mut Vec<bytes::Bytes>) -> ApiResult<Value> {
    let part = |(place, part)| {
        let complaint = "may have a video's `file` or its `frames`, but not both";
        super::parts::part(part, uploads)
            .ok_or_else(|| ApiError::field(format!("messages[{index}].parts[{place}]"), complaint))
    };
    let content = match (message.content, message.parts) {
        (content, parts) if parts.is_empty() => content.into(),
        (None, parts) => parts.into_iter().enumerate().map(part).collect::<ApiResult<Value>>()?,
        _ => return Err(ApiError::field(format!("messages[{index}]"), "may have `content` or `parts`, but not both")),
    };
    let call = |v1::ToolCall { id, name, arguments }| json!({"id": id, "type": "function", "function": {"name": given(name), "arguments": arguments}});
    Ok(json!({
        "role": message.role,
        "content": content,
        "name": given(message.name),
        "tool_calls": message.tool_calls.into_iter().map(call).collect::<Value>(),
        "tool_call_id": given(message.tool_call_id),
        "reasoning_content": message.reasoning_content,
    }))
}

fn object(object: prost_types::Struct) -> Map<String, Value> {
    object.fields.into_iter().map(|(name, field)| (name, value(field))).collect()
}

fn value(field: prost_types::Value) -> Value {
    match field.kind {
        None | Some(Kind::NullValue(_)) => Value::Null,
        Some(Kind::BoolValue(flag)) => flag.into(),
        // Protobuf has only doubles, and a template would print 3 as `3.0`.
        Some(Kind::NumberValue(number)) if number.fract() == 0.0 && number.abs() <= EXACT_INTEGERS => {
            (number as i64).into()
        }
        Some(Kind::NumberValue(number)) => number.into(),
        Some(Kind::StringValue(text)) => text.into(),
        Some(Kind::ListValue(list)) => list.values.into_iter().map(value).collect(),
        Some(Kind::StructValue(fields)) => object(fields).into(),
    }
}
