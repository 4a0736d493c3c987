//! Requests for embeddings: prompts that run with no answer, and whose final hidden states are pooled.

use flotilla_models::{Pooler, Pooling};
use flotilla_proto::internal;

use super::{Input, Options, Prompt, Request, sampling::count};
use crate::{
    catalog::Model,
    error::{ApiError, ApiResult, ErrorKind},
    text::Overflow,
};

/// Far more than any text averages, so a text cut to this still fills the tokens that are kept.
const MAX_BYTES_PER_TOKEN: usize = 32;

#[derive(Clone, Copy, Debug, Default)]
pub struct EmbeddingOptions {
    pub dimensions: Option<i64>,
    pub normalize: Option<bool>,
}

#[derive(Clone, Copy, Debug)]
pub struct Embedding {
    pub pooling: internal::Pooling,
    dimensions: usize,
    normalises: bool,
}

impl Request {
    /// Nothing is generated, so a conversation gets no generation prompt unless it asks for one.
    pub fn for_embeddings(model: Option<String>, mut input: Input, options: Options) -> Self {
        if let Input::Chat(chat) = &mut input {
            chat.add_generation_prompt.get_or_insert(false);
        }
        Self { model, input, options: Options { max_tokens: Some(0), ..options } }
    }
}

impl Embedding {
    /// None for a request that generates, which some models refuse.
    pub(super) fn new(options: &Options, model: &Model) -> ApiResult<Option<Self>> {
        let refuse = |message: String| ErrorKind::Invalid.because(message).at("model");
        let Some(EmbeddingOptions { dimensions, normalize }) = options.embedding else {
            let message = "This model was saved for embeddings, without an output head. Use /v1/embeddings";
            return if model.has_head { Ok(None) } else { Err(refuse(message.into())) };
        };
        let Pooler { pooling, normalises } =
            model.pooler.as_ref().map_err(|cause| refuse(format!("This model gives no embeddings: {cause}")))?;
        let dimensions = count("dimensions", dimensions, 1..=model.hidden_size as u32, " (this model's width)")?;
        Ok(Some(Self {
            pooling: match pooling {
                Pooling::Last => internal::Pooling::Last,
                Pooling::Mean => internal::Pooling::Mean,
                Pooling::First => internal::Pooling::First,
            },
            dimensions: dimensions.map_or(model.hidden_size, |dimensions| dimensions as usize),
            normalises: normalize.unwrap_or(*normalises),
        }))
    }

    /// From the sum of the pooled rows of a prompt of so many tokens.
    pub fn vector(&self, mut sum: Vec<f32>, tokens: usize) -> ApiResult<Vec<f32>> {
        if sum.len() < self.dimensions || !sum.iter().all(|value| value.is_finite()) {
            let cause = "the model's hidden state is not finite. If it runs in float16, try --dtype bfloat16";
            return Err(ErrorKind::Internal.because(cause));
        }
        sum.truncate(self.dimensions);
        let length = || sum.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt().max(1e-12);
        let divisor = if self.normalises { length() } else { self.pooling.rows(tokens).len() as f64 };
        Ok(sum.into_iter().map(|value| (f64::from(value) / divisor) as f32).collect())
    }
}

/// A document keeps its start, and the tokens that the tokenizer puts around it, which may be the ones pooled.
pub(super) fn keep_first(prompt: Prompt, kept: usize, add_special_tokens: bool, model: &Model) -> ApiResult<Prompt> {
    let text = match prompt {
        Prompt::Text(text) => text,
        Prompt::Embedded(_) => {
            return Err(ApiError::field("truncate_prompt_tokens", "cannot cut an input of embeddings"));
        }
        Prompt::Tokens(ids) => return Ok(Prompt::Tokens(ids.into_iter().take(kept).collect())),
    };
    let tokenizer = model.tokenizer_for("input")?;
    let encode = |text| {
        let encoded = tokenizer.encode(text, add_special_tokens, Overflow::Refuse(usize::MAX));
        encoded.map_err(|error| ApiError::field("input", format!("cannot be used: {error}")))
    };
    let (mut ids, added) = (encode(&text[..text.floor_char_boundary(kept * MAX_BYTES_PER_TOKEN)])?, encode("")?);
    let suffix = (added.len() - tokenizer.added_prefix_length("", &added)).min(kept);
    if ids.len() > kept {
        ids.drain(kept - suffix..ids.len() - suffix);
    }
    Ok(Prompt::Tokens(ids.into_iter().map(i64::from).collect()))
}
