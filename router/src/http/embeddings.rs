//! `/v1/embeddings`.

use axum::{
    extract::{Request, State},
    response::Response,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Shared,
    input::{self, Fields},
    output,
};
use crate::{
    account::Account,
    admission::Arrival,
    error::{ApiError, ApiResult, excerpt},
    request::{self, EmbeddingOptions, Input, Options},
    service::off_loop,
};

#[derive(Clone, Copy)]
pub enum Encoding {
    Float,
    Base64,
}

#[derive(Serialize)]
struct Body<'a> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    data: Vec<Entry>,
    usage: Value,
}

#[derive(Serialize)]
struct Entry {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Float(Vec<f32>),
    Base64(String),
}

pub async fn embed(State(service): Shared, request: Request) -> ApiResult<Response> {
    let account = Account::open("http", request.headers(), request.extensions());
    let (body, reservation) = input::read_body(request, &service).await.inspect_err(|error| account.failed(error))?;
    let arrival =
        Arrival::new(&service, account, reservation, move |service| read(&mut input::parse(&body, &service.limits)?));
    let (prepared, encoding) = arrival.prepare().await?;
    let mut generation = arrival.start(prepared).await?;
    let vectors = generation.embeddings().await?;
    off_loop(move || {
        let entry = |(index, vector)| Entry { object: "embedding", index, embedding: encoding.apply(vector) };
        let (identity, tokens) = (&generation.identity, generation.usage.prompt_tokens);
        Ok(output::json(&Body {
            id: &identity.id,
            object: "list",
            created: identity.created,
            model: &identity.model,
            data: vectors.into_iter().enumerate().map(entry).collect(),
            usage: json!({"prompt_tokens": tokens, "total_tokens": tokens}),
        }))
    })
    .await
}

pub fn read(fields: &mut Fields) -> ApiResult<(request::Request, Encoding)> {
    let encoding = match one_of(fields, "encoding_format", &["float", "base64"])? {
        0 => Encoding::Float,
        _ => Encoding::Base64,
    };
    one_of(fields, "embed_dtype", &["float32"])?;
    one_of(fields, "endianness", &["little", "native"])?;
    let input = match (fields.optional("messages")?, fields.peek("input")) {
        (None, _) => Input::Prompts { prompts: fields.required("input")?, echo: false },
        (Some(_), Some(_)) => return Err(ApiError::field("messages", "cannot be used together with `input`")),
        (Some(messages), None) => Input::Chat(Box::new(input::conversation(fields, messages)?)),
    };
    let normalize = fields.optional("normalize")?.or(fields.optional("use_activation")?);
    let options = Options {
        embedding: Some(EmbeddingOptions { dimensions: fields.optional("dimensions")?, normalize }),
        add_special_tokens: fields.optional("add_special_tokens")?,
        truncate_prompt_tokens: fields.optional("truncate_prompt_tokens")?,
        cache_salt: fields.or_default("cache_salt")?,
        priority: fields.or_default("priority")?,
        deadline_ms: fields.optional("deadline_ms")?,
        ..Options::default()
    };
    Ok((request::Request::for_embeddings(input::model(fields)?, input, options), encoding))
}

/// The place of the field's value among these. The first is the default.
fn one_of(fields: &mut Fields, name: &str, values: &[&str]) -> ApiResult<usize> {
    let Some(given) = fields.optional::<String>(name)? else { return Ok(0) };
    let misfit = || ApiError::field(name, format!("must be one of {values:?}, but is {:?}", excerpt(&given)));
    values.iter().position(|value| *value == given).ok_or_else(misfit)
}

impl Encoding {
    fn apply(self, vector: Vec<f32>) -> Vector {
        match self {
            Self::Float => Vector::Float(vector),
            Self::Base64 => {
                let bytes: Vec<_> = vector.into_iter().flat_map(f32::to_le_bytes).collect();
                Vector::Base64(BASE64_STANDARD.encode(bytes))
            }
        }
    }
}
